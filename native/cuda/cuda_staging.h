// Runs ops whose arrays are on a GPU, in the order of XLA's stream.
//
// XLA calls a handler when earlier kernels are merely queued, and MPI knows nothing of streams. So copies of the
// operands are queued behind those kernels, and the host waits once. Copies of the results are queued in front of
// later kernels, and nobody waits for them. A CUDA-aware MPI gets the device's pointers after the same wait.
#pragma once

#include <vector>

#include "base/op.h"
#include "cuda/cuda_driver.h"

namespace tokenize_pass::cuda {

void UseDevicePointers(bool on);

// All pointers in `ops` are the device's.
void ExecuteOnStream(std::vector<Op>& ops, Stream stream);

}  // namespace tokenize_pass::cuda
