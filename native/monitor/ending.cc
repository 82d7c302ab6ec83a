#include "monitor/ending.h"

#include "monitor/labels.h"
#include "monitor/watchdog.h"

namespace tokenize_pass::ending {
namespace {

// Neither reads the communicator's handle, which takes one register whatever its type.
int CopyNothing(void* /*comm*/, int /*key*/, void* /*state*/, void* /*value*/, void* /*copy*/, int* copied) {
  *copied = 0;
  return 0;
}

int OnFinalize(void* /*comm*/, int /*key*/, void* /*value*/, void* /*state*/) {
  finalized = true;
  watchdog::Retire();
  if (!inquiry::HasChannel()) return 0;
  const std::string report = Join("tokenize_pass: rank ", world_rank, " is at the end of its program.\n");
  try {
    if (const auto reason = inquiry::AwaitAllRanks()) watchdog::EndJob(report, *reason, 1);
    for (std::int64_t id = 0; Communicator* comm = FindCommunicator(id); ++id) {
      if (!comm->freed) labels::ReportUnreceived(*comm);
    }
  } catch (const std::runtime_error& error) {
    watchdog::EndJob(report, error.what(), 1);
  }
  return 0;
}

}  // namespace

void Install() {
  int key = 0;
  mpi::Comm_create_keyval(reinterpret_cast<void*>(CopyNothing), reinterpret_cast<void*>(OnFinalize), &key, nullptr);
  mpi::Comm_set_attr(mpi::library.handles.at("COMM_SELF"), key, nullptr);
}

}  // namespace tokenize_pass::ending
