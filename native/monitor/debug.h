// Debug mode's line for each op.
#pragma once

#include <atomic>

#include "base/op.h"

namespace tokenize_pass::debug {

inline std::atomic<bool> logs{false};

void Log(const Op& op, double seconds);

}  // namespace tokenize_pass::debug
