"""Base classes of the two algorithms, DQN and the counterfactual one.

A learner holds the networks and makes one update. A loop feeds it data, one round at a time. A
round is one Trainer step, and holds many env steps and updates.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.model.heads import Loss
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError
from fox_agent.replay.transitions import TransitionBatch
from fox_callbacks import LossWeighter


class Optimization(NamedTuple):
    """The optimiser, and how to apply it at each update.

    Attributes:
        before_step: May change the gradients in place, as clipping does.
        autocast: The dtype of mixed precision, or None for float32.
        group: The processes over which gradients are averaged.
        compute_loss: Replaces the learner's own `compute_loss`.
    """

    optimizer: torch.optim.Optimizer
    before_step: Callable[[Iterable[Tensor]], object] | None = None
    autocast: torch.dtype | None = None
    group: ProcessGroup = ProcessGroup()
    compute_loss: Callable[[TransitionBatch], Loss] | None = None

    def autocast_context(self, device: torch.device) -> torch.autocast:
        """Return the autocast context. Its weight cache is off, as every update changes them."""
        enabled = self.autocast is not None
        return torch.autocast(device.type, self.autocast, enabled, cache_enabled=False)

    def step(self, parameters: list[Tensor]) -> None:
        self.group.average_gradients(parameters)
        if self.before_step is not None:
            self.before_step(parameters)
        self.optimizer.step()


class Customised(NamedTuple):
    """What an agent has of its own: hooks on its modules or parameters, or either method."""

    hooks: bool = False
    forward: bool = False
    compute_loss: bool = False


class BaseLearner(nn.Module):
    """A policy, with the state needed to train it.

    Attributes:
        lr_multiplier: The optimiser's learning rate divided by the setting `learning_rate`.
        next_action_mask: The allowed next actions of the batch whose loss is being computed.
    """

    lr_multiplier = 1.0
    next_action_mask: Tensor | None = None

    def __init__(self, policy: Policy, settings: C51Settings) -> None:
        super().__init__()
        self.policy = policy
        self.weighter = LossWeighter()
        self.settings = settings

    @property
    def device(self) -> torch.device:
        return self.weighter.fraction.device

    def sync_target_structure(self) -> None:
        """Rebuild the target network if layers of the online one were added or replaced."""

    def begin(self, earlier_epochs: int, *, curriculum: bool) -> None:
        """Prepare the modules that callbacks drive for a fit, after a checkpoint or `eval()`."""
        self.weighter.earlier_epochs = earlier_epochs
        if not curriculum:
            self.weighter.fraction.fill_(0.5)
        self.policy.normalizer.train()
        self.policy.head.train()

    def outputs(self, obs: Any, target: bool = False) -> Tensor:
        """Return the outputs for the env's observations, or for the fields of augmented ones."""
        policy, network = self.policy, functools.partial(self._network_outputs, target=target)
        if self.is_fields(obs):
            return network(obs)
        return policy.outputs(policy.layout.observations.tensors(obs, self.device), None, network)

    def is_fields(self, obs: Any) -> bool:
        """Return whether `obs` is an augmented batch's, with all that the network sees."""
        policy = self.policy
        names = {*policy.inputs.parts, *policy.layout.observations.leaves}
        return policy.is_augmented and isinstance(obs, dict) and obs.keys() >= names

    def _network_outputs(self, fields: Mapping[str, Tensor], target: bool) -> Tensor:
        """Without a target network, `target` is ignored."""
        return self.policy(fields)


class BaseLoop(ABC):
    """A training loop. Its counters persist across fits, and are equal in every process."""

    def __init__(self, learner: BaseLearner) -> None:
        self.learner = learner
        self.env_steps = 0
        self.rounds = 0
        self.updates = 0
        self.update_path: str | None = None
        self._group = ProcessGroup()
        self._updates_due = 0.0
        self._losses: list[Tensor] = []
        self._saved: list[dict[str, Any]] = []  # each process's state, until the next `open`
        self._param_groups: list[dict[str, Any]] = []

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @property
    @abstractmethod
    def latest_return(self) -> float | None:
        """The value that is logged as `train/return`."""

    @abstractmethod
    def local_replay(self, envs: AgentEnvs) -> Any:
        """Return this process's replay buffer, creating it if the loop is not open yet."""

    @abstractmethod
    def drop_replay(self) -> None:
        """Release the replay buffer, and any replay state loaded from a checkpoint."""

    @abstractmethod
    def open(
        self,
        envs: AgentEnvs,
        optimization: Optimization,
        planned_env_steps: int,
        customised: Callable[[], Customised],
    ) -> None:
        """Prepare to train on the learner's current device.

        `customised` tells what the agent has of its own, which rules out some fast paths.
        """

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def run_round(self, vector_steps: int, progress: float, *, ends_epoch: bool) -> Tensor | None:
        """Run one Trainer step, and return its last update's loss. `progress` is in [0, 1]."""

    @abstractmethod
    def state_dict(self, group: ProcessGroup, *, replay: bool) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counters. Per-process state waits for `open`, which knows rank and device."""
        self.close()
        self.env_steps = state["env_steps"]
        self.rounds = state["rounds"]
        self.updates = state["updates"]
        self._updates_due = state["updates_due"]
        self._saved = state["processes"]

    def decay_learning_rate(self, progress: float) -> None:
        factor = 1 - progress * (1 - self.learner.settings.final_learning_rate_fraction)
        for group in self._param_groups:
            rate = factor * group.setdefault("initial_lr", float(group["lr"]))
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def metrics(self) -> dict[str, float]:
        """Return the metrics to log, averaged over processes. The loss is since the last call."""
        per_rank = self._group.gather(self._common_metrics() | self._algorithm_metrics())
        metrics = {
            name: float(np.mean([entry[name] for entry in per_rank if name in entry]))
            for name in {name: None for entry in per_rank for name in entry}
        }
        metrics["train/episodes"] *= len(per_rank)
        if not math.isfinite(metrics.get("train/loss", 0.0)):
            raise InvalidInputError(
                f"The loss became {metrics['train/loss']} by env step {self.env_steps}. "
                "Lower learning_rate, or keep popart and normalize_observations on."
            )
        return metrics

    @abstractmethod
    def _algorithm_metrics(self) -> dict[str, float]: ...

    def _common_metrics(self) -> dict[str, float]:
        policy = self.learner.policy
        metrics = {
            "train/env_steps": float(self.env_steps),
            "train/updates": float(self.updates),
            "popart/center": float(policy.normalizer.center),
            "popart/scale": float(policy.normalizer.scale),
            "curriculum/fraction": float(self.learner.weighter.fraction),
        }
        if (latest := self.latest_return) is not None:
            metrics["train/return"] = latest
        if self._losses:
            metrics["train/loss"] = float(torch.stack(self._losses).mean())
            self._losses = []
        if policy.support is not None:
            atoms = policy.to_raw(policy.support.atoms)
            metrics |= {"atoms/min": float(atoms.min()), "atoms/max": float(atoms.max())}
        return metrics

    def _base_state(self, processes: list[dict[str, Any]], replay: bool) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "rounds": self.rounds,
            "updates": self.updates,
            "updates_due": self._updates_due,
            "processes": [entry if replay else entry | {"replay": None} for entry in processes],
        }

    def _replay_options(self, planned_updates: int) -> dict[str, Any]:
        settings = self.learner.settings
        annealing = settings.per_beta_annealing_steps
        return {
            "alpha": settings.per_alpha if settings.use_per else 0.0,
            "beta": settings.per_beta_start,
            "beta_max": settings.per_beta_max,
            "beta_annealing_steps": planned_updates if annealing is None else annealing,
            "cooldown": settings.per_cooldown if settings.use_per else 0,
            "window_share": settings.per_window_share,
            "topk_fraction": settings.per_topk_fraction if settings.use_per else 0.0,
        }
