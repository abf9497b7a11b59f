"""A transpose or a packing as a launch of rearrange.cl."""

from jaxgemm._backends.opencl.codegen.assembly import assemble, lanes_dividing
from jaxgemm._backends.opencl.codegen.job import WORK_PER_ELEMENT, Job, Launch, pack_sizes
from jaxgemm._backends.opencl.description import Description
from jaxgemm._core.layout import ceil_div, round_up
from jaxgemm._core.problem import Rearrangement

_BITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}


def schedule_rearrangement(problem: Rearrangement, device: Description) -> Job:
    return Job(("x",), ("out",), (move_launch(problem, device, "x", "out", problem.out_shape[2]),))


def move_launch(problem: Rearrangement, device: Description, source: str, out: str, pitch: int) -> Launch:
    """The launch that moves buffer `source` into buffer `out`, whose rows are `pitch` elements apart."""
    layout = problem.layout
    if layout is None:
        transposes, block, padded = True, (16, 16), (problem.rows, problem.cols)
        layout_defines: dict[str, int] = {}
    else:
        transposes = layout.k_fastest == problem.k_first
        lines, k = problem.lines_and_k
        block = layout.block, layout.k0
        padded = round_up(lines, layout.block * layout.group), round_up(k, layout.k0)
        if problem.k_first:
            block, padded = block[::-1], padded[::-1]
        layout_defines = {
            "BLOCK": layout.block,
            "K0": layout.k0,
            "GROUP": layout.group,
            "K_FASTEST": layout.k_fastest,
            "INTERLEAVE": layout.interleave,
            "K_FIRST": problem.k_first,
        }
    widest = min(16 if device.is_cpu else 16 // problem.dtype.itemsize, 8 if transposes else 16)
    rows = lanes_dividing(block[0], widest if transposes else 4)
    cols = lanes_dividing(block[1], widest)
    defines: dict[str, int | str] = {
        "BITS": _BITS[problem.dtype.itemsize],
        "TILE_ROWS": rows,
        "TILE_COLS": cols,
        "TRANSPOSE": transposes,
        "SOURCE_ALIGNED": not device.is_cpu and problem.cols % cols == 0,
        "DESTINATION_ALIGNED": not device.is_cpu and pitch % (rows if transposes else cols) == 0,
    }
    return Launch(
        assemble("rearrange", device, defines | layout_defines),
        (source, out),
        pack_sizes(problem.rows, problem.cols, problem.batch, *padded, problem.out_shape[1], pitch),
        grid=(ceil_div(padded[1], cols), ceil_div(padded[0], rows), problem.batch),
        group=(32, 2, 1)
        if device.is_cpu and not transposes
        else (8, 8, 1),  # long runs suit a CPU's prefetcher
        item_work=2 * WORK_PER_ELEMENT * (rows * cols + 8),
    )
