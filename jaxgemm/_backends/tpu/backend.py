"""The TPU kernels behind the planner's interface. None has been timed, so `backend=None` never takes them."""

import re
from dataclasses import dataclass

from jaxgemm._backends.tpu import gemm, moves
from jaxgemm._core.backend import Backend, Kernel
from jaxgemm._core.layout import ceil_div
from jaxgemm._core.problem import BF16, F16, F32, Addition, Product, Rearrangement
from jaxgemm._core.reasons import UnsupportedError

_MIB = 1 << 20


def _check_gemm(tpu: "TpuBackend", problem: Product, config: gemm.TpuConfig) -> None:
    if shortage := tpu.shortage(gemm.vmem_needed(problem, config)):
        raise ValueError(f"{config} {shortage}.")


def _check_pack(tpu: "TpuBackend", problem: Rearrangement, _: None) -> None:
    if problem.layout and (shortage := tpu.shortage(moves.pack_vmem_needed(problem.layout))):
        raise UnsupportedError(
            f"Packing into {problem.layout} {shortage}. Use fewer blocks to a packed row, or backend='xla'."
        )


@dataclass(frozen=True)
class TpuBackend(Backend):
    device_kind: str
    interpret: bool = False  # for tests: runs on the CPU, where stray reads give NaN

    name = "pallas"
    dtypes = F32, F16, BF16
    kernels = (
        Kernel("tpu_gemm", Product, gemm.gemm, gemm.TpuConfig, check=_check_gemm, candidates=gemm.candidates),
        Kernel("tpu_add", Addition, moves.add),
        Kernel("tpu_pack", Rearrangement, moves.pack, selects=lambda p, _: bool(p.layout), check=_check_pack),
        Kernel("tpu_transpose", Rearrangement, moves.transpose),
    )

    @property
    def device(self) -> str:
        return self.device_kind

    @property
    def vmem_bytes(self) -> int:
        """Up to v4 a core has 16 MiB of VMEM, and from v5 on at least 64."""
        generation = re.search(r"\d+", self.device_kind)
        return (60 if generation and int(generation[0]) >= 5 else 15) * _MIB

    def shortage(self, needed: int) -> str | None:
        limit = f"{self.device_kind} gives a kernel {self.vmem_bytes // _MIB} MiB of VMEM"
        return f"needs {ceil_div(needed, _MIB)} MiB, but {limit}" if needed > self.vmem_bytes else None
