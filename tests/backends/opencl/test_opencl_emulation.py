"""What a user of a Mali meets, through JAXGEMM_OPENCL_AS on the device at hand."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pyopencl as cl
import pytest
from opencl_harness import output_of, start_python
from oracle import assert_close, normal, wide

import jaxgemm
from jaxgemm._backends.opencl.runtime.memory import Staging
from jaxgemm._backends.opencl.runtime.programs import Programs
from jaxgemm._backends.opencl.runtime.runtime import open_runtime

X, W = normal((512, 512), (512, 512))
ROW = X[:1]
prepack = functools.partial(jaxgemm.prepack, backend="opencl")
UPLOADED = "uploaded at every call"


@pytest.fixture
def uploads(monkeypatch):
    sizes = []

    def upload(self, buffer, rows, pitch, original=Staging.upload):
        sizes.append(rows.nbytes)
        original(self, buffer, rows, pitch)

    monkeypatch.setattr(Staging, "upload", upload)
    return sizes


def test_the_default_takes_the_malis_kernels_and_transfers(emulation, uploads):
    (plan,) = jaxgemm.explain(jaxgemm.matmul, X, W)
    assert (plan.backend, "Mali-G610" in plan.reason, "emulated" in plan.reason) == ("opencl", True, True)
    assert_close(jaxgemm.matmul(X, W), wide(X) @ wide(W))
    assert uploads.count(W.nbytes) == 2


def test_an_unknown_gpu_is_named(emulation, monkeypatch):
    monkeypatch.setenv("JAXGEMM_OPENCL_AS", "Adreno 740")
    for backend in None, "opencl":
        with pytest.raises(ValueError, match=r"JAXGEMM_OPENCL_AS.*Adreno 740.*G610"):
            jaxgemm.matmul(X, W, backend=backend)


def test_explain_builds_and_runs_nothing(emulation, monkeypatch):
    monkeypatch.delattr(Programs, "get")
    monkeypatch.delattr(cl, "enqueue_nd_range_kernel")
    for fn in jaxgemm.matmul, jaxgemm.accelerate(jnp.matmul):
        assert jaxgemm.explain(fn, X, W)[0].backend == "opencl"


def test_an_export_holds_no_callback(emulation):
    packed = prepack(W)
    fn = jax.jit(
        lambda x: [jaxgemm.matmul(x, W), jaxgemm.matmul(x, packed), jaxgemm.accelerate(jnp.matmul)(x, W)]
    )
    assert_close(jax.export.export(fn)(X).call(X), [wide(X) @ wide(W)] * 3)


def test_unpickled_weights_are_uploaded_once(emulation, uploads):
    packed = pickle.loads(pickle.dumps(prepack(W)))
    assert UPLOADED not in jaxgemm.explain(jaxgemm.matmul, ROW, packed)[0].reason
    uploads.clear()
    for _ in range(3):
        assert_close(jaxgemm.matmul(ROW, packed), wide(ROW) @ wide(W))
    assert sum(size >= W.nbytes for size in uploads) == 1


def test_prepacked_quantized_weights_are_uploaded_once(emulation, uploads):
    packed = prepack(jaxgemm.quantize(W, "int4", block=(32, 1)))
    multiply = functools.partial(jaxgemm.matmul, backend="opencl")
    for _ in range(3):
        assert_close(jax.jit(multiply)(ROW, packed), wide(ROW) @ wide(packed.unpack().dequantize()))
    assert sum(size > ROW.nbytes for size in uploads) == 2  # the values and the scales
    multiply(ROW, packed).block_until_ready()
    assert uploads.count(W.size // 2) == 1


def test_explain_names_weights_that_are_slower_than_they_look(emulation, monkeypatch):
    def reason(fn, weights):
        return jaxgemm.explain(fn, ROW, weights)[0].reason

    packed, stack = prepack(W), prepack(np.stack([W, W]))
    for fn in jaxgemm.matmul, jaxgemm.accelerate(jnp.matmul):
        assert ";" not in reason(fn, packed)
        assert UPLOADED in reason(fn, jax.tree.map(lambda x: x.astype("float16"), packed))
        assert UPLOADED in reason(lambda x, stack, fn=fn: jax.lax.map(lambda w: fn(x, w), stack), stack)
    with monkeypatch.context() as patch:
        patch.delenv("JAXGEMM_OPENCL_AS")
        for_a_cpu = prepack(W)
    assert "prepack it here" in reason(jaxgemm.matmul, for_a_cpu)


def test_a_change_to_any_one_weight_is_seen(emulation):
    """In place, by donation: the new array has the address of the one that the device holds."""
    change = jax.jit(lambda w, i: jax.tree.map(lambda x: x.at[3, i].add(100), w), donate_argnums=0)
    packed = prepack(W)
    for position in 1001, 7:
        jaxgemm.matmul(ROW, packed).block_until_ready()
        packed = change(packed, position)
        assert_close(jaxgemm.matmul(ROW, packed), wide(ROW) @ wide(packed.unpack()))


def test_packed_weights_fall_back_after_a_failed_kernel(emulation, monkeypatch):
    packed = prepack(W)
    monkeypatch.setattr(open_runtime(), "failure", "the device was lost")
    assert "the device was lost" in jaxgemm.explain(jaxgemm.matmul, ROW, packed)[0].reason
    with pytest.warns(UserWarning, match="the device was lost"):
        assert_close(jaxgemm.matmul(ROW, packed), wide(ROW) @ wide(W))


@pytest.mark.slow
def test_ctrl_c_during_a_product_is_a_keyboard_interrupt(opencl):
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        for side, steps in (8, 300), (256, 1):
            y = jax.numpy.ones((side, side))
            step = lambda _, y: jaxgemm.gemm(y, y, alpha=1 / side, backend="opencl")
            call = jax.jit(lambda y: jax.lax.fori_loop(0, steps, step, y))
            call(y).block_until_ready()
            for delay in 0.02, 0.033, 0.047:
                try:
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                    while True:
                        call(y).block_until_ready()
                except BaseException as error:
                    print(type(error).__name__)
        multiply()
    """
    assert output_of(start_python(code)).split() == ["KeyboardInterrupt"] * 6
