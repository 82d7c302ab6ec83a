#include "base/registry.h"

#include <deque>
#include <mutex>
#include <unordered_map>

namespace tokenize_pass {
namespace {

struct Registry {
  std::mutex mutex;
  std::deque<Communicator> communicators;
  std::unordered_map<std::int64_t, std::string> texts;
};

// Never destroyed: the watchdog and XLA's threads may outlive static destructors.
Registry& registry = *new Registry;

std::uint32_t Fnv1a(const std::string& text) {
  std::uint32_t hash = 2166136261u;
  for (unsigned char character : text) hash = (hash ^ character) * 16777619u;
  return hash;
}

}  // namespace

std::int64_t AddCommunicator(mpi::Handle handle, std::string name, int rank, int size, bool is_private) {
  std::lock_guard lock(registry.mutex);
  Communicator& comm = registry.communicators.emplace_back();
  comm.handle = handle;
  comm.name = std::move(name);
  comm.rank = rank;
  comm.size = size;
  comm.is_private = is_private;
  return static_cast<std::int64_t>(registry.communicators.size()) - 1;
}

Communicator* FindCommunicator(std::int64_t id) {
  std::lock_guard lock(registry.mutex);
  return static_cast<std::size_t>(id) < registry.communicators.size() ? &registry.communicators[id] : nullptr;
}

std::int32_t AddText(const std::string& text) {
  std::lock_guard lock(registry.mutex);
  for (std::uint32_t hash = Fnv1a(text);; ++hash) {
    std::int32_t id = hash & INT32_MAX;
    if (registry.texts.try_emplace(id, text).first->second == text) return id;
  }
}

std::string Text(std::int64_t id) {
  std::lock_guard lock(registry.mutex);
  auto found = registry.texts.find(id);
  return found == registry.texts.end() ? "<unknown>" : found->second;
}

}  // namespace tokenize_pass
