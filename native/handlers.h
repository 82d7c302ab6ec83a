// The XLA FFI handlers. A custom call's operands and results are those of its calls in order, then the token.
#pragma once

#include <atomic>

namespace tokenize_pass {

// Each is an XLA_FFI_Handler*.
void* CpuHandler();
void* CudaHandler();
// Does nothing, on any platform. Arrays that pass through it are tied to its place in the token chain.
void* FenceHandler();

// Waits for the buffered messages, in the place of a handler.
void DrainOutbox();

// Set when a handler returns an error, which poisons the token that Python carries.
inline std::atomic<bool> failed{false};

}  // namespace tokenize_pass
