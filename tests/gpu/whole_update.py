"""The agent's update on the CUDA kernels. These cases run on a card and on the emulator."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.gpu.rig import FEATURES, Rig

SMALL = {"stored": 1_500, "buffer_size": 2_000, "hidden_sizes": (16,), "refresh_interval": 4}


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def change_everything(rig, turn):
    """What the callbacks, the schedules and the collector do between two updates."""
    rig.step_envs()
    rig.policy.normalizer.set_statistics(0.001 * turn, 1 + 0.1 * turn)
    if rig.policy.support is not None:
        rig.policy.support.place(np.linspace(-1, 1, 51) ** 3 * (5 + turn))
    rig.learner.weighter.fraction.fill_(turn / 12)
    (group,), rate = rig.optimizer.param_groups, 1e-3 / (1 + turn)
    group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate


class ReadsAValue(torch.nn.Module):
    def forward(self, obs):
        return obs / max(obs.abs().max().item(), 1.0)


class WholeUpdate:
    @pytest.mark.parametrize(
        "settings",
        [{"batch_size": 32}, {"batch_size": 600}, {"batch_size": 32, "head": "scalar"}],
        ids=["small batch", "large batch", "scalar head"],
    )
    def test_the_graph_learns_as_the_plain_update_does_while_all_around_it_changes(
        self, backend, settings
    ):
        graphed = Rig(backend, graph=True, **SMALL, **settings)
        plain = Rig(backend, graph=False, **SMALL, **settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*could not be captured")
            for turn in range(12):
                losses = []
                for rig in (graphed, plain):
                    change_everything(rig, turn)
                    losses.append(rig.update().loss.item())
                assert losses[0] == pytest.approx(losses[1], rel=1e-3), f"update {turn}"
                assert graphed.replay.metrics() == pytest.approx(plain.replay.metrics(), rel=1e-3)
                # Adam rounds a tensor rate differently, and one last digit can move a draw.
                saved = plain.replay.state_dict()
                saved["sampler"] = graphed.replay.state_dict()["sampler"]
                plain.replay.load_state_dict(saved)
        torch.testing.assert_close(
            graphed.learner.state_dict(), plain.learner.state_dict(), rtol=1e-3, atol=1e-4
        )

    def test_after_the_capture_an_update_runs_none_of_the_learners_python(self, backend):
        rig = Rig(backend, graph=True, **SMALL, batch_size=32, autocast=torch.bfloat16)
        for _ in range(6):
            rig.update()
        before = rig.policy.network.last.weight.clone()
        rig.learner.update = rig.learner.loss = None
        assert rig.update().loss.isfinite()
        assert not torch.equal(rig.policy.network.last.weight, before)
        assert rig.replay.metrics()["updates"] == 7 * 32

    def test_updates_and_refreshes_of_the_ranking_never_wait_for_the_card(self, backend):
        for graph in (False, True):
            rig = Rig(backend, graph=graph, **SMALL, batch_size=32)
            for _ in range(6):
                rig.update()
            with no_waiting():
                for _ in range(10):
                    loss = rig.update().loss
                with pytest.raises(RuntimeError, match="synchronizing"):
                    loss.item()

    def test_an_encoder_that_reads_a_value_trains_without_the_graph(self, backend):
        encoder = torch.nn.Sequential(
            ReadsAValue(), torch.nn.Linear(FEATURES, 8), torch.nn.Dropout()
        )
        rig = Rig(backend, graph=True, **SMALL, batch_size=32, encoder=encoder)
        with pytest.warns(UserWarning, match="cuda_graph=False"):
            losses = [rig.update().loss.item() for _ in range(8)]
        assert np.isfinite(losses).all()
        assert rig.replay.metrics()["updates"] == 8 * 32
