"""The fused counterparts of `Policy.greedy` and `Learner.update`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.dqn.fused_encoder import AutogradEncoder, FusedEncoder, SharedBuffer
from fox_agent.agent.dqn.fused_network import FusedOutputLayer, FusedTrunk
from fox_agent.agent.dqn.learner import Learner, UpdateResult
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import THRESHOLD, Fields
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.training import Optimization
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels.nn import loss
from fox_kernels.nn.adam import adam_step
from fox_kernels.nn.simd import Array, Integers

_NO_THRESHOLDS = np.zeros(0, np.float32)
_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedGreedy:
    """`Policy.greedy` on the fused kernels, with buffers for each batch size that it meets."""

    def __init__(
        self, policy: Policy, inputs: FusedEncoder | AutogradEncoder, last: FusedOutputLayer
    ) -> None:
        self._policy, self._inputs, self._last = policy, inputs, last
        self._trunks: dict[int, FusedTrunk] = {}

    def __call__(self, fields: Fields) -> Integers:
        rows = len(next(iter(fields.values())))
        if rows not in self._trunks:
            self._trunks[rows] = FusedTrunk(self._policy.network, self._inputs.new_input(rows))
        trunk = self._trunks[rows]
        self._inputs.write(fields, trunk.source, exploring=self._policy.is_exploring)
        self._last.fold()
        return self._last.best(trunk(), fields.get(MASK), *_utility(self._policy, fields))


class FusedUpdate:
    """`Learner.update` on the fused kernels. Call it to make one update.

    Args:
        autograd_encoder: Run the encoder in torch, as the "fused_head" path does.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, autograd_encoder: bool = False
    ) -> None:
        policy, settings = learner.policy, learner.settings
        assert policy.support is not None
        self._learner, self._optimization = learner, optimization
        self._rows = rows = settings.batch_size
        self._atoms = atoms = SharedBuffer(policy.support.atoms).array
        sizes, networks = np.array(policy.sizes), (policy.network, learner.target)
        encoder_type = AutogradEncoder if autograd_encoder else FusedEncoder
        self._inputs, self._target_inputs = (encoder_type(policy, each) for each in networks)
        self._last, self._target_last = (
            FusedOutputLayer(each, sizes, atoms, rows) for each in networks
        )
        self.greedy = FusedGreedy(policy, self._inputs, self._last)

        new_input = self._inputs.new_input
        self._online = FusedTrunk(policy.network, new_input(rows), for_backward=True)
        self._target = FusedTrunk(learner.target, new_input(rows))
        self._selector = None  # the online network on the next observations, for double Q
        if settings.double_q:
            shares_input = not (autograd_encoder or self._inputs.has_parameters)
            source = self._target.source if shares_input else new_input(rows)
            self._selector = FusedTrunk(policy.network, source, self._target.scratch)

        self._trained = [each for each in policy.network.parameters() if each.requires_grad]
        counts = [each.numel() for each in self._trained]
        self._flat = torch.zeros(sum(counts), dtype=torch.float32)
        parts = zip(self._trained, self._flat.split(counts), strict=True)
        self._gradients: dict[Tensor, Tensor] = {each: part.view_as(each) for each, part in parts}
        top, self._backward_ops, self._d_source = self._online.backward_ops(
            self._target.scratch, self._inputs.has_parameters, self._gradients
        )
        self._last_backward = self._last.backward(self._online.features, top.array, self._gradients)
        self._in_encoder = set(policy.network.encoder.parameters())
        self._adam = None
        if FusedAdam.supports(learner, optimization):
            self._adam = FusedAdam(learner, optimization, self._gradients)
        self._parameters = list(policy.network.parameters())

        # The taken action's probabilities, the next one's, and their projection.
        distributions = SharedBuffer.zeros(3, rows, *atoms.shape).array
        self._probs, self._next_probs, self._projected = distributions
        self._origins, self._discounts, self._weights = np.zeros((3, rows), np.float32)
        self._td_errors, self._surprises = SharedBuffer.zeros(rows), SharedBuffer.zeros(rows)
        self._priorities = self._surprises if settings.per_signal == "surprise" else self._td_errors
        normalizer = policy.normalizer
        # Memory views, which read an in-place update faster than `float(tensor)` would.
        scalars = normalizer.center, normalizer.scale, learner.weighter.fraction
        self._center, self._scale, self._fraction = (each.view(1).numpy().data for each in scalars)
        self._horizon = normalizer.horizon

    def __call__(self) -> None:
        learner, replay = self._learner, self._learner.replay
        assert replay is not None
        batch = replay.sample(self._rows)
        self._backward(batch, self._forward(batch))
        self._step()
        learner.update_priorities(batch, self._priorities.tensor)

    def latest(self) -> UpdateResult:
        """Return the last update's result. Its loss is rarely needed, so is computed only here."""
        losses = -(self._projected * np.log(self._probs)).sum(-1).mean(-1)
        points = self._origins[:, None, None] + self._discounts[:, None, None] * self._atoms
        parts = np.mean(losses * self._weights), points, self._next_probs
        return UpdateResult(*map(torch.as_tensor, parts))

    def _forward(self, batch: TransitionBatch) -> Integers:
        """Compute the predicted probabilities and their target. Return the actions taken."""
        actions = batch.action.numpy().astype(np.int64, copy=False)
        next_obs = _arrays(batch.next_obs)
        policy = self._learner.policy
        mask = next_obs.get(MASK)
        if policy.stages is None:
            mask = policy.tried.restrict_array(mask, len(actions))
        choice = mask, *_utility(policy, next_obs)
        # As on the plain path, this pass updates an encoder's running statistics before the others.
        self._inputs.write(_arrays(batch.obs), self._online.source, for_backward=True)
        self._target_inputs.write(next_obs, self._target.source)
        self._last.fold()
        if self._selector is not None:
            if self._selector.source is not self._target.source:
                self._inputs.write(next_obs, self._selector.source)
            best = self._last.best(self._selector(), *choice)
        self._target_last.fold()
        features = self._target()
        if self._selector is None:
            best = self._target_last.best(features, *choice)
        self._target_last.probabilities(features, best, self._next_probs)
        self._last.probabilities(self._online(), actions, self._probs)

        shift, scale = self._center[0] * self._horizon, self._scale[0]
        self._discounts = batch.discount.numpy()
        outcome = batch.reward.numpy(), self._discounts, shift, scale
        loss.project(*outcome, self._atoms, self._next_probs, self._origins, self._projected)
        return actions

    def _backward(self, batch: TransitionBatch, actions: Integers) -> None:
        td_errors, fraction = self._td_errors.array, self._fraction[0]
        loss.errors(self._projected, self._probs, self._atoms, td_errors, self._surprises.array)
        self._weights = batch.weights.numpy()
        if fraction != 0.5:  # at 0.5 the curriculum weights all rows equally
            loss.curriculum(td_errors, batch.top.numpy(), fraction, self._weights)
        self._last_backward(actions, self._probs, self._projected, self._weights)
        for op in self._backward_ops:
            op()
        if self._inputs.has_parameters and self._d_source is not None:
            self._inputs.backward(self._online.source, self._d_source, self._gradients)

    def _step(self) -> None:
        learner, inputs = self._learner, self._inputs
        unused = self._in_encoder - inputs.with_grad if isinstance(inputs, AutogradEncoder) else ()
        if self._adam is None:
            for parameter, gradient in self._gradients.items():
                parameter.grad = None if parameter in unused else gradient
            learner.apply_gradients(self._optimization)
            return
        if isinstance(inputs, AutogradEncoder):
            self._adam.has_grad[:] = [each not in unused for each in self._parameters]
            learner.copy_buffers()
        self._optimization.group.average(self._flat)
        self._adam()


def _utility(policy: Policy, fields: Fields) -> tuple[Array, float]:
    """Return the normalised thresholds, if there are any, and the weight of the mean."""
    if THRESHOLD not in fields:
        return _NO_THRESHOLDS, 0.0
    normalizer = policy.normalizer
    shift = normalizer.center.item() * normalizer.horizon
    thresholds = (fields[THRESHOLD][:, 0] - shift) / normalizer.scale.item()
    return thresholds.astype(np.float32, copy=False), policy.mean_weight


def _arrays(tensors: Mapping[str, Tensor]) -> Fields:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


class FusedAdam:
    """Adam and the target network's Polyak update in one kernel, on the optimiser's own state.

    Attributes:
        has_grad: Which of the network's parameters Adam steps. The target update covers all.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        self._learner, self._optimizer = learner, optimization.optimizer
        self._tensors = []  # keeps alive the tensors whose addresses the table holds
        online = list(learner.policy.network.parameters())
        for weight, target_weight in zip(online, learner.target.parameters(), strict=True):
            own: list[Tensor] = [weight] * 4
            if weight.requires_grad:
                state = self._optimizer.state[weight]
                steps = state.setdefault("step", torch.zeros((), dtype=torch.float32))
                moments = [state.setdefault(key, torch.zeros_like(weight)) for key in _MOMENTS]
                own = [gradients[weight], *moments, steps]
            self._tensors.append([each.detach() for each in (weight, target_weight, *own)])
        rows = [[each[0].numel(), *map(Tensor.data_ptr, each)] for each in self._tensors]
        self._table = np.array(rows, np.int64)
        self.has_grad = np.array([each.requires_grad for each in online])

    @staticmethod
    def supports(learner: Learner, optimization: Optimization) -> bool:
        """Return whether the kernel equals this optimiser's `step`."""
        optimizer, online = optimization.optimizer, list(learner.policy.network.parameters())
        group, *others = optimizer.param_groups
        held = [*online, *learner.target.parameters()]
        held += [
            state[key] for state in optimizer.state.values() for key in _MOMENTS if key in state
        ]
        return (
            type(optimizer) is torch.optim.Adam
            and optimization.before_step is None
            and "step" not in vars(optimizer)  # a scheduler has wrapped it
            and not any(group[option] for option in ("weight_decay", "amsgrad", "maximize"))
            and not others
            and {id(each) for each in group["params"] if each.requires_grad}
            == {id(each) for each in online if each.requires_grad}
            and all(each.is_contiguous() and each.dtype == torch.float32 for each in held)
        )

    def __call__(self) -> None:
        (group,) = self._optimizer.param_groups
        (beta1, beta2), tau = group["betas"], self._learner.settings.target_update_rate
        options = float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(tau)
        adam_step(self._table, self.has_grad, *options)
