"""One update: sample, project, loss, step, new priorities."""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.model.heads import Loss
from fox_agent.agent.model.network import evaluating
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import C51Settings
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import LossWeighter


class Optimization(NamedTuple):
    """How gradients become a step. `before_step` may change them in place, as clipping does."""

    optimizer: torch.optim.Optimizer
    before_step: Callable[[Iterable[Tensor]], object] | None = None
    autocast: torch.dtype | None = None
    group: ProcessGroup = ProcessGroup()


class Update(NamedTuple):
    """An update's loss, and its target distribution, for refining the atoms."""

    loss: Tensor
    points: Tensor
    probs: Tensor


class Learner(nn.Module):
    """Trains a policy from replay. `update` has fixed shapes and reads nothing back to the host."""

    def __init__(self, policy: Policy, settings: C51Settings) -> None:
        super().__init__()
        self.policy = policy
        self.target = copy.deepcopy(policy.network).requires_grad_(False)
        self.weighter = LossWeighter()
        self.replay: TransitionReplay | None = None
        self.settings = settings
        self._online: list[Tensor] = list(policy.network.parameters())
        self._target_parameters: list[Tensor] = list(self.target.parameters())
        policy.normalizer.preserve(self)

    def begin(self, earlier_epochs: int, *, curriculum: bool) -> None:
        """Ready the callbacks' parts for a fit, whatever a checkpoint or `eval()` left there."""
        self.weighter.earlier_epochs = earlier_epochs
        if not curriculum:
            self.weighter.fraction.fill_(0.5)
        self.policy.normalizer.train()
        self.policy.head.train()

    def rescale(self, gain: float, offset: float) -> None:
        """Follow a change of units, so that old priorities stay comparable with new ones."""
        if self.policy.support is None:
            self.target.rescale(gain, offset)
        if self.replay is not None and gain != 1:
            self.replay.scale_priorities(gain)

    def update(self, optimization: Optimization) -> Update:
        replay = self.replay
        assert replay is not None
        batch = replay.sample(self.settings.batch_size)
        device = self.weighter.fraction.device
        local = batch if batch.reward.device == device else _moved(batch, device)

        losses, errors, points, probs = self.loss(local, optimization.autocast)
        loss = (losses * (local.weights * self.weighter(errors, local.top))).mean()

        for parameter in self._online:
            parameter.grad = None
        loss.backward()
        self.apply_gradients(optimization)
        self.report(batch, errors)
        return Update(loss.detach(), points, probs)

    def loss(self, batch: TransitionBatch, autocast: torch.dtype | None = None) -> Loss:
        """Each transition's n-step, double-Q loss."""
        policy, units = self.policy, self.policy.normalizer
        # The cast weights must not be cached, because they change between updates.
        precision = torch.autocast(
            batch.reward.device.type, autocast, enabled=autocast is not None, cache_enabled=False
        )
        with precision:
            outputs = policy(batch.obs)
            with (
                torch.no_grad(),
                evaluating(self.target.encoder),
                evaluating(policy.network.encoder),
            ):
                next_inputs = policy.inputs(batch.next_obs)
                following = self.target(next_inputs)
                chooser = policy.network(next_inputs) if self.settings.double_q else following
        following = _of_actions(following, policy.best(chooser))
        # Q = scale * Q' + shift is a change of units, in which an ended episode is worth
        # -shift / scale. Subtracting a constant from each reward would change the best policy.
        reward = (batch.reward - (1 - batch.discount) * units.shift) / units.scale
        taken = _of_actions(outputs, batch.action)
        return policy.head.loss(
            taken, following, reward.view(-1, 1, 1), batch.discount.view(-1, 1, 1)
        )

    def refine_atoms(self, update: Update) -> None:
        support, rate = self.policy.support, self.settings.atom_learning_rate
        if support is not None and rate > 0:
            support.refine(update.points, update.probs, rate)

    def report(self, batch: TransitionBatch, errors: Tensor) -> None:
        assert self.replay is not None
        if self.settings.use_per:
            self.replay.update_priorities(batch.indices, errors.to(batch.indices.device))
        self.replay.step()

    @torch.no_grad()
    def apply_gradients(self, optimization: Optimization) -> None:
        """Step the online network, and let the target network follow."""
        optimization.group.average_gradients(self._online)
        if optimization.before_step is not None:
            optimization.before_step(self._online)
        optimization.optimizer.step()
        torch._foreach_lerp_(
            self._target_parameters, self._online, self.settings.target_update_rate
        )
        online = self.policy.network.encoder.buffers()
        for trailing, buffer in zip(self.target.encoder.buffers(), online, strict=True):
            trailing.copy_(buffer)


def _of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """(batch, branches, actions, outputs) at (batch, branches) actions."""
    index = actions.long()[:, :, None, None].expand(-1, -1, 1, outputs.shape[-1])
    return outputs.gather(2, index).squeeze(2)


def _moved(batch: TransitionBatch, device: torch.device) -> TransitionBatch:
    """For replay on the host under a network on an accelerator."""
    return TransitionBatch._make(
        {name: tensor.to(device) for name, tensor in part.items()}
        if isinstance(part, dict)
        else part.to(device)
        for part in batch
    )
