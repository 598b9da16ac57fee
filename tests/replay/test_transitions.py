import pickle

import numpy as np
import pytest
import torch

from fox_agent.errors import Refusal
from fox_agent.replay import TransitionReplay
from tests.replay.contract import through_a_file
from tests.replay.transition_contract import TransitionContract, assert_same, counting

UNIFORM = {"alpha": 0, "cooldown": 0, "topk_fraction": 0, "seed": 0}


class TestOnTheCpu(TransitionContract):
    @pytest.fixture
    def backend(self):
        return None


def add(replay, obs, reward, next_obs, terminated=False, truncated=False, valid=None):
    """One step, in which an observation is a number and the action is ten times it."""
    obs, reward, next_obs, terminated, truncated = np.broadcast_arrays(
        np.atleast_1d(obs), reward, next_obs, terminated, truncated
    )
    replay.add({"o": obs}, 10 * obs, reward, {"o": next_obs}, terminated, truncated, valid)


def contents(replay):
    """Every transition as (obs, reward, discount, next obs or None)."""
    if not len(replay):
        return []
    batch = replay.sample(len(replay))
    assert len(batch.indices.unique()) == len(replay)
    assert torch.equal(batch.action, 10 * batch.obs["o"])
    columns = batch.obs["o"], batch.reward, batch.discount, batch.next_obs["o"]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return sorted((o, r, d, after if d else None) for o, r, d, after in rows)


def test_a_time_limit_bootstraps_from_the_final_observation_and_not_the_next_episode():
    replay = TransitionReplay(99, n_steps=3, gamma=0.5, **UNIFORM)
    add(replay, 0, 1, 1)
    add(replay, 1, 1, 2, truncated=True)
    add(replay, 50, 100, 51)
    assert contents(replay) == [(0, 1.5, 0.25, 2), (1, 1, 0.5, 2)]


@pytest.mark.parametrize("truncated", [False, True])
def test_both_steps_of_a_short_episode_are_stored_as_terminal(truncated):
    replay = TransitionReplay(99, n_steps=3, gamma=0.5, **UNIFORM)
    add(replay, 0, 0, 1)
    assert len(replay) == 0
    add(replay, 1, 8, 2, terminated=True, truncated=truncated)
    assert contents(replay) == [(0, 4, 0, None), (1, 8, 0, None)]


def test_counting_envs_give_the_same_transitions_with_and_without_reset_steps():
    def play(reset_takes_a_step):
        replay = TransitionReplay(99, num_envs=2, n_steps=2, gamma=0.5, **UNIFORM)
        count, lengths = np.zeros(2, int), np.array([2, 3])
        for _ in range(12):
            resetting = count == lengths
            obs = count if reset_takes_a_step else np.where(resetting, 0, count)
            valid = ~resetting if reset_takes_a_step else None
            count = np.where(resetting & reset_takes_a_step, 0, obs + 1)
            add(
                replay,
                obs + 100 * lengths,
                1,
                count + 100 * lengths,
                count == lengths,
                False,
                valid,
            )
        return set(contents(replay))

    expected = {(200, 1.5, 0, None), (201, 1, 0, None)}
    expected |= {(300, 1.5, 0.25, 302), (301, 1.5, 0, None), (302, 1, 0, None)}
    assert play(True) == play(False) == expected


@pytest.mark.parametrize("reload", [False, True])
def test_an_observation_that_does_not_follow_starts_a_new_episode_in_its_env_alone(reload):
    replay = TransitionReplay(99, num_envs=2, n_steps=3, gamma=0.5, **UNIFORM)
    add(replay, [0, 10], 1, [1, 11])
    add(replay, [1, 11], 1, [2, 12])
    add(replay, [-5, -5], 1, -5, valid=[False, False])
    if reload:
        replay = pickle.loads(pickle.dumps(replay))
    add(replay, [50, 12], [100, 1], [51, 13])
    assert contents(replay) == [(0, 1.5, 0.25, 2), (1, 1, 0.5, 2), (10, 1.75, 0.125, 13)]


def test_a_file_restores_the_transitions_and_how_they_were_made(tmp_path):
    replay, _ = counting(None, 50, 3, alpha=0.9)
    replay.save(tmp_path / "replay.pt")
    loaded = TransitionReplay.load(tmp_path / "replay.pt")
    assert_same(loaded.sample_sequences(9, 4), replay.sample_sequences(9, 4))


@pytest.mark.parametrize(
    ("length", "message"), [(0, "length"), (2.5, "length"), (None, "length"), (2**24, "at most")]
)
def test_a_bad_length_is_refused_before_anything_is_drawn(length, message):
    replay, _ = counting(None, 50, 1, steps=5)
    with pytest.raises(ValueError, match=message):
        replay.sample_sequences(4, length)
    assert replay.metrics()["samples"] == 0


@pytest.mark.parametrize(
    ("obs", "message"),
    [({}, "empty dict"), ({"a": {}}, "'a' is an empty"), ({1.5: [0]}, "str or int")],
)
def test_dicts_that_cannot_be_stored_are_refused(obs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TransitionReplay(9).add(obs, [0], [0], obs, [False], [False])


@pytest.mark.parametrize(
    ("obs", "action", "message"),
    [
        ((np.zeros((1, 3)), np.zeros(1)), [0], "several parts as a dict"),
        ([0], {"move": [0]}, "action must be one array"),
    ],
)
def test_a_tuple_of_observations_and_a_dict_of_actions_are_explained(obs, action, message):
    with pytest.raises(Refusal, match=message):
        TransitionReplay(9).add(obs, action, [0], obs, [False], [False])


def test_python_floats_are_stored_as_float32_and_arrays_keep_their_dtype():
    replay, obs = TransitionReplay(9), {"list": [[0.1]], "array": np.zeros((1, 1))}
    for _ in range(2):
        replay.add(obs, [0.1], [0], obs, [False], [False])
    batch = replay.get([0, 1])
    assert batch.obs["list"].dtype == batch.action.dtype == torch.float32
    assert batch.obs["array"].dtype == torch.float64


def test_an_env_may_reuse_its_arrays():
    replay, obs, after = TransitionReplay(99, n_steps=2, gamma=1, **UNIFORM), [0], [1]
    obs, after, action, reward = np.array(obs), np.array(after), np.array([0]), np.array([1.0])
    for _ in range(3):
        replay.add({"o": obs}, action, reward, {"o": after}, [False], [False])
        obs += 1
        after += 1
        action += 10
        reward *= 2
    assert contents(replay) == [(0, 3, 1, 2), (1, 6, 1, 3)]


def expected_transitions(episode, n_steps, terminated, ended):
    """From the (obs, reward, next obs) of each step so far, with gamma 0.5."""
    for start in range(len(episode)):
        steps = episode[start : start + n_steps]
        if len(steps) == n_steps or ended:
            total = sum(reward * 0.5**k for k, (_, reward, _) in enumerate(steps))
            if terminated and start + n_steps >= len(episode):
                yield steps[0][0], total, 0, None
            else:
                yield steps[0][0], total, 0.5 ** len(steps), steps[-1][2]


@pytest.mark.parametrize("n_steps", [1, 2, 5])
@pytest.mark.parametrize("capacity", [37, 2_000])
def test_random_streams_with_cuts_and_reloads_match_a_naive_n_step(n_steps, capacity):
    rng, envs = np.random.default_rng(n_steps), 3
    shape = {"num_envs": envs, "n_steps": n_steps, "gamma": 0.5}
    replay = TransitionReplay(capacity, **shape, **UNIFORM)
    episodes, finished, obs = [[] for _ in range(envs)], set(), np.arange(envs)
    for turn in range(1, 200):
        after, reward = 10 * turn + np.arange(envs), rng.integers(-4, 5, envs)
        terminated, truncated, idle = rng.random((3, envs)) < 0.1
        idle[0] |= 50 < turn < 90  # long enough for its open rows to be overwritten
        add(replay, obs, reward, after, terminated, truncated, ~idle)
        if cut := turn % 47 == 0:
            replay.cut()
        for env in range(envs):
            if not idle[env]:
                episodes[env].append((obs[env], reward[env], after[env]))
                obs[env] = after[env]
            terminal = terminated[env] and not idle[env]
            ended = cut or terminal or (truncated[env] and not idle[env])
            finished |= set(expected_transitions(episodes[env], n_steps, terminal, ended))
            if ended:
                episodes[env], obs[env] = [], after[env] + 5
        if turn % 13 == 0:
            state = through_a_file(replay.state_dict())
            replay = TransitionReplay(capacity, **shape, **UNIFORM)
            replay.load_state_dict(state)
        stored = contents(replay)
        assert set(stored) <= finished
        assert capacity < 2_000 or len(stored) == len(finished)
    assert len(replay) > 15


def test_each_observation_is_stored_once():
    replay = TransitionReplay(100, num_envs=2, n_steps=3)
    image = np.random.default_rng(0).integers(0, 256, (2, 32, 32), np.uint8)
    frame = {"image": image, "speed": np.zeros((2, 3), np.float32)}
    for _ in range(80):
        replay.add(frame, np.zeros((2, 4), np.int8), np.ones(2), frame, [0, 0], [0, 0])
    assert replay.state_dict()["storage"]["rows"].shape == (100, 1024 + 12 + 24)
    assert len(replay) == 100 - 2 * 3
    batch = replay.sample(8)
    assert (batch.next_obs["image"].shape, batch.action.dtype) == ((8, 32, 32), torch.int8)


def test_a_completed_transition_gets_the_highest_priority():
    replay = TransitionReplay(99, min_priority=0)
    add(replay, 0, 0, 1)
    replay.update_priorities([0], [7.0])
    add(replay, 1, 0, 2)
    assert replay.priorities([0, 1, 2]).tolist() == [7, 7, 0]


def test_clear_drops_open_windows_too():
    replay = TransitionReplay(99, n_steps=2, gamma=1, **UNIFORM)
    for step in range(5):
        add(replay, step, 1, step + 1)
        if step == 2:
            replay.clear()
    assert contents(pickle.loads(pickle.dumps(replay))) == [(3, 2, 1, 5)]


def test_a_state_saved_halfway_through_an_add_still_loads_soundly(monkeypatch):
    """As by a signal's handler."""
    replay, saved = TransitionReplay(12, n_steps=2, gamma=1, **UNIFORM), []
    for step in range(20):
        add(replay, step, 1, step + 1)
    monkeypatch.setattr(replay._storage, "write", lambda *_: saved.append(pickle.dumps(replay)))
    add(replay, 20, 1, 21)
    replay = pickle.loads(saved[0])
    replay.cut()
    add(replay, 50, 1, 51, terminated=True)
    assert all(row == (row[0], 2, 1, row[0] + 2) for row in contents(replay)[:-1])


def test_bad_input_is_explained_and_changes_nothing():
    with pytest.raises(ValueError, match="at least 64"):
        TransitionReplay(10, num_envs=8, n_steps=3)
    with pytest.raises(TypeError, match="aplha"):
        TransitionReplay(10, aplha=1)
    replay = TransitionReplay(99, gamma=1, **UNIFORM)
    add(replay, 0, 1, 1)
    with pytest.raises(ValueError, match=r"shape \(2,\), but must have \(1,\)"):
        add(replay, [1, 1], 1, 2)
    with pytest.raises(ValueError, match="next_obs has keys"):
        replay.add({"o": [1]}, [10], [1], {"p": [2]}, [False], [False])
    with pytest.raises(ValueError, match="saved with n_steps=2"):
        replay.load_state_dict(TransitionReplay(99, n_steps=2, gamma=1).state_dict())
    assert contents(replay) == [(0, 1, 1, 1)]


@pytest.mark.parametrize("n_steps", [1, 2, 4])
def test_returns_stop_before_an_exploratory_action_as_a_naive_sum_does(n_steps):
    random, steps = np.random.default_rng(n_steps), 200
    replay = TransitionReplay(999, n_steps=n_steps, gamma=0.5, **UNIFORM)
    rewards = random.integers(9, size=steps)
    explored, terminated, truncated = random.random((3, steps)) < [[0.3], [0.1], [0.1]]
    truncated[-1] = True
    for t in range(steps):
        now, flags = np.array([t]), (terminated[[t]], truncated[[t]], None, explored[[t]])
        replay.add({"o": now}, 10 * now, rewards[[t]], {"o": now + 1}, *flags)

    def naive(first):
        end = first + 1
        while end - first < n_steps and not (
            terminated[end - 1] or truncated[end - 1] or explored[end]
        ):
            end += 1
        total = rewards[first:end] @ 0.5 ** np.arange(end - first)
        return (
            (first, total, 0, None)
            if terminated[end - 1]
            else (first, total, 0.5 ** (end - first), end)
        )

    assert contents(replay) == [naive(first) for first in range(steps)]


def test_peeking_gives_what_a_draw_would_after_a_wrap_and_draws_nothing():
    replay = TransitionReplay(16, n_steps=2, gamma=0.5, **UNIFORM)
    for t in range(40):
        add(replay, t, t, t + 1, terminated=t % 7 == 6)
    slots, rewards, discounts = replay.outcomes()
    peeked = replay.peek(slots)
    assert replay.metrics()["samples"] == 0
    assert (peeked.reward.tolist(), peeked.discount.tolist()) == (
        rewards.tolist(),
        discounts.tolist(),
    )
    drawn = replay.sample(len(replay))
    pairs = [
        sorted(zip(b.indices.tolist(), b.obs["o"].tolist(), strict=True)) for b in (peeked, drawn)
    ]
    assert pairs[0] == pairs[1]


@pytest.mark.parametrize(("steps", "slot"), [(0, 0), (3, 3), (3, 15), (3, 16), (3, -16)])
def test_peeking_at_a_slot_without_a_transition_is_refused(steps, slot):
    replay = TransitionReplay(16)
    for t in range(steps):
        add(replay, t, t, t + 1)
    with pytest.raises(Refusal, match="only slots that outcomes"):
        replay.peek([slot])
