"""Base classes of the callbacks, which work under `pytorch_lightning` and `lightning.pytorch`."""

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


Submodule = TypeVar("Submodule", bound=nn.Module)


class SubmoduleCallback(Callback, Generic[Submodule]):
    """A callback that updates every submodule of one type in the LightningModule."""

    _module_type: type[Submodule]
    _how_to_add: str

    def _submodules(self, pl_module: nn.Module) -> dict[str, Submodule]:
        named = pl_module.named_modules()
        return {name: module for name, module in named if isinstance(module, self._module_type)}

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if not self._submodules(pl_module):
            raise ValueError(
                f"{type(self).__name__} found no fox_callbacks.{self._module_type.__name__} in "
                f"{type(pl_module).__name__}. Add one: {self._how_to_add}. "
                "Or leave this callback out."
            )


class RefitCallback(SubmoduleCallback[Submodule]):
    """Fits each submodule as soon as it has observed values, and again at each epoch's start."""

    _waiting = True  # False once all are fitted, which saves a device sync on every batch

    def fit(self, module: Submodule) -> None:
        raise NotImplementedError

    def _is_ready(self, module: Submodule) -> bool:
        raise NotImplementedError

    def _is_due(self, module: Submodule) -> bool:
        """Whether to fit now, in the middle of an epoch."""
        return not self._is_ready(module)

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        self._waiting = True
        for name, module in self._submodules(pl_module).items():
            if any(b.is_floating_point() and b.element_size() < 4 for b in module.buffers()):
                raise ValueError(
                    f"{name} is in half precision, which is too coarse for its statistics. "
                    "Train with precision 'bf16-mixed' or '16-mixed'."
                )

    def on_train_batch_start(
        self, trainer: Any, pl_module: nn.Module, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx > 0 and not self._waiting:
            return
        modules = self._submodules(pl_module).values()
        for module in modules:
            if batch_idx == 0 or self._is_due(module):
                self.fit(module)
        self._waiting = not all(self._is_ready(module) for module in modules)
