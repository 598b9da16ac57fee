"""The emulated kernels and graphs together, in the place of a GPU."""

from contextlib import contextmanager
from unittest import mock

from fox_agent.replay.base import BaseReplay
from fox_agent.replay.frames import Frames
from fox_agent.replay.storage import Storage
from fox_kernels import dispatch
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
