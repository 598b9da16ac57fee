"""Learning from logged transitions, before an env or without one."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

from fox_agent import Logs
from fox_agent.errors import InvalidInputError
from tests.agent.rollout.test_masks import Doors
from tests.agent.tiny import (
    RESUMES_WITHOUT_ITS_CALLBACK,
    Corridor,
    Counting,
    assert_same_weights,
    small_agent,
    trained,
)
from tests.trainers import quiet_trainer


def episodes_of(env, count=60):
    """Random episodes, each as Minari holds it."""
    env.action_space.seed(0)
    for seed in range(count):
        (obs, info), rows, over = env.reset(seed=seed), [], False
        seen, masks = [np.copy(obs)], [info.get("action_mask")]
        while not over:
            action = env.action_space.sample(masks[-1])
            obs, reward, terminated, truncated, info = env.step(action)
            rows.append((action, reward, terminated, truncated))
            seen.append(np.copy(obs))
            masks.append(info.get("action_mask"))
            over = terminated or truncated
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        infos = {} if masks[0] is None else {"action_mask": np.array(masks)}
        yield SimpleNamespace(observations=np.array(seen), infos=infos, **columns)


def logs_of(env, count=60):
    dataset = SimpleNamespace(
        iterate_episodes=lambda: episodes_of(env, count),
        observation_space=env.observation_space,
        action_space=env.action_space,
    )
    return Logs.from_minari(dataset)


def test_without_an_env_it_finds_the_best_policy_in_random_logs():
    settings = {"epochs": 20, "gamma": 0.9, "learning_rate": 1e-2}
    cautious = trained(logs_of(Corridor()), **settings)
    assert cautious.evaluate(Corridor, episodes=1).tolist() == [7]
    agent = trained(logs_of(Corridor()), cut_returns=True, **settings)
    assert cautious.q_values(0)[0] < agent.q_values(0)[0] - 0.3
    np.testing.assert_allclose(agent.q_values(np.arange(3)), Corridor().q_values(0.9), atol=0.3)
    logged = agent.trainer.callback_metrics
    assert logged["atoms/min"] < 2.5 < 6 < logged["atoms/max"] < 10
    assert agent.evaluate(Corridor, episodes=1).tolist() == [7]
    with pytest.raises(InvalidInputError, match="only logs"):
        agent.evaluate()


def test_it_goes_on_with_an_env_and_needs_no_warm_up():
    logs = logs_of(Corridor())
    agent = trained(Corridor, epochs=1, logs=logs, learning_starts=len(logs.rewards))
    assert len(agent.replay) > len(logs.rewards) + 60
    assert agent.trainer.callback_metrics["train/updates"] == 15


def test_masks_are_obeyed_and_an_eval_env_validates():
    agent = trained(logs_of(Doors()), 12, action_mask=True, eval_env=Doors, learning_rate=1e-2)
    assert agent.q_values([1])[0] == pytest.approx(1, abs=0.7)
    assert agent.trainer.callback_metrics["val/return"] >= 1


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_row_is_stored_as_it_was_logged(shuffled):
    logs = logs_of(Counting(5, truncate=True), 7)
    order = np.random.default_rng(0).permutation(35) if shuffled else np.arange(35)
    names = ("observations", "actions", "rewards", "next_observations", "terminations")
    replay = trained(
        Logs(*(getattr(logs, name)[order] for name in names)), epochs=1, n_steps=1
    ).replay
    batch = replay.peek(replay.outcomes()[0])
    assert sorted(batch.reward.tolist()) == sorted(logs.rewards)
    assert batch.reward.equal(batch.obs["part0"][:, 0] + 1)
    assert batch.reward.equal(batch.next_obs["part0"][:, 0])


def test_a_history_stays_within_its_episode():
    replay = trained(logs_of(Counting(3, truncate=True), 7), epochs=1, history=3, n_steps=1).replay
    batch = replay.peek(replay.outcomes()[0])
    stacks = [[[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]][int(n) - 1 :] for n in batch.reward]
    assert batch.obs["part0"][..., 0].tolist() == [each[0] for each in stacks]
    assert batch.next_obs["part0"][..., 0].tolist() == [each[1] for each in stacks]


@RESUMES_WITHOUT_ITS_CALLBACK
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    keep = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, resumed = (small_agent(logs_of(Corridor())) for _ in range(2))
    quiet_trainer(max_epochs=4, callbacks=[keep], enable_checkpointing=True).fit(whole)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_same_weights(whole, resumed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.full(9, np.nan)}, "rewards must be finite"),
        ({"actions": np.full(9, 2)}, "action in row 0"),
        ({"terminations": [True]}, r"terminations must be shaped \(9,\)"),
        ({"observations": np.zeros((8, 1))}, "8 observations and 9 rewards"),
        ({"next_observations": np.zeros((9, 2))}, "next_observations do not fit"),
        ({"observations": np.zeros(9, int), "observation_space": None}, "observation_space"),
    ],
)
def test_logs_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(InvalidInputError, match=message):
        small_agent(dataclasses.replace(logs_of(Counting(), 3), **changes))


def test_a_buffer_too_small_for_the_logs_is_refused():
    with pytest.raises(InvalidInputError, match="buffer_size of 180"):
        small_agent(logs_of(Counting()), buffer_size=100)
