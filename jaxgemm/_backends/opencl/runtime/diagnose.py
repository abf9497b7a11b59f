"""What `jaxgemm devices` says about OpenCL: the devices, and why a GPU is not among them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from jaxgemm._backends.opencl.description import Description
from jaxgemm._backends.opencl.runtime import discovery
from jaxgemm._core.reasons import UnsupportedError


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
        findings += _driver_findings(root)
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
        if os.access(node, os.R_OK | os.W_OK):
            continue
        status, usual = node.stat(), "video" if node.name.startswith("mali") else "render"
        if status.st_gid == 0 or status.st_mode & 0o060 != 0o060:
            rule = f'KERNEL=="{node.name}", GROUP="{usual}", MODE="0660"'
            yield (
                f"Only root may open {node}. Put the line `{rule}` in /etc/udev/rules.d/50-mali.rules, "
                f"join the `{usual}` group, and restart"
            )
        else:
            group = node.group()
            yield (
                f"This user may not open {node}. Join the `{group}` group with "
                f"`sudo usermod -aG {group} $USER`, and log in again"
            )


def _driver_findings(root: Path) -> Iterator[str]:
    """Each OpenCL driver works with one kind of kernel driver. The device tree says which Mali is there."""
    icds = [
        x.read_text(errors="replace").lower()
        for x in root.glob("etc/OpenCL/vendors/*.icd")
        if os.access(x, os.R_OK)
    ]
    has_libmali = any("mali" in text for text in icds)
    for description in sorted(root.glob("sys/bus/platform/devices/*/of_node/compatible")):
        if b"arm,mali-" not in (names := description.read_bytes()) or b"arm,mali-dp" in names:  # a display
            continue
        link = description.parents[1] / "driver"
        if not link.exists():
            yield "No kernel driver has the Mali. A G610 needs Linux 6.10 or the vendor's, and firmware"
        elif (driver := link.resolve().name) == "mali":
            if not has_libmali:
                yield "Mesa cannot use the vendor's kernel driver. Install and register libmali"
        elif has_libmali:
            yield f"libmali cannot use the kernel driver {driver}. Install Mesa's `mesa-opencl-icd` instead"
        elif driver == "panthor" and (version := _mesa_version(root)) and version < (24, 1):
            yield "Mesa {}.{} does not know this Mali, which needs 24.1. Move to Debian 13".format(*version)


def _mesa_version(root: Path) -> tuple[int, ...] | None:
    """As Debian has it. A platform without a device does not tell."""
    status = root / "var/lib/dpkg/status"
    text = status.read_text(errors="replace") if status.exists() else ""
    found = re.search(r"^Package: mesa-opencl-icd\n(?:.+\n)*?Version: (\d+)\.(\d+)", text, re.MULTILINE)
    return tuple(map(int, found.groups())) if found else None
