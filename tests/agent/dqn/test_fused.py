"""The fused update against the plain one, on batches in which no decision is a near tie."""

import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.utils._pytree import tree_map

from fox_agent.agent.dqn.fused_update import FusedLayersUpdate, FusedUpdate
from fox_agent.agent.spaces.layout import THRESHOLD
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.training import Optimization
from tests.agent.tiny import Counting, trained


class Mixed(Counting):
    observation_space = spaces.Tuple([spaces.Box(-9, 9, (2, 3)), spaces.Discrete(3, start=1)])
    action_space = spaces.MultiDiscrete([3, 2])

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, action[0] - action[1] + self.np_random.normal(), *rest

    def _show(self):
        return self.np_random.normal(size=(2, 3)).astype(np.float32), self.np_random.integers(1, 4)


class Boards(Mixed):
    observation_space = spaces.Tuple(
        [
            spaces.Discrete(3),
            spaces.Box(0, 1, (5, 7, 2), bool),
            spaces.Box(-9, 9, (2,)),
            spaces.Box(0, 255, (3, 6, 5), np.uint8),
            spaces.Box(-4, 4, (2, 5, 5, 2)),
        ]
    )

    def _show(self):
        random = self.np_random
        flags, small, signed = (random.random(self.observation_space[i].shape) for i in (1, 3, 4))
        floats = (each.astype(np.float32) for each in (random.normal(size=2), 8 * signed - 4))
        numbers, signed = floats
        return random.integers(3), flags < 0.1, numbers, (9 * small).astype(np.uint8), signed


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.5)


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-2, eps=1e-4)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"hidden_sizes": (24, 17)}, adam),
        ({"hidden_sizes": (24, 17), "cvar": 0.3, "curriculum": False, "per_signal": "td"}, adam),
        ({"dueling": False, "double_q": False, "layer_norm": False}, adam),
        ({"hidden_sizes": (300, 260), "batch_size": 430, "num_atoms": 7}, sgd),
        ({"hidden_sizes": (8, 9, 10)}, sgd),
        ({"head": "scalar", "hidden_sizes": (24, 17)}, adam),
        ({"head": "scalar", "scalar_loss": "squared", "dueling": False, "double_q": False}, adam),
    ],
)
@pytest.mark.parametrize("env", [Mixed, Boards])
def test_the_fused_update_and_acting_equal_the_plain_ones(env, settings, optimizer):
    agent = trained(env, learning_rate=1e-2, eval_episodes=0, joint_actions=False, **settings)
    assert agent.update_path == "fused"
    assert_equal_to_plain(agent, optimizer)


class ManyBranches(Mixed):
    action_space = spaces.MultiDiscrete([3, 4, 5, 2, 3])


@pytest.mark.parametrize("cvar", [None, 0.3])
def test_the_fused_update_equals_the_plain_one_when_actions_are_chosen_in_stages(cvar):
    agent = trained(ManyBranches, learning_rate=1e-2, eval_episodes=0, cvar=cvar)
    assert (agent.update_path, len(agent._policy.stages)) == ("fused", 3)
    assert_equal_to_plain(agent, adam)


@pytest.mark.parametrize("reach", [2, 7])
def test_the_fused_relative_position_features_equal_the_plain_ones(reach):
    agent = trained(Boards, learning_rate=1e-2, eval_episodes=0, grid_reach=reach)
    assert agent.update_path == "fused"
    assert_equal_to_plain(agent, sgd)


class Vectors(Mixed):
    observation_space = spaces.Box(-9, 9, (6,))

    def _show(self):
        return self.np_random.normal(size=6).astype(np.float32)


class Screens(Mixed):
    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (16, 17), np.uint8)])

    def _show(self):
        return self.np_random.integers(3), self.np_random.integers(
            256, size=(16, 17), dtype=np.uint8
        )


class Awkward(nn.Module):
    """With running statistics, a frozen layer, and a weight that no gradient reaches."""

    def __init__(self):
        super().__init__()
        self.frozen, self.unused = nn.Linear(6, 5).requires_grad_(False), nn.Linear(2, 2)
        self.rest = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 9), nn.Tanh())

    def forward(self, obs):
        return self.rest(self.frozen(obs))


@pytest.mark.parametrize("optimizer", [adam, lambda each: torch.optim.AdamW(each, eps=1e-4)])
@pytest.mark.parametrize(
    ("env", "encoder", "settings", "path"),
    [
        (Vectors, nn.Identity, {}, "fused_head"),
        (Vectors, Awkward, {"hidden_sizes": (12,)}, "fused_head"),
        (Vectors, Awkward, {"hidden_sizes": (), "double_q": False}, "fused_head"),
        (Screens, lambda: None, {"hidden_sizes": (12,)}, "fused_head"),
        (Vectors, lambda: None, {"hidden_sizes": (), "normalize_observations": False}, "fused"),
    ],
)
def test_any_encoder_keeps_the_rest_fused(env, encoder, settings, path, optimizer):
    torch.manual_seed(0)
    agent = trained(env, encoder=encoder(), eval_episodes=0, **settings)
    assert agent.update_path == path
    assert_equal_to_plain(agent, optimizer)


def conservative(learner, batch):
    """Makes a second pass with gradients, and reads padded actions too."""
    loss = learner.compute_loss(batch, learner.outputs)
    gap = learner.policy.head.values(learner.outputs(batch.next_obs)).logsumexp(2).mean(1)
    return loss._replace(losses=loss.losses + gap.square())


def gradient_penalty(learner, batch):
    obs = batch.obs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(learner.outputs(obs).square().sum(), obs, create_graph=True)
    loss = learner.compute_loss(batch, learner.outputs)
    return loss._replace(losses=loss.losses + slope.square().sum(1))


def two_backward_passes(learner, batch):
    loss = learner.compute_loss(batch, learner.outputs)
    (grad,) = torch.autograd.grad(
        loss.losses.sum(), learner.policy.network.last.bias, retain_graph=True
    )
    return loss._replace(losses=loss.losses / (1 + grad.norm()))


def other_passes(learner, batch):
    """Passes that the kernels leave to torch: of another size, and to the last hidden layer."""
    loss = learner.compute_loss(batch, learner.outputs)
    extra = (
        learner.outputs(batch.obs[:5]).square().mean() + learner.features(batch.obs, False).mean()
    )
    return loss._replace(losses=loss.losses + extra)


def changed_batch(learner, batch):
    """The default loss twice: of other rewards, which the kernels take, and of other states."""
    shaped = learner.compute_loss(batch._replace(reward=batch.reward + 1), learner.outputs)
    noisy = learner.compute_loss(batch._replace(obs=batch.obs * 0.9), learner.outputs)
    return shaped._replace(losses=shaped.losses * shaped.td_errors + noisy.losses)


def differentiated_default(learner, batch):
    loss = learner.compute_loss(batch, learner.outputs)
    weight = learner.policy.network.last.weight
    (grad,) = torch.autograd.grad(loss.losses.mean(), weight, create_graph=True)
    return loss._replace(losses=loss.losses + grad.square().sum())


def adversarial(learner, batch):
    loss = learner.compute_loss(batch._replace(obs=batch.obs.requires_grad_()), learner.outputs)
    (slope,) = torch.autograd.grad(loss.losses.sum(), batch.obs, retain_graph=True)
    return loss._replace(losses=loss.losses * (1 + slope.norm(dim=1)))


class EqualBranches(Vectors):
    action_space = spaces.MultiDiscrete([3, 3])


@pytest.mark.parametrize(
    ("env", "encoder", "own_loss", "optimizer"),
    [
        (Mixed, None, conservative, adam),
        (Boards, None, conservative, sgd),
        (EqualBranches, Awkward, conservative, adam),
        (EqualBranches, None, gradient_penalty, adam),
        (EqualBranches, None, two_backward_passes, adam),
        (Vectors, None, other_passes, adam),
        (Vectors, None, changed_batch, adam),
        (Vectors, None, differentiated_default, adam),
        (Vectors, None, adversarial, adam),
    ],
)
def test_a_loss_of_ones_own_on_the_fused_layers_equals_plain_torch(
    env, encoder, own_loss, optimizer
):
    torch.manual_seed(0)
    settings = {"hidden_sizes": (24, 17), "eval_episodes": 0, "joint_actions": False}
    agent = trained(env, encoder=encoder and encoder(), learning_rate=1e-2, **settings)
    assert_equal_to_plain(agent, optimizer, own_loss)


MARGIN = 1e-5  # well above float32's rounding of these values


def tied_rows(learner, batch):
    """The rows in which rounding could flip a ReLU, the next action or the curriculum's rank."""
    probe, margins = copy.deepcopy(learner), []
    policy, rows = probe.policy, len(batch.reward)

    def record(module, inputs):
        if isinstance(module, nn.ReLU) and inputs[0].requires_grad:
            margins.append(inputs[0].detach().abs().reshape(rows, -1).amin(1))

    with nn.modules.module.register_module_forward_pre_hook(record):
        errors = probe.loss(batch, Optimization(None)).td_errors
    scale = 1 if policy.support is None else policy.support.atoms.abs().max()

    selector = policy.network if probe.settings.double_q else probe.target
    following = batch.next_obs
    values = policy.rank(selector.eval()(policy.inputs(following)), following.get(THRESHOLD))
    mask = policy.bootstrap_mask(following.get(MASK), rows)
    best = policy.mask_illegal(values, mask).topk(2).values
    margins.append((best[..., 0] - best[..., 1]).amin(1) / scale)

    ranked = errors.masked_fill(batch.top, torch.inf).argsort()
    median = ranked[(~batch.top).sum() // 2]
    is_median = batch.indices == batch.indices[median]
    margins.append((errors - errors[median]).abs().masked_fill(is_median, torch.inf) / scale)
    return torch.stack(margins).amin(0) < MARGIN


def batch_without_ties(learner, replay):
    """A sampled batch, with each tied row replaced by a spare one."""
    size = used = learner.settings.batch_size
    pool, rows = replay.sample(4 * size), torch.arange(size)
    while (tied := tied_rows(learner, batch := tree_map(lambda part: part[rows], pool))).any():
        rows[tied] = torch.arange(used, used := used + int(tied.sum()))
    return batch


def assert_equal_to_plain(agent, optimizer, own_loss=None):
    plain, close = agent._learner, {"rtol": 1e-4, "atol": 1e-4}
    fast, source = copy.deepcopy(plain), copy.deepcopy(plain.replay)
    optimization, for_fast = (
        Optimization(
            optimizer(each.policy.parameters()), compute_loss=own_loss and partial(own_loss, each)
        )
        for each in (plain, fast)
    )
    if own_loss:
        fused = FusedLayersUpdate(fast, for_fast, agent.update_path == "fused")
    else:
        fused = FusedUpdate(fast, for_fast, agent.update_path == "fused_head")
    for _ in range(3):
        batch = batch_without_ties(plain, source)
        with mock.patch.object(fast.replay, "sample", return_value=copy.deepcopy(batch)):
            fused()
        with mock.patch.object(plain.replay, "sample", return_value=batch):
            expected = plain.update(optimization)
        torch.testing.assert_close(fused.latest(), expected, **close)
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), **close)
        fast.load_state_dict(plain.state_dict())  # so that the next batch has no ties for either
    assert fast.replay.metrics() == pytest.approx(plain.replay.metrics(), rel=1e-3, abs=1e-4)
    obs = {name: tensor.numpy() for name, tensor in plain.replay.sample(64).obs.items()}
    policy = plain.policy
    values = policy.rank(policy.stage_outputs(obs), policy.on_device(obs).get(THRESHOLD))
    values = policy.mask_illegal(values, obs.get(MASK))
    chosen = values.gather(2, torch.from_numpy(fused.greedy(obs)).unsqueeze(2))
    torch.testing.assert_close(chosen.squeeze(2), values.amax(2), rtol=1e-6, atol=1e-5)
