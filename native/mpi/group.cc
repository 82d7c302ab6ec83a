#include "mpi/group.h"

#include <exception>
#include <utility>

#include "monitor/watchdog.h"
#include "mpi/nonblocking.h"
#include "mpi/outbox.h"
#include "mpi/pattern.h"
#include "mpi/pieces.h"
#include "mpi/point_to_point.h"

namespace tokenize_pass {
namespace {

// XLA frees the buffers when the handler returns, so even after an error all that was posted must finish.
class Group {
 public:
  void Run(const std::vector<Op>& ops, Memory& memory) {
    ops_ = &ops;
    transfers_.resize(ops.size());
    unmatched_.resize(ops.size());
    for (std::size_t i = 0; i < ops.size(); ++i) unmatched_[i] = HasSource(ops[i]);
    if (memory.IsStaged() && !HasOpenCalls()) InvitePieces();
    for (std::size_t i = 0; i < ops.size() && !first_error_; ++i) Attempt(i, [&] { Send(i, memory); });
    if (!first_error_) MatchReceives();
    for (std::size_t i = 0; i < ops.size(); ++i) {
      Attempt(i, [&] {
        watchdog::Enter(ops[i]);
        transfers_[i].Await(ops[i], memory);
        transfers_[i].Finish(ops[i], memory);
        memory.Deliver(ops[i]);
      });
    }
    transfers_.clear();
    if (first_error_) std::rethrow_exception(std::exchange(first_error_, nullptr));
  }

 private:
  template <typename Step>
  void Attempt(std::size_t i, Step step) {
    try {
      OnBehalfOf((*ops_)[i], step);
    } catch (const OpError&) {
      if (!first_error_) first_error_ = std::current_exception();
    }
  }

  void InvitePieces() {
    for (std::size_t i = 0; i < unmatched_.size(); ++i) {
      if (unmatched_[i] && !HasEarlierRival(i)) Attempt(i, [&] { transfers_[i].InvitePieces((*ops_)[i]); });
    }
  }

  void Send(std::size_t i, Memory& memory) {
    const Op& op = (*ops_)[i];
    for (mpi::Backoff backoff; !memory.HasOperand(op, op.call->operand_bytes); backoff.Pause()) {
      AdvanceAll();
      if (op.buffered || !pieces::IsInvited(op, SendTag(op))) continue;
      transfers_[i].PostLabelOfPieces(op);
      for (; !transfers_[i].PostPiece(op, memory); backoff.Pause()) AdvanceAll();
      return;
    }
    if (op.buffered) return outbox::Send(op, memory, [this] { AdvanceAll(); });
    transfers_[i].PostSend(op, memory);
  }

  // While one receive waits the later ones go on, because its peer may first need them to take a message.
  void MatchReceives() {
    const std::vector<Op>& ops = *ops_;
    for (std::size_t first = 0; first < ops.size(); ++first) {
      Attempt(first, [&] {
        for (mpi::Backoff backoff(mpi::Wait::kInterruptible); unmatched_[first] && !TryMatch(first); backoff.Pause()) {
          watchdog::Enter(ops[first]);
          watchdog::Expect(ops[first].fields[kSource]);
          TryMatchFrom(first + 1);
        }
      });
    }
  }

  // A large message moves only once its receive is matched, and while both ends call MPI.
  void AdvanceAll() {
    TryMatchFrom(0);
    for (const Transfer& transfer : transfers_) transfer.Advance();
  }

  void TryMatchFrom(std::size_t first) {
    for (std::size_t i = first; i < unmatched_.size(); ++i) {
      if (unmatched_[i] && !HasEarlierRival(i)) TryMatch(i);
    }
  }

  bool TryMatch(std::size_t i) {
    bool settled = true;  // an error settles it too
    Attempt(i, [&] { settled = transfers_[i].TryReceive((*ops_)[i]); });
    unmatched_[i] = !settled;
    return settled;
  }

  // A message belongs to the first receive that accepts it.
  bool HasEarlierRival(std::size_t later) const {
    const std::vector<Op>& ops = *ops_;
    const Pattern pattern(ops[later]);
    for (std::size_t i = 0; i < later; ++i) {
      if (unmatched_[i] && ops[i].comm == ops[later].comm && Pattern(ops[i]).Overlaps(pattern)) return true;
    }
    return false;
  }

  const std::vector<Op>* ops_ = nullptr;
  std::vector<Transfer> transfers_;
  std::vector<char> unmatched_;
  std::exception_ptr first_error_;
};

// One for all calls, so that its vectors are allocated once.
Group& group = *new Group;

}  // namespace

void RunPointToPoint(const std::vector<Op>& ops, Memory& memory) { group.Run(ops, memory); }

}  // namespace tokenize_pass
