#include "base/pool.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace tokenize_pass {
namespace {

constexpr std::size_t kHostIdleLimit = std::size_t{256} << 20;
constexpr std::size_t kMostIdleBlocks = 256;  // keeps the search short

// Rounds up by at most an eighth, so that near sizes share buffers.
std::size_t Capacity(std::size_t bytes) {
  std::size_t step = 256;
  while (step * 16 <= bytes) step *= 2;
  return bytes ? (bytes + step - 1) / step * step : step;
}

}  // namespace

Pool::Buffer Pool::Take(std::size_t bytes) {
  const std::size_t capacity = Capacity(bytes);
  for (std::size_t i = idle_.size(); i-- > 0;) {
    if (idle_[i].capacity != capacity) continue;
    Buffer buffer(idle_[i].data, {this, capacity});
    idle_.erase(idle_.begin() + i);
    idle_bytes_ -= capacity;
    return buffer;
  }
  void* data = allocate_(capacity);
  if (!data) throw std::runtime_error("there is no memory for a buffer of " + std::to_string(bytes) + " bytes");
  return Buffer(static_cast<std::byte*>(data), {this, capacity});
}

void Pool::Keep(Block block) {
  if (block.capacity > idle_limit_) return free_(block.data);
  idle_.push_back(block);
  idle_bytes_ += block.capacity;
  while (idle_bytes_ > idle_limit_ || idle_.size() > kMostIdleBlocks) {
    idle_bytes_ -= idle_.front().capacity;
    free_(idle_.front().data);
    idle_.erase(idle_.begin());
  }
}

Pool& HostPool() {
  static Pool& pool = *new Pool(std::malloc, std::free, kHostIdleLimit);
  return pool;
}

}  // namespace tokenize_pass
