#include "cuda/crash_report.h"

#include <signal.h>
#include <unistd.h>

#include <mutex>

namespace tokenize_pass::cuda {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGABRT};
constexpr unsigned kMostSeconds = 5;

struct sigaction previous[NSIG];
thread_local const Op* current = nullptr;

void OnCrash(int signal, siginfo_t* details, void*) {
  if (current) {
    alarm(kMostSeconds);  // the crash may have left a lock held that making the text needs
    const OpError error(*current,
                        "MPI crashed on a pointer to the GPU's memory, so device pointers do not work with this "
                        "library; set TOKENIZE_PASS_CUDA_MPI=0 to stage through the host");
    Print(std::string(error.what()) + "\n");
  }
  sigaction(signal, &previous[signal], nullptr);
  if (details->si_code <= 0) raise(signal);  // a fault comes again by itself
}

}  // namespace

void CrashReport::Install() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action{};
    action.sa_sigaction = OnCrash;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : kSignals) sigaction(signal, &action, &previous[signal]);
  });
}

CrashReport::CrashReport(const Op* op) { current = op; }

CrashReport::~CrashReport() { current = nullptr; }

}  // namespace tokenize_pass::cuda
