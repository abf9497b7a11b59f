"""The Hopper kernels behind the planner's interface. Mosaic GPU is imported only when one is launched."""

import importlib
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from jaxgemm._backends.hopper.chip import Chip
from jaxgemm._backends.hopper.choice import attention, expansion, few_rows, grouped, heuristics, quantized
from jaxgemm._backends.hopper.config import (
    AttentionConfig,
    FewRowsConfig,
    GemmConfig,
    GemvConfig,
    WeightOnlyConfig,
)
from jaxgemm._backends.hopper.geometry import Geometry, gemv_misfit, is_exact_f32
from jaxgemm._core.attention import Attention
from jaxgemm._core.backend import Backend, Config, Kernel, launch_once, why_not_lowered
from jaxgemm._core.formats import FORMATS
from jaxgemm._core.problem import (
    BF16,
    F16,
    F32,
    HALF_TYPES,
    Addition,
    Elementwise,
    Problem,
    Product,
    Rearrangement,
)
from jaxgemm._core.reasons import Cause, Reason, UnsupportedError
from jaxgemm._core.target import Purpose

_OLDEST_JAX = (0, 11, 2)
_INDEX_LIMIT = 2**31 - 2**16  # kernels index with 32 bits, and tiles overhang the edges
INSTEAD = 'backend="xla" can'


def check_jax(device_kind: str) -> None:
    if jax.__version_info__[:3] < _OLDEST_JAX:
        raise UnsupportedError(
            f"the kernels for {device_kind} need JAX 0.11.2 or later, not {jax.__version__}; "
            f"{INSTEAD} run on it"
        )


def _check_indices(_: Backend, problem: Problem, __: Config) -> None:
    if isinstance(problem, Product):
        what, size = (
            "the largest of m, n, k and the batch",
            max(problem.m, problem.n, problem.k, problem.batch_size),
        )
    elif isinstance(problem, Attention):
        what, size = "the number of rows", max(problem.size(problem.rows.labels), *problem.sizes)
    elif isinstance(problem, Addition):
        what, size = "the number of elements", problem.size
    elif isinstance(problem, Elementwise):
        what, size = "the number of kilobytes", math.prod(problem.shape) * problem.dtype.itemsize >> 10
    else:
        what, size = "the number of elements in one matrix", math.prod(problem.out_shape[1:])
    if size > _INDEX_LIMIT:
        raise UnsupportedError(
            f"{what} is {size:,}, and the Hopper kernels stop at {_INDEX_LIMIT:,}; {INSTEAD} go further"
        )


def _check_product(hopper: "HopperBackend", problem: Product, config: Config) -> None:
    _check_indices(hopper, problem, config)
    if isinstance(config, GemmConfig):
        misfit = Geometry(problem, config, hopper.chip).misfit()
    else:
        misfit = gemv_misfit(problem) if isinstance(config, GemvConfig) else few_rows.misfit(problem, config)
    if misfit:
        raise ValueError(f"{config} does not fit this product: {misfit}")


def _check_quantized(
    hopper: "HopperBackend", problem: Product, config: GemmConfig | WeightOnlyConfig
) -> None:
    _check_indices(hopper, problem, config)
    expands = isinstance(config, GemmConfig) and not problem.a.is_quantized
    if why := (expansion if expands else quantized).refusal(problem):
        raise UnsupportedError(why)
    if isinstance(config, GemmConfig):
        _check_product(hopper, quantized.as_multiplied(problem), config)
    elif problem.gated and config.splits > 1:
        raise ValueError(f"{config} does not fit this product: a gated one takes no splits")


def _check_attention(hopper: "HopperBackend", problem: Attention, config: AttentionConfig) -> None:
    _check_indices(hopper, problem, config)
    attention.check(problem, config)


def _quantized_candidates(hopper: "HopperBackend", problem: Product) -> Iterable[Config]:
    why, expanded = quantized.refusal(problem), expansion.candidates(problem, hopper.chip)
    if why and not expanded:
        raise UnsupportedError(why)
    offer = heuristics.gemm_candidates if problem.a.is_quantized else quantized.weight_only_candidates
    others = [] if why else [*offer(quantized.as_read(problem), hopper.chip)]
    return [*expanded, *others] if expansion.is_default(problem, hopper.chip) else [*others, *expanded]


def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.kernels.{module}"), name)


def _kernel(name: str, problem_type: type, module: str, **options: Any) -> Kernel:
    """The function of that name in `kernels/<module>.py`."""

    def launch(*arguments: Any) -> Sequence[jax.Array]:
        return _function(module, module)(*arguments)

    if problem_type is not Product:
        return Kernel(name, problem_type, launch, check=options.pop("check", _check_indices), **options)
    check = _check_quantized if "formats" in options else _check_product
    return Kernel(
        name,
        Product,
        launch,
        check=check,
        variant=lambda c: "_split_k" * (getattr(c, "splits", 1) > 1),
        **options,
    )


_QUANTIZED: dict[str, Any] = {"formats": FORMATS, "reads_stacks": True, "candidates": _quantized_candidates}
_FEW_ROWS = {
    "config_type": FewRowsConfig,
    "reads_stacks": True,
    "candidates": lambda hopper, p: few_rows.candidates(p, hopper.chip) if few_rows.is_default(p) else (),
}
_GEMV = {
    "config_type": GemvConfig,
    "candidates": lambda hopper, p: heuristics.gemv_candidates(p, hopper.chip),
}
_GEMM = {
    "config_type": GemmConfig,
    "reads_stacks": True,
    "candidates": lambda hopper, p: (grouped if p.grouped else heuristics).gemm_candidates(p, hopper.chip),
}


@dataclass(frozen=True)
class HopperBackend(Backend):
    device_kind: str
    chip: Chip
    interpret: bool = False  # for tests: runs on the CPU, checking for races

    name = "pallas"
    dtypes = F32, F16, BF16
    takes_groups = True
    kernels: ClassVar[tuple[Kernel, ...]] = (
        _kernel("hopper_few_rows", Product, "few_rows", **_FEW_ROWS),
        _kernel("hopper_row", Product, "gemv", **_GEMV),
        _kernel("hopper_gemm", Product, "gemm", selects=lambda p, _: p.dtype in HALF_TYPES, **_GEMM),
        _kernel("hopper_bf16x6", Product, "gemm", selects=lambda p, _: is_exact_f32(p), **_GEMM),
        _kernel("hopper_tf32", Product, "gemm", selects=lambda p, _: p.dtype == F32, **_GEMM),
        _kernel(
            "hopper_weight_only",
            Product,
            "weight_only",
            config_type=WeightOnlyConfig,
            selects=lambda p, _: not p.a.is_quantized,
            **_QUANTIZED,
        ),
        _kernel(
            "hopper_expanding",
            Product,
            "gemm",
            config_type=GemmConfig,
            selects=lambda p, _: not p.a.is_quantized,
            **_QUANTIZED,
        ),
        _kernel(
            "hopper_8bit",
            Product,
            "gemm",
            config_type=GemmConfig,
            selects=lambda p, _: p.a.is_quantized,
            **_QUANTIZED,
        ),
        _kernel(
            "hopper_attention",
            Attention,
            "attention",
            config_type=AttentionConfig,
            check=_check_attention,
            reads_stacks=True,
            candidates=lambda hopper, problem: attention.candidates(problem, hopper.chip),
        ),
        _kernel("hopper_add", Addition, "add"),
        _kernel("hopper_elementwise", Elementwise, "elementwise"),
        _kernel("hopper_pack", Rearrangement, "pack", selects=lambda p, _: bool(p.layout)),
        _kernel("hopper_transpose", Rearrangement, "transpose"),
    )

    @property
    def device(self) -> str:
        return f"{self.device_kind}, {self.chip.cores} SMs, Mosaic GPU {jax.__version__}"

    def beats_xla(self, problem: Problem) -> bool:
        self.choose(problem)  # which refuses the types that the model does not know
        if isinstance(problem, Attention):
            return attention.beats_xla(problem)
        if isinstance(problem, Elementwise):
            return True
        if isinstance(problem, Product) and problem.is_quantized:
            return expansion.is_default(problem, self.chip) or quantized.beats_xla(problem)
        if isinstance(problem, Product) and problem.grouped:
            return problem.groups > 1  # XLA multiplies every row by every group's matrix
        return (isinstance(problem, Product) and few_rows.is_default(problem)) or heuristics.beats_xla(
            problem, self.chip
        )

    def gates(self, problem: Product) -> bool:
        if not problem.is_quantized:
            return few_rows.is_default(problem) or heuristics.gates(problem, self.chip)
        return self.shared_config([problem]) is not None

    def takes_placing(self, problem: Product, config: Config) -> bool:
        return problem.has_few_rows and isinstance(config, FewRowsConfig | WeightOnlyConfig)

    def takes_norms(self, problem: Product, config: Config) -> bool:
        return problem.has_few_rows and isinstance(config, FewRowsConfig)

    def statistics_config(self, problem: Product) -> Config | None:
        is_plain = problem.batch_size == 1 and not (problem.is_quantized or problem.grouped or problem.gated)
        return (
            heuristics.statistics_config(problem, self.chip)
            if is_plain and problem.dtype in self.dtypes
            else None
        )

    def shared_config(self, problems: Sequence[Product], partner: int = 0) -> Config | None:
        """The kernels for a few rows have such a launch. With a split k, XLA would follow it with more."""
        if all(few_rows.is_default(x) and x.gated == problems[0].gated for x in problems):
            return next(
                few_rows.candidates(problems[0], self.chip, sum(x.n for x in problems), partner), None
            )
        if any(x.grouped or x.a.is_quantized or not x.is_quantized or quantized.refusal(x) for x in problems):
            return None
        if any(expansion.is_default(x.without_epilogue(), self.chip) for x in problems):
            return None
        joined = quantized.as_read(quantized.joined_product(problems))
        config = next(quantized.weight_only_candidates(joined, self.chip))
        return config if config.splits == 1 else None

    def launch_horizontal(
        self, problems: Sequence[Product], config: Config, arguments: Sequence[Sequence[jax.Array]]
    ) -> Sequence[Sequence[jax.Array]]:
        if isinstance(config, GemmConfig):
            return [_function("gemm", "gemm")(self, *problems, config, *arguments[0])]
        module = "few_rows" if isinstance(config, FewRowsConfig) else "weight_only"
        return _function(module, f"{module}_horizontal")(self, problems, config, arguments)

    def copies_b(self, problem: Product, config: Config | None) -> bool:
        if isinstance(config, GemmConfig):
            seen = quantized.as_multiplied(problem) if problem.is_quantized else problem
            return seen.b.storage != problem.b.storage or Geometry(seen, config, self.chip).copies_b
        return problem.is_quantized and (
            not problem.b.k_major or problem.k % quantized.step_length(problem) != 0
        )

    def caveats(self, problem: Product) -> Iterable[Reason]:
        is_transposed = problem.is_quantized and not problem.b.k_major
        return [Cause.TRANSPOSED()] * (is_transposed and not expansion.is_default(problem, self.chip))

    def obstacle(self, problem: Problem, config: Config, purpose: Purpose) -> str | None:
        """A later JAX may not take the kernel. Only `explain` needs a trial: a real lowering finds out."""
        if purpose != "explain":
            return None

        def lower() -> None:
            launch_once.trace(self, problem, config, *problem.arguments).lower(lowering_platforms=("cuda",))

        with ThreadPoolExecutor(1) as outside_any_trace:
            error = outside_any_trace.submit(lower).exception()
        return None if error is None else why_not_lowered(error)
