"""Whatever the driver does, the caller gets a clear error, the next call works, and backend=None computes."""

import ctypes
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pyopencl as cl
import pytest
from opencl_harness import F32, check_product, config, disguised, output_of, product, start_python

import jaxgemm
from jaxgemm._backends.opencl.codegen import assembly as kernels
from jaxgemm._backends.opencl.runtime import diagnose, discovery, pocl, programs
from jaxgemm._backends.opencl.runtime import runtime as runtimes

X = np.arange(64, dtype=F32).reshape(8, 8)
LARGE = np.ones((512, 512), F32)  # enough for backend=None to want a Mali


class EmptyPlatform:
    def __init__(self, name):
        self.name = name

    def get_devices(self):
        return []


def assert_computes(backend, x=X):
    np.testing.assert_array_equal(jaxgemm.gemm(x, x, backend=backend), x @ x)


def assert_refused_and_xla_computes(message):
    jax.clear_caches()
    with pytest.raises(jaxgemm.UnsupportedError, match=message):
        assert_computes("opencl")
    assert_computes(None)


@pytest.mark.slow
def test_no_driver(tmp_path):
    code = """
        os.environ.pop("OCL_ICD_FILENAMES", None)
        import pyopencl
        os.environ["PYOPENCL_HOME"] = os.environ["OCL_ICD_VENDORS"]  # hides the PoCL inside pyopencl's folder
        print(refusal())
        multiply(None)
    """
    assert "pip install 'jaxgemm[pocl]'" in output_of(start_python(code, OCL_ICD_VENDORS=tmp_path))


def test_a_platform_without_devices(opencl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runtimes, "_runtimes", {})
        patch.setattr(cl, "get_platforms", lambda: [EmptyPlatform("Clover")])
        assert_refused_and_xla_computes("No OpenCL platform has a device.*Clover")
    assert_computes("opencl")


@pytest.mark.parametrize("wanted", ["nonesuch", "0:99999:1", "7777:7777"])
def test_a_wrong_pyopencl_ctx(opencl, monkeypatch, wanted):
    with monkeypatch.context() as patch:
        patch.setenv("PYOPENCL_CTX", wanted)
        assert_refused_and_xla_computes("PYOPENCL_CTX=.* names no device.*:0' is")
    assert_computes("opencl")


def test_pocl_without_a_linker_is_refused_before_it_aborts(runtime, monkeypatch):
    if "Portable" not in runtime.description.driver:
        pytest.skip("the device is not PoCL's")
    monkeypatch.setattr(runtimes, "_runtimes", {})
    monkeypatch.setattr(discovery, "platforms", lambda: [runtime.device.platform])
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert_refused_and_xla_computes("apt install binutils")
    assert any("`ld`" in finding for finding in diagnose.diagnose())


@pytest.mark.slow
def test_the_pocl_wheel_builds_for_a_cpu_that_its_llvm_does_not_know(runtime, tmp_path):
    if runtime.device.platform.version != pocl._WHEEL:
        pytest.skip("the device is not that of PoCL's wheel, which needs an x86-64 CPU")
    code = """
        import ctypes
        from jaxgemm._backends.opencl.runtime import discovery
        from jaxgemm._backends.opencl.runtime import pocl
        field = discovery.select_device().int_ptr + pocl._LLVM_CPU_OFFSET
        print(ctypes.c_char_p.from_address(field - 8).value)  # the member before it in PoCL's struct
        unknown = ctypes.create_string_buffer(b"generic")
        ctypes.c_void_p.from_address(field).value = ctypes.addressof(unknown)
        pocl._has_unknown_cpu = lambda device: True
        x = np.full((8, 8), 3, np.float32)
        print(jaxgemm.gemm(x, x, backend="opencl").sum(), unknown.value != b"generic")
    """
    folders = {"JAXGEMM_CACHE_DIR": tmp_path / "ours", "POCL_CACHE_DIR": tmp_path / "pocl"}
    assert output_of(start_python(code, **folders)).split() == [
        "b'x86_64-unknown-linux-gnu'",
        "4608.0",
        "True",
    ]


@pytest.mark.parametrize(("lanes", "target"), [(8, b"znver3"), (16, b"skx")], ids=["Zen 3", "Zen 4"])
def test_the_pocl_wheel_compiles_for_the_vectors_that_a_zen_has(lanes, target):
    name = ctypes.create_string_buffer(b"znver3")
    field = ctypes.c_void_p(ctypes.addressof(name))
    device = SimpleNamespace(
        platform=SimpleNamespace(version=pocl._WHEEL),
        version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-znver3",
        native_vector_width_float=lanes,
        int_ptr=ctypes.addressof(field) - pocl._LLVM_CPU_OFFSET,
    )
    pocl.name_unknown_cpu(device)
    assert name.value == target


def test_another_pocl_that_does_not_know_the_cpu_is_refused():
    device = SimpleNamespace(
        platform=SimpleNamespace(name="Portable Computing Language", version="OpenCL 2.0 pocl 1.8"),
        type=cl.device_type.CPU,
        driver_version="1.8",
        version="OpenCL 1.2 pocl HSTR: pthread-x86_64-pc-linux-gnu-generic",
    )
    pocl.name_unknown_cpu(device)  # it has no int_ptr: no other build's memory is touched
    assert "older than this CPU" in pocl.obstacle(device)
    device.version = "OpenCL 1.2 pocl HSTR: pthread-aarch64-unknown-linux-gnu-generic"
    assert pocl.obstacle(device) is None


def test_a_build_failure_shows_the_log(runtime, use, monkeypatch):
    use(disguised(runtime, "Mali-G610"))
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "_join", lambda name, *_: kernels.Source(name, "void f() { no_such_name; }"))
        with pytest.raises(RuntimeError, match=r"(?s)failed to build on.*no_such_name"):
            assert_computes("opencl")
        assert_computes(None, LARGE)
    assert_computes("opencl")


def out_of_resources(*_):
    raise cl.RuntimeError("clEnqueueNDRangeKernel failed: OUT_OF_RESOURCES")


def failed_event(queue, *_):
    event = cl.UserEvent(queue.context)
    event.set_status(cl.status_code.OUT_OF_RESOURCES)
    return event


@pytest.mark.parametrize("enqueue", [out_of_resources, failed_event])
@pytest.mark.parametrize("on_mali", [False, True])
def test_a_failed_launch(runtime, use, monkeypatch, enqueue, on_mali):
    use(disguised(runtime, "Mali-G610") if on_mali else runtimes.Runtime(runtime.device, runtime.description))
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"OUT_OF_RESOURCES.*Try smaller"):
            assert_computes("opencl")
        assert_computes(None, LARGE)
    assert_computes("opencl")


def test_a_failure_retires_the_context_for_compiled_functions_too(runtime, use, monkeypatch):
    faulted = use(runtimes.Runtime(runtime.device, runtime.description)).session.queue
    assert_computes("opencl")

    def enqueue(queue, *arguments, original=cl.enqueue_nd_range_kernel):
        return (out_of_resources if queue is faulted else original)(queue, *arguments)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="OUT_OF_RESOURCES"):
        assert_computes("opencl", LARGE)
    assert_computes("opencl")


def test_a_mali_that_cannot_launch_is_never_chosen(runtime, use, monkeypatch):
    use(disguised(runtime, "Mali-G610"))
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", out_of_resources)
    assert_computes(None, LARGE)


def test_a_working_mali_is_chosen_for_large_work(runtime, use):
    use(disguised(runtime, "Mali-G610"))
    if jax.default_backend() != "cpu":
        pytest.skip("JAX has an accelerator of its own")
    assert [jaxgemm.explain(jaxgemm.gemm, x, x)[0].backend for x in (X, LARGE)] == ["xla", "opencl"]
    assert_computes(None, LARGE)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_one_core_is_enough(opencl):
    code = """
        import signal, warnings
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        step = lambda _, y: jaxgemm.gemm(y, np.eye(8, dtype="float32"), y, beta=0.0, backend="opencl")
        assert (jax.lax.fori_loop(0, 1000, step, x) == x).all()
        multiply()
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            signal.alarm(20)
            for operand in x, x[:4, :4]:  # one compiled before the fork, and one not
                try:
                    jaxgemm.gemm(operand, operand, backend="opencl").block_until_ready()
                except Exception as error:
                    print("forked after its first use" in str(error), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        multiply()
    """
    assert output_of(start_python(code)).split() == ["True", "True"]


@pytest.mark.slow
def test_exit_with_calls_in_flight(opencl):
    code = """
        slow = jax.jit(lambda y: y @ y @ y)
        ours = jax.jit(lambda y: jaxgemm.gemm(y[:8, :8], x, backend="opencl"))
        for _ in range(6):
            ours(slow(jax.numpy.ones((1024, 1024))))
    """
    assert output_of(start_python(code)) == ""


@pytest.mark.slow
def test_four_processes_share_a_cache_and_a_fifth_builds_nothing(opencl, tmp_path):
    folders = {"JAXGEMM_CACHE_DIR": tmp_path / "ours", "POCL_CACHE_DIR": tmp_path / "pocl"}
    for process in [start_python("multiply()", **folders) for _ in range(4)]:
        output_of(process)
    assert [path.suffix for path in (tmp_path / "ours/programs").iterdir()] == [".bin"]
    code = "from jaxgemm._backends.opencl.runtime.programs import Programs; del Programs._compile; multiply()"
    output_of(start_python(code, **folders | {"POCL_CACHE_DIR": tmp_path / "empty"}))


@pytest.mark.slow
def test_a_home_that_cannot_be_written(opencl, tmp_path):
    (tmp_path / "file").touch()
    nowhere = tmp_path / "file" / "home"
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "JAXGEMM_CACHE_DIR"], nowhere)
    output_of(start_python("multiply(None); multiply()", **folders))


def test_a_damaged_binary_is_built_again(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    check_product(disguised(runtime, "Mali-G52"), product(), config("native", 1, 1, 1))
    (binary,) = (tmp_path / "programs").iterdir()
    binary.write_bytes(binary.read_bytes()[:200])
    check_product(disguised(runtime, "Mali-G52"), product(), config("native", 1, 1, 1))
    monkeypatch.delattr(programs.Programs, "_compile")
    check_product(disguised(runtime, "Mali-G52"), product(), config("native", 1, 1, 1))


def test_the_device_list_marks_the_chosen_device(runtime):
    (chosen,) = [device for device in diagnose.list_devices() if device.chosen]
    assert chosen.description == runtime.description
    assert "f16" in chosen.supports


def test_a_missing_gpu_is_explained(monkeypatch, tmp_path):
    for name in "OCL_ICD_VENDORS", "RUSTICL_ENABLE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cl, "get_platforms", lambda: [EmptyPlatform("rusticl")])
    monkeypatch.setattr(diagnose.os, "access", lambda path, _: "renderD" not in str(path))
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    findings = " ".join(diagnose.diagnose(tmp_path))
    for remedy in "has no ICD file", "RUSTICL_ENABLE=panfrost", "`render` group", "its own loader":
        assert remedy in findings

    (tmp_path / "etc/OpenCL/vendors").mkdir(parents=True)
    (tmp_path / "etc/OpenCL/vendors/mali.icd").write_text("/nonexistent/libmali.so\n")
    assert "libmali.so', which does not exist" in " ".join(diagnose.diagnose(tmp_path))


@pytest.mark.parametrize(
    ("driver", "icd", "mesa", "cause"),
    [
        ("panthor", "libRusticlOpenCL.so.1", "22.3.6-1", "Mesa 22.3 does not know this Mali"),
        ("panthor", "libmali.so", None, "libmali cannot use the kernel driver panthor"),
        ("mali", "libRusticlOpenCL.so.1", "25.0.7-2", "Mesa cannot use"),
        (None, "libmali.so", None, "No kernel driver"),
        ("panthor", "libRusticlOpenCL.so.1", "25.0.7-2", None),
        ("mali", "libmali.so", None, None),
    ],
)
def test_drivers_that_do_not_match_are_explained(tmp_path, driver, icd, mesa, cause):
    gpu = "sys/bus/platform/devices/fb000000.gpu"
    files = {
        f"{gpu}/of_node/compatible": "rockchip,rk3588-mali\0arm,mali-valhall-csf\0",
        f"sys/bus/platform/drivers/{driver}/bind": "",
        "etc/OpenCL/vendors/gpu.icd": icd,
        "var/lib/dpkg/status": f"Package: mesa-opencl-icd\nStatus: ok\nVersion: {mesa}\n" * bool(mesa),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    if driver:
        (tmp_path / gpu / "driver").symlink_to(f"../../drivers/{driver}")
    assert [cause in finding for finding in diagnose._driver_findings(tmp_path)] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("gid", "mode", "remedy"),
    [(44, 0o660, "usermod -aG video"), (0, 0o660, 'GROUP="video"'), (44, 0o600, 'GROUP="video"')],
)
def test_libmalis_group_is_named(monkeypatch, gid, mode, remedy):
    status = SimpleNamespace(st_gid=gid, st_mode=mode)
    node = SimpleNamespace(name="mali0", stat=lambda: status, group=lambda: "video")
    root = SimpleNamespace(glob=lambda pattern: [node] * ("mali" in pattern))
    monkeypatch.setattr(diagnose.os, "access", lambda *_: False)
    (finding,) = diagnose._permission_findings(root)
    assert remedy in finding


def test_a_job_that_mesa_loses_raises(runtime, use, monkeypatch):
    board, enqueue = (
        use(disguised(runtime, "Mali-G610 (Panfrost)", driver="rusticl")),
        cl.enqueue_nd_range_kernel,
    )
    x = np.ones((96, 96), F32)
    assert_computes("opencl", x)

    def killed(queue, kernel, size, group, offset):  # before its last row of groups
        return enqueue(queue, kernel, (size[0], size[1] - group[1], size[2]), group, offset)

    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", killed)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="never finished"):
            assert_computes("opencl", x)  # whose buffer may well hold the right numbers still
    assert "never finished" in board.failure
    assert_computes("opencl", x)
