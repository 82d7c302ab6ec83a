// What a rank does when its program has ended: it answers those who wait for it, and reports what was left undone.
#pragma once

namespace tokenize_pass::ending {

// MPI_Finalize then begins with it. That is after Python's last exit handler, which may still communicate.
void Install();

}  // namespace tokenize_pass::ending
