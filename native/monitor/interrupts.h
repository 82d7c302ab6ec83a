// Ctrl-C. Python runs its own handler only when the main thread is back in the interpreter, which a stuck op prevents.
#pragma once

#include <atomic>

namespace tokenize_pass::interrupts {

// In a notebook or at a prompt, Ctrl-C breaks the wait instead of ending the job.
inline std::atomic<bool> interactive{false};

// Puts a handler in front of the present one, unless it is there already.
void Listen();
// Whether a signal has come since the last call.
bool Take();

}  // namespace tokenize_pass::interrupts
