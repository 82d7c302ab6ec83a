// Runs blocking point-to-point ops together.
#pragma once

#include <vector>

#include "base/op.h"

namespace tokenize_pass {

// Behaves as if all ops were posted in order and then waited for.
void RunPointToPoint(const std::vector<Op>& ops, Memory& memory);

}  // namespace tokenize_pass
