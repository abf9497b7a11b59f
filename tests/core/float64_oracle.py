"""Random inputs, and comparisons with float64 NumPy."""

import re
import subprocess
import sys
import textwrap
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shapes).encode())])
    arrays = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]
    return arrays if len(arrays) > 1 else arrays[0]


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, tolerance=None):
    """Trees agree in shape and, relative to each array's largest value, to a few roundings of their type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(x) == np.shape(y)
        bound = tolerance or {2: 1, 4: 64, 8: 64}[x.dtype.itemsize] * float(jnp.finfo(x.dtype).eps)
        scale = np.abs(wide(y)[np.isfinite(wide(y))]).max(initial=0)
        np.testing.assert_allclose(wide(x), wide(y), rtol=0, atol=bound * scale)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def xla_operations(fn, *args):
    """The names of the operations that `fn` lowers to."""
    return set(re.findall(r"stablehlo\.(\w+)", jax.jit(fn).lower(*args).as_text()))


def run_python(code, env=None):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
