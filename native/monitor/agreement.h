// Makes sure that the ranks of a collective all run the same one.
//
// The ranks reduce their claims before each of a communicator's first collectives. Later they reduce one hash for each
// window of collectives, and look for the culprit only if it differs. If a mismatch keeps them from getting that far,
// or the program ends first, inquiry.h finds it.
#pragma once

#include <memory>

#include "base/op.h"

namespace tokenize_pass::agreement {

// Comparisons that are under way. MPI writes to it until they end.
struct Comparison;
struct Forget {
  void operator()(Comparison* comparison) const;
};
using OpenComparison = std::unique_ptr<Comparison, Forget>;

// Enters a blocking collective in the ledger. Throws on every rank if a comparison is due, and any two differ.
// Says whether the ranks are known to agree on this one.
bool Check(const Op& op);

// The same for a nonblocking one, whose start must not wait. The result is null if nothing is due.
OpenComparison Start(const Op& op);
void Finish(Comparison& comparison, const Op& op);

}  // namespace tokenize_pass::agreement
