"""Ways to look at what JAX makes of a function, and at another process."""

import gc
import re
import subprocess
import sys
import textwrap
import time
from unittest import mock

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxgemm._ops.rearrange import Rearrange

H100 = AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
TPU = AbstractDevice("TPU v5 lite", 1, "tpu")


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def xla_operations(fn, *args):
    """The names of the operations that `fn` lowers to."""
    return set(re.findall(r"stablehlo\.(\w+)", jax.jit(fn).lower(*args).as_text()))


def rearranges(fn, *args):
    """Whether `fn` packs or unpacks anything."""
    with mock.patch.object(Rearrange, "run", autospec=True, side_effect=Rearrange.run) as run:
        jax.jit(fn).lower(*args)
    return run.called


def on_abstract(device):
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def lowered_for(device, fn, *args):
    with on_abstract(device):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(device.platform,)).as_text()


def is_freed(leftovers):
    """Whether `leftovers()` comes to be empty.

    XLA's thread holds an executable until just after its results are ready. JAX then drops the executable's
    Python objects in the next collection, so a single one may come too soon.
    """
    for _ in range(200):
        gc.collect()
        if not leftovers():
            return True
        time.sleep(0.05)
    return False


def run_python(code, env=None):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
