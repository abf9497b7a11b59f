"""`a + beta * b` on Hopper."""

import math

import jax
import jax.numpy as jnp

from jaxgemm._epilogue import addend
from jaxgemm._pallas.hopper.elementwise import Load, map_elements
from jaxgemm._pallas.hopper.mosaic import Ref
from jaxgemm._pallas.hopper.schedule import matrix_index
from jaxgemm._problem import Addition


def add(
    problem: Addition, a: jax.Array, b: jax.Array, beta: jax.Array, *, interpret: bool = False
) -> jax.Array:
    def compute(matrix: jax.Array, load: Load, a_gmem: Ref, b_gmem: Ref, beta_gmem: Ref) -> list[jax.Array]:
        x = load(a_gmem.at[matrix_index(matrix, problem.batch, problem.a_batch)]).astype(jnp.float32)
        y = load(b_gmem.at[matrix_index(matrix, problem.batch, problem.b_batch)])
        scale = beta_gmem[matrix_index(matrix, problem.batch, problem.beta_batch)]
        return [(x + addend(y, scale, jnp.float32, in_kernel=True)).astype(problem.dtype)]

    out = map_elements(
        "jaxgemm_add",
        compute,
        a.reshape(-1, problem.size),
        b.reshape(-1, problem.size),
        beta.reshape(-1),
        out_type=jax.ShapeDtypeStruct((math.prod(problem.batch), 1, problem.size), problem.dtype),
        interpret=interpret,
    )
    return out.reshape(*problem.batch, problem.size)
