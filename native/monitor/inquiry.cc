#include "monitor/inquiry.h"

#include <list>
#include <map>

#include "base/tags.h"

namespace tokenize_pass::inquiry {
namespace {

using mpi::library;

struct Question {
  std::uint64_t key, count;
  Entry window[Ledger::kWindow];  // the last one is number `count`
};

struct Asked {
  std::uint64_t serial;
  Question question;
  Answer answer;
  mpi::Handle sending, receiving;
};

struct Reply {
  Answer answer;
  mpi::Handle sending;
};

// Never destroyed: MPI may still use them.
auto& unanswered = *new std::map<int, Asked>;  // by rank in COMM_WORLD
auto& replies = *new std::list<Reply>;

// A collective that only one rank differentiates counts once a derivative has followed it.
std::uint64_t FirstDifference(const Question& question, Ledger& ledger) {
  std::uint64_t conflict = 0;
  for (std::uint64_t i = 0; i < Ledger::kWindow; ++i) {
    const std::uint64_t number = question.count + 1 + i - Ledger::kWindow;
    const Entry &theirs = question.window[i], *own = ledger.Find(number);
    if (!theirs.hash || !own) continue;
    if (theirs.hash != own->hash) return number;
    if (conflict && own->derivative) return conflict;
    if (!conflict && Conflict(theirs.activity, own->activity)) conflict = number;
  }
  return 0;
}

}  // namespace

void Ask(int rank, Ledger& ledger, std::uint64_t serial) {
  if (unanswered.count(rank)) return;
  Asked& asked = unanswered[rank];
  asked.serial = serial;
  asked.question = {ledger.key, ledger.count, {}};
  for (std::uint64_t back = 0; back < Ledger::kWindow; ++back) {
    if (const Entry* entry = ledger.Find(ledger.count - back))
      asked.question.window[Ledger::kWindow - 1 - back] = *entry;
  }
  mpi::Irecv(&asked.answer, sizeof(Answer), library.byte, rank, kAnswerTag, *channel, &asked.receiving);
  mpi::Isend(&asked.question, sizeof(Question), library.byte, rank, kQuestionTag, *channel, &asked.sending);
}

bool Collect(const std::function<void(int, std::uint64_t, const Answer&)>& take) {
  for (auto entry = unanswered.begin(); entry != unanswered.end();) {
    if (!mpi::IsDone(entry->second.receiving)) {
      ++entry;
      continue;
    }
    mpi::Await(entry->second.sending);
    take(entry->first, entry->second.serial, entry->second.answer);
    entry = unanswered.erase(entry);
  }
  return unanswered.empty();
}

void AnswerAll(const Stance& stance) {
  for (;;) {
    ProbedMessage message{};
    int found = 0;
    mpi::Improbe(library.any_source, kQuestionTag, *channel, &found, &message.handle, &message.status);
    if (!found) break;
    Question question;
    mpi::Handle request;
    mpi::Imrecv(&question, sizeof question, library.byte, &message.handle, &request);
    mpi::Await(request);

    const int asker = message.status.source();
    Reply& reply = replies.emplace_back();
    Answer& answer = reply.answer;
    answer.stance = stance;
    if (Ledger* ledger = FindLedger(question.key)) {
      answer.count = ledger->count;
      answer.differing = FirstDifference(question, *ledger);
      if (answer.differing) answer.claim = Claim(*ledger->Find(answer.differing), ledger->rank);
    }
    mpi::Isend(&answer, sizeof answer, library.byte, asker, kAnswerTag, *channel, &reply.sending);
  }
  replies.remove_if([](Reply& reply) { return mpi::IsDone(reply.sending); });
}

std::optional<std::string> Difference(Ledger& ledger, const Answer& answer) {
  const Entry* entry = answer.differing ? ledger.Find(answer.differing) : nullptr;
  if (!entry) return std::nullopt;
  const Claim own(*entry, ledger.rank);
  const std::string cause =
      own.hash == answer.claim.hash ? UnpairedDerivative(own, answer.claim) : Disagreement(own, answer.claim);
  return Join(cause, ". On this rank that was at ", own.site, ", and no result since then can be trusted");
}

void FinishAnswers() {
  for (Reply& reply : replies) mpi::Await(reply.sending);
}

}  // namespace tokenize_pass::inquiry
