"""The built-in heads on the fused kernels: from the last hidden layer to actions and gradients."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.agent.dqn.fused_encoder import SharedBuffer
from fox_agent.agent.dqn.fused_network import FusedOutputLayer
from fox_agent.agent.model.heads import Loss, ScalarHead
from fox_agent.agent.model.network import QNetwork
from fox_agent.agent.model.policy import NotFiniteError, Policy
from fox_agent.agent.spaces.layout import THRESHOLD, Fields
from fox_kernels.nn import head, loss, scalar
from fox_kernels.nn.matmul import BLOCK
from fox_kernels.nn.simd import LANES, Array, Integers

_NO_THRESHOLDS, _NO_MASK = np.zeros(0, np.float32), np.zeros((0, 0, 0), np.bool_)


class TargetTerms(NamedTuple):
    """A batch's raw rewards and discounts, and PopArt's statistics."""

    reward: Array
    discount: Array
    shift: float
    scale: float


class FusedCategoricalHead:
    """`CategoricalHead` with one network's last layer, for batches of up to `rows`.

    Attributes:
        layer: Call its `fold` after each change of its weights.
        td_errors, surprises: (rows,) as the latest `errors` set them.
    """

    def __init__(self, policy: Policy, network: QNetwork, rows: int) -> None:
        assert policy.support is not None
        self._policy, self.layer = policy, FusedOutputLayer(network)
        self._atoms = atoms = SharedBuffer(policy.support.atoms).array
        outputs, features = self.layer.folded[0].shape
        self._rows = SharedBuffer.zeros(min(rows, BLOCK), features).array
        self._logits = SharedBuffer.zeros(min(rows, BLOCK), -(-outputs // LANES) * LANES).array
        # The taken action's probabilities, the next one's, and their projection.
        distributions = SharedBuffer.zeros(3, rows, *atoms.shape).array
        self._probs, self._next_probs, self._projected = distributions
        self._origins, self._discounts, self._deviations = np.zeros((3, rows), np.float32)
        self.td_errors, self.surprises = SharedBuffer.zeros(rows), SharedBuffer.zeros(rows)

    def best(self, features: Array, fields: Fields, legal: NDArray[np.bool_] | None) -> Integers:
        layer, thresholds, mean_weight = self.layer, _NO_THRESHOLDS, 0.0
        if THRESHOLD in fields:
            normalizer, mean_weight = self._policy.normalizer, self._policy.mean_weight
            shift = normalizer.center.item() * normalizer.horizon
            normalized = (fields[THRESHOLD][:, 0] - shift) / normalizer.scale.item()
            thresholds = normalized.astype(np.float32, copy=False)
        actions = np.empty((len(features), len(layer.sizes)), np.int64)
        choice = _NO_MASK if legal is None else legal, thresholds, np.float32(mean_weight), actions
        arrays = features, *layer.folded, self._logits, self._atoms, layer.sizes
        if not head.best_actions(*arrays, *choice):
            raise NotFiniteError
        return actions

    def read_target(self, target: FusedOutputLayer, features: Array, best: Integers) -> None:
        scratch = self._rows, self._logits, target.sizes
        head.probabilities(features, *target.folded, *scratch, best, self._next_probs)

    def errors(self, features: Array, actions: Integers, terms: TargetTerms) -> None:
        scratch, self._discounts = (self._rows, self._logits, self.layer.sizes), terms.discount
        head.probabilities(features, *self.layer.folded, *scratch, actions, self._probs)
        loss.project(*terms, self._atoms, self._next_probs, self._origins, self._projected)
        outputs = self.td_errors.array, self._deviations, self.surprises.array
        loss.errors(self._projected, self._probs, self._atoms, *outputs)

    def backward(
        self, features: Array, actions: Integers, weights: Array, d_features: Array
    ) -> None:
        layer = self.layer
        fixed = features, layer.folded[0], self._rows, self._logits, layer.sizes
        batch = actions, self._probs, self._projected, weights
        head.backward(*fixed, *batch, *layer.folded_gradients, d_features)
        layer.unfold_gradients()

    def loss(self) -> Loss:
        """Return the loss that `errors` found, in new tensors."""
        losses = np.einsum("bdn,bdn->b", self._projected, np.log(self._probs)) / -len(self._atoms)
        points = self._origins[:, None, None] + self._discounts[:, None, None] * self._atoms
        kept = self.td_errors.array, self._next_probs, self._deviations
        td_errors, probs, deviations = (each.copy() for each in kept)
        return Loss(*map(torch.from_numpy, (losses, td_errors, points, probs, deviations)))


class FusedScalarHead:
    """The same for `ScalarHead`, whose priorities are always its TD errors."""

    def __init__(self, policy: Policy, network: QNetwork, rows: int) -> None:
        assert isinstance(policy.head, ScalarHead)
        self._head, self.layer = policy.head, FusedOutputLayer(network)
        self._signed = np.zeros((rows, len(policy.sizes)), np.float32)
        self._gradient = np.zeros((rows, *self.layer.shape), np.float32)
        self.td_errors = self.surprises = SharedBuffer.zeros(rows)

    def best(self, features: Array, fields: Fields, legal: NDArray[np.bool_] | None) -> Integers:
        actions = np.empty((len(features), len(self.layer.sizes)), np.int64)
        choice = self.layer.sizes, _NO_MASK if legal is None else legal, actions
        if not scalar.best_actions(self.layer.outputs(features)[..., 0], *choice):
            raise NotFiniteError
        return actions

    def read_target(self, target: FusedOutputLayer, features: Array, best: Integers) -> None:
        self._following = target.outputs(features)[..., 0], best

    def errors(self, features: Array, actions: Integers, terms: TargetTerms) -> None:
        taken = self.layer.outputs(features)[..., 0], actions
        scalar.errors(*taken, *self._following, *terms, self._signed, self.td_errors.array)

    def backward(
        self, features: Array, actions: Integers, weights: Array, d_features: Array
    ) -> None:
        scalar.gradient(self._signed, actions, weights, self._head.huber, self._gradient[..., 0])
        self.layer.backward(features, self._gradient, d_features)

    def loss(self) -> Loss:
        size = np.abs(self._signed)
        losses = np.where(size < 1, size**2 / 2, size - 0.5) if self._head.huber else size**2
        return Loss(torch.from_numpy(losses.mean(1)), self.td_errors.tensor.clone())


def fused_head(
    policy: Policy, network: QNetwork, rows: int
) -> FusedCategoricalHead | FusedScalarHead:
    kind = FusedScalarHead if policy.support is None else FusedCategoricalHead
    return kind(policy, network, rows)
