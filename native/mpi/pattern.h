// Which messages a point-to-point op sends and accepts.
#pragma once

#include "base/op.h"
#include "base/tags.h"

namespace tokenize_pass {

// The messages that a receive accepts. Tags are those on the wire.
struct Pattern {
  explicit Pattern(const Op& op) : source(op.fields[kSource]) {
    const bool any_tag = op.fields[kRecvtag] == mpi::library.any_tag;
    first_tag = TagBase(op.derivative) + (any_tag ? 0 : op.fields[kRecvtag]);
    last_tag = any_tag ? first_tag + MaxUserTag() : first_tag;
  }

  int mpi_tag() const { return first_tag == last_tag ? first_tag : mpi::library.any_tag; }

  bool Accepts(const mpi::Status& status) const {
    return (source == mpi::library.any_source || source == status.source()) && first_tag <= status.tag() &&
           status.tag() <= last_tag;
  }

  bool Overlaps(const Pattern& other) const {
    return (source == mpi::library.any_source || other.source == mpi::library.any_source || source == other.source) &&
           first_tag <= other.last_tag && other.first_tag <= last_tag;
  }

  int source, first_tag, last_tag;
};

inline int SendTag(const Op& op) { return TagBase(op.derivative) + op.fields[kSendtag]; }

inline bool HasSource(const Op& op) { return Receives(op.kind) && op.fields[kSource] != mpi::library.proc_null; }

}  // namespace tokenize_pass
