"""`jaxgemm bench`."""

import argparse
import os

import jax

from jaxgemm._tools.bench import report, runner, suites
from jaxgemm._tools.bench.cases import Case
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.cli import arguments

DESCRIPTION = """Time jaxgemm beside XLA and other libraries.

Every result is checked against float64 first. The contenders then alternate under one timer:
kernel time on NVIDIA GPUs, wall time elsewhere. Exits with 1 if a result is wrong or a case fails.

The options that describe a product apply to shapes, to the dense, fused, odd, skinny and batched
suites and to the networks. Other suites may fix their own; each row names what was run.

examples:
  jaxgemm bench square decode
  jaxgemm bench 4096x4096x1024 --dtype f16 --epilogue bias+gelu --json results.json

suites:
""" + "\n".join(
    [f"  {name:12} {suite.about}" for name, suite in suites.SUITES.items()]
    + [f"  {name:12} = {' '.join(members)}" for name, members in suites.COLLECTIONS.items()]
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work",
        nargs="*",
        type=arguments.shape_or([*suites.SUITES, *suites.COLLECTIONS]),
        metavar="SUITE|MxNxK",
        help="suites, and shapes as MxNxK or BxMxNxK (default: cpu, or hopper where JAX has an accelerator)",
    )
    parser.add_argument(
        "--backend",
        choices=("pallas", "opencl", "xla", "auto"),
        help="auto is backend=None (default: opencl, or pallas where JAX has an accelerator)",
    )
    arguments.add_product_options(parser, "the suite's own; f32 on a CPU, otherwise bf16")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the cases whose names contain TEXT")
    parser.add_argument(
        "--rounds", type=arguments.positive(int), default=3, help="samplings of each contender (default: 3)"
    )
    parser.add_argument(
        "--jobs",
        type=arguments.positive(int),
        default=os.cpu_count(),
        help="compilations at a time; with 1, the JSON's first_call_s is undisturbed (default: cores)",
    )
    arguments.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    cases = [case for case in _cases(args) if args.only in case.name]
    if not cases:
        raise ValueError(f"no case's name contains {args.only!r}")
    results = []
    try:
        for result in runner.run(cases, jobs=args.jobs, rounds=args.rounds):
            results.append(result)  # one by one, to keep them on Ctrl-C
    finally:
        if results:
            arguments.emit(report.as_tables(results), report.as_json(results), args.json)
    return int(any(result.failures for result in results))


def _cases(args: argparse.Namespace) -> list[Case]:
    on_cpu = jax.default_backend() == "cpu"
    backend = args.backend or ("opencl" if on_cpu else "pallas")
    options = arguments.product_options(args, None if backend == "auto" else backend)
    work = args.work or ["cpu" if on_cpu else "hopper"]
    names = [name for item in work if isinstance(item, str) for name in suites.COLLECTIONS.get(item, [item])]
    cases = [case for name in dict.fromkeys(names) for case in suites.SUITES[name].cases(options)]
    return [*cases, *suites.products("shapes", [item for item in work if isinstance(item, Shape)], options)]
