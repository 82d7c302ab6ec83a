// Debug mode: a log line for each op, and a comparison of what the ranks think they are doing.
//
// Comparing changes what travels, so it is on for all ranks or for none. A collective is preceded by an allgather
// of its description. A point-to-point message carries its description in front, which adds no wait; that is done
// only on the private communicator, where the peer cannot be plain MPI code.
#pragma once

#include <atomic>
#include <vector>

#include "base/op.h"
#include "base/pool.h"

namespace tokenize_pass::debug {

inline std::atomic<bool> logs{false};
inline std::atomic<bool> compares{false};

void Log(const Op& op, double seconds);

// What one rank says about its op.
struct Claim {
  std::uint64_t hash;  // of the whole text, which may be cut short
  char text[184];
  char site[192];
};

// The bytes in front of the op's messages.
inline std::int64_t LabelBytes(const Op& op) { return compares && op.comm->is_private ? sizeof(Claim) : 0; }
// Copies the operand behind its label.
Pool::Buffer Label(const Op& op);
// Checks the label, and copies what follows it to the result.
void Unlabel(const Op& op, const std::byte* message, int source);

// Starts to compare a collective across its ranks, without blocking.
class Comparison {
 public:
  explicit Comparison(const Op& op);
  Comparison(const Comparison&) = delete;
  // Throws on every rank if any two differ.
  void Finish(const Op& op);

 private:
  std::vector<Claim> claims_;
  mpi::Handle request_;
};

}  // namespace tokenize_pass::debug
