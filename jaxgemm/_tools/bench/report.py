"""Results as tables and as JSON."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Sequence
from typing import Any

import jax
from tabulate import tabulate

from jaxgemm._tools.bench.runner import OURS, Result, geometric_means


def environment() -> dict[str, Any]:
    device = jax.devices()[0]
    versions = {found.name: found.version for found in importlib.metadata.distributions()}
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {name: versions.get(name) for name in ("jaxgemm", "jax", "jaxlib", "numpy", "pyopencl")},
        "jax_device": device.device_kind,
        "jax_runtime": device.client.platform_version,
    }


def by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "environment": environment(),
        "results": [dataclasses.asdict(result) | {"ratios": result.ratios} for result in results],
        "geometric_means": {group: geometric_means(members) for group, members in by_group(results).items()},
    }


def as_tables(results: Sequence[Result]) -> str:
    tables = [_table(group, members) for group, members in by_group(results).items()]
    failures = [
        f"FAILED {result.group}, {result.case}, {name}: {failure}"
        for result in results
        for name, failure in result.failures.items()
    ]
    legend = "Times are in microseconds; 'vs' is the peer's time over ours. Errors are relative to float64."
    return "\n\n".join([*tables, legend, *failures])


def _table(group: str, results: Sequence[Result]) -> str:
    rows = [_row(result) for result in results]
    if len(results) > 1 and (means := geometric_means(results)):
        rows.append(
            {"case": "geometric mean"} | {f"vs {peer}": f"{mean:.2f}x" for peer, mean in means.items()}
        )
    setting = dict.fromkeys([*(result.device for result in results), *(result.timer for result in results)])
    title = "; ".join(part for part in (group, *setting) if part)
    return f"{title}\n" + tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def _row(result: Result) -> dict[str, str]:
    row = {"case": result.case, "kernel": f"{result.backend} {result.kernel}"}
    for name, measurement in result.contenders.items():
        row[name] = "FAILED" if measurement.failure else _microseconds(measurement.seconds)
        if name == OURS:
            row["rate"] = _rate(result)
        elif name in result.ratios:
            row[f"vs {name}"] = f"{result.ratios[name]:.2f}x"
    for name, title in (OURS, "error"), ("XLA", "XLA's"):
        if name in result.contenders and (error := result.contenders[name].error) is not None:
            row[title] = f"{error:.1e}"
    if result.is_whole_job:
        row["scratch GB"] = "; ".join(
            f"{(x.scratch_bytes or 0) / 1e9:.2f}" for x in result.contenders.values()
        )
    if result.extra_bytes is not None:
        row["arrays MB"] = f"{result.bytes / 1e6:.1f}"
        row["extra MB"] = f"{result.extra_bytes / 1e6:.1f}"
    return row


def _microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.{1 if seconds < 1e-3 else 0}f}"


def _rate(result: Result) -> str:
    if not result.ours.seconds:
        return ""
    rate = (result.flops or result.bytes) / result.ours.seconds
    prefix, scale = ("T", 1e12) if rate >= 1e12 else ("G", 1e9)
    return f"{rate / scale:.3g} {prefix}{'FLOP' if result.flops else 'B'}/s"
