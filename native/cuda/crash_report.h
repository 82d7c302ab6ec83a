// An MPI library that cannot read a GPU's memory crashes on its pointers. This says so before the process dies.
#pragma once

#include "base/op.h"

namespace tokenize_pass::cuda {

// While it lives, a crash on this thread is put down to the op, unless that is null.
class CrashReport {
 public:
  static void Install();

  explicit CrashReport(const Op* op);
  CrashReport(const CrashReport&) = delete;
  ~CrashReport();
};

}  // namespace tokenize_pass::cuda
