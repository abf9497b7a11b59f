"""One process of a data-parallel training step: `distributed_step.py PORT PROCESS BACKEND...`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgemm


def step(backend, weights, bias, x):
    def loss(weights, bias):
        return jnp.square(jaxgemm.gemm(x, weights, bias, activation="tanh", backend=backend)).sum() / 2

    gradients = jax.grad(loss, (0, 1))(weights, bias)
    return weights - 0.1 * gradients[0], bias - 0.1 * gradients[1]


def main(port, process, *backends):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rng = np.random.default_rng(0)
    weights, bias, x = (rng.standard_normal(shape, "float32") / 3 for shape in ((21, 33), (33,), (26, 21)))
    y = np.tanh(x.astype("float64") @ weights + bias)
    dz = y * (1 - y * y)
    expected = weights - 0.1 * x.T @ dz, bias - 0.1 * dz.sum(0)

    for axis_type, backend in [*((AxisType.Explicit, x) for x in backends), (AxisType.Auto, "pallas")]:
        mesh = jax.make_mesh((2,), ("data",), (axis_type,))
        args = [
            jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
            for array, spec in ((weights, P()), (bias, P()), (x, P("data")))
        ]
        with jax.set_mesh(mesh):
            plans = jaxgemm.explain(step, backend, *args)
            assert [(plan.backend, plan.product.split()[0]) for plan in plans] == [
                (backend, "13x33x21"),
                (backend, "21x33x13"),
            ], plans
            for result, value in zip(jax.jit(functools.partial(step, backend))(*args), expected, strict=True):
                np.testing.assert_allclose(result.addressable_data(0), value, atol=1e-5)
            print(backend, "agrees")


if __name__ == "__main__":
    main(*sys.argv[1:])
