import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EveryNTimesteps
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.nn import functional

from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback
from fox_agent.sb3.hooks import GradientHooks
from tests.emulator.gpu import emulated_gpu


class Counting(gym.Env):
    """Its observation starts with the step number. Episodes time out after 7 steps."""

    def __init__(self, continuous=False, kind="vector"):
        self.kind = kind
        vector = spaces.Box(-99, 99, (2,))
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(3)
        self.observation_space = {
            "vector": vector,
            "dict": spaces.Dict({"a": vector, "b": spaces.Discrete(2)}),
            "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
        }[kind]

    def observe(self):
        if self.kind == "image":
            return self.np_random.integers(0, 256, (36, 36, 1), np.uint8)
        vector = np.float32([self.count, self.np_random.normal()])
        return vector if self.kind == "vector" else {"a": vector, "b": self.count % 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        reward, terminated = self.np_random.normal(0, 3), self.np_random.random() < 0.05
        return self.observe(), reward, terminated, self.count == 7, {}


def make(algorithm=DQN, kind="vector", envs=1, normalize=False, replay=None, **keywords):
    continuous = not issubclass(algorithm, DQN | QRDQN)
    env = DummyVecEnv([lambda: Counting(continuous, kind)] * envs)
    policy = {"vector": "MlpPolicy", "dict": "MultiInputPolicy", "image": "CnnPolicy"}[kind]
    defaults = {"buffer_size": 200, "learning_starts": 20, "batch_size": 8, "train_freq": 4}
    defaults |= {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": replay}
    defaults |= {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    return algorithm(policy, VecNormalize(env) if normalize else env, **(defaults | keywords))


def value_network(model):
    return next(
        filter(None, (getattr(model, n, None) for n in ("q_net", "quantile_net", "critic")))
    )


def quantile_losses(quantiles, targets):
    """(B, critics, N) against (B, M), giving (B, critics, N)."""
    gap = targets[:, None, None, :] - quantiles[..., None]
    levels = (torch.arange(quantiles.shape[2]) + 0.5) / quantiles.shape[2]
    huber = functional.smooth_l1_loss(gap, torch.zeros_like(gap), reduction="none")
    return ((levels[:, None] - (gap.detach() < 0).float()).abs() * huber).mean(3)


def reference(model, policy, batch):
    """Each row's loss and TD error, from `policy` and the papers' formulas."""
    rows, taken = torch.arange(len(batch.rewards)), batch.actions[:, 0].long()
    after = batch.next_observations
    with torch.no_grad():
        if isinstance(model, DQN):
            values = policy.q_net_target(after).max(1, keepdim=True).values
        elif isinstance(model, QRDQN):
            quantiles = policy.quantile_net_target(after)
            values = quantiles[rows, :, quantiles.mean(1).argmax(1)]
        elif isinstance(model, TD3):
            noise = torch.empty_like(batch.actions).normal_(0, model.target_policy_noise)
            noise = noise.clamp(-model.target_noise_clip, model.target_noise_clip)
            actions = (policy.actor_target(after) + noise).clamp(-1, 1)
            values = torch.stack(policy.critic_target(after, actions)).min(0).values
        else:
            if model.use_sde:
                policy.actor.reset_noise()
            policy.actor.action_log_prob(batch.observations)  # uses up the same random numbers
            actions, log_prob = policy.actor.action_log_prob(after)
            outputs = policy.critic_target(after, actions)
            if isinstance(model, SAC):
                values = torch.stack(outputs).min(0).values
            else:
                values = outputs.flatten(1).sort().values[:, :-4]
            temperature = model.log_ent_coef.exp() if model.ent_coef == "auto" else model.ent_coef
            values = values - temperature * log_prob[:, None]
        discounts = model.gamma if batch.discounts is None else batch.discounts
        targets = batch.rewards + discounts * (1 - batch.dones) * values

    if isinstance(model, DQN):
        q = policy.q_net(batch.observations)[rows, taken]
        return functional.smooth_l1_loss(q, targets[:, 0], reduction="none"), q - targets[:, 0]
    if isinstance(model, QRDQN):
        q = policy.quantile_net(batch.observations)[rows, :, taken]
        return quantile_losses(q[:, None], targets).sum((1, 2)), q.mean(1) - targets.mean(1)
    q = policy.critic(batch.observations, batch.actions)
    if isinstance(model, TQC):
        errors = q.mean(2) - targets.mean(1, keepdim=True)
        return quantile_losses(q, targets).mean((1, 2)), errors.abs().mean(1)
    errors = torch.cat(q, 1) - targets
    return errors.square().sum(1) * (0.5 if isinstance(model, SAC) else 1), errors.abs().mean(1)


@pytest.mark.parametrize(
    ("algorithm", "keywords"),
    [
        (DQN, {"max_grad_norm": 1e9}),
        (DQN, {"max_grad_norm": 1e9, "kind": "dict", "envs": 2, "replay": {"n_steps": 3}}),
        (QRDQN, {"policy_kwargs": {"net_arch": [8], "n_quantiles": 5}}),
        (SAC, {}),
        (SAC, {"use_sde": True, "ent_coef": 0.3, "normalize": True}),
        (TD3, {}),
        (DDPG, {}),
        (TQC, {}),
    ],
)
def test_every_step_has_the_weighted_gradient_and_stores_the_td_errors(
    algorithm, keywords, monkeypatch
):
    model = make(algorithm, gradient_steps=3, learning_rate=0.01, gamma=0.9, **keywords)
    buffer, network = model.replay_buffer, value_network(model)
    twin, sample, steps = make(algorithm, **keywords).policy, buffer.sample, []

    def check_priorities():
        if steps:
            actual = buffer.priorities(steps[-1]["ids"])
            torch.testing.assert_close(actual, steps[-1]["errors"] + 1e-6, rtol=1e-4, atol=1e-5)

    def sample_and_predict(*args, **kwargs):
        batch = sample(*args, **kwargs)
        check_priorities()
        twin.load_state_dict(model.policy.state_dict())
        with torch.random.fork_rng(devices=[]):
            losses, errors = reference(model, twin, batch)
        loss = (buffer.weights * losses).mean()
        gradients = torch.autograd.grad(loss, list(value_network(twin).parameters()))
        steps.append(
            {"ids": buffer.indices, "errors": errors.detach().abs(), "expected": gradients}
        )
        steps[-1]["spread"] = float(buffer.weights.max() / buffer.weights.min())
        return batch

    def note_gradients(*_):
        steps[-1]["actual"] = tuple(parameter.grad.clone() for parameter in network.parameters())

    monkeypatch.setattr(buffer, "sample", sample_and_predict)
    owner = model.policy if algorithm in (DQN, QRDQN) else network
    owner.optimizer.register_step_pre_hook(note_gradients)
    model.learn(48, callback=PrioritizedReplayCallback())
    check_priorities()
    assert len(steps) == model._n_updates >= 12
    assert max(step["spread"] for step in steps) > 1.5
    for step in steps:
        torch.testing.assert_close(step["actual"], step["expected"], rtol=1e-4, atol=1e-5)


def test_the_actors_loss_stays_unweighted():
    model = make(SAC)
    actions, gradients = [], []

    def watch(module, inputs, output):
        if inputs[1].requires_grad:
            actions.append(inputs[1])
            for q in output:
                q.grad_fn.register_prehook(gradients.append)

    model.critic.register_forward_hook(watch)
    model.learn(48, callback=PrioritizedReplayCallback())
    assert len(actions) == 7
    assert set(torch.cat([gradient[0] for gradient in gradients]).view(-1).tolist()) == {0, -1 / 8}


@pytest.mark.parametrize(
    "keywords",
    [
        {"kind": "image", "optimize_memory_usage": True},
        {"kind": "dict", "envs": 3},
        {"normalize": True, "train_freq": (1, "episode"), "gradient_steps": -1},
    ],
)
def test_a_run_can_be_saved_loaded_and_continued(keywords, tmp_path):
    model = make(**keywords)
    saver = CheckpointCallback(10, tmp_path, save_replay_buffer=True)
    model.learn(40, callback=[PrioritizedReplayCallback(), saver])
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "model", model.get_env(), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    before = loaded.replay_buffer.metrics()
    assert before == model.replay_buffer.metrics()
    loaded.learn(40, callback=PrioritizedReplayCallback(), reset_num_timesteps=False)
    after = loaded.replay_buffer.metrics()
    assert after["updates"] == after["samples"] == 8 * loaded._n_updates > before["updates"]


@pytest.mark.filterwarnings("ignore:The last trajectory", "ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("compact", [False, True])
def test_a_second_learn_cuts_the_n_step_returns_that_the_model_asked_for(compact):
    model = make(n_steps=3, gamma=0.5, optimize_memory_usage=compact, train_freq=1)
    callback = PrioritizedReplayCallback()
    for _ in range(3):
        model.learn(9, callback=callback)
    batch = model.replay_buffer._get_samples(np.arange(27))
    alive = batch.dones[:, 0] == 0
    lengths = (batch.next_observations - batch.observations)[alive, 0]
    assert set(lengths.tolist()) == {1, 2, 3}
    assert torch.equal(batch.discounts[alive, 0], 0.5**lengths)
    assert batch.discounts[[8, 17], 0].tolist() == [0.5, 0.5]


def test_a_gamma_that_differs_from_the_models_is_pointed_out():
    with pytest.warns(UserWarning, match=r"by 0\.5, but the model's gamma is 0\.99"):
        make(replay={"n_steps": 2, "gamma": 0.5}).learn(4, callback=PrioritizedReplayCallback())


def test_beta_follows_progress_and_metrics_reach_the_logger():
    class Memory(KVWriter):
        def write(self, values, excluded, step=0):
            logged.append(dict(values))

    logged, model = [], make()
    model.set_logger(Logger(None, [Memory()]))
    model.learn(200, callback=PrioritizedReplayCallback(), log_interval=3)
    assert len(logged) > 5
    for values in logged:
        expected = 0.4 + 0.6 * values["time/total_timesteps"] / 200
        assert values["replay/beta"] == pytest.approx(expected, abs=0.013)
    assert logged[-1]["replay/updates"] > 0
    assert model.replay_buffer.beta == 1


@pytest.mark.parametrize(
    "keywords", [{}, {"optimize_memory_usage": True, "replay": {"n_steps": 3}}]
)
def test_the_cuda_kernels_train_the_same_model_under_the_emulator(keywords, monkeypatch):
    def trained():
        return make(envs=2, **keywords).learn(60, callback=PrioritizedReplayCallback())

    expected = trained().policy.state_dict()
    with emulated_gpu() as gpu:
        monkeypatch.setattr("fox_agent.replay.base.backend_for", lambda device: gpu.backend)
        model = trained()
    assert model.replay_buffer._replay._backend is gpu.backend
    torch.testing.assert_close(model.policy.state_dict(), expected)


def test_the_models_seed_makes_a_run_repeatable():
    first, second = (make().learn(80, callback=PrioritizedReplayCallback()) for _ in range(2))
    torch.testing.assert_close(
        first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("after_a_proper_run", [False, True])
def test_without_the_callback_it_trains_and_warns_once(after_a_proper_run):
    model = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if after_a_proper_run:
            model.learn(40, callback=PrioritizedReplayCallback())
            assert not caught
        model.learn(60)
    assert ["not being updated" in str(warning.message) for warning in caught] == [True]
    assert model._n_updates >= 10


def test_an_interrupted_run_leaves_no_second_set_of_hooks():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = make()
    handle = model.policy.optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(40, callback=PrioritizedReplayCallback())
    handle.remove()
    model.learn(40, callback=PrioritizedReplayCallback())
    assert not model.q_net._forward_hooks
    assert model.replay_buffer.metrics()["updates"] == 8 * model._n_updates


def test_what_cannot_be_served_is_refused():
    callback = PrioritizedReplayCallback()
    with pytest.raises(TypeError, match="not CrossQ"):
        make(CrossQ).learn(40, callback=callback)
    with pytest.raises(TypeError, match="not PPO"):
        PPO("MlpPolicy", Counting(), device="cpu").learn(40, callback=callback)
    with pytest.raises(TypeError, match="replay_buffer_class=PrioritizedReplayBuffer"):
        make(replay_buffer_class=None).learn(40, callback=callback)
    with pytest.raises(RuntimeError, match="only one"):
        make().learn(40, callback=[callback, PrioritizedReplayCallback()])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("copies", "value network was not called"),
        ("no target network", "target network was not called"),
        ("double Q", "not the stock one"),
        ("no backward", "exactly one backward pass"),
        ("no buffer", "without drawing"),
    ],
)
def test_an_unfamiliar_training_loop_is_refused(change, reason):
    class Changed(DQN):
        def train(self, gradient_steps, batch_size):
            self._n_updates += 1
            if change == "no buffer":
                return
            batch = self.replay_buffer.sample(batch_size)
            with torch.no_grad():
                network = self.q_net if change == "no target network" else self.q_net_target
                values = network(batch.next_observations)
                chooser = self.q_net(batch.next_observations) if change == "double Q" else values
                values = values.gather(1, chooser.argmax(1, keepdim=True))
            obs = batch.observations.clone() if change == "copies" else batch.observations
            targets = batch.rewards + (1 - batch.dones) * self.gamma * values
            loss = functional.smooth_l1_loss(self.q_net(obs).gather(1, batch.actions), targets)
            if change != "no backward":
                self.policy.optimizer.zero_grad()
                loss.backward()
                self.policy.optimizer.step()

    with pytest.raises(RuntimeError, match=f"does not recognise .* Changed .*{reason}"):
        make(Changed, learning_rate=0.1).learn(200, callback=PrioritizedReplayCallback())


class OwnLoop(DQN):
    double = False

    def train(self, gradient_steps, batch_size):
        batch = self.replay_buffer.sample(batch_size)
        with torch.no_grad():
            values = self.q_net_target(batch.next_observations)
            chooser = self.q_net.forward(batch.next_observations) if self.double else values
            values = values.gather(1, chooser.argmax(1, keepdim=True))
        taken = self.q_net(batch.observations).gather(1, batch.actions)
        targets = batch.rewards + (1 - batch.dones) * self.gamma * values
        self.policy.optimizer.zero_grad()
        functional.smooth_l1_loss(taken, targets).backward()
        self.policy.optimizer.step()
        self._n_updates += 1


class DoubleDqn(OwnLoop):
    double = True


@pytest.mark.parametrize(
    ("seed", "kind"), [(0, "vector"), (1, "vector"), (2, "dict"), (3, "image")]
)
def test_double_q_is_refused_before_the_first_step_whatever_the_seed(seed, kind):
    model = make(DoubleDqn, kind, seed=seed)
    with pytest.raises(RuntimeError, match=r"DoubleDqn .*not the stock one"):
        model.learn(40, callback=PrioritizedReplayCallback())
    assert model.num_timesteps == 0


def test_a_loop_of_ones_own_that_trains_as_the_stock_one_is_served():
    model = make(OwnLoop).learn(40, callback=PrioritizedReplayCallback())
    assert model.replay_buffer.metrics()["updates"] == 8 * model._n_updates == 40


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, SAC, TD3, TQC])
def test_the_trial_passes_a_subclass_that_wraps_train_and_leaves_no_trace(algorithm, monkeypatch):
    class Logging(algorithm):
        def train(self, *args, **kwargs):
            self.began.append(self.num_timesteps)
            super().train(*args, **kwargs)
            ended.append(self.num_timesteps)

    ended, audited, audit = [], [], GradientHooks._audit
    stock = make(algorithm).learn(28, callback=PrioritizedReplayCallback())
    monkeypatch.setattr(GradientHooks, "_audit", lambda *args: audited.append(audit(*args)))
    model = make(Logging)
    model.began = []
    model.learn(28, callback=PrioritizedReplayCallback())
    assert model.began == ended == [24, 28]
    assert len(audited) == 1 + 2
    torch.testing.assert_close(model.policy.state_dict(), stock.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reset", [False, True])
def test_beta_never_falls_over_repeated_learns(reset):
    model, betas = make(), []
    model.policy.optimizer.register_step_pre_hook(lambda *_: betas.append(model.replay_buffer.beta))
    for _ in range(3):
        model.learn(40, callback=PrioritizedReplayCallback(), reset_num_timesteps=reset)
    assert betas == sorted(betas)
    assert betas[0] < betas[-1] == 1


def test_another_callback_may_draw_batches_to_look_at():
    class Looking(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.model.replay_buffer.sample(3)

    model = make().learn(40, callback=[PrioritizedReplayCallback(), Looking()])
    metrics = model.replay_buffer.metrics()
    assert (metrics["updates"], metrics["samples"]) == (8 * 5, 8 * 5 + 3 * 10)


def test_what_would_fail_later_is_refused_before_the_first_step():
    def refused(model, message, callback=None):
        with pytest.raises((ValueError, RuntimeError), match=message):
            model.learn(40, callback=callback or PrioritizedReplayCallback())
        assert model.num_timesteps == 0

    refused(make(), "side by side", EveryNTimesteps(1, PrioritizedReplayCallback()))
    refused(make(), "only one", [PrioritizedReplayCallback(), PrioritizedReplayCallback()])
    refused(make(batch_size=10**9), "batch_size .* at most 16,777,216")
    for other, message in [({"envs": 2}, "n_envs 2"), ({"kind": "dict"}, "observations of")]:
        model = make()
        model.replay_buffer = make(**other).replay_buffer
        refused(model, message)


def test_without_sb3_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.delitem(sys.modules, "fox_agent.sb3")
    with pytest.raises(ModuleNotFoundError, match=r"fox-agent\[sb3\]"):
        __import__("fox_agent.sb3")
