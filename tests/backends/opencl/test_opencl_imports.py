"""cl_arm_import_memory_host, against a stand-in that enforces its rules and those of Arm's kernel driver."""

import ctypes
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pyopencl as cl
import pytest
from opencl_harness import F32, config, disguised, product
from oracle import assert_close, normal, wide
from problems import needs_regions

import jaxgemm
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.runtime import imports
from jaxgemm._backends.opencl.runtime.memory import Staging

SIDE = 256  # of a matrix that is just large enough


class Driver:
    """Its buffers are the real device's, over the host's memory. A broken rule is noted in `faults`."""

    def __init__(self, runtime, monkeypatch):
        self.runtime, self.is_refusing = disguised(runtime, "Mali-G610", imports_memory=True), False
        self.live, self.imported, self.copied, self.faults = {}, [], [], []
        self._function = imports.IMPORT_MEMORY(self._import)
        address = ctypes.cast(self._function, ctypes.c_void_p).value
        monkeypatch.setattr(
            imports, "extension_function", lambda _, name: {b"clImportMemoryARM": address}[name]
        )
        for name in "enqueue_copy", "enqueue_map_buffer", "enqueue_fill_buffer", "Image":
            monkeypatch.setattr(cl, name, self._without_imports(name, getattr(cl, name)))
        upload = Staging.upload
        monkeypatch.setattr(Staging, "upload", lambda *x: (self.copied.append(x[2].nbytes), upload(*x))[1])

    def unreleased(self):
        self.live = {handle: x for handle, x in self.live.items() if x[0].reference_count > 1}
        return self.live

    def _import(self, context, flags, properties, start, size, status):
        pages = set(range(start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE + 1))
        rules = {
            "the context, or the type": context != self.runtime.session.context.int_ptr or properties,
            "only reads may be asked of an input": flags != cl.mem_flags.READ_ONLY,
            "whole cache lines": start % 64 or size % 64,
            "a page is imported once": any(pages & own for _, own in self.unreleased().values()),
        }
        self.faults += (rule for rule, is_broken in rules.items() if is_broken)
        status[0] = cl.status_code.INVALID_OPERATION if self.is_refusing or any(rules.values()) else 0
        if status[0]:
            return None
        host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
        buffer = cl.Buffer(self.runtime.session.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        self.live[buffer.int_ptr] = buffer, pages
        self.imported.append(size)
        ctypes.CDLL(cl._cl.__file__).clRetainMemObject(ctypes.c_void_p(buffer.int_ptr))  # for the caller
        return buffer.int_ptr

    def _without_imports(self, name, function):
        def checked(*args, **options):
            arguments = (*args, getattr(options.get("desc"), "buffer", None))
            self.faults += (name for x in arguments if getattr(x, "int_ptr", None) in self.live)
            return function(*args, **options)

        return checked


@pytest.fixture
def driver(runtime, monkeypatch):
    if not runtime.description.is_cpu:
        pytest.skip("needs a CPU as the OpenCL device")
    yield (found := Driver(runtime, monkeypatch))
    assert (found.faults, found.unreleased()) == ([], {})


def placed(k, *starts):
    """Matrices of SIDE * k elements, that many bytes after the start of a page."""
    memory = mmap.mmap(-1, max(starts) + 4 * SIDE * k)
    np.frombuffer(memory, F32)[:] = np.random.default_rng(0).standard_normal(len(memory) // 4)
    return [np.frombuffer(memory, F32, SIDE * k, x) for x in starts]


def check(driver, a, b, m=SIDE):
    k, out = b.size // SIDE, np.empty((m, SIDE), F32)
    job = schedule_product(product(m, SIDE, k), config("native", 4, 4, 4), driver.runtime.description)
    driver.runtime.run(job, [a[: m * k], b, out])
    assert_close(out, wide(a[: m * k]).reshape(m, k) @ wide(b).reshape(k, SIDE))


@pytest.mark.parametrize(
    ("k", "m", "starts", "imported"),
    [
        (SIDE, SIDE, (64, 1 << 20), 2),
        (SIDE, SIDE, (0, 4 * SIDE * SIDE), 2),
        (SIDE, SIDE, (64, 64 + 4 * SIDE * SIDE), 1),
        (SIDE, SIDE, (64, 64), 1),
        (SIDE, SIDE, (16, 1 << 20), 1),
        (SIDE + 4, SIDE - 1, (0, 1 << 20), 1),
        (SIDE, 4, (0, 1 << 20), 1),
    ],
    ids=["apart", "whole pages", "a shared page", "one array twice", "misaligned", "part of a line", "small"],
)
def test_what_the_rules_forbid_is_copied(driver, k, m, starts, imported):
    check(driver, *placed(k, *starts), m)
    assert (len(driver.imported), len(driver.copied)) == (imported, 2 - imported)


def test_a_refusal_means_a_copy_and_no_import_outlives_its_call(driver, monkeypatch):
    a, b = placed(SIDE, 64, 1 << 20)
    for is_refusing in False, True, False:
        driver.is_refusing = is_refusing
        a *= 2
        check(driver, a, b)
        assert not driver.unreleased()
    assert (len(driver.imported), len(driver.copied)) == (4, 2)

    enqueue = cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda queue, kernel, *_: enqueue(queue, kernel, (3,), (2,))
    )
    with pytest.raises(RuntimeError, match="OpenCL failed"):
        check(driver, a, b)


@needs_regions
@pytest.mark.slow
def test_a_token_reads_its_cache_in_place(driver, use):
    def step(x, w, keys, values, at):
        q, k, v = (x @ own for own in w)
        keys, values = keys.at[at].set(k[0]), values.at[at].set(v[0])
        weights = jax.nn.softmax(jnp.where(np.arange(1024) <= at, q @ keys.T / 64, -1e9))
        return weights @ values @ w[0] / 64, keys, values

    use(driver.runtime)
    x, *w, keys, values = normal((1, 64), *[(64, 64)] * 3, *[(1024, 64)] * 2)
    fast = jax.jit(jaxgemm.accelerate(step, backend="opencl"), donate_argnums=(2, 3))
    state, exact = [jnp.array(y) for y in (x, keys, values)], [wide(y) for y in (x, keys, values)]
    for at in map(np.int32, range(500, 503)):
        state = fast(state[0], w, *state[1:], at)
        with jax.enable_x64(True):
            exact = step(exact[0], [*map(wide, w)], *map(jnp.asarray, exact[1:]), at)
        assert_close(jax.tree.map(np.array, state), jax.tree.map(np.array, exact), 1e-4)
    assert driver.imported.count(keys.nbytes) >= 3  # the two caches may share a page
    assert (driver.imported + driver.copied).count(keys.nbytes) == 6
