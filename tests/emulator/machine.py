"""The emulated kernels and graphs together, in the place of a card."""

from contextlib import contextmanager
from unittest import mock

from fox_agent.replay.base import BaseReplay
from fox_kernels import dispatch
from tests.emulator.card import emulated_card
from tests.emulator.graph import emulated_graphs


@contextmanager
def emulated_machine():
    """Yields the back end. It serves host tensors everywhere, and replay acts as on a card."""
    always = property(lambda self: True, lambda self, value: None)

    def find(device):
        return card.backend

    with (
        emulated_card() as card,
        emulated_graphs(),
        mock.patch.object(dispatch, "_load", find),
        mock.patch.object(BaseReplay, "_on_card", always, create=True),
    ):
        yield card.backend


@contextmanager
def emulated_accelerator():
    """Inside `emulated_machine`: a name for the Trainer, on which C51 updates as on a card."""
    from fox_agent.agent import graph, training  # Needs Gymnasium, which the rest does without.

    real_open = training.Training.open

    def open_as_on_a_card(self, *args, **kwargs):
        def prepare(optimizer, device, _):
            return graph.prepare_optimizer(optimizer, device, self.learner.settings.cuda_graph)

        with mock.patch.multiple(training, prepare_optimizer=prepare, can_fuse=lambda *_: False):
            real_open(self, *args, **kwargs)

    with mock.patch.object(training.Training, "open", open_as_on_a_card):
        yield "cpu"
