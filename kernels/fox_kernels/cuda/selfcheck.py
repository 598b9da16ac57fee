"""Check a GPU's kernels against the CPU's before their first use, and remember a pass."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from fox_kernels.cuda import driver
from fox_kernels.cuda.crosscheck import CHECKS
from fox_kernels.interface import Backend, BackendUnavailableError

_PASSES = "~/.fox-agent/gpu-checks"  # an empty file for each


def require_agreement(backend: Backend) -> None:
    """Warn and raise BackendUnavailableError if a kernel disagrees with the CPU."""
    record = _record_of(backend.device)
    if os.path.exists(record):
        return
    if failures := [f"{name} ({error})" for name, error in run_checks(backend) if error]:
        warnings.warn(
            f"The CUDA kernels failed their self-check on {backend.device}, so none is used there: "
            "replay stays on the host, and torch sorts and projects. Please report this, with the "
            f"output of `fox-agent doctor`. These failed: {'; '.join(failures)}",
            RuntimeWarning,
            stacklevel=2,
        )
        raise BackendUnavailableError("The CUDA kernels disagree with the CPU's on this GPU.")


def run_checks(backend: Backend) -> list[tuple[str, str | None]]:
    """Return each check's name, and what went wrong or None. Record whether all passed."""
    results: list[tuple[str, str | None]] = []
    for name, check in CHECKS.items():
        try:
            with _torch_defaults():
                check(backend)
        except torch.OutOfMemoryError:
            raise  # no verdict on the kernels
        except Exception as error:  # Whatever else the GPU raises is a finding.
            results.append((name, " ".join(str(error).split()) or type(error).__name__))
        else:
            results.append((name, None))
    record = _record_of(backend.device)
    with contextlib.suppress(OSError):  # with a read-only home, every process checks
        if any(error for _, error in results):
            record.unlink(missing_ok=True)
        else:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return results


def _record_of(device: torch.device) -> Path:
    """A pass holds for one GPU, driver, compiler, torch and source of this back end."""
    gpu = torch.cuda.get_device_properties(device)
    digest = hashlib.sha256(
        f"{gpu.name} {gpu.uuid} {driver.versions()} {torch.__version__}".encode()
    )
    folder = Path(__file__).parent
    for path in sorted([*folder.glob("*.py"), *folder.glob("csrc/*")]):
        digest.update(path.read_bytes())
    return Path(os.path.expanduser(_PASSES), digest.hexdigest()[:32])


@contextlib.contextmanager
def _torch_defaults() -> Iterator[None]:
    """The first use may come inside any mode of torch, and the checks expect none."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(dtype)
