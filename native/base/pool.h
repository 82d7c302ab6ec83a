// Reusable buffers. Only the one execution that is inside a handler touches a pool, so it has no lock.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace tokenize_pass {

class Pool {
 public:
  struct GiveBack {
    Pool* pool;
    std::size_t capacity;
    void operator()(std::byte* data) const { pool->Keep({data, capacity}); }
  };
  using Buffer = std::unique_ptr<std::byte[], GiveBack>;

  // Buffers that are not in use are freed, oldest first, when they add up to more than `idle_limit` bytes.
  Pool(void* (*allocate)(std::size_t), void (*free)(void*), std::size_t idle_limit)
      : allocate_(allocate), free_(free), idle_limit_(idle_limit) {}

  Buffer Take(std::size_t bytes);

 private:
  struct Block {
    std::byte* data;
    std::size_t capacity;
  };

  void Keep(Block block);

  void* (*allocate_)(std::size_t);
  void (*free_)(void*);
  std::size_t idle_limit_;
  std::size_t idle_bytes_ = 0;
  std::vector<Block> idle_;
};

Pool& HostPool();

}  // namespace tokenize_pass
