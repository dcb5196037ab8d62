"""`voxconv info`."""

import platform
from importlib import metadata

import voxconv
from voxconv._backends import BACKEND_NAMES, backend_status
from voxconv._backends.base import load_module
from voxconv._tables import format_table
from voxconv._tools.cli.common import JsonFlag, print_json

PACKAGES = ("numpy", "ml_dtypes", "cuda-bindings", "torch", "wgpu")


def info(json: JsonFlag = False) -> None:
    """Show versions, the back ends, and why any is unavailable."""
    installed = versions()
    found = {name: backend_status(name) for name in BACKEND_NAMES}
    if json:
        statuses = {name: {"available": ok, "detail": why} for name, (ok, why) in found.items()}
        print_json({"versions": installed, "backends": statuses})
        return
    print(format_table((name, version or "not installed") for name, version in installed.items()))
    rows = [(name, "available" if ok else "unavailable", why) for name, (ok, why) in found.items()]
    print(f"\n{format_table(rows)}")


def versions() -> dict[str, str | None]:
    return {
        "voxconv": voxconv.__version__,
        "python": platform.python_version(),
        **{name: _installed_version(name) for name in PACKAGES},
        "cuda kernels": _toolchain(),
    }


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _toolchain() -> str | None:
    try:
        return str(load_module("_cuda").TOOLCHAIN)
    except voxconv.BackendUnavailable:
        return None
