"""The fused counterparts of `Learner.update`: for the default loss, and for one's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fox_agent.agent.dqn.fused_adam import FusedAdam
from fox_agent.agent.dqn.fused_autograd import FusedLayers, FusedLoss
from fox_agent.agent.dqn.fused_encoder import AutogradEncoder
from fox_agent.agent.dqn.fused_passes import FusedPasses
from fox_agent.agent.dqn.learner import Learner, UpdateResult
from fox_agent.agent.model.heads import Loss
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.training import Optimization
from fox_kernels.nn.loss import curriculum
from fox_kernels.nn.simd import Array, Integers
from fox_kernels.tensors import materialize


class FusedUpdate:
    """`Learner.update` on the fused kernels. Call it to make one update.

    Args:
        autograd_encoder: Run the encoder in torch, as the "fused_head" path does.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, autograd_encoder: bool = False
    ) -> None:
        self._learner, self._optimization = learner, optimization
        self._passes = passes = FusedPasses(learner, autograd_encoder)
        self.greedy, self._adam = passes.greedy, None
        if FusedAdam.supports(learner, optimization):
            self._adam = FusedAdam(learner, optimization)
            self._adam.use_gradients(passes.gradients)
        self._in_encoder = set(learner.policy.network.encoder.parameters())
        by_surprise = learner.settings.per_signal == "surprise"
        self._priorities = passes.head.surprises if by_surprise else passes.head.td_errors
        normalizer = learner.policy.normalizer
        # Memory views, which read an in-place update faster than `float(tensor)` would.
        scalars = normalizer.center, normalizer.scale, learner.weighter.fraction
        self._center, self._scale, self._fraction = (each.view(1).numpy().data for each in scalars)
        self._policy, self._horizon = learner.policy, normalizer.horizon

    def __call__(self) -> None:
        learner, passes, policy = self._learner, self._passes, self._policy
        assert learner.replay is not None
        batch = learner.replay.sample(learner.settings.batch_size)
        mask = batch.next_obs[MASK].numpy() if MASK in batch.next_obs else None
        self._weights = weights = batch.weights.numpy()
        if policy.stages is None:
            mask = policy.tried.restrict_array(mask, len(weights))
        passes.forward(batch, mask, self._center[0] * self._horizon, self._scale[0])
        if (fraction := self._fraction[0]) != 0.5:  # at 0.5 the curriculum weights all rows equally
            curriculum(passes.head.td_errors.array, batch.top.numpy(), fraction, weights)
        passes.backward(weights)
        self._step()
        learner.update_priorities(batch, self._priorities.tensor)

    def latest(self) -> UpdateResult:
        """Return the last update's result. Its loss is rarely needed, so is computed only here."""
        return _result(self._passes.head.loss(), self._weights)

    def _step(self) -> None:
        learner, inputs, gradients = self._learner, self._passes.inputs, self._passes.gradients
        unused = self._in_encoder - inputs.with_grad if isinstance(inputs, AutogradEncoder) else ()
        if self._adam is None:
            for parameter, gradient in gradients.items():
                parameter.grad = None if parameter in unused else gradient
            learner.apply_gradients(self._optimization)
            return
        if isinstance(inputs, AutogradEncoder):
            self._adam.use_gradients({p: g for p, g in gradients.items() if p not in unused})
            learner.copy_buffers()
        self._optimization.group.average(self._passes.flat)
        self._adam()


class FusedLayersUpdate:
    """The same with a loss, head or `forward` of one's own, which autograd runs.

    Args:
        has_default_model: Only `compute_loss` is the user's. Acting then needs no torch, and nor
            does the default loss, which an override may call.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, has_default_model: bool = False
    ) -> None:
        self._learner, self._optimization = learner, optimization
        self._layers = FusedLayers(learner)
        self._default_loss = FusedLoss(learner) if has_default_model else None
        can_step = FusedAdam.supports(learner, optimization)
        self._adam = FusedAdam(learner, optimization) if can_step else None
        self._trainable = learner.trainable(optimization)

    def __call__(self) -> None:
        learner, rows = self._learner, self._learner.settings.batch_size
        assert learner.replay is not None
        batch = learner.replay.sample(rows)
        for parameter in self._trainable:
            parameter.grad = None
        if self._default_loss is not None:
            self._default_loss.begin(batch)
        with self._fused(rows):
            loss = learner.loss(batch, self._optimization)
        self._weights = weights = batch.weights.numpy()
        if (fraction := learner.weighter.fraction.item()) != 0.5:
            errors = materialize(loss.td_errors).float().contiguous().numpy()
            curriculum(errors, batch.top.numpy(), fraction, weights)
        loss.losses.backward(torch.from_numpy(weights / np.float32(rows)))
        self._loss = loss._replace(losses=loss.losses.detach())
        self._step()
        learner.update_priorities(batch, learner.priorities(loss.td_errors, loss.deviations))

    def latest(self) -> UpdateResult:
        return _result(self._loss, self._weights)

    def greedy(self, fields: Fields) -> Integers:
        if self._default_loss is not None:
            return self._default_loss.passes.greedy(fields)
        with self._fused(len(next(iter(fields.values())))):
            return self._learner.policy.stage_greedy(fields)

    @contextmanager
    def _fused(self, rows: int) -> Iterator[None]:
        """Fuse the networks' passes over that many rows."""
        self._layers.begin(rows)
        self._learner.fast_outputs, self._learner.fast_loss = self._layers, self._default_loss
        try:
            yield
        finally:
            self._learner.fast_outputs = self._learner.fast_loss = None

    def _step(self) -> None:
        if self._adam is None:
            self._learner.apply_gradients(self._optimization)
            return
        self._optimization.group.average_gradients(self._trainable)
        self._adam.use_gradients({p: p.grad for p in self._trainable if p.grad is not None})
        self._adam()
        self._learner.copy_buffers()


def _result(loss: Loss, weights: Array) -> UpdateResult:
    mean = (loss.losses * torch.from_numpy(weights)).mean()
    return UpdateResult(mean, loss.points, loss.probs)
