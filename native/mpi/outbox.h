// Holds copies of buffered messages until MPI has sent them, so that their ops need not wait.
#pragma once

#include <atomic>
#include <functional>

#include "base/op.h"

namespace tokenize_pass::outbox {

// The bytes that it may hold. A larger message is held alone.
inline std::atomic<std::int64_t> limit{0};

// Calls `meanwhile` for as long as it must wait for room.
void Send(const Op& op, Memory& memory, const std::function<void()>& meanwhile);

bool IsEmpty();
// Lets MPI work on the messages, and forgets those that have gone.
void Advance();
void Drain();

}  // namespace tokenize_pass::outbox
