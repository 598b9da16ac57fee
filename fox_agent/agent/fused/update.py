"""The fused counterparts of `Policy.greedy` and `Learner.update`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.fused import layers, loss
from fox_agent.agent.fused.network import Backward, Buffer, Forward, InputWriter
from fox_agent.agent.layout import Fields
from fox_agent.agent.learner import Learner, Stepping, Update
from fox_agent.agent.network import DefaultEncoder
from fox_agent.agent.policy import Policy
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels import project


def can_fuse(policy: Policy, stepping: Stepping) -> bool:
    """Whether this is a categorical head on the default network for vectors, on the CPU."""
    encoder = policy.network.encoder
    return (
        policy.support is not None
        and isinstance(encoder, DefaultEncoder)
        and not encoder.cnns
        and stepping.autocast is None
        and all(
            p.requires_grad and p.is_cpu and p.dtype == torch.float32 for p in policy.parameters()
        )
    )


class FusedGreedy:
    def __init__(self, policy: Policy) -> None:
        assert policy.support is not None
        self.inputs = InputWriter(policy.inputs)
        self.sizes = np.array(policy.layout.actions.sizes, np.int64)
        self.atoms = Buffer(policy.support.atoms)
        self._policy = policy
        self._passes: dict[int, tuple[Buffer, Forward]] = {}

    def __call__(self, fields: Fields) -> layers.Integers:
        rows = len(next(iter(fields.values())))
        if rows not in self._passes:
            source = Buffer.zeros(rows, self.inputs.width)
            self._passes[rows] = source, Forward(self._policy.network, self.sizes, source.tensor)
        source, forward = self._passes[rows]
        self.inputs.write(fields, source.array)
        forward()
        return self.best(forward.logits.tensor)

    def best(self, logits: Tensor) -> layers.Integers:
        actions = np.empty(logits.shape[:2], np.int64)
        probs, cvar = logits.softmax(-1).numpy(), self._policy.cvar or 1.0
        loss.best_actions(probs, self.atoms.array, self.sizes, cvar, actions)
        return actions


class FusedUpdate:
    """Call it to make one update. What it returns is overwritten by the next call."""

    def __init__(self, learner: Learner, stepping: Stepping) -> None:
        policy, settings = learner.policy, learner.settings
        self.greedy = greedy = FusedGreedy(policy)
        self._learner = learner
        self._stepping = stepping
        self._rows = rows = settings.batch_size
        # One online pass covers the observations and, for double Q, their successors below them.
        self._source = Buffer.zeros(2 * rows, greedy.inputs.width)
        both = self._source.tensor if settings.double_q else self._source.tensor[:rows]
        self._online = Forward(policy.network, greedy.sizes, both)
        self._target = Forward(learner.target, greedy.sizes, self._source.tensor[rows:])
        self._chooser = (self._online if settings.double_q else self._target).logits.tensor[-rows:]
        self._backward = Backward(self._online, rows)
        self._chosen = Buffer.zeros(2, rows, *greedy.atoms.array.shape)
        self._taken = self._chosen.tensor[0]
        self._points = Buffer.zeros(rows, *greedy.atoms.array.shape)
        self._errors = Buffer.zeros(rows)
        self._adam = self._adam_arrays()

    def __call__(self) -> Update:
        learner, replay = self._learner, self._learner.replay
        assert replay is not None
        batch = replay.sample(self._rows)
        update = self._compute_gradients(batch)
        if self._adam:
            (group,) = self._stepping.optimizer.param_groups
            rate = learner.settings.target_update_rate
            options = tuple(map(float, (group["lr"], *group["betas"], group["eps"], rate)))
            for arrays in self._adam:
                layers.adam_and_target(arrays, options)
        else:
            for parameter, gradient in self._backward.gradients.items():
                parameter.grad = gradient
            learner.apply_gradients(self._stepping)
        learner.report(batch, self._errors.tensor)
        return update

    def _compute_gradients(self, batch: TransitionBatch) -> Update:
        learner, rows, atoms = self._learner, self._rows, self.greedy.atoms
        self.greedy.inputs.write(_arrays(batch.obs), self._source.array[:rows])
        self.greedy.inputs.write(_arrays(batch.next_obs), self._source.array[rows:])
        self._online()
        self._target()

        actions, chosen = batch.action.numpy().astype(np.int64, copy=False), self._chosen
        loss.of_actions(self._online.logits.array, actions, chosen.array[0])
        loss.of_actions(self._target.logits.array, self.greedy.best(self._chooser), chosen.array[1])
        probs, following = chosen.tensor.softmax(-1).unbind()
        units, reward, discount = learner.policy.normalizer, batch.reward, batch.discount
        shift, scale, points = float(units.shift), float(units.scale), self._points
        loss.target_points(
            reward.numpy(), discount.numpy(), shift, scale, atoms.array, points.array
        )
        target = project(atoms.tensor, points.tensor, following).numpy()
        loss.mean_errors(target, probs.numpy(), atoms.array, self._errors.array)

        weights = batch.weights
        if float(learner.weighter.fraction) != 0.5:
            weights = weights * learner.weighter(self._errors.tensor, batch.top)
        logs, grad = self._taken.log_softmax(-1).numpy(), self._backward.logits.array
        value = loss.cross_entropy(target, probs.numpy(), logs, weights.numpy(), actions, grad)
        self._backward()
        return Update(torch.scalar_tensor(value), points.tensor, following)

    def _adam_arrays(self) -> list[tuple[layers.Array, ...]]:
        """Views of the optimiser's own state, or none if its `step` has to be called."""
        optimizer, learner = self._stepping.optimizer, self._learner
        group, online = optimizer.param_groups[0], list(learner.policy.network.parameters())
        if (
            type(optimizer) is not torch.optim.Adam
            or self._stepping.before_step is not None
            or "step" in vars(optimizer)  # a scheduler has wrapped it
            or any(group[option] for option in ("weight_decay", "amsgrad", "maximize"))
            or len(optimizer.param_groups) > 1
            or len(group["params"]) != len(online)
        ):
            return []
        views = []
        for weight, trailing in zip(online, learner.target.parameters(), strict=True):
            state, gradient = optimizer.state[weight], self._backward.gradients[weight]
            steps = state.setdefault("step", torch.zeros((), dtype=torch.float32))
            moments = [state.setdefault(key, torch.zeros_like(weight)) for key in _MOMENTS]
            tensors = (weight, gradient, *moments, steps, trailing)
            views.append(tuple(tensor.detach().view(-1).numpy() for tensor in tensors))
        return views


_MOMENTS = ("exp_avg", "exp_avg_sq")


def _arrays(tensors: Mapping[str, Tensor]) -> Fields:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
