import itertools
import pickle
from operator import methodcaller

import gymnasium as gym
import numpy as np
import pytest
import torch

from fox_agent.replay import TransitionReplay, frames, memory
from tests.replay.contract import OFF
from tests.replay.interrupting import check_all_or_nothing, same
from tests.replay.streams import stacked_steps
from tests.replay.test_guard import calls, look
from tests.replay.transition_contract import assert_same, plainly


def add(replay, obs, after, *ends):
    zeros = np.zeros(len(obs), int)
    replay.add(obs, zeros, zeros, after, *(ends or (zeros, zeros)))


def both(capacity, steps, **options):
    once, plain = (TransitionReplay(capacity, seed=0, **OFF, **options) for _ in range(2))
    for step in steps:
        add(once, *step)
        with plainly():
            add(plain, *step)
    assert_same(once.sample(len(once)), plain.sample(len(plain)))
    return once, plain


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (42, 42), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(0, 256, (42, 42), np.uint8)
        return frame, 0.0, self.np_random.random() < 0.05, self.np_random.random() < 0.05, {}


@pytest.mark.parametrize("padding", ["zero", "reset"])
def test_a_transition_of_gymnasiums_stacks_costs_at_most_a_frame_and_a_tenth(padding):
    def steps():
        env = gym.wrappers.FrameStackObservation(Noise(), 4, padding_type=padding)
        obs, _ = env.reset(seed=0)
        for _ in range(1_500):
            after, _, terminated, truncated, _ = env.step(0)
            yield obs[None], after[None], [terminated], [truncated]
            obs = env.reset()[0] if terminated or truncated else after

    once, plain = both(500, steps(), n_steps=3)
    assert once.nbytes / 500 + memory.SAMPLER_BYTES < 1.1 * 42 * 42
    assert len(pickle.dumps(once)) < 0.28 * len(pickle.dumps(plain))


def test_what_only_looked_like_a_stack_keeps_its_whole_capacity():
    rng = np.random.default_rng(0)
    pictures = [np.zeros((2, 3, 16, 16), np.float32)] * 3
    pictures += list(rng.normal(size=(300, 2, 3, 16, 16)).astype(np.float32))
    once, _ = both(260, itertools.pairwise(pictures), num_envs=2)
    assert (list(once._storage.frames), len(once)) == (["<array>"], 258)


def test_one_changed_bit_in_an_older_frame_is_kept():
    steps = list(stacked_steps(30, envs=1, ends=0))
    steps[20][1][0, 1, 5, 5] ^= 1
    steps[21][0][0, 1, 5, 5] ^= 1
    both(50, steps)


def test_a_still_picture_holds_no_more_frames_than_a_moving_one():
    still = np.ones((2, 4, 16, 16), np.uint8)
    once, _ = both(256, [(still, still)] * 400, num_envs=2)
    assert once._storage.frames["<array>"].nbytes < 1.1 * 256 * 256


@pytest.mark.parametrize("shape", [(4, 16, 16), (16, 16, 4), (4, 8, 8, 3), (512,)])
def test_pictures_that_do_not_move_on_by_a_frame_are_stored_whole(shape):
    replay = TransitionReplay(9)
    add(replay, *np.random.default_rng(0).integers(0, 256, (2, 1, *shape), np.uint8))
    assert not replay._storage.frames


def test_a_step_for_whose_frames_there_is_no_room_is_refused_and_changes_nothing(monkeypatch):
    replay, steps = TransitionReplay(99, num_envs=3), list(stacked_steps(3))
    add(replay, *steps[0])
    before = replay.state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_NEGLIGIBLE", 0)
        patch.setattr(memory, "available_bytes", lambda device: 0)
        with pytest.raises(MemoryError, match="block of frames"):
            add(replay, *steps[1])
    assert same(replay.state_dict(), before)
    add(replay, *steps[1])
    assert_same(replay.get([3]).next_obs[0], torch.from_numpy(steps[1][1][0]))


def test_an_interrupted_call_happens_or_does_not(monkeypatch):
    def make():
        return TransitionReplay(20, num_envs=2, n_steps=2, seed=0, **OFF)

    def adding():
        obs, after, *ends = next(steps)
        return methodcaller("add", obs, [0, 1], rng.random(2), after, *ends)

    monkeypatch.setattr(frames, "_SMALLEST_FRAME", 4)
    monkeypatch.setattr(frames, "_BLOCKS", 4)
    rng, steps = np.random.default_rng(0), stacked_steps(300, envs=2, frame=(2, 4))
    check_all_or_nothing(make, calls(make, adding, rng, 150), look, rng)


def test_a_state_is_a_copy_unless_told_otherwise():
    once, _ = both(50, stacked_steps(5), num_envs=3)
    own = once._storage.rows, once._storage.frames["<array>"]._blocks[0]
    for copy in (True, False):
        stored = once.state_dict(copy=copy)["storage"]
        saved = stored["rows"], stored["frames"]["<array>"]["blocks"][0]
        assert [a.data_ptr() != b.data_ptr() for a, b in zip(own, saved, strict=True)] == [copy] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["blocks"].pop(),
        lambda state: state.update(cursor=-1),
        lambda state: state.update(kept=[10**6 + i for i in state["kept"]]),
        lambda state: state.update(blocks=[block[:, 1:] for block in state["blocks"]]),
        lambda state: state.update(latest=[[[10**6] * 4, 0]] * 3),
        lambda state: state["stacking"].__setitem__(2, 2),
    ],
)
def test_damaged_frames_are_refused_and_change_nothing(damage):
    once, plain = both(50, stacked_steps(30), num_envs=3)
    state = once.state_dict()
    damage(state["storage"]["frames"]["<array>"])
    with pytest.raises(ValueError, match="damaged"):
        once.load_state_dict(state)
    assert_same(once.sample(30), plain.sample(30))
