// Finds out whether a wait can ever end, by asking other ranks.
//
// Only a rank that has waited for a while, or whose program has ended, asks or answers. It asks the rank that it waits
// for, or in a collective the next few members, so there is no message from all to all.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "monitor/claim.h"

namespace tokenize_pass::inquiry {

// What an op waits for, other than one rank or ANY_SOURCE.
inline constexpr int kAllMembers = INT32_MIN;
inline constexpr int kNobody = INT32_MIN + 1;  // its message is on the way

// A duplicate of COMM_WORLD for the questions and answers. Without one, nobody is asked.
void UseChannel(mpi::Handle channel);
bool HasChannel();

struct Answer {
  bool ended;
  bool awaits_asker;        // in a collective of the same ledger, or for a message to or from it
  std::uint64_t count;      // of its collectives in that ledger
  std::uint64_t differing;  // the number of the first on which the two differ, or 0
  Claim claim;              // its own view of that one
};

// The inquiry into one wait.
class Case {
 public:
  Case(const Summary& op, int awaited);
  // Answers and asks. Call it ten times a second. Gives the reason once it is sure that the wait is in vain.
  std::optional<std::string> Advance();

 private:
  struct Heard {
    Answer answer;
    int tick;
  };

  const Answer* Consult(int member);
  template <typename Visit>
  bool Walk(Visit visit);
  std::optional<int> EndedIfNobodyIsLeft();
  std::optional<std::string> Suspicion(bool& certain);

  const Summary op_;
  const int awaited_;
  const std::uint64_t serial_;
  std::map<int, Heard> heard_;  // by rank in COMM_WORLD
  int tick_ = 0, suspicious_ticks_ = 0;
  std::uint64_t yields_ = 0;
};

// For a rank whose program has ended: answers until all have, and then compares the last collectives. Gives the reason
// if this rank finds that they differ, and otherwise returns when all ranks are satisfied.
std::optional<std::string> AwaitAllRanks();

}  // namespace tokenize_pass::inquiry
