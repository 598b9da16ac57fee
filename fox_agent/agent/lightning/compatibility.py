"""The Trainer's features that the agent cannot serve, refused at the start."""

from typing import Any

from fox_agent.agent.lightning.pacing import Ticks
from fox_agent.errors import InvalidInputError

_AVERAGING = "its atoms and units move, so weights of different epochs do not average. Remove it."
_UNSERVED_CALLBACKS = {
    "GradientAccumulationScheduler": "a Trainer step holds many updates. Raise batch_size instead.",
    "StochasticWeightAveraging": _AVERAGING,
    "WeightAveraging": _AVERAGING,
}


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
    if "DeepSpeedStrategy" in strategies or not strategies & {
        "SingleDeviceStrategy",
        "DDPStrategy",
    }:
        raise InvalidInputError(
            f"C51 needs its whole network in each process, so it cannot train under "
            f"{type(trainer.strategy).__name__}. Use strategy='ddp', or one device."
        )


def check_training(trainer: Any) -> None:
    """The checks that must wait until the Trainer has its loader and all its callbacks."""
    if not isinstance(trainer.train_dataloader, Ticks):
        raise InvalidInputError(
            "C51 makes its own data from the env: call fit with no data loader."
        )
    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in _UNSERVED_CALLBACKS:
                raise InvalidInputError(
                    f"C51 cannot train under {type(callback).__name__}: "
                    f"{_UNSERVED_CALLBACKS[kind.__name__]}"
                )
