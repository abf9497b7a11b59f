"""Writes the default kernels of a Mali into a folder, for an offline compiler. No device is needed.

    python scripts/mali_kernels.py "Mali-G610 (Panfrost)" kernels/

Each is a hard case for registers: it has a bias and a GELU, and unless it is called aligned, no block divides
its sizes.
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgemm
from jaxgemm._backends.opencl.backend import schedule
from jaxgemm._backends.opencl.choice import defaults, quantized
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.codegen.job import Job
from jaxgemm._backends.opencl.description import Description, describe_named
from jaxgemm._backends.opencl.passes.attention import attend_p, offer_attention
from jaxgemm._backends.opencl.passes.region_job import RegionJob
from jaxgemm._core.blocks import E4M3, INT4, INT8
from jaxgemm._core.formats import AFFINE, Scaled
from jaxgemm._core.problem import F16, F32, Major, Operand, Patches, Product, Scales
from jaxgemm._dispatch.plans import Request
from jaxgemm._ir.graph import Graph
from jaxgemm._ir.nodes import Scope, Substitute


def layer(m: int, k: int, dtype: str, n: int = 517) -> Product:
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(m, k), (k, n), (n,)])
    (plan,) = jaxgemm.explain(jaxgemm.gemm, *arrays, activation="gelu", backend="xla")
    assert isinstance(plan._problem, Product)
    return plan._problem


def products(device: Description, longer: int) -> Iterator[tuple[str, Job]]:
    for name in "float32", "float16", "bfloat16", "f16-accumulation":
        dtype = name.replace("f16-accumulation", "float16")
        many, one = (
            replace(layer(m, 515 + longer, dtype), f16_accumulation=name == "f16-accumulation")
            for m in (515, 1)
        )
        layout = defaults.weight_layout(many.k, 517, many.dtype, device)
        problems = {
            "NN": many,
            "NT": many.stored_as(b=Major.K),
            "TN": many.stored_as(Major.MN),
            "one-row": one,
            "packed": many.stored_as(b=layout),
            "packed-131-rows": replace(many, m=131).stored_as(b=layout),
        }
        if name != "bfloat16":  # whose loops are f16's
            aligned = replace(layer(512, 512 + longer, dtype, n=512), f16_accumulation=many.f16_accumulation)
            problems["aligned"], problems["aligned-NT"] = aligned, aligned.stored_as(b=Major.K)
            problems["aligned-packed"] = aligned.stored_as(b=layout)
            problems["aligned-packed-one-row"] = replace(aligned, m=1).stored_as(b=layout)
        for kind, problem in problems.items():
            yield f"dense-{name}-{kind}", schedule(problem, defaults.default_config(problem, device), device)
        for run in 9 + 3 * longer // 4, 48 + 3 * longer // 4:
            problem = replace(many, m=23 * 23, k=3 * run)
            patches = Patches(0, run, ((23, run // 3), (23, 25 * run // 3)), ((3, 25 * run // 3),))
            problem = defaults.on_patches(problem, patches, device)
            config = defaults.default_config(problem, device)
            yield f"patches-{name}-{run // 3}-channels", schedule_product(problem, config, device)


def quantized_products(device: Description, longer: int) -> Iterator[tuple[str, Job]]:
    weights = {
        "int4": Operand(INT4, Major.K, scales=Scales(F16, 1, 32)),
        "int4-offsets": Operand(INT4, Major.K, scales=Scales(F16, 1, 32, AFFINE)),
        "nf4": Operand(INT4, Major.K, scales=Scales(F16, 1, 32, Scaled("nf4"))),
        "int8": Operand(INT8, Major.K, scales=Scales(F16, 1, 1 << 20)),
        "fp8": Operand(E4M3, Major.K, scales=Scales(F16, 128, 128)),
    }
    for (name, b), m, k in itertools.product(weights.items(), (1, 2, 515), (544 + longer, 515 + longer)):
        problem = replace(layer(m, k, "float16"), b=b)
        yield (
            f"quantized-{name}-{m}x{k}",
            schedule(problem, next(quantized.candidates(problem, device)), device),
        )
    problem = replace(layer(515, 544 + longer, "float16"), a=weights["int8"], b=weights["int8"])
    yield "quantized-int8-by-int8", schedule(problem, next(quantized.candidates(problem, device)), device)
    has_dot = device.architecture == "valhall" and not device.driver.startswith("rusticl 25.0")
    device, rows = replace(device, has_integer_dot=has_dot), Scales(F32, 1, 32)
    for name in "int4", "int4-offsets", "int8":
        rounded = replace(problem, a=Operand(INT8, Major.K, scales=rows), b=weights[name])
        yield (
            f"quantized-rounded-by-{name}",
            schedule(rounded, next(quantized.candidates(rounded, device)), device),
        )


def grouped_products(device: Description, longer: int) -> Iterator[tuple[str, Job]]:
    def step(x: jax.Array, w: jax.Array, sizes: jax.Array, bias: jax.Array) -> Any:
        y, backward = jax.vjp(lambda x, w: jax.nn.gelu(lax.ragged_dot(x, w, sizes) + bias), x, w)
        return y, backward(y)

    for dtype in "float32", "float16":
        likes = [
            ((515, 544 + longer), dtype),
            ((8, 544 + longer, 517), dtype),
            ((8,), "int32"),
            ((517,), dtype),
        ]
        plans = jaxgemm.explain(
            jaxgemm.accelerate(step, backend="xla"), *(jax.ShapeDtypeStruct(*x) for x in likes)
        )
        problems: dict[str, Any] = {plan.product.split()[2].rstrip(","): plan._problem for plan in plans}
        problems["packed"] = problems["NN"].stored_as(
            b=defaults.weight_layout(544 + longer, 517, jnp.dtype(dtype), device)
        )
        for kind, problem in problems.items():
            yield (
                f"grouped-{dtype}-{kind}",
                schedule(problem, defaults.default_config(problem, device), device),
            )
    for m in 4, 515:
        problem = replace(problems["NN"], m=m, b=Operand(INT4, Major.K, (8,), scales=Scales(F16, 1, 32)))
        yield f"grouped-int4-{m}-rows", schedule(problem, next(quantized.candidates(problem, device)), device)


def loops(device: Description, longer: int) -> Iterator[tuple[str, Job]]:
    def norm(x: jax.Array) -> jax.Array:
        return jax.nn.gelu((x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True)) * x[0, 0, 0])

    def depthwise(x: jax.Array) -> jax.Array:  # it has a pool's loops, and a second operand
        return jax.nn.relu6(
            lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") * x[:1, :1, :1]
        )

    steps = {"norm": norm, "softmax": jax.nn.softmax, "pool": depthwise, "pad": lambda x: jnp.pad(x, 1)}
    backend: Any = SimpleNamespace(runtime=SimpleNamespace(description=device))
    for (name, step), dtype in itertools.product(steps.items(), ("float32", "float16")):
        traced = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((1, 23, 23, 384 + 2 * longer), dtype))
        yield f"loops-{name}-{dtype}", RegionJob(traced, backend).job


def attentions(device: Description, longer: int) -> Iterator[tuple[str, Job]]:
    def step(
        x: jax.Array, keys: jax.Array, values: jax.Array, at: jax.Array, is_word: jax.Array
    ) -> jax.Array:
        keys, values = (lax.dynamic_update_slice_in_dim(y, x, at, 1) for y in (keys, values))
        is_visible = (jnp.arange(keys.shape[1]) <= at + jnp.arange(x.shape[1])[:, None]) & is_word
        scores = 30 * jnp.tanh(x @ keys.mT / 240)
        return jax.nn.softmax(jnp.where(is_visible, scores, -1e4)) @ values

    backend: Any = SimpleNamespace(runtime=SimpleNamespace(description=device))
    for queries, width, dtype in itertools.product((1, 131), (64, 128, 50), ("float32", "float16")):
        cache = (9, 515 + longer, width), dtype
        likes = ((9, queries, width), dtype), cache, cache, ((), "int32"), ((515 + longer,), "bool")
        traced = jax.make_jaxpr(step)(*(jax.ShapeDtypeStruct(*x) for x in likes))
        graph = offer_attention(Graph(traced, Scope(Request())), device, lambda _: True).commit()
        (node,) = (x for x in graph.nodes if x.name == attend_p.name)
        alone = Substitute.tracing(functools.partial(attend_p.bind, **node.params), node.inputs)
        yield f"attention-{dtype}-{queries}x{width}", RegionJob(alone.jaxpr, backend).job


def default_kernels(device: Description) -> Iterator[tuple[str, str]]:
    """Names and sources."""
    kinds = products, quantized_products, grouped_products, loops, attentions
    for kind, (suffix, longer) in itertools.product(kinds, {"": 0, "-long": 8192}.items()):
        yield from ((name + suffix, job.launches[-1].source.text) for name, job in kind(device, longer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpu", type=describe_named, help="as for `jaxgemm kernel --gpu`")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, text in default_kernels(args.gpu):
        (args.folder / f"{name}.cl").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
