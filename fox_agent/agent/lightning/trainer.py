"""Adapters between the agent and a Trainer: default callbacks, DDP, logging and optimisation."""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.lightning.checkpoint import LargeReplayCheckpoint
from fox_agent.agent.lightning.interruptions import InterruptHandler
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import Optimization
from fox_callbacks import AtomWarmStart, Curriculum, RobustPopArt


def has_callback(trainer: Any, kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def missing_callbacks(trainer: Any, settings: C51Settings, has_atoms: bool) -> list[Any]:
    """Return the default callbacks, except those of a type that the Trainer already has."""
    defaults = [
        (True, InterruptHandler()),
        (True, LargeReplayCheckpoint()),
        (settings.popart, RobustPopArt()),
        (settings.atom_warm_start and has_atoms, AtomWarmStart()),
        (settings.curriculum, Curriculum(settings.curriculum_warmup_epochs)),
    ]
    return [
        callback
        for wanted, callback in defaults
        if wanted and not has_callback(trainer, type(callback))
    ]


def disable_ddp_sync(trainer: Any) -> None:
    """Turn off DDP's synchronisation, which expects one backward pass in each Trainer step.

    The learner averages the gradients of each update itself.
    """
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        trainer.strategy.model.require_backward_grad_sync = False
        trainer.strategy.model.require_forward_param_sync = False


def log_metrics(trainer: Any, metrics: dict[str, float]) -> None:
    """Pass metrics to the callbacks and loggers. `self.log` would cost as much as 50 updates."""
    trainer.callback_metrics.update(zip(metrics, torch.tensor([*metrics.values()]), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, trainer.global_step)


def optimization_from(trainer: Any) -> Optimization:
    """Return the Trainer's optimiser, gradient clipping and precision, to apply at each update."""
    clip = None
    if trainer.gradient_clip_val:
        by_value = trainer.gradient_clip_algorithm == "value"
        function = torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_
        limit = {"clip_value" if by_value else "max_norm": trainer.gradient_clip_val}
        clip = functools.partial(function, **limit)
    autocast = torch.bfloat16 if trainer.precision == "bf16-mixed" else None
    return Optimization(trainer.optimizers[0], clip, autocast, ProcessGroup.of(trainer))
