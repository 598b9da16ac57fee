"""A wrong kernel or a stale graph is caught at its first use, and the fit is none the worse."""

import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import fox_kernels
from fox_agent.agent.cuda_graph import GraphedFunction
from fox_kernels.cuda import driver, selfcheck
from tests.emulator.gpu import planted
from tests.emulator.graph import Graph, emulated_graphs
from tests.emulator.machine import second_device
from tests.gpu.whole_fit import fit

# Uniform draws and random actions, which no last digit can move.
STEADY = {"use_per": False, "epsilon_end": 1.0, "num_atoms": 11, "eval_episodes": 0}
PRIORITIZED = {"use_per": True, "per_alpha": 0.0, "per_topk_fraction": 0.0, "per_signal": "td"}
WRONG_PROJECTION = "project.cu", "prob * way", "prob * way * 0.999"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def one_check(monkeypatch):
    check = mock.Mock(wraps=selfcheck.CHECKS["projection"])
    monkeypatch.setattr(selfcheck, "CHECKS", {"projection": check})
    return check


def weights(steps=10, **settings):
    return fit("cuda", steps, **STEADY | settings)[0].state_dict()


@pytest.mark.filterwarnings("ignore:Replay stays on the host")
def test_a_wrong_kernel_is_not_used_and_the_fit_ends_with_the_right_weights(one_check):
    with second_device("cuda"):
        expected = weights(cuda_graph=False)
    with second_device("cuda", kernels="unchecked"), planted(*WRONG_PROJECTION):
        with pytest.warns(RuntimeWarning, match=r"failed their self-check on cuda:0.*projection"):
            agent = fit("cuda", 10, **STEADY)[0]
        assert (agent.replay.device.type, agent.update_path) == ("cpu", "plain")
    torch.testing.assert_close(agent.state_dict(), expected, rtol=0, atol=0)


def test_a_pass_is_remembered_for_one_driver_and_a_failure_is_not(one_check):
    def first_use(version, fault=None):
        with (
            second_device("cuda", kernels="unchecked"),
            mock.patch.object(driver, "versions", return_value=version),
            fault or nullcontext(),
        ):
            assert fox_kernels.sort(torch.tensor([2.0, 1.0], device="cuda")).tolist() == [1, 2]
        return one_check.call_count

    assert [first_use("1"), first_use("1"), first_use("2")] == [1, 1, 2]
    for count in (3, 4):
        with pytest.warns(RuntimeWarning, match="self-check"):
            assert first_use("3", planted(*WRONG_PROJECTION)) == count


def test_right_kernels_pass_inside_any_mode_of_torch():
    with second_device("cuda", kernels="unchecked"), torch.inference_mode(), torch.autocast("cpu"):
        assert fox_kernels.replay_device("cuda").type == "cuda"


@contextmanager
def losing(operations):
    """Each graph of an update loses some of its operations."""

    def replay(graph, real=Graph.replay):
        if len(graph.operations) > 30:
            graph.operations = operations(graph.operations)
        real(graph)

    with mock.patch.object(Graph, "replay", replay):
        yield


def without(name):
    return lambda all_: [each for each in all_ if name not in f"{each.func} {each.args[1:2]}"]


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        (lambda _: [], "weights"),
        (without("_foreach_lerp_"), "other target weights than"),
        (without("_fused_adam_"), "optimiser's exp_avg"),
        (without("'update'"), "priorities"),
    ],
)
def test_a_stale_graph_is_discarded_and_the_fit_ends_with_the_right_weights(lost, named):
    with second_device("cuda", kernels=True):
        expected = weights(cuda_graph=False, **PRIORITIZED)
        with losing(lost), pytest.warns(UserWarning, match=f"replay number 1 gave .*{named}"):
            found = weights(**PRIORITIZED)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


class Scheduled(nn.Module):
    """Its Python state changes, which a graph cannot see."""

    gain = 1.0

    def forward(self, obs):
        return obs * self.gain


def test_a_graph_that_goes_stale_later_is_caught_by_a_later_check():
    with emulated_graphs():
        module, obs = Scheduled(), torch.ones(3)
        graphed = GraphedFunction(lambda: module(obs), obs.device, "Acting")
        assert [graphed()[0].item() for _ in range(102)] == [1] * 102
        module.gain = 2.0
        with pytest.warns(UserWarning, match="replay number 100 gave other results"):
            assert graphed()[0] == 2
        assert graphed()[0] == 2


def test_the_check_leaves_no_trace_with_dropout_batch_norm_and_priorities():
    def trained():
        torch.manual_seed(0)
        encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        return fit("cuda", 7, encoder=encoder, num_atoms=11, eval_episodes=0)[0]

    with second_device("cuda", kernels=True):
        checked = trained()
        with mock.patch.object(GraphedFunction, "_checked_call", GraphedFunction._replay):
            unchecked = trained()
        assert checked.replay.metrics() == unchecked.replay.metrics()
    torch.testing.assert_close(checked.state_dict(), unchecked.state_dict(), rtol=0, atol=0)


def test_threads_capture_in_turn_and_one_may_wait_while_another_captures():
    inside, overlaps, results = [], [], []

    @contextmanager
    def capture(*_, **__):
        inside.append(1)
        time.sleep(0.05)
        overlaps.append((len(inside), torch.cuda.get_sync_debug_mode()))
        yield
        inside.pop()

    def work():
        graphed = GraphedFunction(lambda: torch.ones(2), torch.device("cpu"), "Acting")
        results.append([graphed().sum().item() for _ in range(5)])

    with emulated_graphs(), mock.patch.object(torch.cuda, "graph", capture):
        threads = [threading.Thread(target=work) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert (overlaps, results) == ([(1, 0)] * 3, [[2] * 5] * 3)
