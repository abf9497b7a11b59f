"""Arguments that several subcommands take."""

import argparse
import json
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax

from jaxgemm._tools.bench.cases import EPILOGUES
from jaxgemm._tools.bench.shapes import Shape
from jaxgemm._tools.bench.suites import TRANSPOSES, Options

_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "f64": "float64"}
_STANDARD_OUTPUT = Path("-")


def shape_or(names: Collection[str] = ()) -> Callable[[str], Shape | str]:
    def parse(text: str) -> Shape | str:
        if text.lower() in names:
            return text.lower()
        try:
            return Shape.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(
                f"{error}{', nor one of ' if names else ''}{', '.join(names)}"
            ) from None

    return parse


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive, finite number")
        return value

    return number


def add_product_options(parser: argparse.ArgumentParser, default_dtype: str) -> None:
    parser.add_argument(
        "--dtype",
        type=lambda text: _DTYPES.get(text, text),
        choices=_DTYPES.values(),
        help=f"the operands' type; f32, f16, bf16 and f64 work too (default: {default_dtype})",
    )
    parser.add_argument(
        "--transposes", type=str.upper, choices=TRANSPOSES, help="T where A, then B, is stored transposed"
    )
    parser.add_argument("--epilogue", choices=EPILOGUES, help="what follows the product (default: nothing)")
    parser.add_argument(
        "--half-sums",
        dest="f16_accumulation",
        action="store_true",
        help="allow f16 sums, as acc_dtype=float16 does",
    )
    parser.add_argument("--prepacked", action="store_true", help="B comes from prepack")


def product_options(args: argparse.Namespace, backend: str | None) -> Options:
    if args.f16_accumulation and args.dtype != "float16":
        raise ValueError("--half-sums needs --dtype f16")
    if args.dtype == "float64":
        jax.config.update("jax_enable_x64", True)  # or JAX would narrow it to float32
    return Options(backend, args.dtype, args.transposes, args.epilogue, args.f16_accumulation, args.prepacked)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const=_STANDARD_OUTPUT,
        type=_json_path,
        metavar="FILE.json",
        help="write the report to this file as well; without a file, print it in place of the text",
    )


def emit(text: str, document: Any, json_path: Path | None) -> None:
    as_json = json.dumps(document, indent=1)
    print(as_json if json_path == _STANDARD_OUTPUT else text)
    if json_path not in (None, _STANDARD_OUTPUT):
        json_path.write_text(as_json + "\n", encoding="utf-8")


def _json_path(text: str) -> Path:
    """Checked now, so that a long run does not end by losing its report."""
    path = Path(text)
    if path == _STANDARD_OUTPUT:
        return path
    if path.suffix.lower() != ".json":
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .json; to print JSON, put --json last")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}")
    return path
