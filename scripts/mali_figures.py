"""Compiles every default kernel with Mesa's Mali compiler, and prints its figures. No device is needed.

    python scripts/mali_figures.py                         # Debian 13's Mesa, for the G610 and the G52
    python scripts/mali_figures.py --suite sid --only f16-acc # the newest Mesa

It needs Debian's mmdebstrap and qemu-user-static, since only Arm's build of Mesa has the Mali driver. That is
unpacked into the cache folder once, and sits on Mesa's no-op kernel driver. Nothing is executed. A kernel
takes ten seconds. The exit status is 1 if any spills or does not build.
"""

import argparse
import functools
import gzip
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from mali_kernels import default_kernels
from tabulate import tabulate

from jaxgemm._backends.opencl.description import describe_named
from jaxgemm._core.target import cache_folder

GPU_IDS = {"G610": "a867", "G52": "7212"}
_PACKAGES = "mesa-opencl-icd,mesa-drm-shim,python3-minimal,libpython3-stdlib"
_MARK = "@@@"
# The no-op driver cannot upload a table, so it is read from a made-up address, by the same loads.
_TABLE = r"static __constant float table\[16\].*"
_TABLE_ADDRESS = "#define table ((__constant float *)(1ul << 32))"
# What runs under qemu. It spares the emulator NumPy, which pyopencl would load.
_BUILDER = f"""
import os, sys
from ctypes import CDLL, byref, c_char_p, c_uint64, c_void_p
cl, platform, device = CDLL("libOpenCL.so.1"), c_void_p(), c_void_p()
cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
cl.clGetPlatformIDs(1, byref(platform), None)
assert cl.clGetDeviceIDs(platform, c_uint64(4), 1, byref(device), None) == 0, "Mesa lists no GPU"
context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
for path in sys.argv[1:]:
    os.write(1, b"{_MARK}")
    text = c_char_p(open(path, "rb").read())
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(text), None, None))
    cl.clBuildProgram(program, 0, None, None, None, None)
    CDLL(None).fflush(None)
"""


def unpack_mesa(suite: str) -> Path:
    root = cache_folder() / f"mesa-{suite}"
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            options = [
                "--variant=extract",
                "--architectures=arm64",
                "--mode=chrootless",
                f"--include={_PACKAGES}",
            ]
            options += ['--aptopt=Acquire::Check-Valid-Until "false"']  # a mirror of sid may lag
            subprocess.run(["mmdebstrap", *options, suite, draft := Path(scratch, "root")], check=True)
            (draft / "lib").symlink_to("usr/lib")
            draft.rename(root)
    return root


def run_mesa(root: Path, gpu: str, cache: Path, paths: list[Path]) -> list[str]:
    """What the compiler printed for each file."""
    libraries = root / "usr/lib/aarch64-linux-gnu"
    guest = {"LD_LIBRARY_PATH": libraries, "LD_PRELOAD": libraries / "libpanfrost_noop_drm_shim.so"}
    settings = {
        "PAN_GPU_ID": GPU_IDS[gpu],
        "OCL_ICD_VENDORS": str(libraries / "libRusticlOpenCL.so.1"),
        "RUSTICL_ENABLE": "panfrost",
        "RUSTICL_FEATURES": "fp16",
        "BIFROST_MESA_DEBUG": "shaderdb,shaders,internal",
        "MESA_SHADER_CACHE_DIR": str(cache),
    }
    command = [
        "qemu-aarch64-static",
        "-L",
        root,
        *(x for pair in guest.items() for x in ("-E", "{}={}".format(*pair))),
    ]
    command += [root / "usr/bin/python3", "-I", "-c", _BUILDER, *paths]
    run = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    start, *outputs = run.stdout.decode(errors="replace").split(_MARK)
    if run.returncode and not outputs:
        raise SystemExit(f"Mesa did not start:\n{start}")
    rest = paths[len(outputs) :]  # after a kernel that crashed it
    return outputs + (run_mesa(root, gpu, cache, rest) if outputs and rest else [])


def compile_all(root: Path, gpu: str, sources: list[str]) -> list[str]:
    """A cached kernel prints nothing, so each run copies a cache that holds only Mesa's own library."""
    if not (library := root / f"cache-{gpu}").exists():
        run_mesa(root, gpu, library, [])
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{index}.cl") for index in range(len(sources))]
        for path, text in zip(paths, sources, strict=True):
            path.write_text(re.sub(_TABLE, _TABLE_ADDRESS, text), encoding="utf-8")
        return run_mesa(root, gpu, shutil.copytree(library, Path(scratch, "cache")), paths)


def figures(output: str) -> dict[str, Any]:
    """Mesa compiles two variants of a kernel. Spills are those of the worse, and all else of the last."""
    if not (summaries := [line for line in output.splitlines() if "spills:fills" in line]):
        return {"spills:fills": "not built"}
    spills = max(tuple(map(int, re.search(r"(\d+):(\d+) spills", line).groups())) for line in summaries)
    row = {
        "spills:fills": "{}:{}".format(*spills),
        "instructions": int(re.search(r"(\d+) inst", summaries[-1])[1]),
    }
    # The k loop is the block with the most fma, in the last listing. Bifrost's has tuples, not lines.
    blocks = re.findall(
        r"^block\d+ \{\n(.*?)^\}", output.rpartition("\nblock0 {")[2], re.DOTALL | re.MULTILINE
    )
    loops = [x for x in blocks if x.count("LOAD") > 2 and "FEXP" not in x and "id(" not in x]
    if dots := max((x.count("IDP") for x in loops), default=0):
        return row | {"loop's 8-bit dot products": dots}
    fma, loop = max((x.count("FMA."), x) for x in loops or [""])  # a pair of halves counts once
    if fma >= 8 and "clause" not in loop:
        row |= {
            "loop's fma": fma,
            "loads": loop.count("LOAD"),
            "instructions per fma": loop.count("\n") / fma,
        }
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", default="trixie", choices=("trixie", "forky", "sid"), help="of Debian")
    parser.add_argument("--gpu", choices=GPU_IDS, help="default: both")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the kernels' names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    root, failed = unpack_mesa(args.suite), False
    changes = gzip.decompress((root / "usr/share/doc/mesa-opencl-icd/changelog.Debian.gz").read_bytes())
    version = changes.split()[1].decode().strip("()")
    print(f"Mesa {version}\n")
    for gpu in [args.gpu] if args.gpu else GPU_IDS:
        kernels = default_kernels(
            replace(describe_named(f"Mali-{gpu} (Panfrost)"), driver=f"rusticl {version}")
        )
        names = {text: name for name, text in kernels if re.search(args.only, name)}  # equal ones once
        shares = [list(names)[first :: args.jobs] for first in range(args.jobs)]
        compile_all(root, gpu, [])  # before the threads, which would each make the cache
        with ThreadPoolExecutor(args.jobs) as pool:
            outputs = pool.map(functools.partial(compile_all, root, gpu), shares)
        found = dict(zip(itertools.chain(*shares), itertools.chain(*outputs), strict=True))
        rows = [{gpu: name, **figures(found[text])} for text, name in names.items()]
        print(tabulate(rows, "keys", floatfmt=".2f"), end="\n\n", flush=True)
        failed |= any(row["spills:fills"] != "0:0" for row in rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
