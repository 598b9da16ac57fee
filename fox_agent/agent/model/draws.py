"""Initial weights from a generator of the agent's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Those of `nn.init` always name their generator, and are known by that.
_DRAWING = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like),
    *(torch.normal, torch.bernoulli, torch.multinomial),
    *(Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.random_),
}


class OwnDraws(TorchFunctionMode):
    """Within it, this thread's draws on the CPU come from `seed`.

    Seeding torch's generator would not do: every thread draws from it, and a Trainer rewinds it.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _DRAWING or "generator" in kwargs) and kwargs.get("generator") is None:
            places = [each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            place = kwargs.get("device") or (places or [torch.get_default_device()])[0]
            if torch.device(place).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
