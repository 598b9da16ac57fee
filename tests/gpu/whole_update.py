"""The agent's update on the CUDA kernels. These cases run on a GPU and on the emulator."""

import gc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from fox_callbacks import AtomWarmStart, RobustPopArt
from fox_kernels.cuda import driver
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
    policy, values = rig.policy, torch.linspace(-1, 1.2, 99) ** 3 * (1 + turn / 4)
    rig.step_envs()
    policy.inputs.parts["obs"].merge(99, np.full(FEATURES, turn / 10), np.ones(FEATURES), np.inf)
    policy.normalizer.observe(values)
    RobustPopArt().fit(policy.normalizer)
    if policy.support is not None:
        policy.support.observe(5 * values)
        AtomWarmStart().fit(policy.support)
    rig.learner.weighter.fraction.fill_(turn / 12)
    (group,), rate = rig.optimizer.param_groups, 1e-3 / (1 + turn)
    in_place = torch.is_tensor(group["lr"]) and turn % 2  # A user's callback would just assign.
    group["lr"] = group["lr"].fill_(rate) if in_place else rate


def launches_of(work):
    with mock.patch.object(driver, "launch", wraps=driver.launch) as launch:
        work()
    return [call.args[1] for call in launch.call_args_list]


class ReadsAValue(torch.nn.Module):
    def forward(self, obs):
        return obs / max(obs.abs().max().item(), 1.0)


class WholeUpdate:
    @pytest.mark.parametrize(
        "settings",
        [
            {"batch_size": 32},
            {"batch_size": 600, "num_atoms": 11},
            {
                "batch_size": 32,
                "cvar": 0.3,
                "dueling": False,
                "double_q": False,
                "per_signal": "td",
            },
            {"batch_size": 32, "head": "scalar"},
        ],
        ids=["small batch", "large batch", "other settings", "scalar head"],
    )
    def test_the_graph_learns_as_the_plain_update_does_while_all_around_it_changes(
        self, backend, settings
    ):
        graphed = Rig(backend, graph=True, **SMALL, **settings)
        plain = Rig(backend, graph=False, fused=False, **SMALL, **settings)
        for turn in range(12):
            losses = []
            for rig in (graphed, plain):
                change_everything(rig, turn)
                update = rig.update()
                rig.learner.refine_atoms(update)
                losses.append(update.loss.item())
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

    @pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
    def test_updates_and_refreshes_of_the_ranking_never_wait_for_the_gpu(self, backend):
        for graph in (False, True):
            rig = Rig(backend, graph=graph, **SMALL, batch_size=32)
            for _ in range(6):
                rig.update()
            with no_waiting():
                for _ in range(10):
                    loss = rig.update().loss
                with pytest.raises(RuntimeError, match="synchronizing"):
                    loss.item()

    def test_all_four_users_of_the_sort_launch_the_bitonic_kernels(self, backend):
        rig = Rig(backend, graph=False, fused=False, **SMALL, batch_size=32)
        support, normalizer = rig.policy.support, rig.policy.normalizer
        support.observe(torch.arange(500.0))
        normalizer.observe(torch.arange(500.0))
        rig.update()
        assert launches_of(lambda: AtomWarmStart().fit(support)) == ["keys_sort"]
        assert launches_of(lambda: RobustPopArt().fit(normalizer))[0] == "keys_sort"
        assert normalizer.center == 249.5
        assert launches_of(rig.replay.refresh) == ["pairs_sort", "assign_ranks"]
        # The ranking is fresh, so the update's one sort is the curriculum's.
        expected = ["sample_one_block", "gather", "gather", "project", "pairs_sort", "update"]
        assert launches_of(rig.update) == expected

    def test_an_optimiser_option_that_changes_takes_effect_without_the_graph(self, backend):
        rig = Rig(backend, graph=True, **SMALL, batch_size=32)
        for _ in range(5):
            rig.update()
        rig.optimizer.param_groups[0]["betas"] = (0.0, 0.999)
        with pytest.warns(UserWarning, match="option of the optimiser"):
            rig.update()
        weight = rig.policy.network.last.weight
        torch.testing.assert_close(rig.optimizer.state[weight]["exp_avg"], weight.grad)

    def test_an_encoder_that_reads_a_value_trains_without_the_graph(self, backend):
        encoder = torch.nn.Sequential(
            ReadsAValue(), torch.nn.Linear(FEATURES, 8), torch.nn.Dropout()
        )
        rig = Rig(backend, graph=True, **SMALL, batch_size=32, encoder=encoder)
        with pytest.warns(UserWarning, match="cuda_graph=False"):
            losses = [rig.update().loss.item() for _ in range(8)]
        assert np.isfinite(losses).all()
        assert torch.cuda.get_sync_debug_mode() == 0
        assert gc.isenabled()
        assert rig.replay.metrics()["updates"] == 8 * 32
