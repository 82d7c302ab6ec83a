#include "monitor/interrupts.h"

#include <signal.h>

namespace tokenize_pass::interrupts {
namespace {

std::atomic<bool> signalled{false};
std::atomic<void (*)(int)> python_handler{nullptr};

void Note(int signal) {
  signalled = true;
  python_handler.load()(signal);
}

}  // namespace

void Listen() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN || handler == Note) return;
  // Another library's handler in front of ours may call ours, which must not call it back.
  if (python_handler && python_handler != handler) return;
  python_handler = handler;
  action.sa_handler = Note;
  sigaction(SIGINT, &action, nullptr);
}

bool Take() { return signalled.exchange(false); }

}  // namespace tokenize_pass::interrupts
