// A thread that says where a rank is stuck, and ends the job on a time limit or on Ctrl-C.
//
// Handlers only note their op. The thread reads the clock, by noticing that the note has not changed.
#pragma once

#include "base/op.h"

namespace tokenize_pass::watchdog {

// Starts the thread, or changes its limits. They are in seconds, and a `timeout` of 0 means none.
void Configure(double report_after, double timeout);

// The op may block from now until the next `Enter` or `Leave`.
void Enter(const Summary& op);
void Leave();

}  // namespace tokenize_pass::watchdog
