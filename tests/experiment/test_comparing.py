import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from fox_agent import C51
from fox_agent.errors import Refusal, WorkerError
from fox_agent.experiment import Comparison, Interrupted, Task, compare
from fox_agent.sb3 import PrioritizedReplayBuffer
from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars
from tests.experiment.conftest import TINY
from tests.experiment.test_training import global_state

SMALL = {name: value for name, value in TINY.items() if name not in ("epochs", "jobs")}
QUICK = {"seeds": 2, "steps": 200, "episodes": 3, "evaluations": 2, "jobs": 1, "progress": False}
ENV = "CartPole-v1"


def dqn(env, seed, **keywords):
    small = {"learning_starts": 50, "buffer_size": 500, "policy_kwargs": {"net_arch": [8]}}
    return DQN("MlpPolicy", env, seed=seed, learning_rate=0.03, **small | keywords)


def balance(obs):
    return int(obs[2] + obs[3] > 0)


def left(obs):
    return 0


AGENTS = {"c51": SMALL, "sb3": dqn, "random": "random", "rule": balance}


def table(result):
    return result.curves.drop(columns="seconds")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return compare(AGENTS, ENV, out=tmp_path_factory.mktemp("comparison"), **QUICK)


def test_the_result_has_a_row_for_each_run_and_opens_again(made):
    assert list(made.scores) == ["agent", "env", "seed", "score", "seconds"]
    assert made.scores[["agent", "seed"]].values.tolist() == [
        [a, s] for a in AGENTS for s in (0, 1)
    ]
    assert made.curves["steps"].tolist() == [100, 200] * 8
    assert list(made.summary) == ["iqm", "low", "high"]
    assert made.summary["iqm"].to_dict() == made.scores.groupby("agent")["score"].mean().to_dict()
    assert made.summary["low"].isna().all()
    assert len(made.pairs) == 6
    assert repr(Comparison.open(made.path)) == repr(made)
    pd.testing.assert_frame_equal(
        pd.read_csv(made.path / "scores.csv"), made.scores, check_dtype=False
    )
    assert "rule is not distinguishable from c51" in made.report.read_text()


def test_processes_threads_and_dask_give_the_same_table(made):
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with ThreadPoolExecutor(3) as pool, LocalCluster(1, processes=False, **options) as cluster:
        for where in ({"jobs": 2}, {"executor": pool}, {"cluster": cluster.scheduler_address}):
            pd.testing.assert_frame_equal(table(compare(AGENTS, ENV, **QUICK | where)), table(made))


def test_a_stopped_or_killed_comparison_resumes_to_the_same_table(made):
    def stop(status):
        if status.label == "sb3, seed 1":
            signal.raise_signal(signal.SIGINT)

    def dies_once(env, seed):
        if seed == 1 and multiprocessing.parent_process():
            os.kill(os.getpid(), signal.SIGKILL)
        return dqn(env, seed)

    with pytest.raises(Interrupted, match="the same call with out='out'"):
        compare(AGENTS, ENV, out="out", **QUICK | {"progress": stop})
    assert len(list(Path("out/runs").iterdir())) == 5
    agents = AGENTS | {"sb3": dies_once}
    with pytest.raises(WorkerError, match="died of signal 9"):
        compare(agents, ENV, out="out", **QUICK | {"jobs": 2})
    next(Path("out/runs").glob("*.json")).write_text("{")
    pd.testing.assert_frame_equal(table(compare(agents, ENV, out="out", **QUICK)), table(made))


def test_more_seeds_agents_and_envs_repeat_no_run_and_a_changed_agent_is_run_again():
    def runs(agents, envs, seeds):
        labels = set()
        options = {"seeds": seeds, "progress": lambda status: labels.add(status.label)}
        compare(agents, envs, out="out", **QUICK | options)
        return labels

    assert runs({"a": balance}, ENV, 2) == {"a, seed 0", "a, seed 1"}
    assert runs({"a": balance}, ENV, 3) == {"a, seed 2"}
    assert runs({"b": left, "renamed": balance}, ENV, 1) == {"b, seed 0"}
    assert runs({"b": left}, [ENV, "Acrobot-v1"], 1) == {"b, Acrobot-v1, seed 0"}
    assert runs({"a": lambda obs: 1}, ENV, 1) == {"a, seed 0"}
    assert runs({"a": balance}, Task(ENV, {"max_episode_steps": 5}), 1) == {"a, seed 0"}


def test_every_agent_plays_the_same_episodes_and_each_seed_has_its_own():
    agents = {"single": left, "batch": lambda obs: np.zeros(len(obs), bool)}
    agents["made"] = lambda env, seed: lambda obs: 0 * (obs[:, 0] > env.action_space.n)
    result = compare(agents, ENV, **QUICK | {"seeds": 4, "episodes": 40})
    scores = result.scores.pivot(index="seed", columns="agent", values="score")
    assert (scores.nunique(axis=1) == 1).all()
    assert scores["single"].nunique() > 1


def test_the_headline_says_which_is_better_on_normalised_scores():
    envs = {"long": Task(ENV, bounds=(0, 1_000)), "short": Task(ENV, {"max_episode_steps": 20})}
    result = compare(
        {"left": left, "balance": balance}, envs, **QUICK | {"seeds": 10, "evaluations": 1}
    )
    assert result.headline == "balance is better than left"
    scores = result.scores.set_index(["agent", "env"])["score"].sort_index()
    worst = scores.loc[:, "short"].min()
    pooled = np.sort(
        [*scores["left", "long"] / 1_000, *(scores["left", "short"] - worst) / (20 - worst)]
    )
    low, middle, high = result.summary.loc["left", ["low", "iqm", "high"]]
    assert low < middle == pytest.approx(pooled[5:15].mean())
    assert middle < high
    assert result.by_env.loc[("short", "balance"), "iqm"] == 20


def test_a_model_with_our_buffer_gets_its_callback():
    models = []

    def prioritized(env, seed):
        models.append(dqn(env, seed, replay_buffer_class=PrioritizedReplayBuffer))
        return models[-1]

    compare({"per": prioritized}, ENV, **QUICK | {"seeds": 1})
    metrics = models[0].replay_buffer.metrics()
    assert metrics["priority_max"] > metrics["priority_mean"]


def test_no_agent_learns_from_more_steps_than_the_budget():
    agents = {
        "c51": lambda env, seed: C51(env, seed=seed, **SMALL),
        "ppo": lambda env, seed: PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=seed),
        "no seed": lambda env, seed: dqn(env, None),
    }
    first, second = (compare(agents, ENV, **QUICK | {"seeds": 1, "steps": 210}) for _ in "ab")
    assert [run["steps"] for run in first.metrics["runs"]] == [208, 210, 210]
    pd.testing.assert_frame_equal(table(first), table(second))


def test_evaluating_more_often_changes_no_score_and_no_global_state(made):
    before = global_state()
    once = compare(AGENTS, ENV, **QUICK | {"evaluations": 1})
    assert global_state() == before
    assert once.scores["score"][:4].tolist() == made.scores["score"][:4].tolist()


def test_continuous_actions_masks_and_normalised_observations_are_scored():
    def sac(env, seed):
        envs = VecNormalize(make_vec_env("Pendulum-v1"))
        return SAC("MlpPolicy", envs, seed=seed, learning_starts=195, buffer_size=500)

    options = QUICK | {"seeds": 1, "evaluations": 1}
    assert -2_000 < compare({"sac": sac}, "Pendulum-v1", **options).summary["iqm"].item() < 0
    masked = compare({"c51": SMALL | {"action_mask": True}}, "Taxi-v4", **options)
    assert masked.summary["iqm"].item() >= -200  # An illegal pick-up would cost 10.


def test_a_task_may_score_the_policy_itself_on_a_vector_env():
    def share(policy):
        return np.mean(policy(np.zeros((4, 4), np.float32)) == 0)

    task = Task(lambda: gym.make_vec(ENV, 8), score=share, steps=160)
    result = compare({"left": left, "c51": SMALL}, task, **QUICK | {"seeds": 1})
    assert result.scores["score"][0] == 1
    assert result.curves["steps"].max() == 160


@pytest.mark.parametrize(
    ("agents", "envs", "options", "message"),
    [
        ({}, ENV, {}, "agents must be a dict of 1 to 50"),
        ({"a": {"use_pre": 0}}, ENV, {}, "agent a: .*Did you mean 'use_per'"),
        ({"a": {"seed": 1}}, ENV, {}, "seed is the same for every agent"),
        ({"a": 3}, ENV, {}, "agent a: it must be a dict of settings"),
        ({"a": lambda env: 0}, ENV, {}, r"a function of \(env, seed\)"),
        (["sb3-dq"], ENV, {}, "Did you mean sb3-dqn"),
        (["sb3-dqn:rate=1"], ENV, {}, "DQN takes no 'rate'"),
        (["c51:gamma"], ENV, {}, "is not settings of c51"),
        (["c51"], "Nothing-v0", {}, "Unknown env id"),
        (["c51"], gym.make(ENV), {}, "each run needs its own"),
        (["c51"], [ENV, ENV], {}, "two envs are called"),
        (["c51"], Task("FoxTrading-v0", {"bars": make_bars(300)}), {}, "bars that they learned"),
        (["c51"], ENV, {"seeds": 0}, "seeds must be"),
        (["c51"], ENV, {"seeds": 1_001}, "at most 1,000"),
        ({"a": lambda obs, lock=threading.Lock(): 0}, ENV, {"jobs": 2}, "cannot be sent"),  # noqa: B008
    ],
)
def test_a_bad_argument_is_refused_before_any_folder_is_made(agents, envs, options, message):
    with pytest.raises(Refusal, match=message):
        compare(agents, envs, **QUICK | options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda env, seed: dqn(env, 7), "seed is always 7"),
        (lambda env, seed: dqn(env, seed).learn(8), "has had 8 steps already"),
        (
            lambda env, seed: dqn(gym.wrappers.FrameStackObservation(env, 2), seed),
            "Put wrappers in",
        ),
        (lambda env, seed: None, "must be a fox_agent.C51"),
        (lambda obs: 2, r"an action in Discrete\(2\)"),
        (lambda obs: 0.5, r"an action in Discrete\(2\)"),
    ],
)
def test_an_agent_that_would_be_scored_unfairly_is_refused(agent, message):
    with pytest.raises(Refusal, match=message):
        compare({"a": agent}, ENV, **QUICK)


def test_a_folder_with_someone_elses_files_is_left_alone():
    Path("scores.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="is not a comparison"):
        compare({"a": left}, ENV, out=".", **QUICK)
    assert Path("scores.csv").read_text() == "mine"


def test_the_command_knows_stable_baselines_with_either_buffer():
    agents = "sb3-dqn sb3-dqn-per:learning_rate=1e-3,policy_kwargs={net_arch=[8]} random"
    flags = "--seeds 1 --steps 120 --episodes 1 --jobs 1 --env-kwargs max_episode_steps=5 --out out"
    outcome = run_command("compare", ENV, "--agents", agents, flags)
    assert "random is not distinguishable from sb3-dqn" in outcome.out
    again = run_command("compare", ENV, "--agents", agents, flags, "--json")
    assert "0 of 3 runs to make" in again.err
    assert [row["iqm"] for row in again.json["summary"]] == [5, 5, 5]
    assert "name the envs before" in run_command("compare --agents c51", ENV).error
