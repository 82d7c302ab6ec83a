"""Says for each primitive which axes of its operands and results are one dimension, as the letters of an einsum do.

Only an axis that a rule names may be split. A primitive without a rule names none, so it is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenize_pass.jax_internals.jaxprs import Equation, is_from_equinox

Place = tuple[Any, int]  # an operand or a result, and one of its axes


class Same(NamedTuple):
    """One place alone is an axis that the primitive creates."""

    places: Sequence[Place]


class Reduced(NamedTuple):
    """As `Same`, and all ranks' elements along it enter each result."""

    places: Sequence[Place]


class Within(NamedTuple):
    part: Place
    whole: Place
    start: int


class Reshaped(NamedTuple):
    """Two runs of axes that hold the same elements."""

    before: Sequence[Place]
    after: Sequence[Place]


Relation = Same | Reduced | Within | Reshaped
Relations = Iterator[Relation]
Rule = Callable[[Equation], Iterable[Relation]]


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def size_of(place: Place) -> int:
    return shape_of(place[0])[place[1]]


def _axes(atom: Any, without: Iterable[int] = ()) -> list[Place]:
    gone = set(without)
    return [(atom, axis) for axis in range(len(shape_of(atom))) if axis not in gone]


def _paired(*lists: Iterable[Place]) -> Relations:
    """Where an axis has shrunk, or is broadcast from a length of 1, it is not the same."""
    for places in zip(*lists, strict=False):
        longest = max(map(size_of, places))
        same = [place for place in places if size_of(place) == longest]
        if len(same) > 1:
            yield Same(same)


def _alike(eqn: Equation, without: Iterable[int] = ()) -> Relations:
    gone = tuple(without)
    return _paired(*(_axes(atom, gone) for atom in (*eqn.invars, *eqn.outvars) if shape_of(atom)))


def _each_to_its_own(eqn: Equation) -> Relations:
    for operand, result in zip(eqn.invars, eqn.outvars, strict=True):
        yield from _paired(_axes(operand), _axes(result))


def _created(eqn: Equation) -> Relations:
    return (Same([place]) for result in eqn.outvars for place in _axes(result))


def _broadcast(eqn: Equation) -> Relations:
    (result,) = eqn.outvars
    yield from _paired(_axes(eqn.invars[0]), [(result, axis) for axis in eqn.params["broadcast_dimensions"]])
    yield from _created(eqn)


def _reduction(eqn: Equation) -> Relations:
    (operand,), gone = eqn.invars, eqn.params["axes"]
    yield from _paired(_axes(operand, gone), _axes(eqn.outvars[0]))
    yield from (Reduced([(operand, axis)]) for axis in gone)


def _dot(eqn: Equation) -> Relations:
    (left, right), (contracted, batch) = eqn.invars, eqn.params["dimension_numbers"]
    yield from (Reduced([(left, one), (right, other)]) for one, other in zip(*contracted, strict=True))
    kept = [[(left, one), (right, other)] for one, other in zip(*batch, strict=True)]
    for side, operand in enumerate(eqn.invars):
        kept += [[place] for place in _axes(operand, (*contracted[side], *batch[side]))]
    yield from (Same([*places, (eqn.outvars[0], axis)]) for axis, places in enumerate(kept))


def _slice(eqn: Equation) -> Relations:
    (operand,), (result,) = eqn.invars, eqn.outvars
    strides = eqn.params["strides"] or itertools.repeat(1)
    for axis, (start, stride) in enumerate(zip(eqn.params["start_indices"], strides, strict=False)):
        if stride == 1:
            yield Within((result, axis), (operand, axis), start)


def _pad(eqn: Equation) -> Relations:
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if min(low, high) >= 0 and not interior:
            yield Within((eqn.invars[0], axis), (eqn.outvars[0], axis), low)


def _side_by_side(eqn: Equation, parts: Sequence[Any], whole: Any, axis: int) -> Relations:
    yield from _alike(eqn, [axis])
    starts = itertools.accumulate((shape_of(part)[axis] for part in parts), initial=0)
    yield from (Within((part, axis), (whole, axis), start) for part, start in zip(parts, starts, strict=False))


def _stacked(parts: Sequence[Any], whole: Any, axis: int) -> Relations:
    return _paired(*map(_axes, parts), _axes(whole, [axis]))


def _reshape(eqn: Equation) -> Relations:
    operand, result = eqn.invars[0], eqn.outvars[0]
    order = eqn.params["dimensions"] or range(len(shape_of(operand)))
    sides = [(operand, axis) for axis in order], _axes(result)
    before, after = ([place for place in side if size_of(place) > 1] for side in sides)
    while before and 0 not in shape_of(operand):
        one, other = [before.pop(0)], [after.pop(0)]
        left, right = size_of(one[0]), size_of(other[0])
        while left != right:
            if left < right:
                one.append(before.pop(0))
                left *= size_of(one[-1])
            else:
                other.append(after.pop(0))
                right *= size_of(other[-1])
        yield Same([*one, *other]) if len(one) == len(other) == 1 else Reshaped(one, other)


def _update_slice(eqn: Equation) -> Relations:
    for places in zip(_axes(eqn.invars[0]), _axes(eqn.invars[1]), _axes(eqn.outvars[0]), strict=True):
        if size_of(places[0]) == size_of(places[1]):
            yield Same(places)


def _gather(eqn: Equation) -> Relations:
    (operand, indices), (result,), numbers = eqn.invars, eqn.outvars, eqn.params["dimension_numbers"]
    sliced = _axes(operand, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    yield from _paired(sliced, [(result, axis) for axis in numbers.offset_dims])
    yield from _paired(_axes(indices)[:-1], _axes(result, numbers.offset_dims))
    for one, other in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        yield Same([(operand, one), (indices, other)])


def _scatter(eqn: Equation) -> Relations:
    (operand, indices, updates), (result,), numbers = eqn.invars, eqn.outvars, eqn.params["dimension_numbers"]
    windows = _axes(operand, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for (_, axis), window in zip(windows, numbers.update_window_dims, strict=True):
        if shape_of(operand)[axis] == shape_of(updates)[window]:
            yield Same([(operand, axis), (result, axis), (updates, window)])
    batches = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for index, update in zip(_axes(indices)[:-1], _axes(updates, numbers.update_window_dims), strict=True):
        if (axis := batches.get(index[1], -1)) >= 0:
            yield Same([index, update, (operand, axis), (result, axis)])
        elif eqn.primitive.name in ("scatter-add", "scatter-max", "scatter-min"):
            yield Reduced([index, update])


def _leading(core: int) -> Rule:
    """All but the last `core` axes of the first operand are a batch."""
    return lambda eqn: _paired(
        *(_axes(atom)[: len(shape_of(eqn.invars[0])) - core] for atom in (*eqn.invars, *eqn.outvars))
    )


def _triangular_solve(eqn: Equation) -> Relations:
    """Each right-hand side is solved by itself."""
    yield from _leading(2)(eqn)
    free = len(shape_of(eqn.invars[1])) - (1 if eqn.params["left_side"] else 2)
    yield Same([(eqn.invars[1], free), (eqn.outvars[0], free)])


def _convolution(eqn: Equation) -> Relations:
    numbers = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield Same([(eqn.invars[0], numbers.lhs_spec[0]), (eqn.outvars[0], numbers.out_spec[0])])
    if eqn.params["batch_group_count"] == eqn.params["feature_group_count"] == 1:
        yield Reduced([(eqn.invars[0], numbers.lhs_spec[1]), (eqn.invars[1], numbers.rhs_spec[1])])


def _windows(eqn: Equation) -> Relations:
    windows = zip(eqn.params["window_dimensions"], eqn.params["padding"], strict=True)
    return _alike(eqn, [axis for axis, (width, padding) in enumerate(windows) if width > 1 or any(padding)])


def only_raises(eqn: Equation) -> bool:
    """Whether it is the callback of Equinox's `error_if`, whose result has the shape of the value that it guards."""
    return is_from_equinox(getattr(eqn.params.get("callback"), "callback_func", None))


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt
    lt_to max min mul name ne neg nextafter not or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh xor zeta random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap threefry2x32 tile acospi asinpi atan2pi atanpi cospi sinpi tanpi exp2m1 log2p1 fma
    fmuladd mulhi one_minus_square polynomial random_clone stage zeros_like
"""
_REDUCTIONS = "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin"
MATRIX_FUNCTIONS = ("cholesky", "eig", "eigh", "lu", "qr", "geqrf", "geqp3", "svd", "triangular_solve")
_WINDOWS = "reduce_window_sum reduce_window_max reduce_window_min select_and_scatter_add select_and_gather_add"
_PREFIXES = "cumsum cumprod cummax cummin cumlogsumexp"

# By name, as several of these primitives are not public, or not in every supported JAX.
RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _alike),
    **dict.fromkeys(_REDUCTIONS.split(), _reduction),
    **dict.fromkeys(MATRIX_FUNCTIONS, _leading(2)),
    **dict.fromkeys(_WINDOWS.split(), _windows),
    **dict.fromkeys(_PREFIXES.split(), lambda eqn: _alike(eqn, [eqn.params["axis"]])),
    **dict.fromkeys(("device_put", "optimization_barrier"), _each_to_its_own),
    **dict.fromkeys(("iota", "empty", "empty2"), _created),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), _scatter),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda eqn: _side_by_side(eqn, eqn.invars, eqn.outvars[0], eqn.params["dimension"]),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": lambda eqn: _paired(_axes(eqn.invars[0]), _axes(eqn.outvars[0])),
    "dynamic_update_slice": _update_slice,
    "fft": lambda eqn: _leading(len(eqn.params["fft_lengths"]))(eqn),
    "gather": _gather,
    "lu_pivots_to_permutation": _leading(1),
    "pad": _pad,
    "pure_callback": lambda eqn: _created(eqn) if only_raises(eqn) else (),
    "reshape": _reshape,
    "rev": lambda eqn: _alike(eqn, eqn.params["dimensions"]),
    "slice": _slice,
    "sort": lambda eqn: _alike(eqn, [eqn.params["dimension"]]),
    "split": lambda eqn: _side_by_side(eqn, eqn.outvars, eqn.invars[0], eqn.params["axis"]),
    "squeeze": lambda eqn: _paired(_axes(eqn.invars[0], eqn.params["dimensions"]), _axes(eqn.outvars[0])),
    "stack": lambda eqn: _stacked(eqn.invars, eqn.outvars[0], eqn.params["axis"]),
    "top_k": lambda eqn: _alike(eqn, [eqn.params.get("axis", len(shape_of(eqn.invars[0])) - 1)]),
    "transpose": lambda eqn: _paired([(eqn.invars[0], a) for a in eqn.params["permutation"]], _axes(eqn.outvars[0])),
    "triangular_solve": _triangular_solve,
    "unstack": lambda eqn: _stacked(eqn.outvars, eqn.invars[0], eqn.params["axis"]),
}


def relations(eqn: Equation) -> list[Relation]:
    rule = RULES.get(eqn.primitive.name)
    return [] if rule is None else list(rule(eqn))
