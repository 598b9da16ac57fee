"""What the two ways of learning share: from an env's steps, and from its counterfactuals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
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
    """How gradients become a step. `before_step` may change them in place, as clipping does."""

    optimizer: torch.optim.Optimizer
    before_step: Callable[[Iterable[Tensor]], object] | None = None
    autocast: torch.dtype | None = None
    group: ProcessGroup = ProcessGroup()
    compute_loss: Callable[[TransitionBatch], Loss] | None = None  # in place of the learner's own

    def casting(self, device: torch.device) -> torch.autocast:
        """The cast weights must not be cached, because they change between updates."""
        enabled = self.autocast is not None
        return torch.autocast(device.type, self.autocast, enabled, cache_enabled=False)

    def step(self, parameters: list[Tensor]) -> None:
        self.group.average_gradients(parameters)
        if self.before_step is not None:
            self.before_step(parameters)
        self.optimizer.step()


class BaseLearner(nn.Module):
    """
    Attributes:
        rate_factor: The optimiser's step size, over the setting `learning_rate`.
        next_action_mask: Of the batch whose loss is being computed, if actions are masked.
    """

    rate_factor = 1.0
    next_action_mask: Tensor | None = None

    def __init__(self, policy: Policy, settings: C51Settings) -> None:
        super().__init__()
        self.policy = policy
        self.weighter = LossWeighter()
        self.settings = settings

    @property
    def device(self) -> torch.device:
        return self.weighter.fraction.device

    def follow_network(self) -> None:
        """Take account of layers that were added to the online network, or replaced in it."""

    def begin(self, earlier_epochs: int, *, curriculum: bool) -> None:
        """Ready the callbacks' parts for a fit, whatever a checkpoint or `eval()` left there."""
        self.weighter.earlier_epochs = earlier_epochs
        if not curriculum:
            self.weighter.fraction.fill_(0.5)
        self.policy.normalizer.train()
        self.policy.head.train()

    def outputs(self, obs: Any, target: bool = False) -> Tensor:
        """A learner with no target network answers for it with the online one."""
        return self.policy(self.policy.layout.observations.tensors(obs, self.device))


class Loop(ABC):
    """Owns the counters, which last from one `fit` to the next and are the same in each process."""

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
        """What is logged as `train/return`."""

    @abstractmethod
    def own_replay(self, envs: AgentEnvs) -> Any:
        """This process's replay, also before `open`."""

    @abstractmethod
    def drop_replay(self) -> None:
        """Let go of it, and of any that a checkpoint brought."""

    @abstractmethod
    def open(
        self,
        envs: AgentEnvs,
        optimization: Optimization,
        planned_env_steps: int,
        is_customised: Callable[[], bool],
    ) -> None:
        """Get ready to train on the device where the learner now is."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def run_round(self, vector_steps: int, progress: float, *, ends_epoch: bool) -> Tensor | None:
        """One Trainer step. `progress` runs from 0 to 1. Gives the last update's loss."""

    @abstractmethod
    def state_dict(self, group: ProcessGroup, *, replay: bool) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A process only takes its own part at the next `open`, which knows its rank and device."""
        self.close()
        self.env_steps = state["env_steps"]
        self.rounds = state["rounds"]
        self.updates = state["updates"]
        self._updates_due = state["updates_due"]
        self._saved = state["processes"]

    def decay_learning_rate(self, progress: float) -> None:
        share = 1 - progress * (1 - self.learner.settings.final_learning_rate_fraction)
        for group in self._param_groups:
            rate = share * group.setdefault("initial_lr", float(group["lr"]))
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def metrics(self) -> dict[str, float]:
        """What is logged, averaged over processes. The loss is averaged since the last call."""
        each = self._group.gather(self._shared_metrics() | self._own_metrics())
        metrics = {
            name: float(np.mean([own[name] for own in each if name in own]))
            for name in {name: None for own in each for name in own}
        }
        metrics["train/episodes"] *= len(each)
        if not math.isfinite(metrics.get("train/loss", 0.0)):
            raise InvalidInputError(
                f"The loss became {metrics['train/loss']} by env step {self.env_steps}. "
                "Lower learning_rate, or keep popart and normalize_observations on."
            )
        return metrics

    @abstractmethod
    def _own_metrics(self) -> dict[str, float]: ...

    def _shared_metrics(self) -> dict[str, float]:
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

    def _counters(self, processes: list[dict[str, Any]], replay: bool) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "rounds": self.rounds,
            "updates": self.updates,
            "updates_due": self._updates_due,
            "processes": [own if replay else own | {"replay": None} for own in processes],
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
