// Joins many arrays into one, or splits one into many.
#pragma once

namespace tokenize_pass {

// An XLA_FFI_Handler* for the CPU. Each array is `rows` runs of bytes, and a run of the whole holds one of each part.
void* PackHandler();

}  // namespace tokenize_pass
