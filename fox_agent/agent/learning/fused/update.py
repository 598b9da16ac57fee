"""The fused counterparts of `Policy.greedy` and `Learner.update`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.fused import layers, loss
from fox_agent.agent.learning.fused.network import Backward, Buffer, Forward, InputWriter
from fox_agent.agent.learning.learner import Learner, Update
from fox_agent.agent.model.policy import NotFiniteError, Policy
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels.cpu.projection import project

_MOMENTS = ("exp_avg", "exp_avg_sq")
_NO_MASK = np.zeros((0, 0, 0), np.bool_)


class FusedGreedy:
    def __init__(self, policy: Policy) -> None:
        assert policy.support is not None
        self.inputs = InputWriter(policy, policy.network)
        self.sizes = np.array(policy.layout.actions.sizes, np.int64)
        self.atoms = Buffer(policy.support.atoms).array
        self._policy = policy
        self._passes: dict[int, Forward] = {}

    def __call__(self, fields: Fields) -> layers.Integers:
        rows = len(next(iter(fields.values())))
        if rows not in self._passes:
            self._passes[rows] = Forward(self._policy.network, self.sizes, self.inputs.source(rows))
        forward = self._passes[rows]
        self.inputs.write(fields, forward.source)
        return self.best(forward(), fields)

    def best(self, logits: layers.Array, fields: Fields) -> layers.Integers:
        """Overwrites `logits` with probabilities."""
        actions = np.empty(logits.shape[:2], np.int64)
        loss.softmax(logits.reshape(-1, logits.shape[-1]))
        legal, cvar = fields.get(MASK, _NO_MASK), self._policy.cvar or 1.0
        if not loss.best_actions(logits, self.atoms, self.sizes, legal, cvar, actions):
            raise NotFiniteError
        return actions


class FusedUpdate:
    """Call it to make one update. `latest` then describes it."""

    def __init__(self, learner: Learner, optimization: Optimization) -> None:
        policy, settings = learner.policy, learner.settings
        self.greedy = greedy = FusedGreedy(policy)
        self._learner = learner
        self._optimization = optimization
        self._rows = rows = settings.batch_size
        now, later = greedy.inputs.source(rows), greedy.inputs.source(rows)
        self._online = Forward(policy.network, greedy.sizes, now, for_backward=True)
        self._target = Forward(learner.target, greedy.sizes, later)
        self._chooser = self._target
        if settings.double_q:
            # Grids have weights, so each network has features of its own.
            own = greedy.inputs.source(rows) if greedy.inputs.grids else later
            self._chooser = Forward(policy.network, greedy.sizes, own)
        self._target_inputs = InputWriter(policy, learner.target)
        self._backward = Backward(self._online, greedy.inputs)
        # The taken action's probabilities and the next one's, then the target before and after
        # its projection.
        self._chosen = np.zeros((2, rows, *greedy.atoms.shape), np.float32)
        self._points, self._projected = np.zeros_like(self._chosen)
        self._td_errors = Buffer.zeros(rows)
        self._priorities = (
            Buffer.zeros(rows) if settings.per_signal == "surprise" else self._td_errors
        )
        self._weights = np.zeros(rows, np.float32)
        units = policy.normalizer
        self._scalars = [t.numpy() for t in (units.center, units.scale, learner.weighter.fraction)]
        self._horizon = np.float32(units.horizon)
        self._adam = self._adam_arrays()

    def __call__(self) -> None:
        learner, replay = self._learner, self._learner.replay
        assert replay is not None
        batch = replay.sample(self._rows)
        self._compute_gradients(batch)
        if self._adam:
            self._optimization.group.average(self._backward.flat)
            (group,) = self._optimization.optimizer.param_groups
            rate = learner.settings.target_update_rate
            options = tuple(map(float, (group["lr"], *group["betas"], group["eps"], rate)))
            for arrays in self._adam:
                layers.adam_and_target(*arrays, options)
        else:
            for parameter, gradient in self._backward.gradients.items():
                parameter.grad = gradient
            learner.apply_gradients(self._optimization)
        learner.report(batch, self._priorities.tensor)

    def latest(self) -> Update:
        """The loss is wanted far less often than its gradient, so it is only computed here."""
        losses = -(self._projected * np.log(self._chosen[0])).sum(-1).mean(-1)
        parts = np.mean(losses * self._weights), self._points, self._chosen[1]
        return Update(*map(torch.as_tensor, parts))

    def _compute_gradients(self, batch: TransitionBatch) -> None:
        greedy, (probs, following), target = self.greedy, self._chosen, self._projected
        center, scale, fraction = (scalar[()] for scalar in self._scalars)

        self._target_inputs.write(next_obs := _arrays(batch.next_obs), self._target.source)
        if self._chooser.source is not self._target.source:
            greedy.inputs.write(next_obs, self._chooser.source)
        best = greedy.best(self._chooser(), next_obs)
        loss.of_actions(self._target(), best, following)
        greedy.inputs.write(_arrays(batch.obs), self._online.source)
        actions = batch.action.numpy().astype(np.int64, copy=False)
        loss.of_actions(self._online(), actions, probs)
        loss.softmax(self._chosen.reshape(-1, probs.shape[-1]))

        reward, discount, shift = (
            batch.reward.numpy(),
            batch.discount.numpy(),
            center * self._horizon,
        )
        loss.target_points(reward, discount, shift, scale, greedy.atoms, self._points)
        target.fill(0)
        project(greedy.atoms, self._points, following, target)
        loss.mean_errors(target, probs, greedy.atoms, self._td_errors.array)
        if self._priorities is not self._td_errors:
            loss.surprises(self._td_errors.array, probs, greedy.atoms, self._priorities.array)

        self._weights[:] = batch.weights.numpy()
        if fraction != 0.5:
            loss.curriculum(self._td_errors.array, batch.top.numpy(), fraction, self._weights)
        loss.gradient(target, probs, self._weights, actions, self._online.logits.array)
        self._backward()

    def _adam_arrays(self) -> list[tuple[layers.Array, ...]]:
        """Views of the optimiser's own state, or none if its `step` has to be called."""
        optimizer, learner = self._optimization.optimizer, self._learner
        group, online = optimizer.param_groups[0], list(learner.policy.network.parameters())
        if (
            type(optimizer) is not torch.optim.Adam
            or self._optimization.before_step is not None
            or "step" in vars(optimizer)  # a scheduler has wrapped it
            or any(group[option] for option in ("weight_decay", "amsgrad", "maximize"))
            or len(optimizer.param_groups) > 1
            or set(map(id, group["params"])) != set(map(id, online))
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


def _arrays(tensors: Mapping[str, Tensor]) -> Fields:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
