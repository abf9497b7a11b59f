"""`jaxgemm tune`."""

import argparse
import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from jaxgemm._core.problem import Product
from jaxgemm._dispatch import records
from jaxgemm._dispatch.plans import Plan
from jaxgemm._tools.accuracy import require_memory
from jaxgemm._tools.bench import report, suites
from jaxgemm._tools.bench.shapes import SHAPE_SETS, Shape
from jaxgemm._tools.cli import arguments
from jaxgemm._tools.tuning.search import Search
from jaxgemm._tools.tuning.tune import run_searches, searches_for

DESCRIPTION = """Find the fastest backend and config for some shapes, and keep them for later calls.

A record serves products with the same sizes, type and transposes. To tune exactly the products of
a model, call jaxgemm.tune(fn, *args) instead. Ctrl-C keeps what has been found.

examples:
  jaxgemm tune 512x1024x256 --dtype f16
  jaxgemm tune googlenet --backend opencl --budget 300"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work",
        nargs="+",
        type=arguments.shape_or(SHAPE_SETS),
        metavar="SET|MxNxK",
        help=f"shapes as MxNxK or BxMxNxK, and sets: {', '.join(SHAPE_SETS)}",
    )
    parser.add_argument(
        "--backend", choices=("pallas", "opencl"), help="tune this one (default: all, and pick the fastest)"
    )
    arguments.add_product_options(parser, "f32 on a CPU, otherwise bf16")
    parser.add_argument(
        "--budget",
        type=arguments.positive(float),
        default=60.0,
        metavar="SECONDS",
        help="in all (default: 60)",
    )
    parser.add_argument("--verbose", action="store_true", help="say why each candidate is dropped")
    arguments.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("jaxgemm.tune").setLevel(logging.INFO)
    searches = searches_for(_plans(args))
    try:
        run_searches(searches, args.budget)
    finally:
        rows = [_row(search) for search in searches]
        gains = [row["gain"] for row in rows if row.get("gain")]
        mean = statistics.geometric_mean(gains) if gains else None
        document = {"environment": report.environment(), "results": rows, "geometric_mean": mean}
        arguments.emit(_text(rows, mean), document, args.json)
    return 0 if any(search.winner for search in searches) else 1


def _plans(args: argparse.Namespace) -> Iterator[Plan]:
    options = arguments.product_options(args, args.backend)
    shapes = [shape for item in args.work for shape in SHAPE_SETS.get(item, [item])]
    for case in suites.products("", shapes, options):
        require_memory([*case.operands, case.output])
        yield from case.plans()


def _row(search: Search) -> dict[str, Any]:
    problem, seconds, winner = search.problem, search.standing.seconds, search.winner
    assert isinstance(problem, Product)
    shape = Shape(problem.m, problem.n, problem.k, problem.batch_size)
    row: dict[str, Any] = {"product": f"{shape} {problem.dtype}", "tried": search.tried}
    if winner is None:
        return row
    before = seconds.get(search.default)
    return row | {
        "default": search.default.backend.name,
        "default_us": before and before * 1e6,
        "tuned": winner.backend.name,
        "tuned_us": seconds[winner] * 1e6,
        "gain": before and before / seconds[winner],
        "config": winner.config and str(winner.config),
    }


def _text(rows: Sequence[dict[str, Any]], mean: float | None) -> str:
    table = tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f")
    if mean is None:
        return table
    return f"{table}\n\nGeometric mean of the gains: {mean:.2f}x. Records: {records.records_path()}"
