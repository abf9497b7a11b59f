"""Kernels as plain functions that a small kernel calls (AS_FUNCTION in elements.cl), for PoCL on a CPU.

PoCL compiles a kernel's own code three times over, and a function that it calls only once. It also takes
longer to start on a program, or to link a kernel, than to compile a printed one.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from jaxgemm._backends.opencl.codegen.assembly import Source
from jaxgemm._backends.opencl.codegen.job import Launch, pack_sizes

_SIZES_TYPES = {"loops": "uint", "gemm_patches": "PatchSizes"}
_BRIEF_ITEMS = "rearrange", "matrix_add"  # a call would take as long as one of them


def as_function(source: Source) -> str:
    """The source, with its kernel as the function `body`."""
    names = "".join(f"\n#undef {x}" for x in (source.kernel, "__kernel", "get_global_id", "get_global_size"))
    return f"#define AS_FUNCTION 1\n#define {source.kernel} body\n{source.text}{names}\n"


def sizes_type(source: Source) -> str:
    return _SIZES_TYPES.get(source.kernel, "Sizes")


def through_functions(launches: Sequence[Launch]) -> list[Launch]:
    return [
        x if x.source.kernel in _BRIEF_ITEMS else x._replace(source=_with_caller(x.source, len(x.buffers)))
        for x in with_loops_merged(launches)
    ]


def with_loops_merged(launches: Sequence[Launch]) -> list[Launch]:
    """The printed kernels become one, whose last argument says which of them to call."""
    alike = defaultdict[str, dict[Source, int]](dict)  # by what precedes them, with their numbers of buffers
    for launch in (x for x in launches if x.source.kernel == "loops"):
        alike[launch.source.text.rpartition("__kernel")[0]][launch.source] = len(launch.buffers)
    changes = {}
    for start, counts in alike.items():
        merged, most = _merged(start, counts), max(counts.values())
        for number, (source, count) in enumerate(counts.items()):
            changes[source] = merged, (None,) * (most - count), pack_sizes(number)
    return [
        x._replace(source=new[0], buffers=x.buffers + new[1], sizes=new[2])
        if (new := changes.get(x.source))
        else x
        for x in launches
    ]


def _merged(start: str, counts: dict[Source, int]) -> Source:
    parts = (x.text.removeprefix(start).replace("void loops", f"void loops{i}") for i, x in enumerate(counts))
    cases = (f"case {i}: return loops{i}({_buffers(x)}0, place);\n" for i, x in enumerate(counts.values()))
    parameters = f"{_buffers(max(counts.values()), '__global void *')}const uint number MARK_PARAMETER"
    switch = f"__kernel void loops({parameters})\n{{ switch (number) {{\n{''.join(cases)}}} }}"
    return Source("loops", "".join([start, *parts, switch]))


@functools.lru_cache(maxsize=256)
def _with_caller(source: Source, buffers: int) -> Source:
    place = ", ".join(f"get_global_{x}({axis})" for x in ("id", "size") for axis in range(3))
    return source._replace(
        text=f"{as_function(source)}__kernel void {source.kernel}"
        f"({_buffers(buffers, '__global void *')}const {sizes_type(source)} sizes)\n"
        f"{{ const uint place[] = {{{place}}}; body({_buffers(buffers)}sizes, place); }}\n"
    )


def _buffers(count: int, declaration: str = "") -> str:
    return "".join(f"{declaration}buffer{i}, " for i in range(count))
