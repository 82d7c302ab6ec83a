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

// Whether any call has been started and not waited for.
bool HasOpenCalls();
// Lets MPI work on those calls, and leaves any error to `Wait`.
void AdvanceOpenCalls();

}  // namespace tokenize_pass
