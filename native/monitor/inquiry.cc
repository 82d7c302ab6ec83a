#include "monitor/inquiry.h"

#include <chrono>
#include <list>
#include <thread>
#include <utility>

namespace tokenize_pass::inquiry {
namespace {

using mpi::library;

constexpr int kQuestionTag = 0, kAnswerTag = 1;
constexpr int kMostUnanswered = 16;  // a rank that computes does not answer, so the walk goes on past a few
constexpr int kAskAgainTicks = 5, kStaleTicks = 15;
// A rank's last message may arrive after its word that it has ended. This is longer than an answer stays fresh.
constexpr int kGraceTicks = 20;
constexpr std::int64_t kBytesPerTick = 1 << 20;  // the slowest network that a collective is given time for

struct Question {
  std::uint64_t key, count;
  Entry window[Ledger::kWindow];  // the last one is number `count`
};

struct Asked {
  std::uint64_t serial;  // of the case
  Question question;
  Answer answer;
  mpi::Handle sending, receiving;
};

struct Reply {
  Answer answer;
  mpi::Handle sending;
};

std::optional<mpi::Handle> channel;
std::uint64_t cases = 0;
// Never destroyed: MPI may still use them.
auto& unanswered = *new std::map<int, Asked>;  // by rank in COMM_WORLD
auto& replies = *new std::list<Reply>;

bool IsDone(mpi::Handle& request) {
  int done = 0;
  mpi::Status unused;
  mpi::Test(&request, &done, &unused);
  return done;
}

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

// Calls `take(rank, asked)` for each answer that has come.
template <typename Take>
void Collect(Take take) {
  for (auto entry = unanswered.begin(); entry != unanswered.end();) {
    if (!IsDone(entry->second.receiving)) {
      ++entry;
      continue;
    }
    mpi::Await(entry->second.sending);
    take(entry->first, entry->second);
    entry = unanswered.erase(entry);
  }
}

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

// `op` is what this rank waits in, or null if it has ended.
void AnswerAll(const Summary* op, int awaited) {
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
    answer.ended = !op;
    if (op) {
      const Ledger& own = *op->comm->ledger;
      answer.awaits_asker =
          awaited == kAllMembers ? own.key == question.key : awaited >= 0 && (*own.members)[awaited] == asker;
    }
    if (Ledger* ledger = FindLedger(question.key)) {
      answer.count = ledger->count;
      answer.differing = FirstDifference(question, *ledger);
      if (answer.differing) answer.claim = Claim(*ledger->Find(answer.differing), ledger->rank);
    }
    mpi::Isend(&answer, sizeof answer, library.byte, asker, kAnswerTag, *channel, &reply.sending);
  }
  replies.remove_if([](Reply& reply) { return IsDone(reply.sending); });
}

std::optional<std::string> Difference(Ledger& ledger, const Answer& answer) {
  const Entry* entry = answer.differing ? ledger.Find(answer.differing) : nullptr;
  if (!entry) return std::nullopt;
  const Claim own(*entry, ledger.rank);
  const std::string cause =
      own.hash == answer.claim.hash ? UnpairedDerivative(own, answer.claim) : Disagreement(own, answer.claim);
  return Join(cause, ". On this rank that was at ", own.site, ", and no result since then can be trusted");
}

// No rank can finish one of these before all have begun it.
bool HoldsAllRanks(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kAllgather || kind == Kind::kReduceScatter ||
         kind == Kind::kAlltoall || kind == Kind::kBarrier;
}

template <typename Condition>
void AnswerUntil(Condition condition) {
  for (AnswerAll(nullptr, kNobody); !condition(); AnswerAll(nullptr, kNobody)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// No question is open once all ranks have passed it.
void Barrier() {
  AnswerUntil([] {
    Collect([](int, const Asked&) {});
    return unanswered.empty();
  });
  mpi::Handle request;
  mpi::Ibarrier(*channel, &request);
  AnswerUntil([&] { return IsDone(request); });
}

std::optional<std::string> CompareLastWindow(Ledger& ledger) {
  const int next = (ledger.rank + 1) % ledger.members->size();
  if ((*ledger.members)[next] < 0) return std::nullopt;
  std::optional<Answer> answer;
  Ask((*ledger.members)[next], ledger, 0);
  AnswerUntil([&] {
    Collect([&](int, const Asked& asked) { answer = asked.answer; });
    return answer.has_value();
  });
  if (auto difference = Difference(ledger, *answer)) return difference;
  const Entry* missed = answer->count < ledger.count ? ledger.Find(answer->count + 1) : nullptr;
  if (!missed) return std::nullopt;
  const Claim own(*missed, ledger.rank);
  return Join("the ranks disagree: this one ran ", own.text, ", at ", own.site, ", but rank ", next,
              " ended without it");
}

}  // namespace

void UseChannel(mpi::Handle handle) { channel = handle; }

bool HasChannel() { return channel.has_value(); }

Case::Case(const Summary& op, int awaited) : op_(op), awaited_(awaited), serial_(++cases) {}

// What the member has lately said, if anything.
const Answer* Case::Consult(int member) {
  const int rank = (*op_.comm->ledger->members)[member];
  if (rank < 0 || rank == world_rank) return nullptr;  // it belongs to another job, or is this rank
  const auto found = heard_.find(rank);
  if (found != heard_.end() && found->second.answer.ended) return &found->second.answer;
  const int age = found == heard_.end() ? kStaleTicks : tick_ - found->second.tick;
  if (age >= kAskAgainTicks) Ask(rank, *op_.comm->ledger, serial_);
  return age < kStaleTicks ? &found->second.answer : nullptr;
}

// Goes round the other members for as long as `visit(member, answer)` says so. Says whether all of them did.
template <typename Visit>
bool Case::Walk(Visit visit) {
  int silent = 0;
  for (int step = 1; step < op_.comm->size && silent < kMostUnanswered; ++step) {
    const int member = (op_.comm->rank + step) % op_.comm->size;
    const Answer* answer = Consult(member);
    if (answer && !visit(member, *answer)) return false;
    silent += !answer;
  }
  return !silent;
}

// A member that has ended, if each of the others has too, or waits for this rank.
std::optional<int> Case::EndedIfNobodyIsLeft() {
  std::optional<int> ended;
  const bool nobody = Walk([&](int member, const Answer& answer) {
    if (answer.ended && !ended) ended = member;
    return answer.ended || answer.awaits_asker;
  });
  return nobody ? ended : std::nullopt;
}

std::optional<std::string> Case::Suspicion(bool& certain) {
  if (awaited_ == kNobody) return std::nullopt;
  if (awaited_ == library.any_source) {
    const std::optional<int> ended = EndedIfNobodyIsLeft();
    if (!ended) return std::nullopt;
    return Join("rank ", *ended, " has ended, and no other rank is left to send");
  }
  if (awaited_ != kAllMembers) {
    const Answer* answer = Consult(awaited_);
    if (!answer || !answer->ended) return std::nullopt;
    return Join("rank ", awaited_, " has ended without its part in this message");
  }
  Ledger& ledger = *op_.comm->ledger;
  std::optional<std::string> reason;
  Walk([&](int member, const Answer& answer) {
    reason = Difference(ledger, answer);
    if (!reason && answer.ended && answer.count < ledger.count) {
      reason = Join("rank ", member, " has ended without its part in this collective");
    }
    return !reason && !answer.awaits_asker;  // a member that waits here too asks those after it
  });
  // On a user's communicator the member may have done its part through mpi4py, which the ledger does not count.
  certain = op_.comm->is_private;
  return reason && (certain || HoldsAllRanks(op_.kind) || EndedIfNobodyIsLeft()) ? reason : std::nullopt;
}

std::optional<std::string> Case::Advance() {
  ++tick_;
  AnswerAll(&op_, awaited_);
  Collect([&](int rank, const Asked& asked) {
    if (asked.serial == serial_) heard_[rank] = {asked.answer, tick_};
  });
  bool certain = false;
  const std::optional<std::string> reason = Suspicion(certain);
  // On a crowded machine the op may not have looked for its message since the last tick.
  const bool has_looked = std::exchange(yields_, mpi::yields) != mpi::yields || awaited_ == kAllMembers;
  suspicious_ticks_ = reason ? suspicious_ticks_ + has_looked : 0;
  const std::int64_t grace = kGraceTicks + (awaited_ == kAllMembers ? op_.bytes / kBytesPerTick : 0);
  return certain || suspicious_ticks_ >= grace ? reason : std::nullopt;
}

std::optional<std::string> AwaitAllRanks() {
  Barrier();
  for (std::int64_t id = 0; Communicator* comm = FindCommunicator(id); ++id) {
    if (!comm->ledger->has_records()) continue;
    if (auto reason = CompareLastWindow(*comm->ledger)) return Join("on communicator ", comm->name, " ", *reason);
  }
  Barrier();
  for (Reply& reply : replies) mpi::Await(reply.sending);
  return std::nullopt;
}

}  // namespace tokenize_pass::inquiry
