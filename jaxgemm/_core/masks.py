"""What the program of an attention hides, and so which tiles of scores a kernel must visit.

Masking is a select or a sum. So a score is some function of the product where it is visible, and far below
all others where it is not. A hidden score has no effect unless its whole row is hidden, and then none of that
row's tiles is skipped.
"""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core import on_host
from jaxgemm._core.attention import D_SCORE, KEY_INDEX, KEYS, QUERIES, QUERY_INDEX, SCORE, Attention, Labels
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.program import ACCUMULATOR, COMPARISONS, Builder, Program, Step

# The flags of a score: it is not hidden; a mask or a bias touches it; it is far from hidden.
VISIBLE, ALTERED, ALIVE = 1, 2, 4
_MOST_AT_ONCE = 1 << 28  # flags
_LARGEST_CONSTANT = 1 << 16  # entries of a table that is worked out while compiling
_WORD = 32  # bits
MOST_SPLIT_TILES = 4 * _WORD
_MOST_EDGES = 4
_LEAST_SHARING = 8  # of a bias among heads, for reading it once more to be worth the tiles that it may hide


class Mask(NamedTuple):
    flags: Program  # it does not read the products
    clear: Program  # the attention's own program, where no score is altered
    selects: bool


@functools.lru_cache(maxsize=256)
def mask_of(program: Program, dtype: np.dtype) -> Mask:
    levels = _Levels(program)
    apply, constant, level = levels.apply, levels.constant, levels.of(program.results[SCORE])
    hidden = -3e4 if dtype == np.float16 else -1e6  # f16 masks with its least value, and has no such scores
    is_clear = functools.reduce(
        functools.partial(apply, "and"), levels.conditions, apply("eq", *[constant(0)] * 2)
    )
    lacks = {VISIBLE: apply("le", level, constant(hidden)), ALTERED: is_clear}
    flags = [apply("select", predicate, constant(0), constant(flag)) for flag, predicate in lacks.items()]
    alive = apply("select", apply("gt", level, constant(hidden / 2)), constant(ALIVE), constant(0))
    selects = any(isinstance(x, bool) for x in levels.settled.values())
    return Mask(
        levels.finish(apply("add", apply("add", *flags), alive)), _given(program, levels.settled), selects
    )


class _Levels(Builder):
    """Adds to a program's steps the *level* of its scores: their value, with 0 for the products' own part."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.steps, self.dependent = [*program.steps], program.dependent
        self.conditions: list[int] = []  # under which nothing alters a score
        self.settled: dict[
            int, int | bool
        ] = {}  # and then: a predicate's value, or the step that another equals

    def of(self, position: int) -> int:
        if position not in self.dependent:
            return position
        (op, args), zero = self.steps[position][:2], self.constant(0)
        own, others = ([x for x in args if (x in self.dependent) == kind] for kind in (True, False))
        if len(own) == 1 and op == "select" and own[0] != args[0]:
            self.settled[args[0]] = is_true = args[1] in own
            self.conditions.append(args[0] if is_true else self.apply("not", args[0]))
        elif len(own) == 1 and (op == "add" or (op == "sub" and args[0] in own)):
            self.settled[position] = own[0]
            self.conditions.append(self.apply("eq", others[0], zero))
        elif (
            op != "mul"
            or len(own) > 1
            or self.steps[others[0]].op != "constant"
            or self.steps[others[0]].value <= 0
        ):
            # Any other step may pass a mask's value on. NaN is neither hidden nor alive: nothing is skipped.
            return self.constant(math.nan) if op != "tanh" and self._is_masked(position) else zero
        return self.apply(op, *map(self.of, args))

    def _is_masked(self, position: int) -> bool:
        op, args = self.steps[position][:2]
        own = [x for x in args if x in self.dependent]
        return (op in ("select", "add", "sub") and len(own) == 1) or any(map(self._is_masked, own))


def _given(program: Program, settled: Mapping[int, int | bool]) -> Program:
    """Where these predicates have a known value, and these steps equal an earlier one."""
    builder, new = Builder(), [ACCUMULATOR]
    for position, step in enumerate(program.steps[1:], 1):
        if type(same := settled.get(position)) is int:
            new.append(new[same])
        elif step.op == "select" and step.args[0] in settled:
            new.append(new[step.args[1 if settled[step.args[0]] else 2]])
        else:
            new.append(builder.append(step._replace(args=tuple(new[arg] for arg in step.args))))
    return builder.finish(*(new[result] for result in program.results))


def plain_scale(program: Program, result: int = SCORE) -> float | None:
    """If the scores are only the products times a positive number: that. Likewise for their cotangents."""
    scale, step = 1.0, program.steps[program.results[result]]
    while step.op == "mul":
        constant, other = sorted((program.steps[arg] for arg in step.args), key=lambda x: x.op != "constant")
        if constant.op != "constant":
            return None
        scale, step = scale * constant.value, other
    start = Step("accumulator") if result == SCORE else Step("input", input=D_SCORE)
    return scale if step == start and 0 < scale < math.inf else None


def _crossings(program: Program, growing: Collection[int]) -> dict[tuple[int, ...], int] | None:
    """If only sums and comparisons read these indices: the sides of each comparison that they move.

    Each pair has how much its difference grows when the indices grow by 1.
    """
    slopes, found = list[int](), dict[tuple[int, ...], int]()
    for step in program.steps:
        args = [slopes[arg] for arg in step.args]
        if step.op in ("add", "sub"):
            slopes.append(args[0] + args[1] if step.op == "add" else args[0] - args[1])
        elif any(args) and step.op not in COMPARISONS:
            return None
        else:
            found |= {step.args: args[0] - args[1]} if len({*args}) > 1 else {}
            slopes.append(int(step.op == "input" and step.input in growing))
    return found


def diagonals(problem: Attention) -> np.ndarray | None:
    """If the flags depend only on a query's index less a key's: those of each such offset, from the least."""
    program, indices = mask_of(problem.program, problem.dtype).flags, {QUERY_INDEX, KEY_INDEX}
    if not {*program.inputs} <= indices or _crossings(program, indices) != {}:
        return None
    offsets = np.arange(1 - problem.sizes[KEYS], problem.sizes[QUERIES])
    (flags,) = on_host.evaluate(program, [offsets, np.zeros_like(offsets)])
    return np.broadcast_to(flags, offsets.shape).astype(np.uint8)


class Visits(NamedTuple):
    """For each tile along one side, the tiles along the other. The longest rows come first.

    A row has the tile's number, how many of its visits are to altered tiles, how many there are in all, and
    then their numbers, the altered ones first. There is at least one.
    """

    table: Any  # (*labels, tiles, 3 + other tiles)
    labels: Labels
    most_altered: int  # in a row
    any_clear: bool


def visits(
    problem: Attention, arrays: Mapping[Any, Any], side: int, tile: tuple[int, int], *, skips: bool = True
) -> Visits:
    """`tile` is queries by keys. A table has only the labels of the arrays that the mask reads."""
    mask, counts = mask_of(problem.program, problem.dtype), tuple(map(ceil_div, problem.sizes, tile))
    own = [problem.given[i].labels for i in mask.flags.inputs if i in problem.given]
    spanned = tuple(label for label in problem.batch if any(label in x for x in own))
    is_bias = not mask.selects and _LEAST_SHARING * max(map(problem.size, own), default=0) > problem.scores
    flags: Any
    labels: Labels
    if (by_offset := diagonals(problem)) is not None:
        is_large = math.prod(counts) > _LARGEST_CONSTANT
        flags = lax.optimization_barrier(jnp.asarray(by_offset)) if is_large else by_offset
        flags, labels = _flags_by_offset(flags, problem.sizes, tile), ()
    elif is_bias and any({QUERIES, KEYS} <= {*x} for x in own):
        flags, labels = np.full(counts, VISIBLE | ALTERED, np.uint8), ()
    else:
        flags, labels = _flags_of_arrays(problem, arrays, spanned, tile), spanned
    xp: Any = np if isinstance(flags, np.ndarray) else jnp
    flags, other = flags if side == QUERIES else flags.mT, KEYS if side == QUERIES else QUERIES
    places = np.arange(counts[other], dtype=np.int32)
    is_cut = (places + 1) * tile[other] > problem.sizes[other]
    is_visited = (flags & VISIBLE > 0) | (not skips)
    is_visited |= (places == 0) & ~is_visited.any(-1, keepdims=True)
    is_altered = is_visited & ((flags & ALTERED > 0) | is_cut)
    order = xp.argsort(xp.where(is_altered, 0, xp.where(is_visited, 1, 2)), -1, stable=True)
    lengths = [x.sum(-1, keepdims=True) for x in (is_altered, is_visited)]
    longest_first = xp.argsort(-lengths[1], -2, stable=True)
    rows = xp.take_along_axis(xp.concatenate([*lengths, order], -1), longest_first, -2)
    table = xp.concatenate([longest_first, rows], -1).astype(np.int32)
    if xp is np:
        return Visits(table, labels, int(lengths[0].max()), bool((lengths[1] > lengths[0]).any()))
    return Visits(table, labels, counts[other], True)


def split_visits(problem: Attention, arrays: Mapping[Any, Any], width: int, splits: int) -> Visits:
    """For one tile of queries whose keys are shared out: split s has tiles s, s + splits, and so on.

    The splits are the table's last label. Each has words with a bit for each of its tiles, so a long cache
    takes XLA no more kernels than a short one.
    """
    program, keys = mask_of(problem.program, problem.dtype).flags, problem.sizes[KEYS]
    own = {i: problem.given[i].labels for i in program.inputs if i in problem.given}
    labels = tuple(x for x in problem.batch if any(x in y for y in own.values()))
    has_rows = QUERY_INDEX in program.inputs or any(QUERIES in x for x in own.values())
    rows, most = problem.sizes[QUERIES] if has_rows else 1, ceil_div(ceil_div(keys, width), splits)
    inputs = {i: aligned(arrays[i], x, (*labels, QUERIES, KEYS)) for i, x in own.items()}
    inputs |= {QUERY_INDEX: lax.iota("int32", rows)[:, None]}
    has_runs = all(KEYS not in x for x in own.values()) and _run_edges(program) is not None
    visible, altered, is_hidden = (_words_of_runs if has_runs else _words_of_keys)(
        program, inputs, jnp.zeros((*problem.shape(labels), rows, 1), "float32"), keys, width, splits
    )
    counts = np.bincount(np.arange(ceil_div(keys, width)) % splits)
    every = (np.uint32(2 ** np.clip(counts - first, 0, _WORD) - 1) for first in range(0, most, _WORD))
    visited = [_any(jnp.where(is_hidden, *x), -2)[..., None] for x in zip(every, visible, strict=True)]
    visited[0] = jnp.where(_joined(visited) == 0, 1, visited[0])
    altered = [x & _any(y, -2)[..., None] for x, y in zip(visited, altered, strict=True)]
    first_clear, number = _count(*altered), lax.iota("int32", 3 + most) - 3
    is_clear = number >= first_clear
    own_kind = [jnp.where(is_clear, x ^ y, y) for x, y in zip(visited, altered, strict=True)]
    place = _nth_bit(own_kind, number - first_clear * is_clear)
    tiles = place * splits + lax.iota("int32", splits)[:, None]
    table = jnp.where(
        number >= 0, tiles, jnp.where(number == -1, _count(*visited), first_clear * (number == -2))
    )
    return Visits(table[..., None, :], (*labels, len(problem.sizes)), most, True)


def _words_of_keys(
    program: Program, given: Mapping[int, Any], rows: jax.Array, keys: int, width: int, splits: int
) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
    """For each row and split, the words of its visible and altered tiles; and whether the row is hidden."""
    j = lax.iota("int32", round_up(keys, splits * width))
    inputs = {i: _taken(x, j, -1) for i, x in given.items()} | {KEY_INDEX: j}
    (flags,) = program.evaluate(jnp.broadcast_to(rows, (*rows.shape[:-1], len(j))), inputs)
    flags = jnp.where(j < keys, flags, ALTERED).astype("uint32")
    by_tile = jnp.unstack(_any(flags.reshape(*flags.shape[:-1], -1, splits, width), -1), axis=-2)
    by_word = [by_tile[first : first + _WORD] for first in range(0, len(by_tile), _WORD)]
    visible, altered, alive = (
        [_joined((x >> flag & 1) << bit for bit, x in enumerate(word)) for word in by_word]
        for flag in range(3)
    )
    return visible, altered, _joined(jnp.unstack(_joined(alive), axis=-1))[..., None] == 0


def _run_edges(program: Program) -> Program | None:
    """If the flags change only at a few keys, as at a length or a window's ends: those, given key 0."""
    crossings, builder = _crossings(program, [KEY_INDEX]), Builder()
    if crossings is None or len(crossings) > _MOST_EDGES or any(abs(x) > 1 for x in crossings.values()):
        return None
    sides = (builder.copy(replace(program, results=x[::-slope])) for x, slope in crossings.items())
    return builder.finish(builder.integer(0), *(builder.apply("sub", *x) for x in sides))


def _words_of_runs(
    program: Program, given: Mapping[int, Any], rows: jax.Array, keys: int, width: int, splits: int
) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
    """The same, from one key of each run of equal flags. That spares XLA the kernel of a reduction."""

    def tiles(start: Any, end: Any, first_bit: int) -> jax.Array:
        rounding = splits - 1 - lax.iota("int32", splits)
        counts = (lax.div(x + rounding, jnp.int32(splits)) for x in (start // width, (end - 1) // width + 1))
        bits = (jnp.maximum(x - first_bit, 0).astype("uint32") for x in counts)
        return functools.reduce(operator.xor, ((1 << x) - 1 for x in bits))  # XLA shifts all bits out

    first, *edges = _run_edges(program).evaluate(rows, {**given, KEY_INDEX: jnp.int32(0)})  # type: ignore[union-attr]
    starts = [first, *(jnp.clip(x + after, 0, keys - 1) for x in edges for after in (0, 1))]
    ends = [functools.reduce(jnp.minimum, (jnp.where(y > x, y, keys) for y in starts)) for x in starts]
    flags = [program.evaluate(rows, {**given, KEY_INDEX: x})[0].astype("int32") for x in starts]

    def word(flag: int, first_bit: int) -> jax.Array:
        runs = zip(flags, starts, ends, strict=True)
        return _joined(jnp.where(x & flag > 0, tiles(start, end, first_bit), 0) for x, start, end in runs)

    first_bits = range(0, ceil_div(keys, width * splits), _WORD)
    altered = [word(ALTERED, x) | tiles(keys - 1, keys, x) * (keys % width > 0) for x in first_bits]
    return [word(VISIBLE, x) for x in first_bits], altered, _joined(flags) & ALIVE == 0


def _joined(words: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, words)


def _count(*words: jax.Array) -> jax.Array:
    return functools.reduce(operator.add, map(lax.population_count, words)).astype("int32")


def _nth_bit(words: Sequence[jax.Array], n: jax.Array) -> jax.Array:
    """Its place, counting the bits that are set."""
    word, first_bit = words[0], jnp.zeros_like(n)
    for following in words[1:]:
        is_later = n >= (count := _count(word))
        word, n, first_bit = (
            jnp.where(is_later, following, word),
            n - count * is_later,
            first_bit + _WORD * is_later,
        )
    place = jnp.zeros_like(word)
    for step in 16, 8, 4, 2, 1:
        place += jnp.uint32(step) * (_count(word & (1 << place + step) - 1) <= n)
    return first_bit + place.astype("int32")


def _flags_by_offset(flags: Any, sizes: Sequence[int], tile: tuple[int, int]) -> Any:
    """From those that `diagonals` gives, as an array of NumPy's or of JAX's."""
    xp, (queries, keys) = flags.__array_namespace__(), sizes[:2]

    def holds(marks: Any, first: Any, end: Any) -> Any:
        before = xp.pad(marks.cumsum(dtype="int32"), (1, 0))
        return before[end] > before[first]

    top, left = xp.arange(0, queries, tile[QUERIES])[:, None], xp.arange(0, keys, tile[KEYS])
    bottom, rows = xp.minimum(top + tile[QUERIES], queries), xp.arange(queries)
    offsets = top - xp.minimum(left + tile[KEYS], keys) + keys, bottom - left + keys - 1
    has_hidden_row = holds(~holds(flags & ALIVE > 0, rows, rows + keys), top, bottom)
    is_visible, is_altered = (holds(flags & flag > 0, *offsets) for flag in (VISIBLE, ALTERED))
    return (is_visible | has_hidden_row) * VISIBLE | is_altered * ALTERED


def _flags_of_arrays(
    problem: Attention, arrays: Mapping[Any, Any], labels: Labels, tile: tuple[int, int]
) -> jax.Array:
    """XLA fuses the program into the reductions, and shares the outcome among a model's layers."""
    program, batch = mask_of(problem.program, problem.dtype).flags, problem.shape(labels)
    (queries, keys), (height, width), axes = problem.sizes[:2], tile, (*labels, QUERIES, KEYS)
    inputs = {i: aligned(arrays[i], problem.given[i].labels, axes) for i in program.inputs if i in arrays}
    wide, count = round_up(keys, width), ceil_div(queries, height)

    def of_rows(top: Any, rows: int) -> jax.Array:
        """The last row and key stand in for those past the edge."""
        i = jnp.minimum(top + lax.iota("int32", rows), queries - 1)
        j = jnp.minimum(lax.iota("int32", wide), keys - 1)
        own = {number: _taken(_taken(x, i, -2), j, -1) for number, x in inputs.items()}
        own |= {QUERY_INDEX: i[:, None], KEY_INDEX: j}
        (flags,) = program.evaluate(jnp.zeros((*batch, rows, wide), "float32"), own)
        by_row = _any(flags.astype(np.uint8).reshape(*batch, rows, -1, width), -1)
        by_row |= (_any(by_row, -1) & ALIVE == 0)[..., None].astype(np.uint8) * VISIBLE
        return _any(by_row.reshape(*batch, rows // height, height, -1), -2)

    rows = height * min(count, max(1, _MOST_AT_ONCE // (math.prod(batch) * height * wide)))
    if rows >= queries:
        return of_rows(0, rows)
    parts = lax.map(lambda top: of_rows(top, rows), jnp.arange(0, queries, rows, "int32"))
    return jnp.moveaxis(parts, 0, -3).reshape(*batch, -1, parts.shape[-1])[..., :count, :]


def _taken(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return x if x.shape[axis] in (1, len(index)) else jnp.take(x, index, axis, mode="clip")


def _any(flags: jax.Array, axis: int) -> jax.Array:
    return lax.reduce(flags, flags.dtype.type(0), lax.bitwise_or, [axis % flags.ndim])


def aligned(x: Any, labels: Labels, target: Labels) -> Any:
    """`x` with its axes where `target` has them, and axes of size 1 for the labels that it lacks."""
    order = [labels.index(label) for label in target if label in labels]
    return x.transpose(order).reshape(
        [x.shape[labels.index(label)] if label in labels else 1 for label in target]
    )


def summed(x: jax.Array, labels: Labels, target: Labels) -> jax.Array:
    """Along the labels that `target` lacks, and then in its order."""
    axes = [axis for axis, label in enumerate(labels) if label not in target]
    total = x.sum(axes, "float32").astype(x.dtype) if axes else x
    return aligned(total, tuple(label for label in labels if label in target), target)
