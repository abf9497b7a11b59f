"""`jaxgemm selftest`."""

import argparse
import os

import jax

from jaxgemm._dispatch import registry
from jaxgemm._tools.bench import report, runner
from jaxgemm._tools.bench import selftest as coverage
from jaxgemm._tools.cli import arguments, devices

DESCRIPTION = """Check every kernel family and mode on this machine's devices, and time them.

Each result is compared in full with float64. Takes a few minutes, and exits with 1 if any value is
wrong or any kernel fails. For a bug report, attach the file from:

  jaxgemm selftest --json report.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=("pallas", "opencl"), help="check this one (default: all present)"
    )
    parser.add_argument("--only", metavar="TEXT", default="", help="run the checks whose names contain TEXT")
    arguments.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if jax.default_backend() == "cpu":
        jax.config.update("jax_enable_x64", True)  # for the f64 kernels
    backends = [registry.open_backend(args.backend)] if args.backend else registry.available()
    cases = [case for backend in backends for case in coverage.cases_for(backend) if args.only in case.name]
    if not cases:
        raise ValueError(f"no check's name contains {args.only!r}" if args.only else "no kernels run here")
    found = devices.survey()
    results = list(runner.run(cases, jobs=os.cpu_count() or 1, rounds=1))
    failed = sum(bool(result.failures) for result in results)
    verdict = f"{len(results) - failed} passed, {failed} failed"
    text = "\n\n".join([devices.as_text(found), report.as_tables(results), verdict])
    arguments.emit(text, {"passed": not failed, "devices": found} | report.as_json(results), args.json)
    return int(failed > 0)
