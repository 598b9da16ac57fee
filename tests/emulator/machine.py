"""The emulated kernels and graphs together, in the place of a card."""

from contextlib import contextmanager
from unittest import mock

from fox_agent.replay.base import BaseReplay
from fox_kernels import functions
from tests.emulator.card import emulated_card
from tests.emulator.graph import emulated_graphs


@contextmanager
def emulated_machine():
    """Yields the back end. `sort` and `project` use it too, and replay acts as on a card."""
    always = property(lambda self: True, lambda self, value: None)
    with (
        emulated_card() as card,
        emulated_graphs(),
        mock.patch.object(functions, "find_backend", return_value=card.backend),
        mock.patch.object(BaseReplay, "_on_card", always, create=True),
    ):
        yield card.backend
