// Any number of bytes as the int count and datatype that MPI 3 calls take.
//
// A large range becomes one element of a derived datatype. It matches any other description of as many bytes, so
// ranks need not agree on what is large, and every MPI takes the same path whether or not it has large-count calls.
#pragma once

#include <climits>
#include <cstdint>

#include "base/mpi_library.h"

namespace tokenize_pass {

// The most bytes that are counted with an int. Tests lower it.
inline std::int64_t count_limit = INT_MAX;

class ByteRange {
 public:
  // `offset` is built into the datatype if it is too large for `displacement`.
  explicit ByteRange(std::int64_t bytes, std::int64_t offset = 0)
      : count(static_cast<int>(bytes)), displacement(bytes ? static_cast<int>(offset) : 0), type(mpi::library.byte) {
    if (bytes && bytes + offset > count_limit) Derive(bytes, offset);
  }
  ByteRange(const ByteRange&) = delete;
  // MPI lets a pending request outlive its datatype's handle.
  ~ByteRange() {
    if (derived_) mpi::Type_free.Try(&type);
  }

  int count;
  int displacement;
  mpi::Handle type;

 private:
  void Derive(std::int64_t bytes, std::int64_t offset);

  bool derived_ = false;
};

// The size of a message that has been probed or received.
std::int64_t MessageBytes(const mpi::Status& status);

}  // namespace tokenize_pass
