"""Tuning records: what `tune` found, in one JSON file that the planner reads once per process.

The format is described in docs/tuning.md. Files of version 1 must open in every later release.
"""

import contextlib
import dataclasses
import functools
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxgemm._core.attention import Attention
from jaxgemm._core.backend import Backend, Config
from jaxgemm._core.problem import F32, Problem, Product
from jaxgemm._core.reasons import UnsupportedError
from jaxgemm._core.target import cache_folder
from jaxgemm._dispatch.registry import XLA

VERSION = 1
_LOCK_TIMEOUT_S = 30
_LAYOUT_FIELDS = "block", "k0", "group", "k_fastest", "interleave"
_REQUIRED_FIELDS = {"product": dict, "backend": str, "device": str, "kernel": str, "config": dict | None}

Record = dict[str, Any]
_Index = dict[str, list[Record]]  # by product

_mutex = threading.RLock()


def records_path() -> Path:
    return cache_folder() / "tuning.json"


def lookup(
    problem: Problem, get_backend: Callable[[str], Backend], name: str | None = None
) -> tuple[Backend, Config | None] | None:
    """The tuned config of backend `name`, or with no name the backend that won here and its config.

    `get_backend` raises UnsupportedError for a backend that is absent. It is called only for products that
    have a record, so that planning opens no device needlessly. The config has passed `Backend.choose`.
    """
    for record, is_own, is_bare in _serving(problem):
        with contextlib.suppress(UnsupportedError, ValueError, TypeError):  # `audit.py` tells users why
            if _is_wanted(record, get_backend, name):
                backend = get_backend(record["backend"])
                config = config_for(problem, record, backend)
                if is_own or (isinstance(problem, Product) and _carries_over(backend, problem, is_bare)):
                    return backend, config
    return None


def config_for(problem: Problem, record: Record, backend: Backend) -> Config | None:
    """The record's config. Raises if it does not fit the product on this backend."""
    if backend.device != record["device"]:
        raise ValueError(f"it is for {record['device']}, and the device is now {backend.device}")
    config = _config_of(record, backend)
    if (kernel := backend.choose(problem, config).kernel) != record["kernel"]:
        raise ValueError(f"it names the kernel {record['kernel']!r}, and its config is for {kernel!r}")
    return config


def _serving(problem: Problem) -> Iterator[tuple[Record, bool, bool]]:
    """Each with whether it is of this very product, and whether of the bare one."""
    with _mutex:
        index = _loaded()
    if index and not isinstance(problem, Product):
        yield from ((record, True, False) for record in index.get(_key(describe(problem)), ()))
    elif index and isinstance(problem, Product):
        own, bare = _key(describe(problem)), _key(describe(problem.without_epilogue()))
        # Where only the backward pass reads a result, the kernel stores the activation's input alone.
        in_full = _key(describe(problem) | {"activation": True, "keeps_preactivation": True})
        for key in dict.fromkeys((own, in_full, bare)):
            yield from ((record, key == own, key == bare) for record in index.get(key, ()))


def every_record() -> list[Record]:
    with _mutex:
        return [record for group in _loaded().values() for record in group]


def of(product: dict[str, Any]) -> list[Record]:
    with _mutex:
        return _loaded().get(_key(product), [])


def make_record(
    problem: Problem,
    backend: Backend,
    config: Config | None,
    *,
    seconds: float,
    default_seconds: float | None,
    fastest_on: str | None,
) -> Record:
    """`fastest_on` is the XLA backend's device if this record beat every other backend there."""
    return {
        "product": describe(problem),
        "backend": backend.name,
        "device": backend.device,
        "kernel": backend.choose(problem, config).kernel,
        "config": config and {name: getattr(config, field) for name, field in _stored_names(config).items()},
        "fastest_on": fastest_on,
        "microseconds": round(seconds * 1e6, 2),
        "default_microseconds": None if default_seconds is None else round(default_seconds * 1e6, 2),
    }


def store(new: Iterable[Record]) -> None:
    """Adds records to this process, and to the file unless it is unwritable or not ours to replace."""
    new = list(new)
    path = records_path()
    with _mutex:
        index = _loaded()
        for record in new:
            key = _key(record["product"])
            index[key] = _merged(index.get(key, []), record)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                records = _read(path)  # afresh: another process may have added to it
                if records is not None:
                    _write(path, functools.reduce(_merged, new, records))
        except OSError as error:
            _warn_once(path, f"cannot be written ({error.strerror or error})")


def describe(problem: Problem) -> dict[str, Any]:
    """What decides a problem's speed, as a record names it.

    These names and values are the file format. Fields at their usual value are left out, so that a later
    release can add one without changing the meaning of older records.
    """
    if isinstance(problem, Attention):
        arrays = [[*x.shape] for x in problem.arguments]
        return {"attention": arrays, "dtype": problem.dtype.name, "steps": len(problem.program.steps)}
    if not isinstance(problem, Product):
        layout = getattr(problem, "layout", None)
        packing = layout and [*(getattr(layout, name) for name in _LAYOUT_FIELDS), problem.k_first]  # type: ignore[union-attr]
        return {
            "move": [[*x.shape] for x in problem.arguments],
            "dtype": problem.dtype.name,
            "layout": packing,
        }
    (out_dtype, *others), matrices = problem.result_dtypes, sum(x.kind == "matrix" for x in problem.inputs)
    optional: dict[str, Any] = {
        "out_dtype": out_dtype != problem.dtype and out_dtype.name,
        "batch": problem.batch_size > 1 and list(problem.batch),
        "a_batch": problem.a.batch != problem.batch and list(problem.a.batch),
        "b_batch": problem.b.batch != problem.batch and list(problem.b.batch),
        "a_patches": problem.a.patches and json.loads(json.dumps(problem.a.patches)),  # as lists
        "transpose_a": problem.transpose_a,
        "transpose_b": problem.transpose_b,
        "precision": problem.dtype == F32
        and problem.precision.name != "DEFAULT"
        and problem.precision.name.lower(),
        "half_sums": problem.f16_accumulation,
        "grouped": problem.grouped and {"side": problem.grouped, "groups": problem.groups},
        "c": problem.has_addend and ("matrix" if matrices else "vector"),
        "matrix_inputs": matrices > 1 and matrices,
        "activation": problem.program.has_activation,
        "keeps_preactivation": bool(others),
        "results": len(others) > 1 and 1 + len(others),
    }
    for field, layout in ("a_layout", problem.a.layout), ("b_layout", problem.b.layout):
        optional[field] = layout and {name: getattr(layout, name) for name in _LAYOUT_FIELDS}
    for field, x in ("a_quantized", problem.a), ("b_quantized", problem.b):
        scales = x.scales and {
            "block": [x.scales.lines, x.scales.k],
            "scale_dtype": x.scales.dtype.name,
            "offset": x.scales.format.has_offset,
            **({"table": x.scales.format.table} if x.scales.format.table else {}),
        }
        optional[field] = x.is_quantized and {"dtype": x.dtype.name, **(scales or {})}
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "dtype": problem.dtype.name}
    return sizes | {field: value for field, value in optional.items() if value}


def forget() -> None:
    """Makes the next lookup read the file again."""
    _loaded.cache_clear()
    _warned.clear()


def _key(product: dict[str, Any]) -> str:
    return json.dumps(product, sort_keys=True)


def _is_wanted(record: Record, get_backend: Callable[[str], Backend], name: str | None) -> bool:
    if name is None:
        return record.get("fastest_on") == get_backend(XLA).device
    return record["backend"] == name


def _carries_over(backend: Backend, problem: Product, from_bare: bool) -> bool:
    """Whether a record serves its product with another epilogue. A bare one must have the same default.

    XLA's win does not carry over: it pays a second pass for the epilogue, and the kernels do not.
    """
    return backend.name != XLA and (
        not from_bare or backend.choose(problem.without_epilogue()).config == backend.choose(problem).config
    )


def _stored_names(config_type: Any) -> dict[str, str]:
    return {x.metadata.get("stored_as", x.name): x.name for x in dataclasses.fields(config_type)}


def _config_of(record: Record, backend: Backend) -> Config | None:
    if record["config"] is None:
        return None
    for kernel in backend.kernels:
        if record["kernel"].startswith(kernel.name):
            names = _stored_names(kernel.config_type)
            retired = getattr(kernel.config_type, "retired_fields", ())
            stored = {name: value for name, value in record["config"].items() if name not in retired}
            values = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
            if unknown := values.keys() - names.keys() - set(names.values()):
                raise ValueError(f"its config has the unknown field {min(unknown)!r}")
            return kernel.config_type(**{names.get(name, name): x for name, x in values.items()})
    raise ValueError(f"there is no kernel {record['kernel']!r}")


def _merged(records: list[Record], new: Record) -> list[Record]:
    """`records` with `new` in place of its predecessor, and at most one winner per product and device."""
    kept = []
    for old in records:
        if old["product"] == new["product"]:
            if (old["backend"], old["device"]) == (new["backend"], new["device"]):
                # Tuning one backend by name does not reopen the contest between backends.
                new = new | {"fastest_on": new["fastest_on"] or old.get("fastest_on")}
                continue
            if new["fastest_on"] and old.get("fastest_on") == new["fastest_on"]:
                old = old | {"fastest_on": None}
        kept.append(old)
    return [*kept, new]


@functools.cache
def _loaded() -> _Index:
    index: _Index = {}
    for number, record in enumerate(_read(records_path()) or (), 1):
        index.setdefault(_key(record["product"]), []).append(record | {"number": number})
    return index


def _read(path: Path) -> list[Record] | None:
    """The file's records, or None if it exists but cannot be understood and must be left alone."""
    try:
        return _parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        _warn_once(path, f"cannot be read ({error.strerror})")
    except (ValueError, RecursionError) as error:
        _warn_once(path, f"is ignored and left as it is ({error}); repair or remove it")
    return None


def _parse(data: bytes) -> list[Record]:
    document = json.loads(data)
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no whole number as its version")
    if version > VERSION:
        raise ValueError(f"it has version {version}, from a newer jaxgemm; this one reads up to {VERSION}")
    records = document.get("records")
    if not isinstance(records, list):
        raise ValueError("it has no list of records")
    for number, record in enumerate(records, 1):
        for field, kind in _REQUIRED_FIELDS.items():
            if not (isinstance(record, dict) and isinstance(record.get(field, ...), kind)):  # type: ignore[arg-type]
                raise ValueError(f"record {number} has no valid {field!r}")
    return records


def _write(path: Path, records: list[Record]) -> None:
    """Replaces the file in one step, so that readers need no lock. The caller holds the writers' lock."""
    draft = path.with_suffix(".tmp")
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"version": VERSION, "records": records}, file, indent=1)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


_warned: set[Path] = set()


def _warn_once(path: Path, problem: str) -> None:
    if path not in _warned:
        _warned.add(path)
        message = f"The jaxgemm tuning file {path} {problem}. New tuning results last for this process only."
        warnings.warn(message, stacklevel=2)
