"""What the agent reads from a Trainer, and what it hands to one."""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.lightning.checkpoint import LargeReplay
from fox_agent.agent.lightning.interruptions import Interruptions
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import Optimization
from fox_callbacks import AtomWarmStart, Curriculum, RobustPopArt


def has(trainer: Any, kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def missing_callbacks(trainer: Any, settings: C51Settings, has_atoms: bool) -> list[Any]:
    """The default callbacks, less those of a type that the Trainer has: they would replace it."""
    defaults = [
        (True, Interruptions()),
        (True, LargeReplay()),
        (settings.popart, RobustPopArt()),
        (settings.atom_warm_start and has_atoms, AtomWarmStart()),
        (settings.curriculum, Curriculum(settings.curriculum_warmup_epochs)),
    ]
    return [
        callback for wanted, callback in defaults if wanted and not has(trainer, type(callback))
    ]


def take_over_synchronisation(trainer: Any) -> None:
    """DistributedDataParallel expects one backward pass a step, and a round makes many."""
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        trainer.strategy.model.require_backward_grad_sync = False
        trainer.strategy.model.require_forward_param_sync = False


def publish(trainer: Any, metrics: dict[str, float]) -> None:
    """Hand metrics to the callbacks and loggers. `self.log` would cost as much as 50 updates."""
    trainer.callback_metrics.update(zip(metrics, torch.tensor([*metrics.values()]), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, trainer.global_step)


def optimization_of(trainer: Any) -> Optimization:
    """The Trainer's optimiser, gradient clipping and precision, to be used at every update."""
    clip = None
    if trainer.gradient_clip_val:
        by_value = trainer.gradient_clip_algorithm == "value"
        function = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
        limit = {"clip_value" if by_value else "max_norm": trainer.gradient_clip_val}
        clip = functools.partial(function, **limit)
    autocast = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
    return Optimization(trainer.optimizers[0], clip, autocast, ProcessGroup.of(trainer))
