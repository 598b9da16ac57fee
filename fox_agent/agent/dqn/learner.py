"""The DQN update in plain torch: sample, compute the loss, step, and update the priorities."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fox_agent.agent.model.heads import Head, Loss
from fox_agent.agent.model.network import eval_mode
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import THRESHOLD
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.training import BaseLearner, Optimization
from fox_agent.errors import InvalidInputError
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_kernels import loss as kernel_loss
from fox_kernels.dispatch import backend_for


class UpdateResult(NamedTuple):
    """An update's loss, and its target distribution, which is used to refine the atoms."""

    loss: Tensor
    points: Tensor | None
    probs: Tensor | None


class Learner(BaseLearner):
    """Trains a policy from replay. `update` has fixed shapes, and never waits for the GPU.

    Attributes:
        fast_outputs: While it is set, it makes the networks' passes in place of their own layers.
        fast_loss: While it is set, it may give `compute_loss` its result.
    """

    fast_outputs: Callable[[Mapping[str, Tensor], bool], Tensor] | None = None
    fast_loss: Callable[[TransitionBatch], Loss | None] | None = None

    def __init__(self, policy: Policy, settings: C51Settings) -> None:
        super().__init__(policy, settings)
        self.target = copy.deepcopy(policy.network).requires_grad_(False)
        self.target_head = _target_of(policy)
        self.replay: TransitionReplay | None = None
        self._next_thresholds: Tensor | None = None
        self.sync_target_structure()
        policy.normalizer.preserve(self)

    def sync_target_structure(self) -> None:
        network = self.policy.network
        if _architecture(network) != _architecture(self.target):
            self.target = copy.deepcopy(network).requires_grad_(False)
        self._online: list[Tensor] = list(network.parameters())
        saved = network.state_dict()  # the other buffers are constants
        self._saved_buffers = [
            name
            for name, _ in network.named_buffers()
            if name in saved or name.startswith("encoder.")
        ]
        self._target_parameters: list[Tensor] = list(self.target.parameters())
        if self.target_head is not None:
            self._online += self.policy.head.parameters()
            self._target_parameters += self.target_head.parameters()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A file from `save` has no target head, which then starts as the online one."""
        state, prefix, *_ = args
        for name in () if self.target_head is None else self.target_head.state_dict():
            if (online := f"{prefix}policy.head.{name}") in state:
                state.setdefault(f"{prefix}target_head.{name}", state[online])
        super()._load_from_state_dict(*args, **kwargs)

    def rescale(self, gain: float, offset: float) -> None:
        """Apply a PopArt update to the target network, and to priorities in value units."""
        if self.policy.head.outputs_are_values:
            self.target.rescale(gain, offset)
        for head in filter(None, (self.policy.head, self.target_head)):
            with torch.no_grad():
                head.rescale(gain, offset)
        unit_free = self.settings.per_signal == "surprise" and self.policy.support is not None
        if self.replay is not None and gain != 1 and not unit_free:
            self.replay.scale_priorities(gain)

    def update(self, optimization: Optimization, fused: bool = False) -> UpdateResult:
        """Make one update. `fused` computes the default loss with the back end's kernel."""
        replay = self.replay
        assert replay is not None
        batch = replay.sample(self.settings.batch_size)
        for parameter in self.trainable(optimization):
            parameter.grad = None
        if fused:
            update, priorities = self._backward_by_kernels(batch, optimization)
        else:
            update, priorities = self._backward(self.to_device(batch), optimization)
        self.apply_gradients(optimization)
        self.update_priorities(batch, priorities)
        return update

    def _backward(
        self, batch: TransitionBatch, optimization: Optimization
    ) -> tuple[UpdateResult, Tensor]:
        """Set the gradients, and return the result and the rows' new priorities."""
        losses, td_errors, points, probs, deviations = self.loss(batch, optimization)
        loss = (losses * (batch.weights * self.weighter(td_errors, batch.top))).mean()
        loss.backward()
        return UpdateResult(loss.detach(), points, probs), self.priorities(td_errors, deviations)

    def priorities(self, td_errors: Tensor, deviations: Tensor | None) -> Tensor:
        if self.settings.per_signal == "surprise" and deviations is not None:
            return surprise(td_errors, deviations)
        return td_errors

    def _backward_by_kernels(
        self, batch: TransitionBatch, optimization: Optimization
    ) -> tuple[UpdateResult, Tensor]:
        """Like `_backward`, with one kernel from the last layer's outputs to their gradient."""
        policy, network, normalizer = self.policy, self.policy.network, self.policy.normalizer
        assert policy.support is not None
        with optimization.autocast_context(self.device):
            taken = network.raw_outputs(policy.inputs(batch.obs))
            with torch.no_grad(), eval_mode(network), eval_mode(self.target):
                target = self.target.raw_outputs(following := policy.inputs(batch.next_obs))
                selector = network.raw_outputs(following) if self.settings.double_q else target
        outputs = kernel_loss.Outputs(
            *(each.detach().contiguous() for each in (taken, selector, target))
        )
        choice = policy.support.atoms, network.sizes, network.dueling, policy.mean_weight
        head = kernel_loss.HeadSpec(
            *choice, normalizer.center, normalizer.scale, normalizer.horizon, self.weighter.fraction
        )
        outcome = batch.reward, batch.discount, batch.weights, batch.top
        thresholds = batch.next_obs.get(THRESHOLD)
        if thresholds is not None:
            thresholds = normalizer(thresholds[:, 0])
        mask = self._next_action_mask(batch)
        rows = kernel_loss.Rows(batch.action.long(), mask, thresholds, *outcome)
        result = backend_for(self.device).categorical_loss(head, outputs, rows)
        taken.backward(result.gradient)
        priorities = (
            result.surprises if self.settings.per_signal == "surprise" else result.td_errors
        )
        return UpdateResult(result.loss, result.points, result.probs), priorities

    def prepared(self, batch: TransitionBatch) -> TransitionBatch:
        """Return a replay batch in the form that `compute_loss` takes."""
        normalizer, nest = self.policy.normalizer, self.policy.as_observation
        # With Q = scale * Q' + shift, a terminal state has the value Q' = -shift / scale. Simply
        # subtracting a constant from each reward would change the optimal policy.
        reward = (batch.reward - (1 - batch.discount) * normalizer.shift) / normalizer.scale
        return batch._replace(obs=nest(batch.obs), reward=reward, next_obs=nest(batch.next_obs))

    def loss(self, batch: TransitionBatch, optimization: Optimization) -> Loss:
        """Return the loss of a replay batch that is on the network's device."""
        self.next_action_mask = self._next_action_mask(batch)
        self._next_thresholds = batch.next_obs.get(THRESHOLD)
        batch = self.prepared(batch)
        try:
            with optimization.autocast_context(self.device):
                if optimization.compute_loss is None:
                    return self.compute_loss(batch, self.outputs)
                return _checked_loss(optimization.compute_loss(batch), len(batch.reward))
        finally:
            self.next_action_mask = self._next_thresholds = None

    def _next_action_mask(self, batch: TransitionBatch) -> Tensor | None:
        """Return the mask of the next actions that a target may bootstrap from."""
        return self.policy.bootstrap_mask(batch.next_obs.get(MASK), len(batch.reward))

    def compute_loss(self, batch: TransitionBatch, forward: Callable[..., Tensor]) -> Loss:
        """Return each transition's n-step double-Q loss. `forward` is `outputs`, or the agent's."""
        if self.fast_loss is not None and (loss := self.fast_loss(batch)) is not None:
            return loss
        policy, head = self.policy, self.policy.head
        taken = head.select(forward(batch.obs), batch.action)
        with torch.no_grad(), eval_mode(policy.network):
            following = forward(batch.next_obs, target=True)
            selector = forward(batch.next_obs) if self.settings.double_q else following
            best = policy.best(selector, self.next_action_mask, self._next_thresholds)
            following = head.select(following, best)
        return head.loss(
            taken, following, batch.reward.view(-1, 1, 1), batch.discount.view(-1, 1, 1)
        )

    def trainable(self, optimization: Optimization) -> list[Tensor]:
        """Return the network's parameters, and any others that the optimiser holds."""
        stepped = [
            each for group in optimization.optimizer.param_groups for each in group["params"]
        ]
        return list(dict.fromkeys([*self._online, *stepped]))

    def target_copies(self) -> dict[Tensor, Tensor]:
        return dict(zip(self._online, self._target_parameters, strict=True))

    def to_device(self, batch: TransitionBatch) -> TransitionBatch:
        """Return the batch on the network's device, which differs if replay stays on the host."""
        return batch if batch.reward.device == self.device else _batch_to(batch, self.device)

    def _network_outputs(self, fields: Mapping[str, Tensor], target: bool) -> Tensor:
        if self.fast_outputs is not None:
            return self.fast_outputs(fields, target)
        if not target:
            return self.policy(fields)
        with eval_mode(self.target):
            return self.target(self.policy.inputs(fields))

    def features(self, obs: Any, target: bool) -> Tensor:
        policy, network = self.policy, self.target if target else self.policy.network
        if not self.is_fields(obs):
            obs = policy.with_threshold(policy.layout.observations.tensors(obs, self.device), None)
            obs = obs if policy.stages is None else policy.stages.first_fields(obs)
        with eval_mode(self.target):
            return network.features(policy.inputs(obs))

    def refine_atoms(self, update: UpdateResult) -> None:
        support, rate = self.policy.support, self.settings.atom_learning_rate
        if support and rate > 0 and update.points is not None and update.probs is not None:
            support.refine(update.points, update.probs, rate)

    def update_priorities(self, batch: TransitionBatch, priorities: Tensor) -> None:
        assert self.replay is not None
        if self.settings.use_per:
            self.replay.update_priorities(batch.indices, priorities.to(batch.indices.device))
        self.replay.step()

    @torch.no_grad()
    def apply_gradients(self, optimization: Optimization) -> None:
        """Step the online network, and Polyak-update the target network."""
        optimization.step(self.trainable(optimization))
        torch._foreach_lerp_(
            self._target_parameters, self._online, self.settings.target_update_rate
        )
        self.copy_buffers()

    def copy_buffers(self) -> None:
        for name in self._saved_buffers:
            self.target.get_buffer(name).copy_(self.policy.network.get_buffer(name))


def surprise(td_errors: Tensor, deviations: Tensor) -> Tensor:
    """Return the priority `max(1, (td / (2 * std)) ** 2)`.

    The floor matters as much as the scale. A noisy row whose error is small by chance still has a
    full-sized gradient, and a low priority would give it an enormous importance weight.
    """
    return (td_errors / (2 * deviations)).square().clamp_(min=1)


def _target_of(policy: Policy) -> Head | None:
    """Copy a head that has parameters. The copy shares the atoms and the normaliser."""
    head = policy.head
    if not any(True for _ in head.parameters()):
        return None
    vars(head).pop("_target", None)
    shared = {id(each): each for each in (policy.support, policy.normalizer)}
    target = copy.deepcopy(head, shared).requires_grad_(False)
    vars(head)["_target"] = target  # not as a submodule, which the optimiser would step
    return target


def _architecture(network: nn.Module) -> tuple[str, list[tuple[str, torch.Size]]]:
    return repr(network), [(name, each.shape) for name, each in network.named_parameters()]


def _checked_loss(loss: Any, rows: int) -> Loss:
    """Validate a custom loss: one of the wrong shape would silently broadcast with the weights."""
    if not isinstance(loss, Loss) or not loss.losses.shape == loss.td_errors.shape == (rows,):
        shapes = [tuple(part.shape) for part in loss[:2]] if isinstance(loss, Loss) else type(loss)
        raise InvalidInputError(
            "compute_loss and a head's loss must return a fox_agent.Loss whose losses and "
            f"td_errors have an entry for each transition, shaped ({rows},), but gave {shapes}."
        )
    return loss._replace(td_errors=loss.td_errors.detach())


def _batch_to(batch: TransitionBatch, device: torch.device) -> TransitionBatch:
    return TransitionBatch._make(
        {name: tensor.to(device) for name, tensor in part.items()}
        if isinstance(part, dict)
        else part.to(device)
        for part in batch
    )
