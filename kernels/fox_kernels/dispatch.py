"""Choose and cache the back end of each device."""

from __future__ import annotations

import functools
import importlib
import warnings

import torch

from fox_kernels.interface import Backend, BackendUnavailableError

_TRAIN_ON_THE_CPU = (
    'A small network trains faster on the CPU: give the Trainer accelerator="cpu", or a '
    'Stable-Baselines3 model device="cpu". '
)


def backend_for(device: torch.device | str) -> Backend:
    """Return a device's back end, or raise BackendUnavailableError with what to install."""
    found = _load(_indexed(torch.device(device)))
    if isinstance(found, str):
        raise BackendUnavailableError(found)
    return found


def find_backend(device: torch.device) -> Backend | None:
    """Return a device's back end, or None if it has none."""
    found = _load(_indexed(device))
    return None if isinstance(found, str) else found


def replay_device(device: torch.device | str, *, for_training: bool = True) -> torch.device:
    """Return `device` if it has a back end for replay, or else the CPU, with a warning.

    With `for_training`, the warning also says how to move the training to the CPU.
    """
    try:
        return backend_for(device).device
    except BackendUnavailableError as reason:
        advice = _TRAIN_ON_THE_CPU if for_training else ""
        warnings.warn(f"Replay stays on the host. {advice}{reason}", stacklevel=2)
        return torch.device("cpu")


def _indexed(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


@functools.cache
def _load(device: torch.device) -> Backend | str:
    """Return the back end, or the reason why there is none. Importing either one is slow."""
    if device.type not in ("cpu", "cuda"):
        return f"There are replay kernels for 'cpu' and 'cuda' devices, and none for '{device}'."
    try:
        backend: Backend = importlib.import_module(f"fox_kernels.{device.type}").load(device)
    except BackendUnavailableError as reason:
        return str(reason)
    return backend
