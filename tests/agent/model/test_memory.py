import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn
from torch.utils._pytree import tree_map

from fox_agent import C51, Logs
from fox_agent.agent.checkpoint.inference import StoredAgent
from fox_agent.agent.spaces.from_gymnasium import read_layout
from fox_agent.agent.spaces.memory import Memory
from tests.agent.tiny import REGIME, Counting, assert_same_weights, small_agent, trained
from tests.trainers import quiet_trainer

PICTURES = np.random.default_rng(0).integers(256, size=(3, 10, 10, 3), dtype=np.uint8)
SPACES = {
    "discrete": (spaces.Discrete(3, start=4), [4, 5, 6]),
    "image": (spaces.Box(0, 255, PICTURES.shape[1:], np.uint8), PICTURES),
    "vector": (spaces.Box(0, 9, (2,)), np.float32([[1, 2], [1, 3], [0, 0]])),
}


class Recall(gym.Env):
    """Shows one of two cues, and then blanks. The last step pays for naming the cue."""

    def __init__(self, kind="vector", length=4, actions=None):
        (self.observation_space, self.shown), self.length = SPACES[kind], length
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.shown[self.cue], self.info()

    def step(self, action):
        self.time += 1
        is_over = self.time == self.length
        return (
            self.shown[2],
            float(is_over and np.ravel(action)[0] == self.cue),
            is_over,
            False,
            self.info(),
        )

    def info(self):
        return {"action_mask": np.arange(np.sum(getattr(self.action_space, "nvec", 2))) != 4}


class Coin(Recall):
    """Shows nothing. One action pays at every step, and only trying it tells which."""

    def reset(self, *, seed=None, options=None):
        return self.shown[2], super().reset(seed=seed)[1]

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action == self.cue), *rest


def played(agent, env, steps=9):
    """What the actor saw and did, through more than one episode."""
    actor, (obs, info), reward, is_first, rows = agent.actor(), env.reset(seed=0), 0.0, True, []
    for step in range(steps):
        mask = info["action_mask"] if agent.settings.action_mask else None
        if step:
            action = actor.step(obs, reward, action_mask=mask, episode_start=is_first)
        else:
            action = actor.reset(obs, action_mask=mask)
        rows.append((obs, reward, is_first, mask, action, actor._fields["memory"][0]))
        obs, reward, is_first, _, info = env.step(action)
        obs, info = env.reset() if is_first else (obs, info)
    return rows


def test_the_summaries_are_those_of_the_whole_episode():
    memory = Memory(read_layout(spaces.Box(-9, 9, (20,)), spaces.Discrete(2)))
    random = np.random.default_rng(0)
    seen, rewards = random.normal(size=(9, 20)).astype(np.float32), np.r_[0, random.normal(size=8)]
    actions, seen[[1, 4, 8], 2] = random.integers(2, size=9), 1
    ones = 3 * (np.arange(20) == 2)
    phases = [wave(2 * np.pi * ones / period) for period in (3, 7, 16) for wave in (np.sin, np.cos)]
    state = memory.start({"part0": seen[:1]})
    for t in range(1, 9):
        state = memory.after(
            state, actions[t, None, None], rewards[t, None], {"part0": seen[t, None]}
        )
    done = np.c_[np.eye(2)[actions] * (np.arange(9) > 0)[:, None], rewards]
    sums = np.array([[0.8], [0.95], [1]]) ** np.arange(8, -1, -1) @ np.c_[seen, done]
    parts = [9, np.log(9)], seen[0], seen[:2:-1], seen[8] - seen[7], done[:6:-1], sums, ones, phases
    np.testing.assert_allclose(state[0], np.concatenate([*map(np.ravel, parts)]), atol=1e-5)


@pytest.mark.parametrize("kind", SPACES)
def test_it_recalls_a_cue_on_the_fused_path(kind):
    agent = trained(lambda: Recall(kind), 25, memory=True, learning_rate=3e-3)
    assert agent.update_path == "fused"
    assert agent.evaluate(episodes=20).mean() == 1


def test_it_remembers_its_own_actions_and_rewards():
    agent = trained(lambda: Coin(length=5), 40, memory=True, learning_rate=3e-3)
    assert agent.evaluate(episodes=20).min() >= 4


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("history", [1, 2])
def test_replay_holds_each_episodes_own_memory_in_every_autoreset_mode(mode, history):
    makers = [lambda n=n: Counting(n, truncate=True, reuse=False) for n in (2, 3, 3, 4)]
    agent = trained(
        SyncVectorEnv(makers, autoreset_mode=mode), memory=True, history=history, n_steps=1
    )
    batch = agent.replay.peek(agent.replay.outcomes()[0])
    for fields in (batch.obs, batch.next_obs):
        count, memory = fields["part0"].flatten(1)[:, -1], fields["memory"]
        assert torch.equal(memory[:, 0], count + 1)
        assert torch.equal(memory[:, -8], count * (count + 1) / 2)  # the rewards so far


def test_logs_get_the_memory_that_an_actor_would_have():
    rows = played(small_agent(Recall, memory=True), Recall(), 13)
    obs, rewards, is_first, _, actions, memories = map(np.array, zip(*rows, strict=True))
    logs = Logs(obs[:-1], actions[:-1], rewards[1:], np.zeros((12, 2), np.float32), is_first[1:])
    agent = trained(logs, 1, memory=True, n_steps=1, eval_episodes=0)
    stored = agent.replay.peek(agent.replay.outcomes()[0]).obs["memory"].numpy()
    np.testing.assert_allclose(np.sort(stored, 0), np.sort(memories[:-1], 0), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "actions", "settings"),
    [
        ("image", None, {}),
        ("discrete", spaces.MultiDiscrete([2, 5, 4]), {"action_mask": True}),
        ("vector", None, {"cvar": 0.5}),
    ],
)
def test_the_export_and_a_stored_agent_act_as_the_actor(kind, actions, settings, tmp_path):
    env = Recall(kind, actions=actions)
    agent = trained(lambda: Recall(kind, actions=actions), 3, memory=True, **settings)
    agent.save(tmp_path / "agent.ckpt")
    rows, program = played(agent, env), agent.export().module()
    for loaded in (
        C51.load_from_checkpoint(tmp_path / "agent.ckpt"),
        StoredAgent(tmp_path / "agent.ckpt"),
    ):
        np.testing.assert_array_equal([r[4] for r in played(loaded, env)], [r[4] for r in rows])
    state = torch.zeros(1, agent.actor().state_size)
    for obs, reward, is_first, mask, action, memory in rows:
        inputs = tree_map(lambda x: torch.tensor(np.array([x])), [obs, np.float32(reward)])
        masks = [] if mask is None else [torch.tensor(mask[None])]
        answer, state = program(*inputs, state * (not is_first), *masks)
        np.testing.assert_array_equal(answer[0], action)
        np.testing.assert_allclose(state[0, : len(memory)], memory, atol=1e-4)


def test_the_onnx_file_carries_the_state(tmp_path):
    agent = trained(Recall, 3, memory=True)
    agent.to_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = np.zeros((1, agent.actor().state_size), np.float32)
    for obs, reward, _, _, action, memory in played(agent, Recall(), 4):
        inputs = {"obs": obs[None], "reward": np.float32([reward]), "state": state}
        answer, state = session.run(["action", "next_state"], inputs)
        assert answer.item() == action
        np.testing.assert_allclose(state[0, : len(memory)], memory, atol=1e-5)


@pytest.mark.parametrize("settings", [{"memory": True, "cvar": 0.5}, {"exploration": "deep"}])
def test_a_resumed_run_ends_with_the_same_weights(settings, tmp_path):
    settings = settings | {"total_steps": 320, "env_kwargs": {"episode_length": 7}}
    trained(REGIME, 2, **settings).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = small_agent(REGIME, **settings)
    quiet_trainer(max_epochs=4).fit(resumed, ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, trained(REGIME, 4, **settings))


def test_an_encoder_and_a_loss_of_ones_own_get_the_memory():
    class Own(C51):
        def compute_loss(self, batch):
            widths.add(self.features(batch.obs).shape[1])
            return super().compute_loss(batch)

    widths = set()
    options = {"memory": True, "seed": 0, "hidden_sizes": (16,), "learning_rate": 3e-3}
    agent = Own(
        Recall, encoder=nn.Linear(2, 3), steps_per_epoch=200, learning_starts=100, **options
    )
    quiet_trainer(max_epochs=8, limit_val_batches=0).fit(agent)
    assert (widths, agent.evaluate(episodes=20).mean()) == ({16}, 1)


def test_a_stateless_call_is_refused_and_the_actor_answers_instead():
    agent, obs = small_agent(Recall, memory=True), np.zeros(2, np.float32)
    for call in (agent.predict, agent.q_values, agent.return_distribution, agent, agent.features):
        with pytest.raises(ValueError, match=r"actor = agent.actor\(\)"):
            call(obs)
    actor = agent.actor()
    action, (atoms, probabilities) = actor.reset(obs), actor.return_distribution()
    assert action == actor.q_values().argmax()
    np.testing.assert_allclose(probabilities @ atoms, actor.q_values(), atol=1e-4)
