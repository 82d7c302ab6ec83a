#include "monitor/watchdog.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iomanip>
#include <mutex>
#include <thread>

namespace tokenize_pass::watchdog {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr std::uint64_t kRemembered = 8;
constexpr double kInterruptGrace = 1;  // seconds for an op to finish after Ctrl-C, so that Python can handle it
constexpr int kTimeoutStatus = 124;
constexpr int kInterruptStatus = 128 + SIGINT;

struct History {
  Summary ops[kRemembered];
  std::uint64_t count = 0;
};

std::mutex history_mutex;
History history;
std::atomic<const Summary*> current{nullptr};
std::atomic<double> report_seconds{0}, timeout_seconds{0};
std::atomic<bool> interrupted{false};
struct sigaction python_action;

double SecondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

History Snapshot() {
  std::lock_guard lock(history_mutex);
  return history;
}

std::string Report(const History& seen, double seconds) {
  const std::uint64_t last = seen.count - 1;
  std::string text = Join("tokenize_pass: rank ", world_rank, " has waited ", std::fixed, std::setprecision(0), seconds,
                          " s in ", Describe(seen.ops[last % kRemembered]), "\n");
  if (last > 0) text += "  The ops before it, oldest first:\n";
  for (std::uint64_t i = seen.count - std::min(seen.count, kRemembered); i < last; ++i) {
    text += "    " + Describe(seen.ops[i % kRemembered]) + "\n";
  }
  return text;
}

[[noreturn]] void EndJob(const std::string& report, const char* reason, int status) {
  Print(report + "  Ending the job: " + reason + ".\n");
  // Time for other stuck ranks to report too, and for the launcher to pass on the text.
  std::this_thread::sleep_for(5 * kTick);
  mpi::Abort.Try(mpi::library.world, status);
  _exit(status);
}

void Watch() {
  std::uint64_t watched = 0;
  bool reported = false;
  Clock::time_point since;
  Clock::time_point last_interrupt = Clock::time_point::min();
  for (;;) {
    std::this_thread::sleep_for(kTick);
    const History seen = Snapshot();
    if (!current || seen.count != watched) {
      watched = seen.count;
      since = Clock::now();
      reported = false;
    }
    if (interrupted.exchange(false) && last_interrupt < since) last_interrupt = Clock::now();

    const double waited = SecondsSince(since), timeout = timeout_seconds;
    if (last_interrupt >= since && SecondsSince(last_interrupt) >= kInterruptGrace) {
      EndJob(Report(seen, waited), "it was interrupted", kInterruptStatus);
    }
    if (timeout > 0 && waited >= std::max(timeout, 0.05)) {
      EndJob(Report(seen, waited), "TOKENIZE_PASS_TIMEOUT has passed", kTimeoutStatus);
    }
    if (!reported && waited >= report_seconds) {
      Print(Report(seen, waited));
      reported = true;
    }
  }
}

// Python runs its own handler only when the main thread is back in the interpreter, which a stuck op prevents.
void NoteInterrupt(int signal) {
  interrupted = true;
  python_action.sa_handler(signal);
}

void ListenForInterrupts() {
  sigaction(SIGINT, nullptr, &python_action);
  const auto handler = python_action.sa_handler;
  if (python_action.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN) return;
  struct sigaction action = python_action;
  action.sa_handler = NoteInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void Configure(double report_after, double timeout) {
  report_seconds = report_after;
  timeout_seconds = timeout;
  static std::once_flag started;
  std::call_once(started, [] {
    ListenForInterrupts();
    std::thread(Watch).detach();
  });
}

void Enter(const Summary& op) {
  if (current.load(std::memory_order_relaxed) == &op) return;
  std::lock_guard lock(history_mutex);
  history.ops[history.count++ % kRemembered] = op;
  current.store(&op, std::memory_order_release);
}

void Leave() { current.store(nullptr, std::memory_order_release); }

}  // namespace tokenize_pass::watchdog
