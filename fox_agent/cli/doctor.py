"""``fox-agent doctor``: what is installed, where replay will live, and whether the kernels work."""

from __future__ import annotations

import platform
import re
from importlib import metadata

import torch

import fox_agent
from fox_kernels.cuda.availability import compiled_backend
from fox_kernels.cuda.selfcheck import run_checks
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import BackendUnavailableError

_PACKAGES = ("torch", "numpy", "numba", "pytorch-lightning", "gymnasium", "stable-baselines3")


def run() -> int:
    """Print the report. The status is 1 if there is a GPU whose kernels do not work, else 0."""
    _show("fox-agent", fox_agent.__version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    _show("CuPy", _cupy_packages())
    _show("CUDA of torch", torch.version.cuda or "none")

    print()
    _show("cpu", f"back end: {backend_for('cpu').name}")
    if torch.backends.mps.is_available():
        _show("mps", "the network can run here, with replay on the host")
    if not torch.cuda.is_available():
        _show("cuda", "torch finds no GPU, so the CUDA kernels were not checked")
        return 0
    healthy = [_check_gpu(index) for index in range(torch.cuda.device_count())]
    return 0 if all(healthy) else 1


def _check_gpu(index: int) -> bool:
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.total_memory / 2**30:.0f} GiB"
    _show(f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")
    try:
        backend = compiled_backend(torch.device("cuda", index))
    except BackendUnavailableError as reason:
        _show("", f"replay stays on the host. {reason}")
        return False
    _show("", f"back end: {backend.name}")
    results = run_checks(backend)
    for name, error in results:
        _show("", f"FAILED  {name}: {error}" if error else f"ok      {name}: agrees with the CPU")
    if failed := any(error for _, error in results):
        _show("", "So no kernel is used on this GPU, and replay stays on the host.")
    return not failed


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cupy_packages() -> str:
    """CuPy has a name for each CUDA, and two of them in one environment overwrite each other."""
    found = {
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if re.fullmatch(r"cupy([-_](cuda|rocm).*)?", each.name or "")
    }
    return ", ".join(sorted(found)) or "not installed"


def _show(label: str, text: str) -> None:
    print(f"{label:<19}{text}", flush=True)
