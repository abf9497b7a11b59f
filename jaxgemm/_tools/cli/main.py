"""Parses the command line and turns a user's mistake into one line."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._dispatch import audit
from jaxgemm._tools.cli import bench, devices, kernel, selftest, tune

_COMMANDS = {"devices": devices, "selftest": selftest, "bench": bench, "tune": tune, "kernel": kernel}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxgemm", description="Check, measure and tune jaxgemm's kernels on this machine.")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name,
                help=module.DESCRIPTION.splitlines()[0],
                description=module.DESCRIPTION,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        if arguments.command in ("bench", "tune"):  # the others that depend on records list these themselves
            for line in audit.skipped():
                print(f"jaxgemm {arguments.command}: {line}.", file=sys.stderr)
        return _COMMANDS[arguments.command].run(arguments)
    except (UnsupportedError, ValueError, OSError) as error:
        print(f"jaxgemm {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"jaxgemm {arguments.command}: interrupted", file=sys.stderr)
        return 130
