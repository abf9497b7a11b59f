"""`jaxgemm kernel`."""

import argparse
import ast
from typing import Any

import jaxgemm
from jaxgemm._backends.opencl.choice.defaults import default_config, weight_layout
from jaxgemm._backends.opencl.choice.rules import check_config, check_problem
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.description import GPU_NAMES, describe_named
from jaxgemm._core.opencl_config import OpenCLConfig, rhs_layout
from jaxgemm._core.problem import Product
from jaxgemm._core.reasons import Cause
from jaxgemm._tools.bench import suites
from jaxgemm._tools.cli import arguments

DESCRIPTION = """Print the stand-alone OpenCL source of a product for a Mali GPU, which need not be present.

The source builds with no options, so it can go straight to an offline compiler.

examples:
  jaxgemm kernel 1024x1024x1024 --gpu G52 --dtype f16 --half-sums --prepacked
  jaxgemm kernel 196x320x1440 --epilogue bias+gelu --config 'reshaped_rhs, m0=4, n0=4, k0=4, h0=2'"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", type=arguments.shape_or(), metavar="MxNxK", help="or BxMxNxK for a batch")
    parser.add_argument(
        "--gpu",
        default="G610",
        help=f"{', '.join(GPU_NAMES)}, or a full name such as 'Mali-G52 (Panfrost)' (default: G610)",
    )
    parser.add_argument(
        "--config",
        type=_parse_config,
        help="the arguments of an OpenCLConfig, or one as explain prints it (default: that GPU's default)",
    )
    arguments.add_product_options(parser, "f32")
    parser.add_argument(
        "--activation", metavar="NAME", help="a function of jax.nn, in place of the epilogue's"
    )


def run(args: argparse.Namespace) -> int:
    args.dtype = args.dtype or "float32"
    (case,) = suites.products("", [args.shape], arguments.product_options(args, "xla"))
    activation = {"activation": args.activation} if args.activation else {}
    (plan,) = jaxgemm.explain(case.ours, *case.abstract_arguments(), **activation)
    problem = plan._problem
    assert isinstance(problem, Product)
    if args.activation and (not problem.program.has_activation or plan._has(Cause.UNFUSED)):
        raise ValueError(f"{args.activation} changes nothing or is not elementwise, so no kernel holds it")
    if args.prepacked:
        if args.config is None:
            layout = weight_layout(problem.k, problem.n, problem.dtype, describe_named(args.gpu))
        elif (layout := rhs_layout(args.config)) is None:  # type: ignore[assignment]
            raise ValueError("--prepacked needs a kernel that packs B: reshaped_rhs or reshaped")
        problem = problem.stored_as(b=layout)
    print(kernel_source(problem, args.config, args.gpu))
    return 0


def kernel_source(problem: Product, config: OpenCLConfig | None, gpu: str) -> str:
    """The GEMM kernel, without the kernels that pack its operands. It builds with no options."""
    device = describe_named(gpu)
    check_problem(problem, device)
    config = config or default_config(problem, device)
    check_config(problem, config, device)
    launch = schedule_product(problem, config, device).launches[-1]
    return (
        f"// {problem.dtype}, m={problem.m}, n={problem.n}, k={problem.k}, on Mali-{device.mali_model}\n"
        f"// {config}\n"
        f"// Work items {launch.grid}, rounded up to work-groups of {launch.group}\n\n{launch.source.text}"
    )


def _parse_config(text: str) -> OpenCLConfig:
    """Reads literals only: nothing that the user wrote is run."""

    def literal(node: ast.expr) -> Any:
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        source = text if "OpenCLConfig" in text else f"OpenCLConfig({text})"
        call: Any = ast.parse(source.strip(), mode="eval").body
        values, fields = [*map(literal, call.args)], {key.arg: literal(key.value) for key in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 'native, m0=4, n0=4, k0=4'") from None
    try:
        return OpenCLConfig(*values, **fields)
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
