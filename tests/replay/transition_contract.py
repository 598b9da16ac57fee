"""What `TransitionReplay` must do on every back end. Subclass beside a `backend` fixture."""

from unittest import mock

import numpy as np
import pytest
import torch

from fox_agent.replay import TransitionReplay
from tests.replay.contract import OFF, through_a_file
from tests.replay.streams import stacked_steps


def plainly():
    """Buffers that get their first step inside this store every stack whole."""
    return mock.patch("fox_agent.replay.frames._SMALLEST_FRAME", 2**40)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def counting(backend, capacity, n_steps, steps=60, envs=3, **options):
    """An observation is (env, episode, step). Also returns each episode's number of steps."""
    shape = {"num_envs": envs, "n_steps": n_steps, "gamma": 0.5}
    replay = TransitionReplay(capacity, **shape, seed=0, backend=backend, **OFF | options)
    rng, lengths = np.random.default_rng(0), {}
    obs = np.array([[env, 0, 0] for env in range(envs)])
    for turn in range(steps):
        terminated, truncated, reset, idle = rng.random((4, envs)) < 0.06
        after = obs + np.array([0, 0, 1])
        replay.add(obs, obs[:, 2], np.ones(envs), after, terminated, truncated, ~idle)
        for env in np.flatnonzero(~idle):
            lengths[env, obs[env, 1]] = after[env, 2]
            ended = terminated[env] or truncated[env] or reset[env]
            obs[env] = [env, obs[env, 1] + 1, 0] if ended else after[env]
        if turn == steps // 2:
            replay.cut()
            obs[:, 1:] = obs[:, 1:] * [1, 0] + [1, 0]
    return replay, lengths


class TransitionContract:
    @pytest.mark.parametrize(
        ("n_steps", "options"),
        [
            (1, {"padding": "zero"}),
            (3, {"padding": "repeat", "frame": (11, 13)}),
            (2, {"padding": "none", "axis": -1, "planes": 3}),
        ],
    )
    def test_frames_stored_once_read_as_plain_storage_does(self, backend, n_steps, options):
        def make():
            return TransitionReplay(40, num_envs=3, n_steps=n_steps, seed=0, backend=backend, **OFF)

        def fields(stack):
            return {"eye": {"stack": stack, "newest": stack[:, -1]}, "mask": stack[:, 0, 0] > 99}

        once, plain = make(), make()
        for turn, (obs, after, *ends) in enumerate(stacked_steps(45, **options)):
            valid = np.array([not 10 < turn < 35, True, turn % 7 != 0])
            step = fields(obs), np.arange(3), np.ones(3), fields(after), *ends, valid
            once.add(*step)
            with plainly():
                plain.add(*step)
            if turn % 20 == 19:
                state, once = through_a_file(once.state_dict()), make()
                once.load_state_dict(state)
            if turn % 5 == 4:
                assert_same(once.sample(len(once)), plain.sample(len(plain)))
        assert_same(once.sample_sequences(4, 3), plain.sample_sequences(4, 3))
        assert (list(once._storage.frames), plain._storage.frames) == (["eye['stack']"], {})

    @pytest.mark.parametrize(("capacity", "n_steps"), [(50, 1), (50, 3), (500, 2)])
    def test_a_sequence_runs_to_its_length_its_episodes_end_or_the_newest_step(
        self, backend, capacity, n_steps
    ):
        replay, lengths = counting(backend, capacity, n_steps)
        ids = replay.priorities(range(300)).nonzero().view(-1)
        stored = {tuple(obs) for obs in replay.get(ids).obs.tolist()}
        batch = replay.sample_sequences(len(replay), 6)
        assert {tuple(obs) for obs in batch.obs[:, 0].tolist()} == stored
        for sequence, mask in zip(batch.obs.tolist(), batch.mask.tolist(), strict=True):
            env, episode, first = sequence[0]
            expected = [[env, episode, first + k] for k in range(6)]
            expected = [obs for obs in expected if tuple(obs) in stored]
            assert sequence == expected + expected[-1:] * (6 - len(expected))
            assert mask == [k < len(expected) for k in range(6)]
            assert expected[-1][2] < lengths[env, episode]
        assert 0 < batch.mask[:, -1].float().mean() < 1
        assert_same(batch.indices < 0, ~batch.mask)
        real = [field[batch.mask] for field in batch[:6]]
        assert_same(real, list(replay.get(batch.indices[batch.mask])[:6]))

    def test_sequences_are_drawn_and_weighted_by_their_first_step(self, backend):
        replay, twin = (counting(backend, 99, 1, steps=20)[0] for _ in range(2))
        for each in (replay, twin):
            each.update_priorities(range(60), np.arange(60) ** 2)
        batch, single = replay.sample_sequences(16, 5), twin.sample(16)
        assert_same((batch.indices[:, 0], batch.weights), (single.indices, single.weights))
        assert len(batch.weights.unique()) > 1

        before = replay.metrics()
        replay.update_priorities(batch.indices, torch.where(batch.mask, 7.0, 1e9))
        assert set(replay.priorities(batch.indices[batch.mask]).round().tolist()) == {7}
        assert not batch.mask.all()
        assert replay.metrics()["stale_updates"] == before["stale_updates"]
        assert replay.metrics()["updates"] == before["updates"] + batch.mask.sum()

    def test_get_gives_what_was_drawn_and_refuses_what_could_not_be(self, backend):
        replay, _ = counting(backend, 30, 2, steps=20)
        batch = replay.sample(8)
        assert_same(replay.get(batch.indices)[:6], batch[:6])
        assert replay.get(int(batch.indices[0])).obs.tolist() == batch.obs[0].tolist()
        assert replay.metrics()["samples"] == 8
        for item in (-1, 0, replay._sampler.head - 1, 10**6):
            with pytest.raises(ValueError, match=f"No item with the id {item} "):
                replay.get([int(batch.indices[0]), item])
