"""The measurements. A row yields its cases, each as a name and the samples of every contender."""

import ctypes
import functools
import gc
import re
import statistics
from functools import partial
from pathlib import Path

import jax
import numpy as np
import programs
from goals import LOOP_SIZES, OURS
from libraries import (
    PEER,
    WORLD,
    Gloo,
    JitAlone,
    Library,
    Mpi4jax,
    NestedJit,
    Nonblocking,
    NoPeer,
    Pieces,
    TokenizePass,
    c_call,
)
from timing import Contender, check, checked, expected, inputs, interleaved, seconds, unchecked
from whole_programs import applications, resend, tables, view

# A sum over two ranks doubles its input. From this scale, 999 steps stay within float64's normal range.
SCALE = 2.0**-500
MOST_STEPS = 999


def rivals():
    return [Mpi4jax(), Pieces(), Gloo()]


def in_c(name, function, stacked, wanted, *numbers, units=1):
    run = c_call(function, np.stack([leaf[WORLD.rank] for leaf in jax.tree.leaves(stacked)]), *numbers)
    check(name, run(), wanted)
    return Contender(name, run, units)


def looped(libraries, program, stacked, steps):
    """Contenders that run `program(library, steps)`. Those that are far slower take fewer steps."""
    contenders, wanted = [], {}
    for library in libraries:
        count = steps // 16 | 1 if isinstance(library, Gloo | Pieces) else steps
        sized = partial(program, steps=count)
        if count not in wanted:
            wanted[count] = expected(sized, stacked)
        contenders.append(checked(library, sized, stacked, wanted[count], units=count))
    return contenders, wanted[steps]


def call(effort):
    x, program = inputs(1, scale=SCALE), partial(programs.once, op="allreduce")
    wanted = expected(program, x)
    contenders = [checked(library, program, x, wanted) for library in [TokenizePass(), *rivals()]]
    contenders += [unchecked(library, program, x) for library in (NoPeer(), JitAlone())]
    yield "call", interleaved([*contenders, in_c("C", "allreduce_two_buffers", x, wanted, 1)], effort)


def eager(effort):
    x, program = inputs(1), partial(programs.once, op="allreduce")
    wanted, libraries = expected(program, x), [TokenizePass(), Mpi4jax(), Pieces()]
    yield "eager", interleaved([checked(library, program, x, wanted, eager=True) for library in libraries], effort)


def _loops(op, libraries, c_functions, effort):
    for label, size in LOOP_SIZES.items():
        x = inputs(8 if effort.tiny else size // 8, scale=SCALE)
        steps = 3 if effort.tiny else min(max(2**27 // size, 65), MOST_STEPS) | 1  # odd, so that a swap shows
        contenders, wanted = looped(libraries, partial(programs.loop, op=op), x, steps)
        contenders += [in_c(name, function, x, wanted, steps, units=steps) for name, function in c_functions.items()]
        if size == 8:
            contenders.append(unchecked(NoPeer(), partial(programs.loop, op=op, steps=steps), x, units=steps))
        yield label, interleaved(contenders, effort)


def allreduce(effort):
    libraries = [TokenizePass(), TokenizePass(without="in_place"), *rivals()]
    c_functions = {"C": "allreduce_two_buffers", "C, in place": "allreduce_in_place"}
    for label, samples in _loops("allreduce", libraries, c_functions, effort):
        yield f"allreduce {label}", samples


def sendrecv(effort):
    c_functions = {"C": "sendrecv_two_buffers", "C, with a copy": "sendrecv_and_copy"}
    for label, samples in _loops("swap", [TokenizePass(), *rivals()], c_functions, effort):
        yield f"sendrecv {label}", samples


def _small_leaves(effort):
    return [inputs(16, seed=seed, scale=SCALE) for seed in range(64)], 3 if effort.tiny else 255


def pytree(effort):
    leaves, steps = _small_leaves(effort)
    contenders, wanted = looped([TokenizePass(), *rivals()], partial(programs.loop, op="allreduce"), leaves, steps)
    contenders += looped([Mpi4jax("packed by hand")], programs.packed_by_hand, leaves, steps)[0]
    contenders.append(in_c("C", "allreduce_in_place", leaves, wanted, steps, units=steps))
    yield "pytree", interleaved(contenders, effort)


def fusion(effort):
    libraries = [TokenizePass(spmd=True), TokenizePass(spmd=True, without="fuse"), Mpi4jax()]
    yield "fusion", interleaved(looped(libraries, programs.leaf_by_leaf, *_small_leaves(effort))[0], effort)


def halo(effort):
    side, steps = (32, 3) if effort.tiny else (256, 255)
    fields = [inputs(side, side, seed=seed) for seed in range(3)]
    ours = [TokenizePass(), TokenizePass(without="group")]
    contenders, wanted = looped([*ours, *rivals()], programs.halo, fields, steps)
    contenders.append(in_c("C", "halo", fields, wanted, steps, len(fields), side, units=steps))
    yield "halo", interleaved(contenders, effort)
    backward, steps = partial(programs.gradient, of=programs.halo), steps // 4 | 1
    contenders, _ = looped([*ours, Mpi4jax(), Gloo()], backward, fields, steps)
    contenders += [
        unchecked(one, partial(backward, steps=steps), fields, units=steps) for one in (NoPeer(), JitAlone())
    ]
    yield "halo gradient", interleaved(contenders, effort)


def edges(effort):
    arrays, steps = [inputs(254, seed=seed) for seed in range(12)], 3 if effort.tiny else 255
    libraries = [TokenizePass(), TokenizePass(without="group"), Mpi4jax()]
    yield "edges", interleaved(looped(libraries, programs.edges_alone, arrays, steps)[0], effort)
    backward = partial(programs.gradient, of=programs.edges_alone)
    yield "edges gradient", interleaved(looped(libraries, backward, arrays, steps)[0], effort)


def cg(effort):
    side = 4 if effort.tiny else 32
    b = inputs(side, side)
    wanted = expected(programs.conjugate_gradients, b)
    contenders = [checked(library, programs.conjugate_gradients, b, wanted) for library in [TokenizePass(), *rivals()]]
    contenders.append(in_c("C", "conjugate_gradients", b, wanted, side, programs.CG_THRESHOLD))
    yield "cg", interleaved(contenders, effort)


def lowering(effort):
    """Nothing this long is compiled, so the check runs a short chain."""
    x, ops = inputs(8), 20 if effort.tiny else 2000
    ours, theirs, short = TokenizePass(), Mpi4jax(), partial(programs.chain_gradient, ops=10)
    for library in (ours, theirs):
        checked(library, short, x, expected(short, x))

    def lower(library, ops, **options):
        library.compile(programs.chain_gradient(library, ops, **options)).lower(x[WORLD.rank])

    contenders = [
        Contender(ours.name, partial(lower, ours, ops), ops),
        Contender("no communication", partial(lower, NestedJit(), ops, communicates=False), ops),
        Contender("no communication, one jit", partial(lower, Library(), ops, communicates=False), ops),
    ]
    samples = interleaved(contenders, effort._replace(rounds=min(effort.rounds, 3), sample_seconds=0))
    samples[theirs.name] = [seconds(partial(lower, theirs, ops)) / ops]
    samples[f"{ours.name}, ten times as long"] = [seconds(partial(lower, ours, 10 * ops)) / (10 * ops)]
    jax.clear_caches()
    yield "lowering", samples


def compiling(effort):
    """From tracing to the compiled program."""
    many = 20 if effort.tiny else 1000
    x = inputs(16)[WORLD.rank]

    def contender(name, make_program, argument):
        return Contender(name, lambda: jax.jit(TokenizePass().compile(make_program())).lower(argument).compile())

    def chain(length):
        return lambda: lambda x: functools.reduce(lambda x, _: TokenizePass().allreduce(x) / 2, range(length), x)

    allreduce, once = TokenizePass().allreduce, effort._replace(rounds=min(effort.rounds, 3), sample_seconds=0)
    whole = contender(OURS, lambda: lambda leaves: allreduce(leaves), [x] * many)  # noqa: PLW0108
    apart = contender("leaf by leaf", lambda: lambda leaves: list(map(allreduce, leaves)), [x] * many)
    yield "compiling leaves", interleaved([whole, apart], once)
    chains = [contender(OURS, chain(2 * many), x), contender("a tenth as long", chain(many // 5), x)]
    yield "compiling a chain", interleaved(chains, once)
    jax.clear_caches()


def overlap(effort):
    """Sizes the grid so that a step's local work takes as long as its exchange. delayed_link.sh runs it."""
    width, steps = 256, 3 if effort.tiny else 51
    libraries = [TokenizePass(), TokenizePass(adding="overlap"), Nonblocking("nonblocking")]

    def alone(name, program, stacked):
        return looped([TokenizePass(name)], program, stacked, steps)[0][0]

    def typical(contender):
        return statistics.median(seconds(contender.run) for _ in range(effort.rounds))

    def local_work(rows):
        return alone("local work alone", partial(programs.stencil, communicates=False), inputs(rows, width))

    exchange, rows = alone("exchange alone", partial(programs.loop, op="swap"), inputs(2, width)), 64
    for _ in range(0 if effort.tiny else 2):
        rows = max(4, round(rows * typical(exchange) / typical(local_work(rows))))
    contenders, _ = looped(libraries, programs.stencil, inputs(rows, width), steps)
    yield "overlap", interleaved([*contenders, exchange, local_work(rows)], effort)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_over_payload(run, size):
    """The peak of resident memory, as a multiple of input plus output, on the rank where it is higher."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # reusing freed memory would not raise the peak
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _status_bytes("VmRSS")
    result = np.asarray(run())
    return result, max(WORLD.allgather((_status_bytes("VmHWM") - before + size) / (2 * size)))


def memory(effort):
    """Each call is the first of its size, so that no buffer which an earlier one left in a pool can hide."""
    count = 2**17 if effort.tiny else 2**25
    x = jax.device_put(np.full(count, WORLD.rank + 1.0))
    for name, op, wanted in [("allreduce", "allreduce", 3.0), ("sendrecv", "swap", PEER + 1.0)]:
        samples = {}
        for library in (TokenizePass(), Mpi4jax(), Pieces()):
            function = library.compile(lambda x, send=getattr(library, op): send(x))  # noqa: B008
            jax.block_until_ready(function(x[:1]))
            result, peak = _peak_over_payload(partial(function, x), x.nbytes)
            check(library.name, np.array([result.min(), result.max()]), np.full(2, wanted))
            samples["mpi4py" if isinstance(library, Pieces) else library.name] = [peak]
            del result
        yield f"memory {name}", samples


ROWS = {
    row.__name__: row
    for row in (
        *(call, eager, allreduce, sendrecv, pytree, fusion, halo, edges, cg, view, applications),
        *(memory, resend, tables, lowering, compiling, overlap),
    )
}
