"""What `jaxgemm devices` says about OpenCL: the devices, and why a GPU is not among them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.runtime import discovery
from jaxgemm._core.backend import UnsupportedError


class ListedDevice(NamedTuple):
    selector: str  # the value of PYOPENCL_CTX that picks it
    description: Description
    chosen: bool  # whether backend="opencl" runs here
    obstacle: str | None

    @property
    def supports(self) -> list[str]:
        device = self.description
        optional = {
            "half arithmetic": device.fp16,
            "f64": device.fp64,
            "rhs_image": device.image_pitch_alignment,
        }
        return ["f32", "f16", "bf16", *(name for name, present in optional.items() if present)]


def list_devices() -> list[ListedDevice]:
    try:
        chosen = discovery.select_device()
    except UnsupportedError:
        chosen = None
    selectors: dict[cl.Device, str] = {}  # a driver that is registered twice lists the same device twice
    for i, platform in enumerate(discovery.platforms()):
        for j, device in enumerate(discovery.devices_of(platform)):
            selectors.setdefault(device, f"{i}:{j}")
    return [
        ListedDevice(selector, discovery.describe(device), device == chosen, discovery.obstacle(device))
        for device, selector in selectors.items()
    ]


def diagnose(root: Path = Path("/")) -> list[str]:
    """What stands between this machine and a working OpenCL GPU, each with its remedy."""
    devices = list_devices()
    findings = [device.obstacle for device in devices if device.obstacle]
    try:
        discovery.select_device()
    except UnsupportedError as error:
        findings.append(str(error))
    if all(device.description.is_cpu for device in devices):
        empty = [platform.name for platform in discovery.platforms() if not discovery.devices_of(platform)]
        findings += [*_loader_findings(root), *_platform_findings(empty), *_permission_findings(root)]
    return list(dict.fromkeys(findings))


def _loader_findings(root: Path) -> Iterator[str]:
    redirected = os.environ.get("OCL_ICD_VENDORS")
    vendors = Path(redirected) if redirected else root / "etc/OpenCL/vendors"
    if redirected:
        yield f"OCL_ICD_VENDORS={redirected} hides the drivers in /etc/OpenCL/vendors. Try without it"
    elif not any(vendors.glob("*.icd")):
        yield (
            f"No GPU driver is registered: {vendors} has no ICD file. Install libmali or Mesa's "
            "`mesa-opencl-icd`, or write the path of the driver's library into a file there, such as mali.icd"
        )
    for icd in sorted(vendors.glob("*.icd")):
        if not os.access(icd, os.R_OK):
            yield f"{icd} cannot be read. Run `sudo chmod a+r {icd}`"
        elif not _library_exists(library := icd.read_text(errors="replace").strip()):
            yield f"{icd} names {library!r}, which does not exist. Correct it, or reinstall the driver"
    if any(Path(cl.__file__).parent.glob(".libs/libOpenCL*")):
        ignored = ", not through OCL_ICD_FILENAMES" if os.environ.get("OCL_ICD_FILENAMES") else ""
        yield (
            "pyopencl's wheel has its own loader, so it can miss a GPU that clinfo lists: it finds drivers "
            f"through ICD files{ignored}, never through a vendor's libOpenCL.so. Add an ICD file, "
            "or set OCL_ICD_VENDORS to the driver's library"
        )


def _library_exists(library: str) -> bool:
    """A bare name is left to the dynamic linker's search."""
    return bool(library) and (not os.path.isabs(library) or os.path.exists(library))


def _platform_findings(empty_platforms: list[str]) -> Iterator[str]:
    for name in empty_platforms:
        if name == "rusticl" and "panfrost" not in os.environ.get("RUSTICL_ENABLE", ""):
            yield "Mesa's rusticl lists no GPU until it is enabled. For a Mali, set RUSTICL_ENABLE=panfrost"
        elif name != "Clover":  # Mesa's old platform, which never has a Mali
            yield f"The platform {name!r} has no device. Check that its kernel driver is loaded (`dmesg`)"


def _permission_findings(root: Path) -> Iterator[str]:
    for node in sorted([*root.glob("dev/mali*"), *root.glob("dev/dri/renderD*")]):
        if not os.access(node, os.R_OK | os.W_OK):
            yield (
                f"This user may not open {node}. Join the `render` group (on some boards, `video`) with "
                "`sudo usermod -aG render,video $USER`, and log in again"
            )
