import copy
import pickle
import tracemalloc
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from fox_agent.sb3 import PrioritizedReplayBuffer, buffer
from fox_kernels.cpu.backend import CpuBackend
from tests.replay.damage import damaged
from tests.replay.full_disk import disk_of

pytestmark = pytest.mark.filterwarnings("ignore:The priorities of PrioritizedReplayBuffer")

UNIFORM = {"alpha": 0, "cooldown": 0, "topk_fraction": 0}
VECTOR = spaces.Box(-9, 9, (3,))
IMAGE = spaces.Box(0, 255, (2, 4, 4), np.uint8)
DICT = spaces.Dict({"vector": VECTOR, "image": IMAGE, "choice": spaces.Discrete(5)})
CHOICE, CONTINUOUS = spaces.Discrete(4), spaces.Box(-1, 1, (2,), np.float64)


def stream(observation_space, action_space, envs, count):
    """Arguments for `add`, from episodes that terminate or time out at random."""
    rng = np.random.default_rng(0)
    observations, actions = (
        gym.vector.utils.batch_space(space, envs) for space in (observation_space, action_space)
    )
    observations.seed(0), actions.seed(0)

    def where(mask, first, second):
        if isinstance(first, dict):
            return {key: where(mask, first[key], second[key]) for key in first}
        return np.where(mask, first.T, second.T).T

    obs = observations.sample()
    for _ in range(count):
        after, done = observations.sample(), rng.random(envs) < 0.3
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        yield obs, after, actions.sample(), rng.normal(0, 9, envs).astype(np.float32), done, infos
        obs = where(done, observations.sample(), after)


def feed(buffers, count):
    first = buffers[0]
    for step in stream(first.observation_space, first.action_space, first.n_envs, count):
        for each in buffers:
            each.add(*pickle.loads(pickle.dumps(step)))


def rows(replay, positions, env=None):
    np.random.seed(0)  # noqa: NPY002 - SB3 picks each row's env with the global generator
    return replay._get_samples(np.repeat(positions, 5), env)


def normalizer(observation_space):
    class Still(gym.Env):
        action_space = CHOICE

    Still.observation_space = observation_space
    is_dict = isinstance(observation_space, spaces.Dict)
    keys = ["vector"] if is_dict else None
    env = VecNormalize(DummyVecEnv([Still]), norm_obs_keys=keys, clip_reward=2)
    (env.obs_rms["vector"] if is_dict else env.obs_rms).update(np.arange(12.0).reshape(4, 3))
    env.ret_rms.update(np.arange(9.0))
    return env


@pytest.mark.parametrize("count", [7, 25])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("stock", "observation_space", "action_space", "keywords"),
    [
        (ReplayBuffer, VECTOR, CHOICE, {}),
        (ReplayBuffer, IMAGE, CONTINUOUS, {"handle_timeout_termination": False}),
        (ReplayBuffer, spaces.Discrete(9), spaces.MultiDiscrete([2, 3]), {}),
        (ReplayBuffer, spaces.Box(0, 1, (2,), np.float64), spaces.MultiBinary(2), {}),
        (DictReplayBuffer, DICT, CONTINUOUS, {}),
        (NStepReplayBuffer, VECTOR, CHOICE, {"n_steps": 3, "gamma": 0.9}),
        (NStepReplayBuffer, IMAGE, CONTINUOUS, {"n_steps": 12}),
    ],
)
def test_rows_equal_those_of_sb3s_own_buffers(
    stock, observation_space, action_space, keywords, envs, count
):
    arguments = 10 * envs, observation_space, action_space, "cpu", envs
    theirs = stock(*arguments, **keywords)
    ours = PrioritizedReplayBuffer(*arguments, **keywords, **UNIFORM)
    feed([theirs, ours], count)
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    tolerance = (
        {"rtol": 1e-6, "atol": 2e-6} if stock is NStepReplayBuffer else {"rtol": 0, "atol": 0}
    )
    positions = np.arange(theirs.size())
    normalizers = [normalizer(space) for space in (VECTOR, DICT) if space is observation_space]
    for env in [None, *normalizers]:
        actual, expected = rows(ours, positions, env), rows(theirs, positions, env)
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual, expected, **tolerance)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))


def test_a_sample_holds_the_rows_of_its_indices():
    ours = PrioritizedReplayBuffer(10, VECTOR, CHOICE, "cpu", n_steps=2, **UNIFORM)
    theirs = NStepReplayBuffer(10, VECTOR, CHOICE, "cpu", n_steps=2)
    feed([ours, theirs], 25)
    batch = ours.sample(10)
    assert sorted(ours.indices.tolist()) == list(range(15, 25))
    assert ours.weights.tolist() == [1] * 10
    torch.testing.assert_close(batch, theirs._get_samples(ours.indices.numpy() % 10))


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("observation_space", [IMAGE, DICT])
def test_optimized_memory_stores_observations_once_and_loses_no_final_one(
    observation_space, n_steps
):
    arguments = 80, observation_space, CHOICE, "cpu", 2
    full = PrioritizedReplayBuffer(*arguments, n_steps=n_steps, **UNIFORM)
    compact = PrioritizedReplayBuffer(*arguments, True, n_steps=n_steps, **UNIFORM)
    feed([full, compact], 107)
    compact = pickle.loads(pickle.dumps(compact))
    assert not hasattr(compact, "next_observations")
    assert 0 < len(compact._replay._final_obs) <= compact.timeouts.sum()

    actual = compact.sample(78)
    assert sorted(compact.indices.tolist()) == list(range(136, 214))
    expected = full._read(compact.indices, None)
    alive = expected.dones[:, 0] == 0

    def used(batch):
        after = [part[alive] for part in full._split(batch.next_observations)]
        return batch._replace(next_observations=after)

    torch.testing.assert_close(used(actual), used(expected), rtol=0, atol=0)


@pytest.mark.parametrize("compact", [False, True])
def test_a_pickled_buffer_carries_on_and_reset_empties_it(compact):
    original = PrioritizedReplayBuffer(12, VECTOR, CHOICE, "cpu", 2, compact, seed=0)
    feed([original], 9)
    original.sample(4)
    original.update_priorities(original.indices, [1.0, 2.0, 3.0, 4.0])
    loaded = pickle.loads(pickle.dumps(original))
    loaded.device = "cpu"
    feed([original, loaded], 2)
    torch.testing.assert_close(loaded.sample(6), original.sample(6), rtol=0, atol=0)
    assert torch.equal(loaded.weights, original.weights)

    loaded.reset()
    assert (loaded.size(), loaded.pos, loaded.full) == (0, 0, False)
    with pytest.raises(ValueError, match="empty"):
        loaded.sample(1)
    feed([loaded], 2)
    loaded.sample(4)
    assert sorted(loaded.indices.tolist()) == [0, 1, 2, 3]


class Labelled(PrioritizedReplayBuffer):
    def __init__(self, *args):
        self.before = "set first"
        super().__init__(*args)
        self.after = "set last"


def test_a_pickle_keeps_a_subclasss_attributes_and_names_no_private_class():
    assert b"fox_agent.replay" not in pickle.dumps(PrioritizedReplayBuffer(4, VECTOR, CHOICE))
    loaded = Labelled.__new__(Labelled)
    loaded.__setstate__(pickle.loads(pickle.dumps(Labelled(4, VECTOR, CHOICE).__getstate__())))
    assert (loaded.before, loaded.after) == ("set first", "set last")


@pytest.fixture
def model():
    keywords = {"buffer_size": 500, "replay_buffer_class": PrioritizedReplayBuffer}
    return DQN("MlpPolicy", "CartPole-v1", device="cpu", **keywords)


def test_a_version_1_pickle_still_opens(model):
    """Step t of 6 led from t to t + 1 and paid t, with 2-step returns and optimized memory.

    Step 2 timed out at the observation 99, and the errors were 1 to 6.
    """
    model.load_replay_buffer(Path(__file__).parent / "fixtures" / "buffer-v1.pkl")
    replay = model.replay_buffer
    assert replay.priorities(range(6)).tolist() == [1, 2, 3, 4, 5, 6]
    batch = replay._get_samples(np.arange(6))
    assert batch.next_observations[:, 0].tolist() == [2, 99, 99, 5, 6, 6]
    assert batch.rewards[:, 0].tolist() == [0.5, 2, 2, 5, 6.5, 5]
    assert batch.discounts[:, 0].tolist() == [0.25, 0.25, 0.5, 0.25, 0.25, 0.5]
    assert replay._replay._sampler.options.cooldown == 50


def test_a_version_2_pickle_still_opens(model):
    """Step t of 8 paid t, with the default options. The odd steps have just been drawn."""
    model.load_replay_buffer(Path(__file__).parent / "fixtures" / "buffer-v2.pkl")
    assert sorted(model.replay_buffer.sample(4).rewards[:, 0].tolist()) == [0, 2, 4, 6]


def test_a_version_3_pickle_still_opens(model):
    """It holds the steps of the version 1 pickle."""
    model.load_replay_buffer(Path(__file__).parent / "fixtures" / "buffer-v3.pkl")
    assert model.replay_buffer.priorities(range(6)).tolist() == [1, 2, 3, 4, 5, 6]
    batch = model.replay_buffer._get_samples(np.arange(6))
    assert batch.next_observations[:, 0].tolist() == [2, 99, 99, 5, 6, 6]


def test_random_damage_is_refused_by_name_or_changes_no_answer(tmp_path):
    replay, path = PrioritizedReplayBuffer(40, DICT, CHOICE, "cpu", n_steps=2), tmp_path / "b.pkl"
    feed([replay], 50)
    replay.save(path)
    expected, refusals = replay.sample(40), []
    for _ in damaged(path, 300):
        try:
            torch.testing.assert_close(
                replay.load(path, "cpu").sample(40), expected, rtol=0, atol=0
            )
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 280
    assert all(str(path) in message for message in refusals)


def load_by_sb3(model, path):
    with path.open("rb") as file:  # given a path, SB3 leaves the file open after an error
        model.load_replay_buffer(file)


def test_sb3s_own_loading_refuses_a_file_whose_rows_were_zeroed(model, tmp_path):
    replay, path = model.replay_buffer, tmp_path / "buffer.pkl"
    feed([replay], 5)
    model.save_replay_buffer(path)
    row = replay.observations[3].tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        load_by_sb3(model, path)
    with pytest.raises(ValueError, match=r"buffer\.pkl.*damaged"):
        PrioritizedReplayBuffer.load(path)
    assert model.replay_buffer is replay


def test_an_empty_buffer_that_refers_to_itself_can_be_copied():
    replay = PrioritizedReplayBuffer(4, VECTOR, CHOICE, "cpu")
    replay.report = replay.metrics
    for twin in (copy.deepcopy(replay), pickle.loads(pickle.dumps(replay))):
        assert twin.report.__self__ is twin


@pytest.mark.parametrize(
    ("position", "value"),
    [(0, np.full((1, 2, 4, 4), -1)), (1, np.full((1, 2, 4, 4), 0.5)), (2, [1.5]), (3, [1e40])],
)
def test_a_value_that_its_space_cannot_hold_is_refused(position, value):
    replay = PrioritizedReplayBuffer(4, IMAGE, CHOICE, "cpu")
    step = list(next(stream(IMAGE, CHOICE, 1, 1)))
    step[position] = value
    with pytest.raises(TypeError, match="cannot hold"):
        replay.add(*step)
    assert replay.size() == 0


def test_by_default_a_dominating_step_is_in_every_other_batch():
    replay = PrioritizedReplayBuffer(200, VECTOR, CHOICE, "cpu", seed=0)
    feed([replay], 200)
    found = []
    for _ in range(6):
        replay.update_priorities([7], [1e9])
        replay.sample(8)
        found.append(7 in replay.indices)
    assert found == [True, False] * 3


def test_a_full_disk_is_reported_and_leaves_the_old_file(model, tmp_path):
    replay = model.replay_buffer
    feed([replay], 5)
    replay.save(tmp_path / "buffer")
    feed([replay], 400)
    with pytest.raises(OSError, match=r"too large.*unchanged"), disk_of(9_000):
        replay.save(tmp_path / "buffer")
    assert [path.name for path in tmp_path.iterdir()] == ["buffer.pkl"]
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 5


def test_saving_makes_no_copy_of_the_rows(tmp_path):
    frames = spaces.Box(0, 255, (100, 100), np.uint8)
    replay = PrioritizedReplayBuffer(200, frames, CHOICE, "cpu")
    feed([replay], 200)
    assert np.shares_memory(replay.__getstate__()["rows"], replay.observations)
    tracemalloc.start()
    replay.save(tmp_path / "buffer")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "buffer.pkl").stat().st_size / 10


def test_a_truncated_or_newer_pickle_is_refused_and_the_model_keeps_its_buffer(
    model, tmp_path, monkeypatch
):
    replay, path = model.replay_buffer, tmp_path / "buffer.pkl"
    path.write_bytes(pickle.dumps(replay)[:-300])
    with pytest.raises(pickle.UnpicklingError, match="truncated"):
        load_by_sb3(model, path)
    with monkeypatch.context() as newer:
        newer.setattr("fox_agent.sb3.buffer._VERSION", 5)
        model.save_replay_buffer(path)
    with pytest.raises(ValueError, match=r"format 5.*Upgrade"):
        load_by_sb3(model, path)
    assert model.replay_buffer is replay


def test_a_device_without_a_back_end_gets_batches_from_the_host():
    replay = PrioritizedReplayBuffer(12, DICT, CHOICE, "cpu", n_steps=2)
    feed([replay], 9)
    with pytest.warns(UserWarning, match="Replay stays on the host"):
        replay.device = "meta"
    batch = replay.sample(4)
    tensors = [*batch.observations.values(), batch.actions, batch.discounts, replay.weights]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert pickle.loads(pickle.dumps(replay)).sample(4).actions.device.type == "cpu"


def test_a_model_whose_device_has_no_back_end_is_told_of_the_cpu():
    with pytest.warns(UserWarning, match='trains faster on the CPU.*device="cpu"') as caught:
        PrioritizedReplayBuffer(12, VECTOR, CHOICE, "meta")
    assert len(caught) == 1


def test_assigning_a_device_with_a_back_end_moves_the_items_there(monkeypatch):
    class Elsewhere(CpuBackend):
        device = torch.device("cpu", 1)

    replay = PrioritizedReplayBuffer(12, VECTOR, CHOICE, "cpu", seed=0)
    feed([replay], 9)
    expected = pickle.loads(pickle.dumps(replay)).sample(4)
    monkeypatch.setattr(buffer, "replay_device", lambda device: Elsewhere.device)
    monkeypatch.setattr("fox_agent.replay.base.backend_for", lambda device: Elsewhere())
    replay.device = "cpu"
    assert isinstance(replay._replay._backend, Elsewhere)
    torch.testing.assert_close(replay.sample(4), expected)


def test_an_algorithm_that_updates_priorities_itself_gets_no_warning():
    replay = PrioritizedReplayBuffer(12, VECTOR, CHOICE, "cpu", beta_annealing_steps=6)
    feed([replay], 9)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            rewards = replay.sample(4).rewards
            replay.update_priorities(replay.indices, rewards)
    torch.testing.assert_close(replay.priorities(replay.indices), rewards.abs()[:, 0])
    assert replay.beta == pytest.approx(0.7)


def test_bad_input_is_explained():
    with pytest.raises(TypeError, match="aplha"):
        PrioritizedReplayBuffer(12, VECTOR, CHOICE, aplha=1)
    with pytest.raises(MemoryError, match="Lower the capacity"):
        PrioritizedReplayBuffer(10**6, spaces.Box(0, 255, (3, 999, 999), np.uint8), CHOICE)
    replay = PrioritizedReplayBuffer(12, DICT, CHOICE, "cpu")
    obs, after, *rest = next(stream(DICT, CHOICE, 1, 1))
    with pytest.raises(ValueError, match=r"next_obs\['vector'\] has shape \(1, 1\)"):
        replay.add(obs, after | {"vector": np.zeros((1, 1))}, *rest)
    with pytest.raises(ValueError, match="lacks the keys"):
        replay.add({}, after, *rest)
    assert replay.size() == 0
