"""Sizes beyond their limits are refused before anything is allocated."""

import contextlib
import re
import signal
from pathlib import Path

import psutil
import pytest
from gymnasium import spaces

from fox_agent import C51
from fox_agent.agent.lightning import checks
from tests.agent.tiny import Cue, small_agent, trained
from tests.trainers import quiet_trainer

resource = pytest.importorskip("resource")
MANUAL = (Path(__file__).parents[2] / "docs/settings.md").read_text()


@contextlib.contextmanager
def capped():
    """To 512 MiB more than the process has, and to 5 seconds of CPU."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It took too long."))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_atoms": 100_000},
        {"num_envs": 10**9},
        {"num_envs": 2_000, "async_envs": True},
        {"hidden_sizes": [10**9]},
        {"hidden_sizes": [8] * 100_000},
        {"hidden_sizes": [60_000, 60_000]},
        {"batch_size": 10**8, "buffer_size": 10**8},
        {"batch_size": 10**6, "buffer_size": 10**6, "hidden_sizes": [4_096]},
        {"num_envs": 60_000, "hidden_sizes": [60_000]},
        {"buffer_size": 10**12},
        {"n_steps": 10**9},
        {"eval_episodes": 10**9},
        {"exploration_repeat": 10**12},
        {"updates_per_step": 1e12},
        {"steps_per_epoch": 10**30},
    ],
    ids=" ".join,
)
def test_a_size_beyond_its_limit_is_refused_with_the_limit_that_the_manual_states(settings):
    with capped(), pytest.raises(ValueError, match=next(iter(settings))) as refusal:
        C51("CartPole-v1", **settings)
    limit = re.search(r"(?:at most|limit is) ([\d,]*\d)", str(refusal.value))[1]
    assert f"| {limit} |" in MANUAL


@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        ({"space": spaces.Discrete(10**9)}, {}),
        ({"actions": spaces.Discrete(10**9)}, {}),
        ({"actions": spaces.MultiBinary(10)}, {"num_atoms": 4_000, "joint_actions": False}),
    ],
)
def test_spaces_count_towards_the_limits(spaces, settings):
    with capped(), pytest.raises(ValueError, match="the limit is"):
        C51(lambda: Cue(**spaces), **settings)


def test_evaluate_has_the_limit_of_eval_episodes():
    with capped(), pytest.raises(ValueError, match=r"episodes must be .* at most 1,000,000"):
        small_agent().evaluate(episodes=10**9)


def test_a_fit_without_enough_memory_is_refused_before_its_envs_are_made(monkeypatch):
    agent, trainer = small_agent(Cue, num_envs=60_000), quiet_trainer(max_epochs=1)
    with capped(), pytest.raises(ValueError, match=r"buffer_size .* 480,000 for num_envs=60,000"):
        trainer.fit(agent)
    monkeypatch.setattr(checks, "available_bytes", lambda _: 2**20)
    with pytest.raises(MemoryError, match="batch_size=2,000"):
        trained(batch_size=2_000)


def test_real_sizes_are_within_the_limits():
    sizes = {"num_envs": 4_096, "batch_size": 16_384, "buffer_size": 10**7, "num_atoms": 1_001}
    agent = C51("CartPole-v1", hidden_sizes=[2_048, 2_048], n_steps=100, **sizes)
    assert agent.q_values([0, 0, 0, 0]).shape == (2,)
