"""The callback that moves training from easy samples to hard ones."""

from typing import Any

from torch import nn

from fox_callbacks.base import SubmoduleCallback
from fox_callbacks.weighter import LossWeighter


class Curriculum(SubmoduleCallback[LossWeighter]):
    """Sets each `LossWeighter`'s fraction: `start` at first, then rising to `end`.

    0 trains on each batch's easy half alone, 1 on its hard half alone, and 0.5 on both alike.
    Any fraction but 0.5 biases what is learned (an easy batch hides rare, large outcomes), so
    the default ends there.

    Args:
        warmup_epochs: Epochs spent at `start`.
        ramp_epochs: Epochs over which the fraction then moves to `end`.
        start: The fraction during the warm-up.
        end: The fraction after the ramp.
    """

    _module_type = LossWeighter
    _how_to_add = (
        "`self.weighter = LossWeighter()`, and train on `(self.weighter(losses) * losses).mean()`"
    )

    def __init__(
        self, warmup_epochs: int = 2, *, ramp_epochs: int = 3, start: float = 0.25, end: float = 0.5
    ) -> None:
        for name, epochs in (("warmup_epochs", warmup_epochs), ("ramp_epochs", ramp_epochs)):
            if epochs < 0:
                raise ValueError(f"{name} must be at least 0, not {epochs}.")
        for name, fraction in (("start", start), ("end", end)):
            if not 0 <= fraction <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {fraction}.")
        self.warmup_epochs = warmup_epochs
        self.ramp_epochs = ramp_epochs
        self.start = start
        self.end = end

    def fraction(self, epoch: int) -> float:
        """The fraction in force during `epoch`, counted from 0."""
        if epoch < self.warmup_epochs:
            return self.start
        done = min(1.0, (epoch - self.warmup_epochs + 1) / max(self.ramp_epochs, 1))
        return self.start + done * (self.end - self.start)

    def on_train_epoch_start(self, trainer: Any, pl_module: nn.Module) -> None:
        for weighter in self._submodules(pl_module).values():
            weighter.fraction.fill_(self.fraction(weighter.earlier_epochs + trainer.current_epoch))

    def on_train_batch_start(
        self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int
    ) -> None:
        # Lightning skips the hook above after resuming from an epoch's last step.
        if batch_idx == 0:
            self.on_train_epoch_start(trainer, pl_module)
