"""Prints an array's formula as one kernel: elementwise steps, moves and reductions together.

A kernel's work is cut into rows, which are independent. A CPU's item takes a range of rows. On a GPU an item
takes one, or a team of items shares one and meets in local memory. Every value is computed in the outermost
loop that it can be, so the mean of a norm is computed once for its row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jaxgemm._backends.opencl.codegen.assembly import FORMATS, assemble
from jaxgemm._backends.opencl.codegen.epilogue import EXPRESSIONS, literal
from jaxgemm._backends.opencl.codegen.job import WORK_PER_ELEMENT, Launch, pack_sizes
from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.region.arrays import Array
from jaxgemm._backends.opencl.region.expressions import Expression, Guard, Index
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import F16, F32
from jaxgemm._core.program import PREDICATES

IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}
_GROUP_SIZE, _LARGEST_TEAM = 64, 32
_VECTORS_IN_A_ROW = 64  # on a CPU, where a long axis is cut up
_WORK_WORTH_AN_ITEM = 100_000  # on a CPU
_RUN = 32  # terms of a sum, as in the trees of XLA's reductions
_UNROLLED = 9  # iterations, so that the taps of a small window know their guards


@dataclass(eq=False)
class Block:
    """The body of a loop."""

    variables: frozenset[int]
    lines: list[str] = field(default_factory=list)
    names: dict[Expression, str] = field(default_factory=dict)


def loop_launch(x: Array, out: str, device: Description) -> Launch:
    """Stores `x` in row-major order. Its reductions all vary along the same leading axes, and no others."""
    return Printer(_merged(x), device).launch(out)


def _merged(x: Array) -> Array:
    """With as few axes as can be."""
    shape = [size for size in x.shape if size > 1] or [1]
    x = x.reshape(tuple(shape)) or x
    for axis in reversed(range(1, len(shape))):
        x = x.reshape((*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])) or x
    return x


class Printer:
    def __init__(self, x: Array, device: Description) -> None:
        self.x, self.device, self.width = x, device, min(device.float_lanes, 16) if device.is_cpu else 4
        self.sizes = dict(enumerate(x.shape))
        self.reductions = [part for part in x.element.walk() if part.op == "reduce"]
        for reduction in self.reductions:
            self.sizes |= dict(reduction.detail[1])
        self.lanes: dict[int, int] = {}  # of the variables that count in vectors
        self.counters: dict[int, str] = {}
        self.parameters: dict[str, str] = {}
        self.blocks: list[Block] = []
        self.count = 0

        # A reduction takes vectors of its terms if those are adjacent, or if it is spread along a row.
        last = len(x.shape) - 1
        self.row_axes = max((max(r.variables, default=-1) for r in self.reductions), default=last) + 1
        self.across = self.row_axes <= last or any(map(self._adjacent_variable, self.reductions))
        self.team = 1
        if self.across and not device.is_cpu:
            longest = max(size for r in self.reductions for _, size in r.detail[1])
            self.team = min(_LARGEST_TEAM, 1 << max(longest // (2 * self.width), 1).bit_length() - 1)

    def launch(self, out: str) -> Launch:
        x, device, last = self.x, self.device, len(self.x.shape) - 1
        self.parameters[out] = f"__global STORED({FORMATS[x.dtype.name]}) *restrict out"
        counts = list(x.shape[: self.row_axes])
        if self.row_axes <= last or not self.across:
            self.lanes[last] = self._lanes(last, x.element)
        per_row = 0  # vectors of the last axis, if it is shared out
        if not self.across:
            vectors = ceil_div(x.shape[last], self.lanes[last])
            per_row = min(vectors, _VECTORS_IN_A_ROW) if device.is_cpu else 1
            counts[last] = ceil_div(vectors, per_row)
        rows = math.prod(counts)

        self.blocks.append(top := Block(frozenset(range(len(counts) - bool(per_row)))))
        places = [f"row / {math.prod(counts[axis + 1 :])} % {count}" for axis, count in enumerate(counts)]
        for axis in sorted(top.variables):
            self.counters[axis] = self._declare(top, "int", places[axis])
        if per_row:
            first = self._declare(top, "int", f"{places[last]} * {per_row}")
            self._loop(last, self._store, first, f"MIN({first} + {per_row}, {vectors})")
        else:
            self._loops(range(self.row_axes, last + 1), self._store)

        work = self._work() * ceil_div(x.size, rows) // self.team
        if device.is_cpu:
            items = max(1, min(rows, 16 * device.compute_units, rows * work // _WORK_WORTH_AN_ITEM))
            share, grid, group = ceil_div(rows, items), ceil_div(rows, ceil_div(rows, items)), 1
            first = f"row = get_global_id(0) * {share}, end = MIN(row + {share}, {rows})"
            start, work = [f"for (int {first}; row < end; row++)"], work * share
        else:
            grid, group = rows * self.team, _GROUP_SIZE
            start = [
                f"__local float shared[{group}];" * (self.team > 1),
                f"const int item = get_global_id(0), member = item % {self.team};",
                f"const int row = MIN(item / {self.team}, {rows - 1});  // all must reach the barriers",
                f"const bool is_inside = item < {grid};",
            ]
        body = _braced(
            f"__kernel __attribute__((reqd_work_group_size({group}, 1, 1)))\n"
            f"void loops({', '.join(self.parameters.values())}, const uint unused MARK_PARAMETER)",
            [*start[:-1], *_braced(start[-1], top.lines), "END_KERNEL;"],
        )
        dtypes = {x.dtype, *(part.detail.dtype for part in x.element.walk() if part.op == "load")}
        defines = {"USE_FP16": device.fp16 and F16 in dtypes}
        source = assemble("loops", device, defines, "\n".join(body) + "\n")
        return Launch(
            source, tuple(self.parameters), pack_sizes(0), (grid, 1, 1), (group, 1, 1), max(work, 1)
        )

    def _work(self) -> int:
        """For each element."""
        folded = sum(
            math.prod(dict(r.detail[1]).values()) * sum(1 for _ in r.walk()) for r in self.reductions
        ) // math.prod(self.x.shape[self.row_axes :])
        return WORK_PER_ELEMENT * (folded + sum(1 for _ in self.x.element.walk()))

    def _adjacent_variable(self, reduction: Expression) -> int | None:
        index = reduction.main_index
        return next((v for v, size in reduction.detail[1] if index.stride(v) == 1 and size >= 4), None)

    def _lanes(self, variable: int, x: Expression) -> int:
        """All lanes pass a guard or fail it. With none, a CPU's last vector overlaps the one before."""
        size = self.sizes[variable]
        guards = [guard for part in x.walk() for guard in part.guards if guard.position.stride(variable)]
        if self.device.is_cpu and not guards:
            return min(self.width, 1 << size.bit_length() - 1)
        if any(position.stride(variable) != 1 for position, _ in guards):
            return 1
        return math.gcd(self.width, size, *(math.gcd(_rest(at, variable), end) for at, end in guards))

    # Loops.

    def _loops(self, variables: Sequence[int], body: Callable[[], None]) -> None:
        """The innermost is shared by the team."""
        if not variables:
            return body()
        first, *others = variables
        iterations = ceil_div(self.sizes[first], self.lanes.get(first, 1))
        if others or self.team == 1:
            return self._loop(first, lambda: self._loops(others, body), "0", str(iterations))
        return self._loop(first, body, "member", str(iterations), self.team)

    def _loop(self, variable: int, body: Callable[[], None], start: str, end: str, step: int = 1) -> None:
        lanes, size, counter = self.lanes.get(variable, 1), self.sizes[variable], self._new_name()
        self.blocks.append(block := Block(frozenset([variable])))
        first = f"MIN({counter} * {lanes}, {size - lanes})" if size % lanes else f"{counter} * {lanes}"
        self.counters[variable] = self._declare(block, "int", first)
        if size % lanes:
            block.lines.append(f"const int repeated = {counter} * {lanes} - {self.counters[variable]};")
        body()
        self.blocks.pop()
        is_tap = self.device.is_cpu and variable < 0 and not self.across and size * size <= _UNROLLED
        header = f"for (int {counter} = {start}; {counter} < {end}; {counter} += {step})"
        self.blocks[-1].lines += _braced(f"{'UNROLL' if is_tap else 'NO_UNROLL'} {header}", block.lines)

    def _store(self) -> None:
        x, last = self.x, len(self.x.shape) - 1
        lanes = self.lanes.get(last, 1)
        (at,) = Array.in_buffer("", x.shape, x.dtype).element.indices
        arguments = FORMATS[x.dtype.name], lanes, self._is_aligned(at, last), self._as(x.element, lanes)
        store = f"STORE({', '.join(map(str, arguments))}, out + {self._index(at)});"
        is_shared = self.across and self.row_axes > last
        condition = "" if self.device.is_cpu else f"if (is_inside{' && member == 0' * is_shared}) "
        self.blocks[-1].lines.append(condition + store)

    def _reduce(self, x: Expression, block: Block) -> str:
        (step, bound), (term,) = x.detail, x.args
        variables, lanes = [variable for variable, _ in bound], self._width_of(x)
        # A moved copy of this reduction may be under way, with the same variables.
        outer = self.blocks, self.counters, self.lanes
        self.blocks, self.counters = self.blocks[: self.blocks.index(block) + 1], dict(self.counters)
        self.lanes = self.lanes | dict.fromkeys(variables, 1)
        if self.across:
            inner = self._adjacent_variable(x) or max(variables, key=self.sizes.__getitem__)
            variables.sort(key=lambda variable: variable == inner)
            lanes = self.lanes[inner] = self._lanes(inner, term)
        total, kind = self._new_name(), _vector("float", lanes)
        block.lines.append(f"{kind} {total} = {literal(IDENTITIES[step], F32)};")
        terms = math.prod(size for _, size in bound) // (lanes * self.team if self.across else 1)
        earlier, count = (
            (self._new_name(), self._new_name()) if step == "add" and terms > 2 * _RUN else ("", "")
        )
        block.lines += [f"{kind} {earlier} = 0;", f"uint {count} = 0;"] if earlier else []

        def add() -> None:
            value = self._as(term, lanes)
            if self.across and step == "add" and self.sizes[inner] % lanes:
                numbers = f"({_vector('int', lanes)})({', '.join(map(str, range(lanes)))})"
                value = f"({numbers} < repeated ? ({kind})(0) : {value})"
            self.blocks[-1].lines.append(f"{total} = {EXPRESSIONS[step].format(total, value)};")
            if earlier:
                self.blocks[-1].lines.append(
                    f"if (++{count} % {_RUN} == 0) END_RUN({kind}, {earlier}, {total});"
                )

        self._loops(variables, add)
        block.lines += [f"{total} += {earlier};"] if earlier else []
        self.blocks, self.counters, self.lanes = outer
        while self.across and lanes > 1:
            lanes //= 2
            total = self._declare(
                block, _vector("float", lanes), EXPRESSIONS[step].format(f"{total}.lo", f"{total}.hi")
            )
        if self.team == 1:
            return total
        met, other = self._new_name(), "shared[get_local_id(0) - member + i]"
        block.lines += [
            f"shared[get_local_id(0)] = {total};",
            "barrier(CLK_LOCAL_MEM_FENCE);",
            f"float {met} = {literal(IDENTITIES[step], F32)};",
            f"NO_UNROLL for (int i = 0; i < {self.team}; i++)",
            f"    {met} = {EXPRESSIONS[step].format(met, other)};",
            "barrier(CLK_LOCAL_MEM_FENCE);",
        ]
        return met

    # Values.

    def _name(self, x: Expression) -> str:
        block = next((b for b in reversed(self.blocks) if b.variables & x.variables), self.blocks[0])
        if x not in block.names:
            lanes = self._width_of(x)
            value = self._reduce(x, block) if x.op == "reduce" else self._value(x, lanes)
            block.names[x] = self._declare(
                block, _vector("int" if x.op in PREDICATES else "float", lanes), value
            )
        return block.names[x]

    def _value(self, x: Expression, lanes: int) -> str:
        if x.op == "constant":
            return literal(float.fromhex(x.detail), F32)
        kind, args = _vector("float", lanes), [self._as(arg, lanes) for arg in x.args]
        if x.op not in ("load", "inside"):
            return EXPRESSIONS[x.op].format(*args, lanes=lanes)
        inside, outside = args or (self._load(x, lanes), f"({kind})(0)")
        return f"{self._guards(x.guards)} ? {inside} : {outside}" if x.guards else inside

    def _load(self, x: Expression, lanes: int) -> str:
        buffer, dtype, at = x.detail
        if buffer not in self.parameters:
            self.parameters[buffer] = (
                f"__global const STORED({FORMATS[dtype.name]}) *in{len(self.parameters)}"
            )
        pointer = f"in{list(self.parameters).index(buffer)} + {self._index(at)}"
        variable = next((v for v in x.variables if self.lanes.get(v, 1) > 1), None)
        stride = at.stride(variable) if variable is not None else 0
        if variable is not None and stride == 1:
            return f"LOAD({FORMATS[dtype.name]}, float, {lanes}, {self._is_aligned(at, variable)}, {pointer})"
        steps = range(lanes if stride else 1)
        parts = (f"LOAD({FORMATS[dtype.name]}, float, 1, 0, {pointer} + {i * stride})" for i in steps)
        return f"({_vector('float', lanes)})({', '.join(parts)})"

    def _as(self, x: Expression, lanes: int) -> str:
        """A true scalar is 1, and a true lane is -1."""
        name = self._name(x)
        if self._width_of(x) == lanes:
            return name
        return (
            f"({_vector('int', lanes)})(-{name})"
            if x.op in PREDICATES
            else f"({_vector('float', lanes)})({name})"
        )

    def _width_of(self, x: Expression) -> int:
        return max((self.lanes.get(variable, 1) for variable in x.variables), default=1)

    def _is_aligned(self, at: Index, variable: int) -> int:
        """A CPU reads JAX's own memory, whose alignment is not ours to choose."""
        return int(not self.device.is_cpu and _rest(at, variable) % self.lanes.get(variable, 1) == 0)

    def _index(self, at: Index) -> str:
        terms = sorted((self.counters[variable], stride) for variable, stride in at.terms)
        return f"({' + '.join([*(f'{name} * {stride}' for name, stride in terms), str(at.offset)])})"

    def _guards(self, guards: Sequence[Guard]) -> str:
        return " && ".join(f"(uint){self._index(position)} < {size}u" for position, size in guards)

    def _declare(self, block: Block, kind: str, value: str) -> str:
        block.lines.append(f"const {kind} {(name := self._new_name())} = {value};")
        return name

    def _new_name(self) -> str:
        self.count += 1
        return f"t{self.count}"


def _rest(at: Index, variable: int) -> int:
    """What the index is a multiple of, but for that variable."""
    return math.gcd(at.offset, *(stride for other, stride in at.terms if other != variable))


def _vector(kind: str, lanes: int) -> str:
    return f"{kind}{lanes}" if lanes > 1 else kind


def _braced(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{", *(f"    {line}" for line in lines if line), "}"]
