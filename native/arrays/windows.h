// Reads, overwrites or adds to a box of cells in an array, where the array lies.
#pragma once

namespace tokenize_pass {

// The cells have 4 or 8 bytes, and only floats are added.
//
// An XLA_FFI_Handler* for the CPU. Its operands are the array, the box's first index along each axis, and for a change
// the patch. Its results are the array again, which must be aliased, and for a read the box. A negative index skips.
void* WindowHandler();

}  // namespace tokenize_pass
