#include "monitor/debug.h"

#include <algorithm>
#include <functional>
#include <iomanip>

namespace tokenize_pass::debug {
namespace {

using mpi::library;

Claim MakeClaim(const Op& op, const std::string& text) {
  Claim claim{std::hash<std::string>{}(text), {}, {}};
  text.copy(claim.text, sizeof claim.text - 1);
  const std::string site = Text(op.fields[kSite]);
  const std::size_t room = sizeof claim.site - 1;
  site.copy(claim.site, room, site.size() > room ? site.size() - room : 0);
  return claim;
}

void CompareAlltoallvCounts(const Op& op) {
  const int size = op.comm->size, bytes = sizeof(std::int64_t);
  const std::int64_t* expected = op.call->counts() + size;
  std::vector<std::int64_t> coming(size);
  mpi::Alltoall(op.call->counts(), bytes, library.byte, coming.data(), bytes, library.byte, op.comm->handle);
  for (int rank = 0; rank < size; ++rank) {
    if (coming[rank] == expected[rank]) continue;
    throw OpError(op, Join("rank ", rank, " sends ", coming[rank], " bytes, but this rank expects ", expected[rank]));
  }
}

}  // namespace

void Log(const Op& op, double seconds) {
  const std::int64_t sent = std::max<std::int64_t>(op.call->operand_bytes, 0);
  const std::int64_t received = std::max<std::int64_t>(op.call->result_bytes, 0);
  Print(Join("tokenize_pass: rank ", world_rank, " ran ", Describe(op), ": ", sent, " bytes in, ", received,
             " bytes out, ", std::fixed, std::setprecision(1), seconds * 1e6, " us\n"));
}

Pool::Buffer Label(const Op& op) {
  const Claim claim = MakeClaim(op, Text(op.operand_text));
  Pool::Buffer message = HostPool().Take(sizeof claim + op.call->operand_bytes);
  std::memcpy(message.get(), &claim, sizeof claim);
  std::memcpy(message.get() + sizeof claim, op.in, op.call->operand_bytes);
  return message;
}

void Unlabel(const Op& op, const std::byte* message, int source) {
  Claim claim;
  std::memcpy(&claim, message, sizeof claim);
  if (claim.hash != MakeClaim(op, Text(op.result_text)).hash) {
    throw OpError(op, Join("rank ", source, " sent ", claim.text, ", at ", claim.site));
  }
  std::memcpy(op.out, message + sizeof claim, op.call->result_bytes);
}

Comparison::Comparison(const Op& op) : claims_(op.comm->size) {
  const std::string root = HasRoot(op.kind) ? Join(" with root ", op.root()) : "";
  claims_[op.comm->rank] = MakeClaim(op, Text(op.call->signature_text) + root);
  mpi::Iallgather(library.in_place, 0, library.byte, claims_.data(), sizeof(Claim), library.byte, op.comm->handle,
                  &request_);
}

void Comparison::Finish(const Op& op) {
  mpi::Await(request_);
  const Claim& own = claims_[op.comm->rank];
  for (int rank = 0; rank < op.comm->size; ++rank) {
    const Claim& other = claims_[rank];
    if (other.hash == own.hash) continue;
    throw OpError(op, Join("the ranks disagree: this one runs ", own.text, ", but rank ", rank, " runs ", other.text,
                           ", at ", other.site));
  }
  if (op.kind == Kind::kAlltoallv) CompareAlltoallvCounts(op);
}

}  // namespace tokenize_pass::debug
