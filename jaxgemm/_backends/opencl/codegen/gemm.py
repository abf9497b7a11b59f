"""A product or an addition, with its config, as kernel parameters and launches."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgemm._backends.opencl.codegen.assembly import FORMATS, Defines, assemble, lanes_dividing
from jaxgemm._backends.opencl.codegen.epilogue import epilogue_defines
from jaxgemm._backends.opencl.codegen.job import (
    WORK_PER_ELEMENT,
    ImageView,
    Job,
    Launch,
    pack_sizes,
    work_per_core,
)
from jaxgemm._backends.opencl.codegen.rearrange import move_launch
from jaxgemm._backends.opencl.description import CACHED_BYTES, Description
from jaxgemm._core.blocks import Shape
from jaxgemm._core.groups import most_tiles
from jaxgemm._core.layout import Layout, ceil_div, round_up
from jaxgemm._core.opencl_config import OpenCLConfig, is_blocked, lhs_layout, rhs_layout
from jaxgemm._core.problem import (
    F16,
    F32,
    F64,
    Addition,
    Input,
    Major,
    Operand,
    Product,
    Rearrangement,
    accumulator_type,
)
from jaxgemm._core.program import Builder

_C_TYPES = {F16: "half", F32: "float", F64: "double"}
_FLOPS_WORTH_A_THREAD = 200_000  # on a CPU; less takes less time than waking one
ITEMS_PER_CORE = 1024  # that keep a GPU busy while their loads are under way
MAX_K0 = 16  # of tile.cl
_SHORT_PROGRAM = 10  # steps of an affine epilogue that a GPU has the registers to run on whole vectors
_RUN = 512  # additions to one sum, as in XLA's blocks of k on a CPU
CHUNK_ADDITIONS = 8  # what adding a chunk's own sum counts as, since that has errors already
_ACTIVATION_STEP_WORK = 16  # an allowance, between an addition and an erf


class Stored(NamedTuple):
    """One operand as the GEMM kernel reads it."""

    name: str  # of the caller's array
    layout: Layout | None
    packing: Rearrangement | None  # what must happen first, if the caller has not packed it
    k_fastest: bool
    matrices: int
    rows: int
    cols: int

    @property
    def buffer(self) -> str:
        return f"packed {self.name}" if self.packing else self.name


def sum_type(problem: Product, device: Description) -> np.dtype:
    in_half = problem.f16_accumulation and device.fp16 and problem.dtype == np.float16
    return problem.dtype if in_half else problem.acc_dtype


def run_length(steps: int, additions: int) -> int:
    """`RUN`, for a loop of so many steps that each make so many additions to a sum."""
    run = 1 << max(_RUN // additions, 1).bit_length() - 1
    return run if steps > 2 * run else 0


def fit_config(problem: Product, config: OpenCLConfig) -> OpenCLConfig:
    """Cuts tiles that are read in place, and groups that are packed here, down to the matrix."""
    if is_blocked(config):
        return config
    m0 = config.m0 if lhs_layout(config) else min(config.m0, problem.m)
    n0 = config.n0
    if not rhs_layout(config) and n0 > problem.n:
        n0 = 1 << problem.n.bit_length() - 1
    v0 = config.v0 if problem.a.layout else min(config.v0, ceil_div(problem.m, m0))
    h0 = config.h0 if problem.b.layout else min(config.h0, ceil_div(problem.n, n0))
    k0 = config.k0 if rhs_layout(config) else min(config.k0, MAX_K0)
    return replace(config, m0=m0, n0=n0, k0=k0, v0=v0, h0=h0)


def stored_operands(problem: Product, config: OpenCLConfig) -> tuple[Stored, Stored]:
    """a and b under a config that has been fitted."""
    bits = np.dtype(f"u{problem.dtype.itemsize}")

    def stored(name: str, operand: Operand, shape: Shape, wanted: Layout | None) -> Stored:
        matrices, (rows, cols) = math.prod(shape[:-2]), shape[-2:]
        packing = None
        if wanted and not operand.layout:
            packing = Rearrangement(
                batch=matrices, rows=rows, cols=cols, dtype=bits, layout=wanted, k_first=not operand.k_major
            )
            _, rows, cols = packing.out_shape
        k_fastest = wanted.k_fastest if wanted else operand.k_major
        return Stored(name, wanted, packing, k_fastest, matrices, rows, cols)

    a = stored("a", problem.a, problem.a_shape, lhs_layout(config))
    return a, stored("b", problem.b, problem.b_shape, rhs_layout(config))


def schedule_product(problem: Product, config: OpenCLConfig, device: Description) -> Job:
    config = fit_config(problem, config)
    a, b = stored_operands(problem, config)
    image = None
    if config.rhs_image:
        pitch = round_up(b.cols, 4 * device.image_pitch_alignment)
        image = ImageView(b.buffer, problem.dtype, b.matrices * b.rows, b.cols, pitch)

    launches, scratch = [], {}
    for operand, pitch in (a, a.cols), (b, image.pitch if image else b.cols):
        if operand.packing:
            launches.append(move_launch(operand.packing, device, operand.name, operand.buffer, pitch))
            scratch[operand.buffer] = operand.matrices * operand.rows * pitch * problem.dtype.itemsize

    if is_blocked(config):
        launches.append(_blocked_launch(problem, config, device, a, b))
    else:
        passes = _tile_launches(problem, config, device, a, b)
        launches += passes
        if len(passes) > 1:
            tile_bytes = config.m0 * config.n0 * sum_type(problem, device).itemsize
            scratch["carry"] = math.prod(passes[0].grid) * tile_bytes

    inputs, outputs = epilogue_buffers(problem)
    origins = {"b": problem.b.origin} if problem.b.origin else {}
    return Job(
        ("a", "b", *inputs), outputs, tuple(launches), scratch, {"image": image} if image else {}, origins
    )


def schedule_addition(problem: Addition, device: Description) -> Job:
    """matrix_add.cl is a product's epilogue, so it takes the parameters of a product with one row."""
    builder, a = Builder(), Operand(problem.dtype, Major.K, problem.a_batch)
    b = Input((*problem.b_batch, 1, problem.size), problem.dtype)
    row = replace(
        Product.plain(1, problem.size, 1, problem.dtype),
        a=a,
        b=a,
        batch=problem.batch,
        program=builder.finish(builder.affine(builder.input(0), None, builder.input(1))),
        inputs=(b, Input((*problem.beta_batch, 1, 1), accumulator_type(problem.dtype))),
    )
    inputs, outputs = epilogue_buffers(row)
    lanes = _widest_vector(row, device)
    launch = Launch(
        assemble("matrix_add", device, product_defines(row, device, lanes)),
        ("a", *inputs, *outputs),
        product_sizes(row, (0, 1), (1, row.n, 1, 1)),
        grid=(ceil_div(row.n, lanes), 1, row.batch_size),
        group=(64, 1, 1),
        item_work=3 * WORK_PER_ELEMENT * lanes,
    )
    return Job(("a", *inputs), outputs, (launch,))


def _tile_launches(
    problem: Product, config: OpenCLConfig, device: Description, a: Stored, b: Stored
) -> list[Launch]:
    """One launch of gemm.cl, or several if a single work-group would otherwise run too long."""
    m0, n0, k0, patches = config.m0, config.n0, config.k0, problem.a.patches
    widest = _widest_vector(problem, device)
    dot_products = device.is_cpu and a.k_fastest and b.k_fastest and k0 >= 4 and m0 * n0 <= 16
    # A CPU broadcasts an element straight from memory, unless it must be converted first.
    scalar_lhs = device.is_cpu and not dot_products and problem.dtype == sum_type(problem, device)
    rhs_widest = 4 if config.rhs_image else widest
    lhs_widest = 1 if scalar_lhs else rhs_widest if dot_products else widest
    lanes = lanes_dividing(n0, widest if b.k_fastest else rhs_widest)
    rhs_lanes = lanes_dividing(k0 if b.k_fastest else n0, rhs_widest)

    group, k_share = _group(problem, config, device), k_per_launch(problem, config, device)
    carry = k_share < problem.k
    splits = 1 if carry or patches else _splits(problem, config, device)
    group = group if splits == 1 else (64 // splits, splits, 1)

    kernel = "gemm_patches" if patches else f"gemm_{config.kernel}"
    a = a._replace(cols=patches.alignment) if patches else a
    # Where groups divide a stored row, a tile starts anywhere in it.
    lhs = a._replace(cols=1) if problem.grouped == ("k" if a.k_fastest else "m") else a
    rhs = b._replace(cols=1) if problem.grouped == "k" and b.k_fastest else b
    defines = {
        "KERNEL_NAME": kernel,
        "M0": m0,
        "N0": n0,
        "K0": k0,
        **_operand_defines("LHS", lhs, lanes_dividing(k0 if a.k_fastest else m0, lhs_widest), device),
        **_operand_defines("RHS", rhs, rhs_lanes, device),
        "RHS_IMAGE": config.rhs_image,
        "PREFETCH": _prefetches(problem, config, device),
        "DOT_PRODUCTS": dot_products,
        "K_LEFTOVER": problem.k % k0 != 0 or problem.grouped == "k",
        "CARRY": carry,
        "RUN": run_length(problem.k // (k0 * splits), k0 // rhs_lanes if dot_products else k0) or carry,
        "SPLITS": splits,
        **product_defines(problem, device, lanes),
    }
    more_sizes, more_buffers = b"", ["carry" if carry else None]
    if patches:
        defines |= {"ROW_AXES": len(patches.rows), "TAP_AXES": len(patches.taps)}
        more_sizes, more_buffers = (
            pack_sizes(*patches[:2], *itertools.chain(*patches.rows, *patches.taps)),
            [],
        )
    source = assemble(kernel, device, defines)
    steps = len(problem.program.steps) - 1
    return [
        Launch(
            source,
            (
                a.buffer,
                "image" if config.rhs_image else b.buffer,
                *itertools.chain(*epilogue_buffers(problem)),
                *more_buffers,
            ),
            product_sizes(problem, (begin, min(begin + k_share, problem.k)), (a.rows, a.cols, b.rows, b.cols))
            + more_sizes,
            grid=(ceil_div(problem.n, n0), count_tiles(problem, m0) * splits, problem.batch_size),
            group=group,
            item_work=ceil_div(k_share, splits) * _step_work(config)
            + m0 * n0 * (2 * WORK_PER_ELEMENT + steps * _ACTIVATION_STEP_WORK),
        )
        for begin in range(0, problem.k, k_share)
    ]


def count_tiles(problem: Product, height: int) -> int:
    """As in product.cl."""
    return most_tiles(problem.m, problem.groups * (problem.grouped == "m"), height)


def balanced(blocks: int, others: int, device: Description) -> int:
    """More and narrower blocks of b, so that with the grid's other axes every core gets as many."""
    return round_up(blocks * others, device.compute_units) // others


def _splits(problem: Product, config: OpenCLConfig, device: Description) -> int:
    """Of k. Four items abreast read a whole cache line, and each should have a few blocks to take."""
    if not device.mali_model or config.local_size or config.m0 * config.n0 > 16 or problem.grouped == "k":
        return 1
    items = ceil_div(problem.n, config.n0) * count_tiles(problem, config.m0) * problem.batch_size
    wanted = min(device.compute_units * ITEMS_PER_CORE // items, problem.k // 64, 16)
    return 1 << max(wanted, 1).bit_length() - 1 if problem.typical_group().m <= 2 else 1


def _prefetches(problem: Product, config: OpenCLConfig, device: Description) -> bool:
    """With more rows, the requests cost more than they save."""
    is_cached = problem.k * config.n0 * problem.dtype.itemsize <= 2 * CACHED_BYTES
    is_streamed = (
        problem.b.layout is not None and config.h0 == 1 and 2 < config.m0 < problem.m <= 4 * config.m0
    )
    return device.is_cpu and device.has_clang_vectors and is_streamed and is_cached and not config.rhs_image


def k_per_launch(problem: Product, config: OpenCLConfig, device: Description) -> int:
    """A group of few items takes as long as a fuller one: each waits on its own loads."""
    items = max(math.prod(_group(problem, config, device)), 64)
    longest = work_per_core(device) / (_step_work(config) * items)
    return problem.k if problem.k <= longest else round_up(max(1, int(longest)), config.k0)


def _step_work(config: OpenCLConfig) -> int:
    return 2 * config.m0 * config.n0 + WORK_PER_ELEMENT * (config.m0 + config.n0)


def _group(problem: Product, config: OpenCLConfig, device: Description) -> tuple[int, ...]:
    return (*(config.local_size or _default_group(problem, config, device)), 1)[:3]


def _blocked_launch(
    problem: Product, config: OpenCLConfig, device: Description, a: Stored, b: Stored
) -> Launch:
    """A block of tiles is one work item of gemm_blocked.cl, or one work-group of gemm_local.cl."""
    if device.is_cpu:
        kernel, group = "gemm_blocked", (1, 1, 1)
        lanes = lanes_dividing(config.n0, _widest_vector(problem, device))
    else:
        kernel, group, lanes = "gemm_local", (config.h0, config.v0, 1), 4
    defines = {
        "M0": config.m0,
        "N0": config.n0,
        "K0": config.k0,
        "V0": config.v0,
        "H0": config.h0,
        "RUN": run_length(problem.k // config.k0, CHUNK_ADDITIONS if device.is_cpu else config.k0),
        **_operand_defines("LHS", a, lanes, device),
        **_operand_defines("RHS", b, lanes, device),
        **product_defines(problem, device, lanes),
    }
    rows, cols = config.m0 * config.v0, config.n0 * config.h0
    across, down = ceil_div(problem.n, cols), count_tiles(problem, rows)
    if device.is_cpu and problem.flops >= _FLOPS_WORTH_A_THREAD:
        across = balanced(across, down * problem.batch_size, device)
    return Launch(
        assemble(kernel, device, defines),
        ("a", "b", *itertools.chain(*epilogue_buffers(problem))),
        product_sizes(problem, (0, problem.k), (a.rows, a.cols, b.rows, b.cols)),
        grid=(across * group[0], down * group[1], problem.batch_size),
        group=group,
        item_work=2 * min(rows, problem.m) * min(cols, problem.n) * problem.k // math.prod(group) + 1,
    )


def _default_group(problem: Product, config: OpenCLConfig, device: Description) -> tuple[int, int]:
    across, down = ceil_div(problem.n, config.n0), count_tiles(problem, config.m0)
    if not device.is_cpu:
        rows = 1 if down == 1 else 16 if across <= 4 else 4
        return 64 // rows, rows
    # The items of a group run one after another, so all but the first find their panel of b in the cache.
    if problem.flops < _FLOPS_WORTH_A_THREAD and across * down <= min(device.max_group_shape[:2]):
        return across, down
    groups_down = ceil_div(8 * device.compute_units, across * problem.batch_size)
    panel_bytes = config.n0 * problem.k * problem.dtype.itemsize
    # Small groups balance the cores, but no two cores should read one panel of a large b.
    is_large = across * panel_bytes > 2 * CACHED_BYTES
    if is_large and down <= 64 and across * problem.batch_size % device.compute_units == 0:
        groups_down = 1
    # Two panels share each tile of a, if both stay in the cache and there are enough to go round.
    in_pairs = down >= 64 and across >= 16 * device.compute_units and 2 * panel_bytes <= CACHED_BYTES
    return 1 + in_pairs, ceil_div(down, max(groups_down, ceil_div(down, 64)))


def _widest_vector(problem: Product, device: Description) -> int:
    """A register of a CPU; on a GPU, the 16 bytes of its widest load."""
    if device.is_cpu:
        return max(1, device.float_lanes * 4 // problem.acc_dtype.itemsize)
    return 16 // problem.dtype.itemsize


def _operand_defines(side: str, operand: Stored, lanes: int, device: Description) -> Defines:
    return {
        f"{side}_K_FASTEST": operand.k_fastest,
        f"{side}_GROUP": operand.layout.group if operand.layout else 0,
        f"{side}_INTERLEAVE": bool(operand.layout and operand.layout.interleave),
        f"{side}_LANES": lanes,
        # A CPU reads JAX's own memory, whose alignment is not ours to choose.
        f"{side}_ALIGNED": not device.is_cpu and operand.cols % lanes == 0,
    }


def product_defines(problem: Product, device: Description, lanes: int) -> Defines:
    dtypes = {x.dtype for x in (*problem.arguments, *problem.results)}
    is_short = not problem.program.has_activation and len(problem.program.steps) <= _SHORT_PROGRAM
    return {
        "USE_FP16": device.fp16 and F16 in dtypes,
        "USE_FP64": F64 in dtypes,
        "FORMAT": FORMATS[problem.dtype.name],
        "SUM": _C_TYPES[sum_type(problem, device)],
        "REAL": _C_TYPES[problem.acc_dtype],
        "LANES": lanes,
        "OUT_ALIGNED": not device.is_cpu and problem.n % lanes == 0,
        "M_GROUPS": problem.groups * (problem.grouped == "m"),
        "K_GROUPS": problem.groups * (problem.grouped == "k"),
        "BATCH_AXES": len(_batch_axes(problem)),
        "PROGRAM_LANES": lanes if device.is_cpu or is_short else 1,
        **epilogue_defines(problem),
    }


def epilogue_buffers(problem: Product) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the inputs, and of the results."""
    inputs = tuple(f"input {i}" for i in range(len(problem.inputs)))
    return inputs, tuple(f"result {i}" for i in range(len(problem.result_dtypes)))


def product_sizes(problem: Product, k_range: tuple[int, int], stored_shapes: tuple[int, ...]) -> bytes:
    """The `Sizes` of product.cl."""
    axes = (number for axis in _batch_axes(problem) for number in axis)
    return pack_sizes(problem.m, problem.n, problem.k, problem.batch_size, *k_range, *stored_shapes, *axes)


def _batch_axes(problem: Product) -> list[list[int]]:
    """For each axis, innermost first: its size, then the strides of a, b and the inputs, in matrices."""
    batches = [problem.a.batch, problem.b.batch, *(x.batch for x in problem.inputs)]
    axes: list[list[int]] = []
    for axis, size in reversed(list(enumerate(problem.batch))):
        strides = [math.prod(batch[axis + 1 :]) if batch and batch[axis] > 1 else 0 for batch in batches]
        if axes and strides == [stride * axes[-1][0] for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *strides])
    return axes or [[1] + [0] * len(batches)]
