"""A whole MPI program as plain data. It pickles, and what it prints can be pasted into a test.

Each rank has a state of `WIDTH` floats. In a step, it makes a payload from its state for every op, runs the ops, and
then mixes their results into the state. The ops of one step are therefore independent, and steps depend on each other.

No program can deadlock, however little MPI buffers: all ranks start the ops in one order, and the messages of an
exchange in the order of their senders.
"""

import dataclasses

WIDTH = 3
DIAGONAL = 32
LARGE = (24_000,)  # too much for MPI to buffer
COARSE = ("bfloat16", "float16")
INEXACT = ("float32", "complex64", "float64", *COARSE)
ROOTED = ("bcast", "reduce", "gather", "scatter", "gatherv", "scatterv")
REDUCING = ("allreduce", "reduce", "reduce_scatter", "scan", "exscan")
RUN_TIME_CONSTRUCTS = frozenset({"cond", "switch", "while_loop", "while_condition"})

# The groups of world ranks into which each communicator splits the world. An op runs in all its groups at once.
COMMUNICATORS = {
    "default": lambda ranks: [ranks],
    "reversed": lambda ranks: [ranks[::-1]],
    "parity": lambda ranks: [ranks[::2], ranks[1::2]],
    "rest": lambda ranks: [ranks[:1], ranks[1:]],
}


def groups(comm, size):
    return COMMUNICATORS[comm](list(range(size)))


def group_of(comm, size, rank):
    return next(group for group in groups(comm, size) if rank in group)


def _without_defaults(self):
    values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
    shown = (f"{field.name}={value!r}" for field, value in values if value != field.default)
    return f"{type(self).__name__}({', '.join(shown)})"


def record(cls):
    cls.__repr__ = _without_defaults
    return dataclasses.dataclass(cls, frozen=True, repr=False)


@record
class Op:
    """What all ranks agree on. `kind` is a collective's name, "exchange", "marked" for a replicated allreduce, or
    "solve" for the u of `DIAGONAL * u + allreduce(u) = x`.
    """

    kind: str
    leaves: tuple = (((2,), "float32"),)  # the shape and dtype of each leaf, without any axis of ranks or rows
    comm: str = "default"
    passive: bool = False
    resend: bool = False  # it stands in a checkpoint of its own, which sends it again
    named: bool = False  # it is written as one of JAX's collectives
    reduction: str = "SUM"
    root: int = 0  # modulo the size of the group
    counts: tuple = ()  # the rows of each world rank in a `v` form
    shift: int = 1  # in an exchange, each member of a group sends this many places on,
    tags: tuple = ()  # with the tag of its world rank, or not at all if that is None

    def dest(self, group, rank):
        return None if self.tags[rank] is None else group[(group.index(rank) + self.shift) % len(group)]

    def source(self, group, rank):
        return next((peer for peer in group if self.dest(group, peer) == rank), None)

    def rows_between(self, sender, receiver):
        return (self.counts[sender] + 2 * self.counts[receiver] + sender) % 3

    def rows(self, group, rank):
        """The leading axes of what `rank` passes."""
        if self.kind in ("scatter", "reduce_scatter", "alltoall"):
            return (len(group),)
        if self.kind in ("gatherv", "allgatherv"):
            return (self.counts[rank],)
        if self.kind == "scatterv":
            return (sum(self.counts[peer] for peer in group),)
        if self.kind == "alltoallv":
            return (sum(self.rows_between(rank, peer) for peer in group),)
        return ()


@record
class Role:
    """How one rank takes part in one op."""

    constant: bool = False  # its payload does not depend on its state
    ignores: bool = False  # it drops the result
    traced: bool = False  # its peers, tags and root are run-time values
    form: str = "sendrecv"  # of an exchange; or "split" into send and recv, or "nonblocking"
    wildcard: str = ""  # "source" or "tag"
    buffered: bool = False
    delay: int = 0  # how many later ops of the step it starts before it waits


@record
class Wrap:
    """A construct around steps, which are given by their index, and further constructs."""

    kind: str
    body: tuple
    rounds: int = 1


@record
class Code:
    """How one rank writes the program."""

    body: tuple
    roles: tuple = ()  # by the number of the op; missing ones are plain
    constant_input: bool = False
    constant_output: bool = False
    returns_nothing: bool = False  # its constant output is made outside `auto_order`
    around: str = "python"  # the construct between the transformation and `auto_order`
    outer: str = "jit"  # what stands around the transformed function: "jit", "auto_order" or "nothing"
    undecorated: bool = False  # only that outer auto_order orders it
    passes: str = ""
    callbacks: bool = False  # an io_callback comes before each step

    def role(self, number):
        return self.roles[number] if number < len(self.roles) else Role()


def constructs_in(body):
    return {kind for item in body if isinstance(item, Wrap) for kind in (item.kind, *constructs_in(item.body))}


@record
class Program:
    law: str
    steps: tuple  # each a tuple of ops
    codes: tuple  # by world rank
    linear: bool = False
    spmd: bool = False
    x64: bool = False
    logs: bool = False  # all ranks also compute a metric with an infinite slope, and nothing uses it

    @property
    def size(self):
        return len(self.codes)

    @property
    def ops(self):
        return [op for step in self.steps for op in step]

    @property
    def is_static(self):
        """Whether it is known before it runs who sends what to whom."""
        return not any(
            {code.around, *constructs_in(code.body)} & RUN_TIME_CONSTRUCTS
            or any(role.traced or role.wildcard for role in code.roles)
            for code in self.codes
        )

    def numbered(self, step):
        """The ops of a step, each with its position in `ops`."""
        return list(enumerate(self.steps[step], sum(map(len, self.steps[:step]))))


def unrolled(body):
    """The steps in the order in which they run, which is the same on all ranks."""
    return [step for item in body for step in (unrolled(item.body) * item.rounds if isinstance(item, Wrap) else [item])]
