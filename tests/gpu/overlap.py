"""What a step of training waits for, on a GPU and on the emulator. These need Gymnasium."""

from collections import Counter
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from pytorch_lightning.callbacks import LambdaCallback

import fox_agent
from fox_agent.agent.dqn.update_path import Updater
from fox_agent.agent.rollout.gpu import GpuActor
from fox_agent.agent.rollout.runner import EnvRunner
from fox_envs import demo_bars
from fox_kernels.transfers import Download
from tests.gpu.copies import counted_copies
from tests.gpu.whole_fit import SMALL
from tests.trainers import quiet_trainer


class Clocks(VectorEnv):
    """Shows an env's number, its steps and its last action, and reuses its tensors.

    Action 1 pays that many steps. Odd envs terminate after 3 steps, and even ones are cut after 4.
    """

    num_envs = 4
    single_observation_space = gym.spaces.Box(-9, 9, (3,))
    single_action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self, device, mode=AutoresetMode.NEXT_STEP):
        self.metadata = {"autoreset_mode": mode}
        self.state = torch.zeros(4, 3, device=device)
        self.state[:, 0] = torch.arange(4)
        self.is_odd = self.state[:, 0] % 2 == 1

    def reset(self, *, seed=None, options=None):
        self.state[:, 1:], self.ended = 0, torch.zeros_like(self.is_odd)
        return self.state, {}

    def step(self, actions):
        state, info = self.state, {}
        state[:, 1] += 1
        state[:, 2] = actions.sub(5)
        state[:, 1:] *= ~self.ended.unsqueeze(1)
        flags = self.is_odd & (state[:, 1] == 3), state[:, 1] == 4
        reward, ended = state[:, 1] * state[:, 2], flags[0] | flags[1]
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info["final_obs"] = state.clone()
            state[:, 1:] *= ~ended.unsqueeze(1)
        else:
            self.ended = ended
        return state, reward, *flags, info


class Screens(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        screen = self.np_random.integers(256, size=(16, 16), dtype=np.uint8)
        return screen, float(action), False, bool(screen[0, 0] < 50), {}


def fitted(accelerator, env, rounds, callbacks=(), **settings):
    agent = fox_agent.C51(env, **SMALL | {"eval_episodes": 0} | settings)
    trainer = quiet_trainer(
        accelerator=accelerator, devices=1, max_steps=rounds, callbacks=list(callbacks)
    )
    trainer.fit(agent)
    return agent


def copies_in_a_step(accelerator, env, **settings):
    """A round has its own few copies, so this is by how many a longer round has more."""
    counts = {}

    def measure(trainer, agent):
        for steps in (6, 12):
            with counted_copies() as counts[steps]:
                agent._training.run_round(steps, 0.9, ends_epoch=False)

    callback = LambdaCallback(on_train_end=measure)
    agent = fitted(accelerator, env, 12, [callback], epsilon_start=0.5, **settings)
    return agent, {kind: count / 6 for kind, count in (counts[12] - counts[6]).items()}


def assert_holds_the_clocks_transitions(agent):
    replay = agent.replay
    batch = replay.peek(replay.outcomes()[0])
    (obs,), (after,) = batch.obs.values(), batch.next_obs.values()
    action, is_last = batch.action[:, 0], (obs[:, 0] % 2 == 1) & (obs[:, 1] == 2)
    assert len(obs) > 60
    assert torch.equal(batch.reward, (obs[:, 1] + 1) * action)
    assert torch.equal(batch.discount == 0, is_last)
    expected = torch.stack([obs[:, 0], obs[:, 1] + 1, action], 1)
    assert torch.equal(after[~is_last], expected[~is_last])
    assert set(obs[:, 1].tolist()) == {0, 1, 2, 3}


class Overlap:
    @pytest.mark.parametrize(
        ("env", "settings"),
        [
            ("CartPole-v1", {"env_kwargs": {"max_episode_steps": 5}}),
            ("CartPole-v1", {"cuda_graph": False}),
            ("Taxi-v4", {"action_mask": True}),
            (Screens, {"history": 2, "buffer_size": 50_000}),
        ],
        ids=["vectors", "no graph", "discrete", "images"],
    )
    def test_a_step_of_host_envs_has_one_upload_and_waits_once(self, accelerator, env, settings):
        agent, copies = copies_in_a_step(accelerator, env, **settings)
        assert copies == {"packed": 1, "blocking": 1}
        assert agent.update_path == ("cuda_graph" if agent.settings.cuda_graph else "fused_head")

    def test_the_count_would_see_any_other_copy(self, backend):
        on_gpu = torch.zeros(3, device=backend.device)
        with counted_copies() as counts:
            torch.from_numpy(np.zeros(3)).to(backend.device)
            on_gpu[np.array([1])].cpu().numpy()
            bool(on_gpu.any())
        assert counts == Counter(blocking=4)

    def test_acting_is_queued_before_a_steps_updates_and_awaited_after_them(self, accelerator):
        order = []

        def noting(owner, name):
            def noted(*args):
                order.append(name)
                return real(*args)

            real = getattr(owner, name)
            return mock.patch.object(owner, name, noted)

        with noting(GpuActor, "start"), noting(Download, "wait"), noting(Updater, "__call__"):
            fitted(accelerator, "CartPole-v1", 8, rollout_length=3, steps_per_epoch=48)
        ahead = ["wait", "start", "__call__"]
        assert order[-9:] == ["start", *ahead, *ahead, "wait", "__call__"]

    @pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
    def test_a_step_of_envs_on_the_gpu_never_waits(self, accelerator, backend, mode):
        agent, copies = copies_in_a_step(accelerator, Clocks(backend.device, mode), n_steps=1)
        assert "blocking" not in copies
        assert_holds_the_clocks_transitions(agent)
        (standardizer,) = agent._policy.inputs.parts.values()
        assert standardizer.mean[0] == 1.5

    @pytest.mark.parametrize("desk", ["FoxHedging-v0", "FoxMarketMaking-v0", "FoxExecution-v0"])
    def test_a_desk_on_the_gpu_is_stepped_there(self, accelerator, backend, desk):
        terms = {"device": str(backend.device), "steps": 5}
        with mock.patch.object(EnvRunner, "step", side_effect=AssertionError("on the host")):
            agent = fitted(accelerator, desk, 12, env_kwargs=terms, joint_actions=False, n_steps=1)
        batch = agent.replay.peek(agent.replay.outcomes()[0])
        (obs,) = batch.obs.values()
        assert torch.equal(batch.discount == 0, obs[:, 0] < 0.3)  # the last of five steps
        assert agent.update_path == "cuda_graph"

    @pytest.mark.parametrize("epsilon", [0.1, 0.5])
    def test_envs_on_the_gpu_explore_as_often_as_epsilon_says(self, accelerator, backend, epsilon):
        share = {"epsilon_start": epsilon, "epsilon_end": epsilon, "learning_starts": 0}
        sizes = {"rollout_length": 100, "steps_per_epoch": 400, "buffer_size": 4_000, "n_steps": 1}
        first = torch.zeros(4, 1, dtype=torch.int64, device=backend.device)
        with mock.patch.object(GpuActor, "on_device", return_value=first):
            agent = fitted(
                accelerator, Clocks(backend.device), 8, **share, **sizes, updates_per_step=0.01
            )
        actions = agent.replay.peek(agent.replay.outcomes()[0][800:]).action
        assert 2 * float(actions.float().mean()) == pytest.approx(epsilon, rel=0.25)

    def test_a_bad_observation_on_the_gpu_is_named(self, accelerator, backend):
        env = Clocks(backend.device)
        spoil = LambdaCallback(on_train_batch_end=lambda *_: env.state[2, :1].fill_(torch.nan))
        with pytest.raises(ValueError, match=r"NaN at index \(2, 0\)"):
            fitted(accelerator, env, 3, [spoil])

    def test_updates_from_a_replay_that_was_filled_in_advance_copy_nothing(self, accelerator):
        random = np.random.default_rng(0)
        obs, flags = random.normal(size=(201, 3)).astype(np.float32), np.zeros(200, bool)
        actions = random.integers(2, size=200)
        logs = fox_agent.Logs(obs[:-1], actions, actions * 1.0, obs[1:], flags, flags)
        assert copies_in_a_step(accelerator, logs)[1] == {}
        prices = {"bars": demo_bars()[:300]}
        with pytest.warns(UserWarning, match="no use for epsilon_start"):
            agent, copies = copies_in_a_step(accelerator, "FoxTrading-v0", env_kwargs=prices)
        assert (agent.update_path, copies) == ("counterfactual", {})
