// The things that compiled programs name by id: communicators and texts. An id is never reused.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "base/mpi_library.h"

namespace tokenize_pass {

// A message that a probe has taken out of MPI's queue.
struct ProbedMessage {
  mpi::Handle handle;
  mpi::Status status;
};

struct Communicator {
  mpi::Handle handle;
  std::string name;
  int rank, size;
  bool is_private;  // no mpi4py code sends or receives on it
  std::atomic<bool> freed{false};
  std::vector<ProbedMessage> set_aside;  // by a wildcard, for a later receive
};

// Returns the id. A communicator stays at its address for good, so that errors can still name it once it is freed.
std::int64_t AddCommunicator(mpi::Handle handle, std::string name, int rank, int size, bool is_private);
// Null if there is none.
Communicator* FindCommunicator(std::int64_t id);

// The id is a hash, so that it does not depend on what else the process has traced.
std::int32_t AddText(const std::string& text);
std::string Text(std::int64_t id);

inline int world_rank = 0;
inline std::atomic<bool> finalized{false};

}  // namespace tokenize_pass
