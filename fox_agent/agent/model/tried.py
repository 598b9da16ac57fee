"""Which actions the agent has data for. The value of any other is only its initialisation."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.spaces.masks import Mask, real_actions


class TriedActions(nn.Module):
    """Narrows an action mask to the actions that logs or an env have tried, in any state.

    Attributes:
        mask: (branches, actions) true where tried.
        is_complete: Whether every action is.
        is_partial: Whether some are and some are not, so that `narrow` has work to do.
    """

    mask: Tensor
    real: Tensor  # false for the actions that a shorter branch lacks

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("real", torch.from_numpy(real_actions(sizes)), persistent=False)
        self.register_buffer("mask", torch.zeros_like(self.real))
        self.is_complete = self.is_partial = False

    def add(self, actions: NDArray[Any]) -> None:
        """Take in (rows, branches) actions, counted from 0."""
        taken = np.zeros(self.mask.shape, np.bool_)
        taken[np.arange(len(taken)), actions.astype(np.int64)] = True
        self.merge(taken)

    def merge(self, mask: Mask | Tensor) -> None:
        self.mask.logical_or_(torch.as_tensor(mask, device=self.mask.device))
        self._summarise()

    def narrow(self, legal: Any, rows: int) -> Any:
        """The (rows, branches, actions) that are legal and tried. None stands for all.

        A branch with no such action keeps its legal ones, since one of them must be taken.
        """
        if not self.is_partial:
            return legal
        legal = self.real if legal is None else torch.as_tensor(legal, device=self.real.device)
        both = legal & self.mask
        return (both | (legal & ~both.any(-1, keepdim=True))).expand(rows, -1, -1).contiguous()

    def narrow_array(self, legal: Mask | None, rows: int) -> Mask | None:
        """`narrow`, on the host."""
        return self.narrow(legal, rows).cpu().numpy() if self.is_partial else legal

    def _summarise(self) -> None:
        """Kept on the host, so that an update never waits for a GPU to tell."""
        self.is_complete = torch.equal(self.mask, self.real)
        self.is_partial = not self.is_complete and bool(self.mask.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._summarise()
