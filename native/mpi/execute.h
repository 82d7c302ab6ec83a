// Runs the ops of one custom call. Every platform comes through here.
#pragma once

#include <vector>

#include "base/op.h"

namespace tokenize_pass {

// Envelopes and statuses are on the host. Several ops are a group, whose ops are all point-to-point and whole.
void Execute(std::vector<Op>& ops, Memory& memory);

}  // namespace tokenize_pass
