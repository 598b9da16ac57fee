import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from fox_agent.replay.memory import SAMPLER_BYTES
from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback
from tests.replay.streams import stacked_steps
from tests.replay.test_frames import Noise
from tests.replay.transition_contract import assert_same, plainly
from tests.sb3.test_buffer import CHOICE, DICT, UNIFORM, VECTOR, feed, rows

pytestmark = pytest.mark.filterwarnings("ignore:The priorities of PrioritizedReplayBuffer")

STACK = spaces.Box(0, 255, (4, 12, 12), np.uint8)


def steps(count, **options):
    for obs, after, terminated, truncated in stacked_steps(count, envs=2, **options):
        infos = [{"TimeLimit.truncated": flag} for flag in truncated & ~terminated]
        yield obs, after, np.arange(2), np.ones(2), terminated | truncated, infos


class Screen(Noise):
    def __init__(self, shape, dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255, shape, dtype)

    def step(self, action):
        space, rng = self.observation_space, self.np_random
        frame = rng.integers(0, 256, space.shape).astype(space.dtype)
        return frame, 1.0, rng.random() < 0.01, rng.random() < 0.01, {}


class Twice(PrioritizedReplayBuffer):
    """Gives each step to one of SB3's own buffers as well."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.stock = ReplayBuffer(*args, **options)

    def add(self, *step):
        super().add(*step)
        self.stock.add(*step)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((84, 84, 1), np.uint8), ((48, 48, 3), np.uint8), ((2000,), float), ((40, 40), np.float32)],
)
def test_under_vec_frame_stack_a_step_costs_a_frame_and_reads_as_in_sb3(shape, dtype):
    env = VecFrameStack(DummyVecEnv([lambda: Screen(shape, dtype)] * 2), 4)
    keywords = {"buffer_size": 300, "replay_buffer_class": Twice, "policy_kwargs": {"net_arch": []}}
    model = DQN("MlpPolicy", env, learning_starts=690, device="cpu", seed=0, **keywords)
    ours = model.learn(700, callback=PrioritizedReplayCallback()).replay_buffer
    assert min(ours.metrics()["updates"], ours.timeouts.sum(), ours.dones.sum() - 1) > 0
    assert ours.nbytes / 300 + SAMPLER_BYTES < 1.1 * np.zeros(shape, dtype).nbytes
    assert_same(rows(ours, np.arange(0, 150, 7)), rows(ours.stock, np.arange(0, 150, 7)))
    np.testing.assert_array_equal(ours.observations, ours.stock.observations)
    np.testing.assert_array_equal(ours.next_observations, ours.stock.next_observations)


@pytest.mark.parametrize(("compact", "n_steps"), [(False, 3), (True, 1), (True, 3)])
def test_stacks_in_a_dict_read_as_plain_ones_after_pickling_and_a_reset(compact, n_steps):
    def make():
        return PrioritizedReplayBuffer(24, space, CHOICE, "cpu", 2, compact, **options)

    def fields(stack):
        return {"stack": stack, "corner": stack[:, -1, 0, :3] / np.float32(99)}

    space = spaces.Dict({"stack": STACK, "corner": VECTOR})
    options = {"n_steps": n_steps, "seed": 0, **UNIFORM}
    once = make()
    with plainly():
        plain = make()
    for turn, (obs, after, *rest) in enumerate(steps(80)):
        for each in (once, plain):
            if turn == 50:
                each.reset()
            each.add(fields(obs), fields(after), *rest)
        if turn % 9 == 0:
            once = pickle.loads(pickle.dumps(once))
        assert_same(once.sample(24), plain.sample(24))
    assert once.nbytes < 0.6 * plain.nbytes


def test_frames_are_saved_without_a_copy_and_under_the_checksum(tmp_path):
    replay, path = PrioritizedReplayBuffer(40, STACK, CHOICE, "cpu", 2), tmp_path / "buffer.pkl"
    for step in steps(9):
        replay.add(*step)
    block = replay._replay._storage.frames["obs/"]._blocks[0].numpy()
    assert np.shares_memory(replay.__getstate__()["blocks"][0], block)
    replay.save(path)
    path.write_bytes(path.read_bytes().replace(block.tobytes(), bytes(block.size)))
    with pytest.raises(ValueError, match=r"buffer\.pkl.*checksum"):
        replay.load(path)


def test_a_version_4_pickle_still_opens():
    """Step t of 6 led from frames t + 1 to t + 4, each filled with its number, one frame on."""
    replay = PrioritizedReplayBuffer.load(Path(__file__).parent / "fixtures" / "buffer-v4.pkl")
    batch = replay._get_samples(np.arange(6))
    assert batch.next_observations[:, :, 3, 5].tolist() == [[*range(t, t + 4)] for t in range(2, 8)]
    assert replay._replay._storage.frames


@pytest.mark.parametrize("count", [0, 7, 25])
@pytest.mark.parametrize(
    ("kind", "space", "keywords"),
    [
        (ReplayBuffer, VECTOR, {}),
        (ReplayBuffer, spaces.Discrete(9), {"handle_timeout_termination": False}),
        (DictReplayBuffer, DICT, {}),
        (NStepReplayBuffer, VECTOR, {"n_steps": 3, "gamma": 0.5}),
    ],
)
def test_a_converted_buffer_holds_the_same_steps_and_drops_the_oldest(kind, space, keywords, count):
    stock = kind(20, space, CHOICE, "cpu", 2, **keywords)
    feed([stock], count)
    ours = PrioritizedReplayBuffer.from_stock(stock, alpha=0.25)
    assert (ours.size(), ours._replay._sampler.options.alpha) == (stock.size(), 0.25)
    shift = stock.pos * stock.full
    feed([stock, ours], 2)
    positions = np.arange(stock.size())
    expected = rows(stock, (positions + shift) % 10)
    torch.testing.assert_close(rows(ours, positions), expected)


def test_conversion_finds_the_frames_in_optimized_memory_whose_oldest_step_ends_an_episode():
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    stock = ReplayBuffer(20, STACK, CHOICE, "cpu", 2, **options)
    for step in steps(99, ends=0.4):
        stock.add(*step)
        if stock.full and stock.dones[(stock.pos + 1) % 10].all():
            break
    assert stock.dones[(stock.pos + 1) % 10].all()
    ours = PrioritizedReplayBuffer.from_stock(stock)
    assert_same(rows(ours, np.arange(9)), rows(stock, (np.arange(9) + stock.pos + 1) % 10))
    assert ours._replay._storage.frames


def test_only_stock_buffers_are_converted():
    for other in (PrioritizedReplayBuffer(4, VECTOR, CHOICE), "buffer.pkl"):
        with pytest.raises(TypeError, match="can be converted, not a"):
            PrioritizedReplayBuffer.from_stock(other)
