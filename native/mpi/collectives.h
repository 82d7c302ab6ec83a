// Collectives. On a user's communicator they are MPI's blocking calls, which plain MPI code can match.
//
// Data moves as bytes. Ranks that MPI leaves without a result get zeros. An operand that is also the result is
// reduced in place.
#pragma once

#include <vector>

#include "base/op.h"

namespace tokenize_pass {

void RunCollective(const Op& op, Memory& memory);

// Whether a CUDA-aware MPI may be given the device's pointers for this reduction.
bool MpiCanReduceOnDevice(const Op& op);

// Starts to reduce `op.out` in place, and returns the requests.
std::vector<mpi::Handle> StartAllreduce(const Op& op);

}  // namespace tokenize_pass
