"""Many threads, and long chains of calls."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import lax
from oracle import assert_close, normal, wide

import jaxgemm


def test_eight_threads_on_a_cold_cache(backend):
    start = threading.Barrier(8)

    def work(seed):
        a, b = normal((11, 19), (19, 23), seed=seed)  # shapes and an activation that no other test has
        start.wait()
        for _ in range(5):
            result = jaxgemm.gemm(
                a,
                b,
                alpha=seed + 2,
                activation=lambda x: x + (17 + seed % 2),
                precision="highest",
                backend=backend,
            )
            assert_close(result, (seed + 2) * wide(a) @ wide(b) + 17 + seed % 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_share_compiled_functions_large_and_tiny(opencl):
    multiply = jax.jit(functools.partial(jaxgemm.matmul, backend="opencl"))

    def work(seed):
        side = 96 if seed % 4 == 0 else 12
        shift = np.roll(np.eye(side, dtype="float32"), 1, axis=1)
        for step in range(200):
            x = normal((side, side), seed=1000 * seed + step)
            np.testing.assert_array_equal(multiply(x, shift), np.roll(x, 1, axis=1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_thousand_chained_calls(backend):
    x, shift = normal((13, 21)), np.roll(np.eye(21, dtype="float32"), 1, axis=1)

    def step(_, x):
        return jaxgemm.matmul(x, shift, backend=backend)

    # Unrolled, a thousand interpreted kernels take minutes to compile.
    unroll = 1000 if backend == "opencl" else 4
    for unrolled in 1, unroll:
        result = jax.jit(functools.partial(lax.fori_loop, 0, 1000, step, unroll=unrolled))(x)
        np.testing.assert_array_equal(result, np.roll(x, 1000, axis=1))
