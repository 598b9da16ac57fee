"""The emulated kernels and graphs together, in the place of a card."""

from contextlib import contextmanager
from unittest import mock

from fox_agent.replay.base import BaseReplay
from fox_agent.replay.frames import Frames
from fox_agent.replay.storage import Storage
from fox_kernels import dispatch
from tests.emulator.card import emulated_card
from tests.emulator.graph import emulated_graphs


def _pinned(owner, attribute, value):
    fixed = property(lambda self: value, lambda self, _: None)
    return mock.patch.object(owner, attribute, fixed, create=True)


@contextmanager
def emulated_machine():
    """Yields the back end. It serves host tensors everywhere, and replay acts as on a card."""
    with (
        emulated_card() as card,
        emulated_graphs(),
        mock.patch.object(dispatch, "_load", return_value=card.backend),
        _pinned(BaseReplay, "_on_card", True),
        _pinned(Storage, "_on_card", True),
        _pinned(Frames, "_on_card", True),
    ):
        yield card.backend


@contextmanager
def emulated_accelerator():
    """Inside `emulated_machine`: a name for the Trainer, on which C51 updates as on a card."""
    from fox_agent.agent.learning import paths

    with mock.patch.object(paths, "replay_is_on_a_card", return_value=True):
        yield "cpu"
