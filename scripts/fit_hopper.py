"""Measures a Hopper card, and fits the terms of its cost model to the measurements.

cp jaxgemm/_backends/hopper/chips/h100.json jaxgemm/_backends/hopper/chips/new.json  # then edit it
python scripts/fit_hopper.py measure new  # on the card: writes new.csv, in about three minutes
python scripts/fit_hopper.py fit new      # anywhere: rewrites the terms in new.json
"""

import argparse
import csv
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgemm._backends.hopper.chip import CHIPS, Chip, load_chip
from jaxgemm._backends.hopper.choice.cost import estimated_time, xla_time
from jaxgemm._backends.hopper.choice.heuristics import ranked_configs
from jaxgemm._backends.hopper.config import GemmConfig
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._core.problem import Product
from jaxgemm._dispatch.registry import open_backend
from jaxgemm._tools import timing
from jaxgemm._tools.bench import cases
from jaxgemm._tools.bench.shapes import SHAPE_KINDS, Shape, draw_shape, draw_size
from jaxgemm._tools.tuning.workload import Workload

_XLA_EVERY = 3  # products, since its autotuner takes far longer than all of our kernels
# These follow from the data sheet. Left free, they would pass what the card can do, to hide other errors.
_RATES = "multiply", "memory_rate", "l2_rate"
_STEPS = 2.0 ** np.array([1 / 16, 1 / 4, 1])  # factors by which a term is tried larger and smaller
_WEIGHTS = 1, 0.25, 4  # of `errors`. The model is there to rank configs; its times matter only against XLA
# A term moves only if each part of the measurements gains this much. Smaller gains do not carry over to
# other shapes.
_PARTS, _LEAST_GAIN = 3, 0.02


class Work(NamedTuple):
    shape: str
    dtype: str
    transposes: str
    epilogue: str
    precision: str

    @functools.cache  # noqa: B019
    def problem(self) -> Product:
        options = {"epilogue": self.epilogue or None, "precision": self.precision, "backend": "xla"}
        case = cases.product("", Shape.parse(self.shape), self.dtype, transposes=self.transposes, **options)
        return case.plans()[0]._problem


def draw_work(index: int) -> Work:
    """Its seeds are not the benchmark's."""
    draw, kind = random.Random(f"fit {index}"), [*SHAPE_KINDS, "misaligned"][index % (len(SHAPE_KINDS) + 1)]
    is_named = kind in SHAPE_KINDS
    shape = draw_shape(kind, draw) if is_named else Shape(*(draw_size(draw, 512, 5600, 8) for _ in "mnk"))
    dtype, precision = draw.choice(
        [("bfloat16", "default")] * 5 + [("float32", "default"), ("float32", "highest")]
    )
    epilogue = draw.choice(["", "", *cases.EPILOGUES])
    return Work(str(shape), dtype, draw.choice(["NN", "NN", "NT", "TN", "TT"]), epilogue, precision)


def _spell(config: GemmConfig | None) -> str:
    changed = (
        (f for f in dataclasses.fields(config) if getattr(config, f.name) != f.default) if config else ()
    )
    return " ".join(f"{field.name}={int(getattr(config, field.name))}" for field in changed) or "xla"


def _parse(text: str) -> GemmConfig | None:
    pairs = (part.split("=") for part in text.split())
    return None if text == "xla" else GemmConfig(**{name: int(value) for name, value in pairs})


def _measure_share(indices: range, seconds: float, compiled: Any, card: Any) -> list[tuple[Any, ...]]:
    """Every process compiles and checks its share. Then they time theirs, one at a time."""
    deadline = time.monotonic() + seconds
    hopper, xla, races = open_backend("pallas"), open_backend("xla"), {}
    try:
        for index in itertools.takewhile(lambda _: time.monotonic() < deadline, indices):
            work = draw_work(index)
            workload, ranked = Workload(work.problem()), ranked_configs(work.problem(), hopper.chip)
            configs = dict.fromkeys([*ranked[:3], *random.Random(index).choices(ranked[3:24] or ranked, k=3)])
            races[work] = {config: workload.build(hopper, config) for config in configs}
            if index % _XLA_EVERY == 0:
                races[work][None] = workload.build(xla, None)
    finally:
        compiled.wait()
    with card:
        return [
            (*work, _spell(config), round(seconds * 1e6, 2))
            for work, calls in races.items()
            for config, seconds in timing.race(calls, timing.cuda_kernel_time, 2).items()
        ]


def measure(name: str, seconds: float, jobs: int, first: int) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(jobs) as pool:
        shared = manager.Barrier(jobs), manager.Lock()
        shares = pool.starmap(
            _measure_share,
            [(range(first + i, first + 10_000, jobs), seconds, *shared) for i in range(jobs)],
            1,
        )
    with (CHIPS / f"{name}.csv").open("w", newline="") as file:
        rows = [(*Work._fields, "config", "microseconds"), *(row for share in shares for row in share)]
        csv.writer(file, lineterminator="\n").writerows(rows)


Measurements = dict[Work, dict[GemmConfig | None, float]]


def load(path: Path) -> Measurements:
    measurements: Measurements = {}
    with path.open(newline="") as file:
        for *work, config, microseconds in list(csv.reader(file))[1:]:
            measurements.setdefault(Work(*work), {})[_parse(config)] = float(microseconds)
    return measurements


def errors(chip: Chip, measurements: Measurements) -> tuple[float, float, float]:
    """Means of logarithms: modelled over measured times, ours and XLA's, and the chosen over the best."""
    ours, xla, losses = [], [], []
    for work, times in measurements.items():
        problem = work.problem()
        model = {config: estimated_time(Geometry(problem, config, chip)) for config in times if config}
        losses.append(times[min(model, key=model.__getitem__)] / min(times[config] for config in model))
        ours += [model[config] / times[config] for config in model]
        xla += [xla_time(problem, chip) / times[None]] if None in times else []
    return tuple(float(np.abs(np.log(ratios)).mean()) for ratios in (ours, xla, losses))


def fit(name: str) -> None:
    """Coordinate descent from the terms in the file, until none moves. So a second run changes nothing."""
    path, measurements = CHIPS / f"{name}.json", load(CHIPS / f"{name}.csv")
    chip = start = load_chip(path)

    parts = [dict(list(measurements.items())[i::_PARTS]) for i in range(_PARTS)]

    def losses(chip: Chip) -> np.ndarray:
        return np.array([np.dot(errors(chip, part), _WEIGHTS) for part in parts])

    def neighbours(chip: Chip, term: str) -> Sequence[Chip]:
        values = (float(f"{getattr(chip.terms, term) * factor:.4g}") for factor in (*_STEPS, *1 / _STEPS))
        return [dataclasses.replace(chip, terms=dataclasses.replace(chip.terms, **{term: x})) for x in values]

    before, least = None, losses(chip)
    while chip != before:
        before = chip
        for term in (name for name in vars(chip.terms) if name not in _RATES):
            gain, best = max(
                ((min(least - losses(x)), x) for x in neighbours(chip, term)), key=lambda x: x[0]
            )
            if gain > _LEAST_GAIN:
                print(f"{term}: {getattr(chip.terms, term)} to {getattr(best.terms, term)}", flush=True)
                chip, least = best, losses(best)
    for label, each in ("before", start), ("after", chip):
        print(
            "{}: times are off by {:.1%}, XLA's by {:.1%}, and choices lose {:.1%}".format(
                label, *errors(each, measurements)
            )
        )
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"terms": vars(chip.terms)}, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("chip", help="the name of a file in chips/, without .json")
    parser.add_argument("--seconds", type=float, default=120, help="after which no product is added")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--first", type=int, default=0, help="the seed of the first product")
    args = parser.parse_args()
    measure(args.chip, args.seconds, args.jobs, args.first) if args.action == "measure" else fit(args.chip)
