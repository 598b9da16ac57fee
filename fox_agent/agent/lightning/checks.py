"""Checks before a fit: unsupported Trainer options, edited settings, and available memory."""

import dataclasses
import gc
import math
import numbers
import warnings
from typing import Any

import torch

from fox_agent.agent.lightning.schedule import DummyLoader
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import BaseLearner
from fox_agent.errors import InvalidInputError
from fox_agent.replay.guard import live_buffers
from fox_agent.replay.memory import NotEnoughMemoryError, available_bytes

_AVERAGING = "its atoms and units move, so weights of different epochs do not average. Remove it."
_REFUSED_CALLBACKS = {
    "GradientAccumulationScheduler": "a Trainer step holds many updates. Raise batch_size instead.",
    "SpikeDetection": "its loss jumps when the warm-up ends and when its atoms move. Remove it.",
    "StochasticWeightAveraging": _AVERAGING,
    "WeightAveraging": _AVERAGING,
}
_TUNERS = {"LearningRateFinder": "learning_rate", "BatchSizeFinder": "batch_size"}
_BYPASSED_HOOKS = ("on_before_optimizer_step", "on_after_backward", "configure_gradient_clipping")
_FRAMEWORK_MODULES = ("pytorch_lightning.", "lightning.", "fox_callbacks.")

# Beyond the two networks, each float32 weight has a gradient and Adam's two moments. Each
# activation is held at least three times: for two forward passes, and as a gradient.
_BYTES_PER_WEIGHT = _BYTES_PER_ACTIVATION = 12
_MIN_BYTES_TO_COLLECT = 2**26  # A full garbage collection takes some tenths of a second.


def check_trainer(trainer: Any) -> None:
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise InvalidInputError(
            f"C51 cannot train at precision {trainer.precision!r}: use '32-true' or 'bf16-mixed'."
        )
    if trainer.accumulate_grad_batches != 1:
        raise InvalidInputError(
            "C51 makes many updates in each Trainer step, so accumulate_grad_batches cannot "
            "apply. Raise batch_size instead."
        )
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    is_unsharded = strategies & {"SingleDeviceStrategy", "DDPStrategy"}
    if "DeepSpeedStrategy" in strategies or not is_unsharded:
        raise InvalidInputError(
            f"C51 needs its whole network in each process, so it cannot train under "
            f"{type(trainer.strategy).__name__}. Use strategy='ddp', or one device."
        )


def check_callbacks(trainer: Any, stage: str) -> None:
    for callback in trainer.callbacks:
        for name in (kind.__name__ for kind in type(callback).__mro__):
            if name in _TUNERS:
                raise InvalidInputError(
                    f"C51 cannot be tuned by Lightning's Tuner or its {name}: a loss against "
                    f"moving targets does not tell which {_TUNERS[name]} learns best. Compare the "
                    f"val/return of whole fits with C51(..., {_TUNERS[name]}=), in new Trainers."
                )
            if name in _REFUSED_CALLBACKS and stage == "fit":
                raise InvalidInputError(
                    f"C51 cannot train under {type(callback).__name__}: {_REFUSED_CALLBACKS[name]}"
                )


def check_loader(loader: Any, call: str) -> None:
    if not isinstance(loader, DummyLoader):
        raise InvalidInputError(
            f"C51 makes its own data from the env: call {call} with no data loader."
        )


def check_optimization(agent: Any) -> None:
    """Require one ordinary optimiser, which the agent steps many times in each Trainer step."""
    optimizers = [each for each in agent.trainer.optimizers if each.param_groups]
    if not agent.automatic_optimization or len(optimizers) != 1:
        raise InvalidInputError(
            "C51 needs automatic_optimization and one optimiser, which it steps itself. Use "
            "parameter groups for several rates, and compute_loss for a loss of your own."
        )
    if (dtype := agent._policy.normalizer.scale.dtype) != torch.float32:
        raise InvalidInputError(f"C51 trains in float32, not {dtype}. Call agent.float() first.")
    (optimizer,) = optimizers
    if type(optimizer).__name__ in ("LBFGS", "SparseAdam"):
        raise InvalidInputError(
            f"C51 cannot train with {type(optimizer).__name__}: each update has one dense gradient."
        )
    for owner in (agent, *agent.trainer.callbacks):
        for hook in _BYPASSED_HOOKS:
            method = getattr(owner, hook, None)
            if method and not str(getattr(method, "__module__", "")).startswith(_FRAMEWORK_MODULES):
                warnings.warn(
                    f"{type(owner).__name__}.{hook} does not see C51's updates, of which a Trainer "
                    "step holds many. Use the optimiser's register_step_pre_hook.",
                    stacklevel=2,
                )


def check_hparams(agent: Any) -> None:
    """Refuse an edit of `hparams`: it only records the settings, and training does not read it."""
    for name, value in _differing_from_settings(agent, agent.hparams).items():
        # A subclass's `save_hyperparameters` records its own arguments under the same names.
        if value != agent.hparams_initial.get(name, ...):
            raise InvalidInputError(
                f"hparams.{name} was changed to {value!r}, but the agent uses the "
                f"{getattr(agent.settings, name)!r} that it was made with. Pass {name}= to C51, "
                "or to load_from_checkpoint."
            )


def check_attributes(agent: Any) -> None:
    """Warn if an attribute such as `agent.learning_rate` was assigned: it has no effect."""
    for name, value in _differing_from_settings(agent, vars(agent)).items():
        warnings.warn(
            f"The attribute {name}={value!r} is not a setting: the agent uses the "
            f"{getattr(agent.settings, name)!r} that it was made with. Pass {name}= to C51.",
            stacklevel=2,
        )


def _differing_from_settings(agent: Any, values: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(agent.settings))
    return {
        name: values[name]
        for name in names
        if name in values
        and isinstance(value := values[name], numbers.Real | str | list | tuple | None)
        and (tuple(value) if isinstance(value, list) else value) != getattr(agent.settings, name)
    }


def free_finished_replays(learner: BaseLearner) -> None:
    """Collect garbage if other replay buffers hold much memory.

    A finished agent and its Trainer form a reference cycle, which keeps its buffer alive.
    """
    own = getattr(learner, "replay", None)
    if sum(each.nbytes for each in live_buffers() if each is not own) > _MIN_BYTES_TO_COLLECT:
        gc.collect()


def check_buffer_size(settings: C51Settings, num_envs: int, processes: int) -> None:
    """Require each process's replay to hold two n-step windows of every env."""
    if not settings.counterfactual and math.ceil(settings.buffer_size / processes) < (
        rows := 2 * num_envs * (settings.n_steps + 1)
    ):
        raise InvalidInputError(
            f"buffer_size ({settings.buffer_size:,}) must be at least {rows * processes:,} for "
            f"num_envs={num_envs:,} and n_steps={settings.n_steps:,}. Raise it, or lower those."
        )


def check_memory(learner: BaseLearner, device: torch.device) -> None:
    """Raise if a lower bound on an update's memory exceeds what is available."""
    settings, policy = learner.settings, learner.policy
    leaves = policy.layout.observations.leaves.values()
    activations = policy.network.size.activations + sum(math.prod(leaf.shape) for leaf in leaves)
    needed = _BYTES_PER_WEIGHT * policy.network.size.weights
    needed += _BYTES_PER_ACTIVATION * settings.batch_size * activations
    if needed > (free := available_bytes(device)):
        raise NotEnoughMemoryError(
            f"An update with batch_size={settings.batch_size:,}, hidden_sizes="
            f"{list(settings.hidden_sizes)} and num_atoms={settings.num_atoms:,} needs at least "
            f"{needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is available on {device}. "
            "Lower one of these."
        )
