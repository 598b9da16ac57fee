"""The fused counterparts of `Policy.greedy`, and of `Learner.compute_loss` and its gradient."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.dqn.fused_encoder import AutogradEncoder, FusedEncoder
from fox_agent.agent.dqn.fused_heads import TargetTerms, fused_head
from fox_agent.agent.dqn.fused_network import FusedTrunk
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels.nn.simd import Array, Integers


class FusedGreedy:
    """`Policy.greedy` on the fused kernels, with buffers for each batch size that it meets.

    Attributes:
        head: That of the online network, with scratch for `rows`.
    """

    def __init__(self, policy: Policy, rows: int, autograd_encoder: bool) -> None:
        self._policy, self.head = policy, fused_head(policy, policy.network, rows)
        self.inputs = (AutogradEncoder if autograd_encoder else FusedEncoder)(
            policy, policy.network
        )
        self._trunks: dict[int, FusedTrunk] = {}

    def __call__(self, fields: Fields) -> Integers:
        rows = len(next(iter(fields.values())))
        if rows not in self._trunks:
            self._trunks[rows] = FusedTrunk(self._policy.network, self.inputs.new_input(rows))
        trunk = self._trunks[rows]
        self.inputs.write(fields, trunk.source, exploring=self._policy.is_exploring)
        self.head.layer.fold()
        return self.head.best(trunk(), fields, fields.get(MASK))


class FusedPasses:
    """The default loss of a batch, and its gradient.

    Args:
        autograd_encoder: Run the encoder in torch, as the "fused_head" path does.

    Attributes:
        head: Holds the latest batch's loss and errors.
        gradients: Of each trained parameter, as `backward` set them. They are views of `flat`.
    """

    def __init__(self, learner: Learner, autograd_encoder: bool) -> None:
        policy, rows = learner.policy, learner.settings.batch_size
        self.greedy = FusedGreedy(policy, rows, autograd_encoder)
        self.inputs, self.head = self.greedy.inputs, self.greedy.head
        self._target_inputs = type(self.inputs)(policy, learner.target)
        self._target_head = fused_head(policy, learner.target, rows)

        new_input = self.inputs.new_input
        self._online = FusedTrunk(policy.network, new_input(rows), for_backward=True)
        self._target = FusedTrunk(learner.target, new_input(rows))
        self._selector = None  # the online network on the next observations, for double Q
        if learner.settings.double_q:
            shares_input = not (autograd_encoder or self.inputs.has_parameters)
            source = self._target.source if shares_input else new_input(rows)
            self._selector = FusedTrunk(policy.network, source, self._target.scratch)

        trained = [each for each in policy.network.parameters() if each.requires_grad]
        counts = [each.numel() for each in trained]
        self.flat = torch.zeros(sum(counts), dtype=torch.float32)
        parts = zip(trained, self.flat.split(counts), strict=True)
        self.gradients: dict[Tensor, Tensor] = {each: part.view_as(each) for each, part in parts}
        self._top, self._backward_ops, self._d_source = self._online.backward_ops(
            self._target.scratch, self.inputs.has_parameters, self.gradients
        )
        self.head.layer.bind_gradients(self.gradients)

    def forward(
        self, batch: TransitionBatch, mask: NDArray[np.bool_] | None, shift: float, scale: float
    ) -> None:
        """Compute the predictions, their targets and their errors, for a batch from replay."""
        self._actions = batch.action.numpy().astype(np.int64, copy=False)
        next_obs, head, target_head = _arrays(batch.next_obs), self.head, self._target_head
        # As on the plain path, this pass updates an encoder's running statistics before the others.
        self.inputs.write(_arrays(batch.obs), self._online.source, for_backward=True)
        self._target_inputs.write(next_obs, self._target.source)
        head.layer.fold()
        if self._selector is not None:
            if self._selector.source is not self._target.source:
                self.inputs.write(next_obs, self._selector.source)
            best = head.best(self._selector(), next_obs, mask)
        target_head.layer.fold()
        features = self._target()
        if self._selector is None:
            best = target_head.best(features, next_obs, mask)
        head.read_target(target_head.layer, features, best)
        terms = TargetTerms(batch.reward.numpy(), batch.discount.numpy(), shift, scale)
        head.errors(self._online(), self._actions, terms)

    def backward(self, weights: Array) -> None:
        """Set `gradients` to those of the mean of the rows' losses times `weights`."""
        self.head.backward(self._online.features, self._actions, weights, self._top.array)
        for op in self._backward_ops:
            op()
        if self.inputs.has_parameters and self._d_source is not None:
            self.inputs.backward(self._online.source, self._d_source, self.gradients)


def _arrays(tensors: Mapping[str, Tensor]) -> Fields:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
