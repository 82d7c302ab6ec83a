"""The nonblocking ops. They work inside `auto_order`, and a request ends in the function body that starts it.

Data is copied to a buffer of the native layer at the start, or from one at the end, because XLA may move or reuse
its own arrays in between. The transpose of a wait is a start, and that of a start is a wait.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from mpi4py import MPI

from tokenize_pass.backend.resolve import resolve
from tokenize_pass.ir.call import Call, Phase
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals import effect, source_lines
from tokenize_pass.ops import bind, validation
from tokenize_pass.ops.bind import Status, anchors_of, block_of, describe
from tokenize_pass.ops.blocking import Comm, Index
from tokenize_pass.primitives import packing
from tokenize_pass.primitives.communication import Results, communicate, outside_auto_order
from tokenize_pass.primitives.packing import Layout
from tokenize_pass.runtime.eager import open_requests


@dataclasses.dataclass(eq=False)
class Request:
    """Communication that has started. Pass it to `wait`, once."""

    _call: Call
    _envelope: Any
    _layout: Layout | None  # of the result
    _starts: list[tuple[Call, Results]] = dataclasses.field(default_factory=list)
    _waited: bool = False

    def __repr__(self) -> str:
        return f"<request of {self._call.name} at {self._call.site}>"

    def _post(self, call: Call, message: Any = None, anchors: Sequence[Any] = ()) -> None:
        self._starts.append((call, communicate(call, anchors, message, self._envelope)))


def _start(kind: Kind, comm: Comm, addresses: dict[str, Any], layout: Layout | None, **details: Any) -> Request:
    call, envelope = describe(kind, resolve(comm), addresses, phase=Phase.START, needs_chain=True, **details)
    if call.resend:
        raise NotImplementedError(
            f"{call.name} at {call.site} is under tp.resend(), but a request cannot be made again. Use {kind.value}."
        )
    if not effect.is_outermost():
        return Request(call, envelope, layout)
    if (unfinished := open_requests.get()) is None:
        raise outside_auto_order(call)
    unfinished.add(request := Request(call.replace(needs_chain=False), envelope, layout))
    return request


def isend(x: Any, dest: Index, *, tag: Index = 0, comm: Comm = None) -> Request:
    """Starts a `send`. The peer may use `recv` or `irecv`."""
    request = _start(Kind.SEND, comm, {"dest": dest, "sendtag": tag}, None)
    layout = packing.layout_of(x, "x")
    for message, leaves in zip(packing.pack(x, layout), packing.message_leaves(layout), strict=True):
        request._post(request._call.replace(operand=block_of(message), operand_leaves=leaves), message)
    return request


def irecv(like: Any, source: Index, *, tag: Index = 0, comm: Comm = None) -> Request:
    """Starts a `recv`. With a wildcard it cannot be differentiated."""
    validation.warn_of_missing_template(like, source)
    layout = packing.layout_of(like, "like")
    request = _start(Kind.RECV, comm, {"source": source, "recvtag": tag}, layout)
    blocks = packing.message_blocks(layout)
    if len(blocks) > 1 and request._call.may_have_wildcard:
        raise ValueError("irecv with a wildcard or a traced source or tag takes one dtype, so that it is one message")
    for block, leaves in zip(blocks, packing.message_leaves(layout), strict=True):
        request._post(request._call.replace(result=block, result_leaves=leaves, status=True), None, anchors_of(like))
    return request


def iallreduce(x: Any, op: MPI.Op = MPI.SUM, *, comm: Comm = None) -> Request:
    """Starts an `allreduce`. All ranks must use `iallreduce` for it, and only SUM can be differentiated."""
    layout = packing.layout_of(x, "x")
    request = _start(Kind.ALLREDUCE, comm, {}, layout, **validation.checked_reduction(op))
    validation.check_operand(request._call, layout, ())
    if not layout.leaves and request._call.comm.private:  # as in a blocking collective
        nothing = np.zeros(0, np.uint8)
        request._post(request._call.replace(operand=block_of(nothing), result=block_of(nothing)), nothing)
    for message, leaves in zip(packing.pack(x, layout), packing.message_leaves(layout), strict=True):
        block = block_of(message)
        call = request._call.replace(operand=block, result=block, operand_leaves=leaves, result_leaves=leaves)
        request._post(*bind.for_reduction(call, message))
    return request


def _finish(request: Any, return_status: bool) -> Any:
    if not isinstance(request, Request):
        raise TypeError(f"wait needs what isend, irecv or iallreduce returned, not {request!r}")
    if request._waited:
        raise ValueError(f"{request._call.name} at {request._call.site} has already been waited for")
    if return_status and (request._call.kind is not Kind.RECV or not request._starts):
        raise ValueError(f"return_status=True needs an irecv of at least one array, not {request!r}")
    request._waited = True
    (open_requests.get() or set()).discard(request)
    site = source_lines.calling_site()
    results = [
        communicate(call.replace(phase=Phase.WAIT, site=site), [start.token], start.data, request._envelope)
        for call, start in request._starts
    ]
    layout = request._layout
    tree = None if layout is None else packing.unpack([result.data for result in results if layout.leaves], layout)
    return (tree, Status(*results[0].status)) if return_status else tree


def wait(request: Any, *, return_status: bool = False) -> Any:
    """Ends a request, and returns what the blocking op would. A pytree of requests gives a pytree of results."""
    return jax.tree.map(lambda one: _finish(one, return_status), request)
