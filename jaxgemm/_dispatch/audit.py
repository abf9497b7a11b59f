"""Which tuning records are skipped, and why. The planner itself passes over them in silence."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgemm._core.formats import AFFINE, Scaled
from jaxgemm._core.layout import Layout
from jaxgemm._core.problem import INT32, Input, Major, Operand, Patches, Product, Scales, Storage
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError
from jaxgemm._dispatch import records, region_choice, registry
from jaxgemm._dispatch.plans import Plan
from jaxgemm._dispatch.records import Record
from jaxgemm._dispatch.registry import XLA

_OF_THE_EPILOGUE = "c", "matrix_inputs", "activation", "keeps_preactivation", "results"
_OTHER_WORK = {"move": "a move", "attention": "an attention"}


def skipped() -> list[Reason]:
    """All in the file that serve nothing here, or no longer steer `backend=None`."""
    found = ((record, _fault(record) or _lost_win(record)) for record in records.every_record())
    return [_message(record, why) for record, why in found if why]


def skipped_for(plan: Plan) -> list[Reason]:
    """Those that would have steered this plan."""
    problem, name = plan._problem, plan._request.backend
    if (
        not isinstance(problem, Product)
        or plan._request.config
        or name == XLA
        or plan._has(Cause.TUNED, Cause.TUNED_CONFIG)
    ):
        return []
    keys = [records.describe(problem), records.describe(problem.without_epilogue())]
    found = (record for key in keys[: 1 + (keys[0] != keys[1])] for record in records.of(key))
    wanted = (x for x in found if (x["backend"] == name if name else x.get("fastest_on")))
    return [_message(x, why) for x in wanted if (why := _fault(x) or (not name and _lost_win(x)))]


def skipped_for_function(digest: str) -> list[Reason]:
    return [_message(x, why) for x in records.of({"regions": digest}) if (why := _fault(x))]


def _message(record: Record, why: str) -> Reason:
    sizes = "x".join(str(record["product"].get(axis, "?")) for axis in "mnk")
    sizes = next((text for key, text in _OTHER_WORK.items() if key in record["product"]), sizes)
    what = "a function's regions" if "regions" in record["product"] else f"{sizes} on {record['backend']}"
    number = record.get("number", "of this process")
    return Cause.SKIPPED_RECORD(number, what, records.records_path(), why)


def _fault(record: Record) -> str | None:
    try:
        if record["backend"] not in registry.names():
            return f"there is no backend {record['backend']!r}"
        backend = registry.open_backend(record["backend"])
        if record["product"].keys().isdisjoint({"regions", *_OTHER_WORK}):
            records.config_for(_bare_product(record["product"]), record, backend)
        elif record["device"] != backend.device:
            return f"it is for {record['device']}, and the device is now {backend.device}"
        elif (
            "regions" in record["product"]
            and (record["config"] or {}).get("choice") not in region_choice.CHOICES
        ):
            return f"its choice is none of {region_choice.CHOICES}"
    except (UnsupportedError, ValueError, TypeError) as error:
        return str(error).rstrip(".")
    return None


def _lost_win(record: Record) -> str | None:
    before, now = record.get("fastest_on"), registry.open_backend(XLA).device
    return (
        f"it was fastest beside {before}, and backend=None now faces {now}"
        if before and before != now
        else None
    )


def _bare_product(description: dict[str, Any]) -> Product:
    """The inverse of `records.describe`, but for the epilogue."""
    try:
        problem = _product(**{key: x for key, x in description.items() if key not in _OF_THE_EPILOGUE})
        is_same = records.describe(problem).items() <= description.items()
    except (TypeError, ValueError, KeyError, AttributeError):
        is_same = False
    if not is_same or not all(type(size) is int and size > 0 for size in (problem.m, problem.n, problem.k)):
        raise ValueError(f"no product is described as {description}")
    return problem


def _product(*, m: int, n: int, k: int, dtype: str, **usual: Any) -> Product:
    groups = usual.pop("grouped", None)
    batch = tuple(usual.pop("batch", None) or (1 for _ in usual.get("a_batch") or usual.get("b_batch") or ()))
    batch = batch or (1,) * bool(groups)

    def operand(side: str, k_major: bool) -> Operand:
        layout, form = usual.pop(f"{side}_layout", None), usual.pop(f"{side}_quantized", {})
        storage: Storage = Layout(**layout) if layout else Major.K if k_major else Major.MN
        if patches := usual.pop(f"{side}_patches", None):
            storage = Patches(*patches[:2], *(tuple(map(tuple, axes)) for axes in patches[2:]))  # type: ignore[arg-type]
        x = Operand(jnp.dtype(form.get("dtype", dtype)), storage, tuple(usual.pop(f"{side}_batch", batch)))
        if "block" not in form:
            return x
        lines, along = form["block"]
        return replace(
            x,
            scales=Scales(
                jnp.dtype(form["scale_dtype"]),
                lines,
                along,
                AFFINE if form["offset"] else Scaled(form.get("table", "")),
            ),
        )

    problem = Product(
        m=m,
        n=n,
        k=k,
        a=operand("a", not usual.pop("transpose_a", False)),
        b=operand("b", usual.pop("transpose_b", False)),
        result_dtypes=(jnp.dtype(usual.pop("out_dtype", dtype)),),
        batch=batch,
        precision=lax.Precision(usual.pop("precision", "default")),
        f16_accumulation=usual.pop("half_sums", False),
        grouped=groups and groups["side"],
        inputs=(Input((*batch[:-1], groups["groups"], 1, 1), INT32),) if groups else (),
    )
    if usual:
        raise ValueError(usual)
    return problem
