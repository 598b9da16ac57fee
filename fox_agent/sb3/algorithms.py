"""What the callback knows about each algorithm: its value networks, its target and its loss.

The networks' outputs come from the algorithm's own forward passes, so these formulas only repeat
the cheap arithmetic after them. They draw no random numbers.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from torch import Tensor, nn
from torch.nn import functional

from fox_agent.errors import InvalidTypeError

SUPPORTED = "DQN, QR-DQN, SAC, TD3, DDPG and TQC"


class Algorithm(ABC):
    """One algorithm's formulas. `outputs` are what a value network returned, as a tuple."""

    networks = ("critic", "critic_target")
    takes_actions = True
    has_fast_path = False  # whether `hooks._fast_dqn_step` gives the same errors

    def __init__(self, model: Any) -> None:
        self.model = model
        self.online: nn.Module = getattr(model, self.networks[0])
        self.target: nn.Module = getattr(model, self.networks[1])

    def begin(self) -> None:  # noqa: B027
        """Record whatever the gradient step will change before it computes its target."""

    @abstractmethod
    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        """Return the target network's (B, 1) values, or (B, M) quantiles, to bootstrap from."""

    @abstractmethod
    def predictions(self, outputs: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        """Return the online network's (B, critics, quantiles) values of the actions taken."""

    @abstractmethod
    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the algorithm's own unweighted loss, by which its training loop is recognised."""


class _Dqn(Algorithm):
    networks = ("q_net", "q_net_target")
    takes_actions = False
    has_fast_path = True

    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        return outputs[0].amax(dim=1, keepdim=True)

    def predictions(self, outputs: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        return outputs[0].gather(1, actions.long()).unsqueeze(2)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return functional.smooth_l1_loss(predictions[:, 0], targets)


class _QrDqn(Algorithm):
    networks = ("quantile_net", "quantile_net_target")
    takes_actions = False

    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        greedy = outputs[0].mean(dim=1, keepdim=True).argmax(dim=2, keepdim=True)
        return outputs[0].take_along_dim(greedy, dim=2).squeeze(2)

    def predictions(self, outputs: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        return outputs[0].take_along_dim(actions.long().unsqueeze(2), dim=2).transpose(1, 2)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        from sb3_contrib.common.utils import quantile_huber_loss

        return quantile_huber_loss(predictions[:, 0], targets, sum_over_quantiles=True)


class _Td3(Algorithm):
    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        return torch.cat(outputs, dim=1).amin(dim=1, keepdim=True)

    def predictions(self, outputs: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        return torch.stack(outputs, dim=1)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions[..., 0] - targets).square().mean(dim=0).sum()


class _Sac(_Td3):
    def begin(self) -> None:
        learned = self.model.ent_coef_optimizer is not None
        self._temperature = (
            self.model.log_ent_coef.detach().exp() if learned else self.model.ent_coef_tensor
        )

    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        return super().next_values(outputs, inputs) - self._entropy_cost(inputs[1])

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return 0.5 * super().loss(predictions, targets)

    def _entropy_cost(self, actions: Tensor) -> Tensor:
        """Return temperature * log-probability. The actor's distribution still fits `actions`."""
        distribution = self.model.actor.action_dist
        if isinstance(distribution, SquashedDiagGaussianDistribution):
            log_prob = distribution.log_prob(actions, distribution.gaussian_actions)
        else:
            log_prob = distribution.log_prob(actions)
        return self._temperature * log_prob.reshape(-1, 1)


class _Tqc(_Sac):
    def next_values(self, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        _, critics, quantiles = outputs[0].shape
        kept = critics * (quantiles - self.model.top_quantiles_to_drop_per_net)
        return outputs[0].flatten(1).sort().values[:, :kept] - self._entropy_cost(inputs[1])

    def predictions(self, outputs: tuple[Tensor, ...], actions: Tensor) -> Tensor:
        return outputs[0]

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        from sb3_contrib.common.utils import quantile_huber_loss

        return quantile_huber_loss(predictions, targets.unsqueeze(1), sum_over_quantiles=False)


def describe(model: Any) -> Algorithm:
    """Return the formulas of a model's algorithm, or raise TypeError if it is not supported."""
    known: dict[type, type[Algorithm]] = {DQN: _Dqn, SAC: _Sac, TD3: _Td3}  # DDPG is a TD3
    if contrib := sys.modules.get("sb3_contrib"):  # loaded already, if the model comes from it
        known |= {contrib.QRDQN: _QrDqn, contrib.TQC: _Tqc}
    for kind, description in known.items():
        if isinstance(model, kind):
            return description(model)
    raise InvalidTypeError(
        f"PrioritizedReplayCallback serves {SUPPORTED}, not {type(model).__name__}. An off-policy "
        "algorithm of your own can apply replay_buffer.weights and call "
        "replay_buffer.update_priorities(replay_buffer.indices, errors) itself."
    )
