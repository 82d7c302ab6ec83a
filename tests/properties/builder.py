"""Turns a program into the function that one rank runs."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from mpi4py import MPI

import tokenize_pass as tp
from properties import arithmetic, order
from properties.constructs import CONSTRUCTS
from properties.program import COMMUNICATORS, DIAGONAL, REDUCING, ROOTED, Wrap, group_of

NAMED = {
    "allreduce": lax.psum,
    "allgather": lax.all_gather,
    "reduce_scatter": lax.psum_scatter,
    "alltoall": functools.partial(lax.all_to_all, split_axis=0, concat_axis=0),
}


def make_communicators():
    """By their names in a program. All ranks call this."""
    world, comms = MPI.COMM_WORLD, {"default": None}
    for name in list(COMMUNICATORS)[1:]:
        group = group_of(name, world.size, world.rank)
        comms[name] = world.Split(group[0], group.index(world.rank))
        comms[name].Set_name(name)
    # The others stay as a user makes them, so that both sorts are drawn.
    comms["reversed"] = tp.private(comms["reversed"])
    comms["reversed"].Set_name("reversed")
    return comms


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


class Part:
    """One rank's part in one op. `start` gives a function that gives the op's result."""

    def __init__(self, program, rank, number, comms, one):
        self.op, self.role = program.ops[number], program.codes[rank].role(number)
        self.rank, self.comm, self.one = rank, comms[self.op.comm], one
        self.spmd = program.spmd
        self.group = group_of(self.op.comm, program.size, rank)
        # Logs and errors name the caller's file, and so tell the ops apart.
        self.call = types.FunctionType(_call.__code__.replace(co_filename=f"op{number}"), {})

    def run(self, name, *args, **kwargs):
        function = functools.partial(self.call, getattr(tp, name), *args, **kwargs, comm=self.comm)
        if self.op.named:
            over_axis = functools.partial(self.call, NAMED[name], axis_name="i")
            function = functools.partial(tp.auto_order(over_axis, axes={"i": self.comm}, spmd=self.spmd), args[0])
        for context, chosen in (
            (tp.passive, self.op.passive),
            (tp.resend, self.op.resend),
            (tp.buffered, self.role.buffered),
        ):
            function = context()(function) if chosen else function
        return function()

    def address(self, value):
        return value * self.one if self.role.traced else value

    def peer(self, rank):
        return self.address(MPI.PROC_NULL if rank is None else self.group.index(rank))

    def start(self, x):
        if not self.op.resend:
            return self.begin(x)
        result = jax.checkpoint(lambda x: self.begin(x)())(x)
        return lambda: result

    def begin(self, x):
        if self.op.kind == "exchange":
            return self.exchange(x)
        if self.op.kind == "iallreduce":
            return functools.partial(self.call, tp.wait, self.run("iallreduce", x))
        result = self.collective(x)
        return lambda: result

    def collective(self, x):
        op, arguments = self.op, []
        if op.kind == "barrier":
            self.run("barrier")
            return []
        if op.kind == "solve":
            return self.solve(x)
        if op.kind == "marked":
            return self.run("replicate", self.run("allreduce", x, replicated=True))
        if op.kind == "alltoallv":
            arguments.append([op.rows_between(self.rank, peer) for peer in self.group])
            arguments.append([op.rows_between(peer, self.rank) for peer in self.group])
        elif op.counts:
            arguments.append([op.counts[peer] for peer in self.group])
        if op.kind in REDUCING:
            arguments.append(getattr(MPI, op.reduction))
        if op.kind in ROOTED:
            arguments.append(self.address(op.root % len(self.group)))
        return self.run(op.kind, x, *arguments)

    def solve(self, x):
        def matvec(u):
            return [DIAGONAL * leaf + total for leaf, total in zip(u, self.run("allreduce", u), strict=True)]

        def jacobi(apply, b):
            def sweep(_, u):
                return jax.tree.map(lambda u, b, au: u + (b - au) / DIAGONAL, u, b, apply(u))

            return jax.lax.fori_loop(0, self.address(6), sweep, jax.tree.map(jnp.zeros_like, b))

        return jax.lax.custom_linear_solve(matvec, [jnp.asarray(leaf) for leaf in x], jacobi, symmetric=True)

    def exchange(self, x):
        op, role = self.op, self.role
        sender, receiver = op.source(self.group, self.rank), op.dest(self.group, self.rank)
        source, dest = self.peer(sender), self.peer(receiver)
        sendtag = self.address(op.tags[self.rank] or 0)
        recvtag = self.address(0 if sender is None else op.tags[sender])
        if sender is not None and role.wildcard == "source":
            source = self.address(MPI.ANY_SOURCE)
        if role.wildcard == "tag":
            recvtag = self.address(MPI.ANY_TAG)
        like = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in x]

        if role.form == "nonblocking":
            requests = [self.run("isend", x, dest, tag=sendtag), self.run("irecv", like, source, tag=recvtag)]
            waits = (0, 1) if role.delay % 2 else (1, 0)
            return lambda: {index: self.call(tp.wait, requests[index]) for index in waits}[1]
        if role.form == "sendrecv" or sender == self.rank:
            result = self.run("sendrecv", x, like, source, dest, sendtag=sendtag, recvtag=recvtag)
            return lambda: result
        result = [np.zeros(leaf.shape, leaf.dtype) for leaf in like]
        for turn in self.group:
            if turn == self.rank and receiver is not None:
                self.run("send", x, dest, tag=sendtag)
            if turn == sender:
                result = self.run("recv", like, source, tag=recvtag)
        return lambda: result


def build(program, rank, comms):
    """The function of this rank's input and of `one`, which must be 1."""
    code = program.codes[rank]

    def payload(number, part, state):
        rows = part.op.rows(part.group, rank)
        leaves = zip(arithmetic.payload(program, rank, number, rows, state), part.op.leaves, strict=True)
        return [leaf.reshape((*rows, *shape)) for leaf, (shape, _) in leaves]

    def run_step(step, state, one):
        results, pending = {}, []
        if code.callbacks:
            io_callback(
                functools.partial(order.note_step, step), None, ordered=bool(step % 2) and "vmap" not in program.law
            )

        def finish(until):
            pending.sort(key=lambda entry: entry[0])
            while pending and pending[0][0] <= until:
                _, number, result = pending.pop(0)
                results[number] = result()

        parts = {number: Part(program, rank, number, comms, one) for number, _ in program.numbered(step)}
        # All payloads come first, which leaves the optimising passes a run of ops to work on.
        payloads = {number: payload(number, part, state) for number, part in parts.items()}
        for number, part in parts.items():
            result = part.start(payloads[number])
            pending.append((number + part.role.delay, number, result))
            finish(number)
        finish(np.inf)
        return arithmetic.absorb(program, rank, state, dict(sorted(results.items())))

    def function_of(item):
        if not isinstance(item, Wrap):
            return functools.partial(run_step, item)
        return CONSTRUCTS[item.kind](sequence(item.body), item.rounds, program.spmd)

    def sequence(body):
        functions = [function_of(item) for item in body]
        return lambda state, one: functools.reduce(lambda state, f: f(state, one), functions, state)

    def constant():
        return jnp.asarray(arithmetic.constant_state(program, rank))

    def plain(x, one):
        y = sequence(code.body)(constant() if code.constant_input else x, one)
        metric = tp.allreduce(jnp.linalg.norm(y - jax.lax.stop_gradient(y)), replicated=True) if program.logs else None
        if code.constant_output:
            y = None if code.returns_nothing else constant()
        return y, metric

    ordered = plain if code.undecorated else tp.auto_order(plain, spmd=program.spmd)

    def whole(x, one):
        y, _ = ordered(x, one)
        return constant() if y is None else y

    return CONSTRUCTS[code.around](whole, 1, program.spmd)
