"""What the agent reads from a Trainer, and the small objects that it hands to one."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fox_agent.agent.interruptions import Interruptions
from fox_agent.agent.learner import Stepping
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.team import Team
from fox_callbacks import AtomWarmStart, Curriculum, RobustPopArt

# The schedules' span when neither the Trainer nor total_steps gives one.
_OPEN_ENDED_ENV_STEPS = 1_000_000

_AVERAGING = "its atoms and units move, so weights of different epochs do not average. Remove it."
_UNSERVED_CALLBACKS = {
    "GradientAccumulationScheduler": "a Trainer step holds many updates. Raise batch_size instead.",
    "StochasticWeightAveraging": _AVERAGING,
    "WeightAveraging": _AVERAGING,
}


class Ticks:
    """A loader that only counts. Without a length, Lightning would read it a batch ahead."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._count))

    # Tells Lightning that resuming in mid-epoch is safe: the agent goes by `batch_idx`.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Pacing:
    """Cuts an epoch into Trainer steps, and tells how far the run has got."""

    def __init__(self, settings: C51Settings, num_envs: int) -> None:
        """`num_envs` counts those of all processes."""
        self._settings = settings
        self._num_envs = num_envs
        self._vector_steps = math.ceil(settings.steps_per_epoch / num_envs)
        self._length = settings.rollout_length or min(math.ceil(self._vector_steps / 10), 25)
        self.rounds_per_epoch = math.ceil(self._vector_steps / self._length)

    def vector_steps(self, batch_idx: int) -> int:
        length = self._length
        return min(length, self._vector_steps - batch_idx % self.rounds_per_epoch * length)

    def planned_rounds(self, trainer: Any, rounds_done: int) -> float:
        """The Trainer steps that the agent will have made, earlier fits included, by the end."""
        if self._settings.total_steps is not None:
            return self._settings.total_steps / self.env_steps(1)
        budgets = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            budgets.append(trainer.max_epochs * trainer.num_training_batches)
        if not budgets:
            return _OPEN_ENDED_ENV_STEPS / self.env_steps(1)
        return max(rounds_done + min(budgets) - trainer.global_step, 1)

    def env_steps(self, rounds: float) -> float:
        return rounds * self._vector_steps * self._num_envs / self.rounds_per_epoch


def has(trainer: Any, kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def missing_callbacks(trainer: Any, settings: C51Settings) -> list[Any]:
    """The default callbacks, less those of a type that the Trainer has: they would replace it."""
    defaults = [
        (True, Interruptions()),
        (settings.popart, RobustPopArt()),
        (settings.atom_warm_start and settings.head == "categorical", AtomWarmStart()),
        (settings.curriculum, Curriculum(settings.curriculum_warmup_epochs)),
    ]
    return [
        callback for wanted, callback in defaults if wanted and not has(trainer, type(callback))
    ]


def check_trainer(trainer: Any) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise ValueError(
            f"C51 cannot train at precision {trainer.precision!r}: use '32-true' or 'bf16-mixed'."
        )
    if trainer.accumulate_grad_batches != 1:
        raise ValueError(
            "C51 makes many updates in each Trainer step, so accumulate_grad_batches cannot "
            "apply. Raise batch_size instead."
        )
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if "DeepSpeedStrategy" in strategies or not strategies & {
        "SingleDeviceStrategy",
        "DDPStrategy",
    }:
        raise ValueError(
            f"C51 needs its whole network in each process, so it cannot train under "
            f"{type(trainer.strategy).__name__}. Use strategy='ddp', or one device."
        )


def check_training(trainer: Any) -> None:
    """The checks that must wait until the Trainer has its loader and all its callbacks."""
    if not isinstance(trainer.train_dataloader, Ticks):
        raise ValueError("C51 makes its own data from the env: call fit with no data loader.")
    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in _UNSERVED_CALLBACKS:
                raise ValueError(
                    f"C51 cannot train under {type(callback).__name__}: "
                    f"{_UNSERVED_CALLBACKS[kind.__name__]}"
                )


def take_over_synchronisation(trainer: Any) -> None:
    """DistributedDataParallel expects one backward pass a step. `Team` serves every update."""
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        trainer.strategy.model.require_backward_grad_sync = False
        trainer.strategy.model.require_forward_param_sync = False


def publish(trainer: Any, metrics: dict[str, float]) -> None:
    """Hand metrics to the callbacks and loggers. `self.log` would cost as much as 50 updates."""
    trainer.callback_metrics.update(zip(metrics, torch.tensor([*metrics.values()]), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, trainer.global_step)


def stepping_of(trainer: Any) -> Stepping:
    """The Trainer's optimiser, gradient clipping and precision, to be used at every update."""
    clip = None
    if trainer.gradient_clip_val:
        by_value = trainer.gradient_clip_algorithm == "value"
        function = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
        limit = {"clip_value" if by_value else "max_norm": trainer.gradient_clip_val}
        clip = functools.partial(function, **limit)
    autocast = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
    return Stepping(trainer.optimizers[0], clip, autocast, Team.of(trainer))
