"""What jaxgemm assumes of JAX's insides, and that `explain` tells what lowering does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inspection import H100, lowered_for, on_abstract, run_python
from jax.sharding import AbstractDevice, NamedSharding
from problems import needs_kernels

import jaxgemm
from jaxgemm._jax import internals

pytestmark = pytest.mark.follows_jax
LARGE = jax.ShapeDtypeStruct((4096, 1024), "bfloat16"), jax.ShapeDtypeStruct((1024, 4096), "bfloat16")


def test_this_jax_has_every_private_name():
    assert internals.MISSING == []


def test_lowering_says_where_a_step_lies_and_what_is_donated(monkeypatch):
    seen = []
    for name in "donations", "devices_of":
        real = getattr(internals, name)
        monkeypatch.setattr(internals, name, lambda *x, real=real: seen.append(real(*x)) or seen[-1])
    jax.jit(jaxgemm.accelerate(lambda x, y: x + y), donate_argnums=1).lower(np.ones(3), np.ones(3))
    assert seen == [(1,), (1, ())]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config:compute_on_context_manager", "checkify:error_checks"])
def test_without_a_private_name_products_still_run(name):
    code = f"""
        import pkgutil, numpy as np
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda x: resolve(x + "_gone" * x.endswith({name!r}))
        import jax, jaxgemm
        fast, x = jaxgemm.accelerate(lambda x: x @ x, backend="pallas"), np.eye(8, dtype="f4")
        print(jaxgemm.explain(fast, x)[0].backend, jax.jit(fast)(x).sum(), jaxgemm.gemm(x, x).sum())
    """
    assert run_python(code).split() == ["xla" if name.startswith("config") else "pallas", "8.0", "8.0"]


@needs_kernels
def test_explain_sees_through_the_new_checkpoint():
    fast = jaxgemm.accelerate(lambda x, w: jax.checkpoint(lambda x: jax.nn.gelu(x @ w))(x))
    jax.config.update("jax_remat3", True)
    try:
        assert "mosaic_gpu" in lowered_for(H100, fast, *LARGE)
        with on_abstract(H100):
            assert [plan.backend for plan in jaxgemm.explain(fast, *LARGE)] == ["pallas"]
    finally:
        jax.config.update("jax_remat3", False)


@pytest.mark.parametrize("how", ["argument", "constraint", "shard_map"])
def test_explain_and_lowering_agree_on_an_automatic_mesh(opencl, how):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    rows, w = NamedSharding(mesh, jax.P("x")), jaxgemm.quantize(np.ones((1024, 1024), "float32"), "int8")
    x = np.ones((2, 1024), "float32")
    place = {
        "argument": lambda x: x,
        "constraint": lambda x: jax.lax.with_sharding_constraint(x, rows),
        "shard_map": jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
    }[how]
    fast, x = (
        jaxgemm.accelerate(lambda x, w: place(x) @ w),
        jax.device_put(x, rows) if how == "argument" else x,
    )
    has_callback = "callback" in jax.jit(fast).lower(x, w).as_text()
    assert has_callback == bool(jaxgemm.explain(fast, x, w).totals.callbacks)


@pytest.mark.parametrize(("kind", "backend"), [("NVIDIA A100-SXM4-80GB", None), ("NVIDIA H100", "xla")])
def test_where_no_kernel_runs_xla_gets_the_program_as_written(kind, backend):
    def loss(w, x, labels):
        logits = jnp.abs(x @ w[0]) @ w[1] @ w[2]
        return jnp.take_along_axis(jax.nn.log_softmax(logits.astype("float32")), labels, 1).mean()

    *w, x = (
        jax.ShapeDtypeStruct(x, "bfloat16") for x in [(768, 3072), (3072, 768), (768, 50257), (4096, 768)]
    )
    args, card = (w, x, jax.ShapeDtypeStruct((4096, 1), "int32")), AbstractDevice(kind, 108, "cuda")
    plain, fast = (
        lowered_for(card, f, *args)
        for f in (jax.grad(loss), jaxgemm.accelerate(jax.grad(loss), backend=backend))
    )
    marks = "optimization_barrier", "stablehlo.abs", "50304", "scatter", "mosaic"
    assert [fast.count(x) for x in marks] == [plain.count(x) for x in marks]
