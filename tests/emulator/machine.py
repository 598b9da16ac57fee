"""The emulated kernels and graphs together, in the place of a GPU.

`emulated_machine` keeps every tensor on the host. `second_device` adds the rules of a device.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch

from fox_agent.replay.base import BaseReplay
from fox_agent.replay.frames import Frames
from fox_agent.replay.storage import Storage
from fox_kernels import dispatch
from fox_kernels.cuda import availability, driver, selfcheck
from tests.emulator.device import HOST, Generator, SecondDevice, device_of, indexed
from tests.emulator.gpu import emulated_gpu
from tests.emulator.graph import emulated_graphs


def _pinned(owner, attribute, value):
    fixed = property(lambda self: value, lambda self, _: None)
    return mock.patch.object(owner, attribute, fixed, create=True)


@contextmanager
def emulated_machine():
    """Yields the back end. It serves host tensors everywhere, and replay acts as on a GPU."""
    with (
        emulated_gpu() as gpu,
        emulated_graphs(),
        mock.patch.object(dispatch, "_load", return_value=gpu.backend),
        _pinned(BaseReplay, "_on_gpu", True),
        _pinned(Storage, "_on_gpu", True),
        _pinned(Frames, "_on_gpu", True),
    ):
        yield gpu.backend


@contextmanager
def emulated_accelerator():
    """Inside `emulated_machine`: a name for the Trainer, on which C51 updates as on a GPU."""
    from fox_agent.agent.dqn import update_path

    with mock.patch.object(update_path, "replay_is_on_gpu", return_value=True):
        yield "cpu"


@contextmanager
def second_device(kind, *, kernels=False, count=1):
    """A machine that torch and Lightning take to have "cuda" or "mps". Yields the `SecondDevice`.

    With `kernels`, CuPy is as if installed, and runs the emulator's. Their self-check is skipped
    unless `kernels` is "unchecked".
    """
    with ExitStack() as stack:

        def patch(owner, **values):
            stack.enter_context(mock.patch.multiple(owner, **values))

        patch(torch, Generator=Generator)
        patch(dispatch, _load=cache(dispatch._load.__wrapped__))
        # A file records where each tensor was, and `torch.load` puts it back there.
        registry = [(0, _location, _restored), *torch.serialization._package_registry]
        patch(torch.serialization, _package_registry=registry)
        if kind == "mps":
            patch("pytorch_lightning.accelerators.MPSAccelerator", is_available=lambda *_: True)
            patch("lightning_fabric.accelerators.MPSAccelerator", is_available=lambda *_: True)
            patch(torch.backends.mps, is_available=lambda: True)
        else:
            stack.enter_context(emulated_graphs())
            patch(torch.cuda, **_cuda_functions(count))
            patch(torch.version, cuda="13.0")
            patch(torch.accelerator, current_accelerator=lambda *_, **__: None)
            patch(torch._C, _cuda_clearCublasWorkspaces=lambda: None, create=True)
            patch(availability, _check_cupy=(lambda *_: None) if kernels else _no_cupy)
        if kernels:
            launch = stack.enter_context(emulated_gpu()).launch

            def on_gpu(file, name, device, *rest):
                assert device >= 0, f"{name} was given host memory"
                launch(file, name, -1, *rest)

            patch(driver, launch=on_gpu, prepare=lambda _: None, versions=lambda: "emulated")
            if kernels != "unchecked":
                patch(selfcheck, require_agreement=lambda _: None)
        yield stack.enter_context(SecondDevice())


def _cuda_functions(count):
    gpu = SimpleNamespace(name="Stand-in", uuid="0", major=7, minor=0, total_memory=2**34)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": count,
        "current_device": 0,
        "get_device_properties": gpu,
        "get_device_capability": (gpu.major, gpu.minor),
        "mem_get_info": (2**34, 2**34),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "device": nullcontext(),
        "get_rng_state_all": [],
        "get_rng_state": None,
    }
    answers |= dict.fromkeys(["set_device", "empty_cache", "set_rng_state", "set_rng_state_all"])
    return {name: mock.Mock(return_value=answer) for name, answer in answers.items()}


def _no_cupy(*_):
    raise availability.BackendUnavailableError("The CUDA kernels need CuPy.")


def _location(storage):
    return None if device_of(storage) == HOST else str(device_of(storage))


def _restored(storage, location):
    if location.startswith(("cuda", "mps")):
        storage.place = indexed(location)
        return storage
    return None
