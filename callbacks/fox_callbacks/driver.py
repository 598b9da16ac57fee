"""What the callbacks share: they serve both Lightning packages, and find their part."""

import importlib.util
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pytorch_lightning
from torch import nn

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """The two packages are separate class trees, and each Trainer asks for its own."""


Part = TypeVar("Part", bound=nn.Module)


class Driver(Callback, Generic[Part]):
    """A callback that drives every submodule of one type."""

    _part_type: type[Part]
    _how_to_add: str

    def _parts(self, pl_module: nn.Module) -> dict[str, Part]:
        modules = pl_module.named_modules()
        return {name: part for name, part in modules if isinstance(part, self._part_type)}

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if not self._parts(pl_module):
            raise ValueError(
                f"{type(self).__name__} found no fox_callbacks.{self._part_type.__name__} in "
                f"{type(pl_module).__name__}. Add one: {self._how_to_add}. "
                "Or leave this callback out."
            )


class Fitter(Driver[Part]):
    """A driver that fits each part as soon as it has values, and again as each epoch begins."""

    _waiting = True  # spares a GPU the read of every part's flag before every batch

    def fit(self, part: Part) -> None:
        raise NotImplementedError

    def _is_ready(self, part: Part) -> bool:
        raise NotImplementedError

    def _is_due(self, part: Part) -> bool:
        """Whether to fit now, in the middle of an epoch."""
        return not self._is_ready(part)

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        self._waiting = True
        for name, part in self._parts(pl_module).items():
            if any(b.is_floating_point() and b.element_size() < 4 for b in part.buffers()):
                raise ValueError(
                    f"{name} is in half precision, which is too coarse for its statistics. "
                    "Train with precision 'bf16-mixed' or '16-mixed'."
                )

    def on_train_batch_start(
        self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx > 0 and not self._waiting:
            return
        parts = self._parts(pl_module).values()
        for part in parts:
            if batch_idx == 0 or self._is_due(part):
                self.fit(part)
        self._waiting = not all(self._is_ready(part) for part in parts)
