// The two halves of a nonblocking send, receive or allreduce. Their arrays are on the host.
//
// XLA may move or reuse an array between the halves, so MPI works on a buffer of our own. The handle is a number
// that a float holds exactly.
#pragma once

#include "base/op.h"

namespace tokenize_pass {

void Start(const Op& op);
// Fills in the op's peers and tags from its start.
void Wait(Op& op, Memory& memory);

}  // namespace tokenize_pass
