"""Two `jax.distributed` processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_data_parallel_step(opencl):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    backends = ["xla", "pallas", opencl]
    command = [sys.executable, str(Path(__file__).with_name("distributed_step.py")), str(port)]
    # A proxy would be asked to carry the loopback connection too.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(index), *backends], **options) for index in range(2)]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert all(f"{backend} agrees" in output for backend in backends for output in outputs)
