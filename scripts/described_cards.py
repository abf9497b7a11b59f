"""Cards that XLA's compiler is only told about. The sizes that limit a kernel are each card's own."""

from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

jax.config.update("jax_platforms", "cpu")


class Card(NamedTuple):
    capability: tuple[int, int]
    cores: int
    shared_kb: int  # for a block


H100 = "NVIDIA H100 80GB HBM3"
CARDS = {
    "NVIDIA A100-SXM4-80GB": Card((8, 0), 108, 163),
    "NVIDIA A10": Card((8, 6), 72, 99),
    "NVIDIA L4": Card((8, 9), 58, 99),
    H100: Card((9, 0), 132, 227),
    "NVIDIA B200": Card((10, 0), 148, 227),
    "NVIDIA GeForce RTX 5090": Card((12, 0), 170, 99),
}


def described(name: str, count: int = 1) -> list[Any]:
    (major, minor), cores, shared_kb = CARDS[name]
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    config = f"""platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: {cores}
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared_kb << 10}
      shared_memory_per_core: {shared_kb + 1 << 10} fpus_per_core: 128
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: 3350000000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
      device_memory_size: 85100068864
      cuda_compute_capability {{ major: {major} minor: {minor} {features} }} }}"""
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


def on_card(name: str, mesh: AbstractMesh | None = None) -> Any:
    """A context in which programs are traced and lowered for it."""
    device = AbstractDevice(name, CARDS[name].cores, "gpu")
    return jax.sharding.use_abstract_mesh((mesh or AbstractMesh((), ())).update(abstract_device=device))
