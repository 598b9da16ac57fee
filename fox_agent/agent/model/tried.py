"""Keeps an agent from choosing, or bootstrapping from, an action for which it has no data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.spaces.masks import Mask, valid_actions


class TriedActions(nn.Module):
    """Tracks which actions have been taken, in any state, in logs or by an env.

    Attributes:
        mask: (branches, actions), true where tried.
        is_complete: Whether every action has been tried.
        is_partial: Whether some have and some have not. Only then does `restrict` change a mask.
    """

    mask: Tensor
    valid: Tensor  # false for the actions that a shorter branch lacks

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("valid", torch.from_numpy(valid_actions(sizes)), persistent=False)
        self.register_buffer("mask", torch.zeros_like(self.valid))
        self.is_complete = self.is_partial = False

    def add(self, actions: NDArray[Any]) -> None:
        """Mark (rows, branches) actions, counted from 0, as tried."""
        taken = np.zeros(self.mask.shape, np.bool_)
        taken[np.arange(len(taken)), actions.astype(np.int64)] = True
        self.merge(taken)

    def merge(self, mask: Mask | Tensor) -> None:
        self.mask.logical_or_(torch.as_tensor(mask, device=self.mask.device))
        self._cache_flags()

    def restrict(self, legal: Any, rows: int) -> Any:
        """Return the (rows, branches, actions) mask of legal, tried actions. None allows all.

        A branch with no such action keeps its legal ones, since one of them must be taken.
        """
        if not self.is_partial:
            return legal
        legal = self.valid if legal is None else torch.as_tensor(legal, device=self.valid.device)
        both = legal & self.mask
        return (both | (legal & ~both.any(-1, keepdim=True))).expand(rows, -1, -1).contiguous()

    def restrict_array(self, legal: Mask | None, rows: int) -> Mask | None:
        """Like `restrict`, for NumPy arrays."""
        return self.restrict(legal, rows).cpu().numpy() if self.is_partial else legal

    def _cache_flags(self) -> None:
        """Keep the flags on the host, so that reading them never synchronises with a GPU."""
        self.is_complete = torch.equal(self.mask, self.valid)
        self.is_partial = not self.is_complete and bool(self.mask.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._cache_flags()
