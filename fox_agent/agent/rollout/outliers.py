"""Tells an outlying reward from a rare one: a rare one comes again."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TIMES = 3  # a size that has been reached this often is real
_TRUSTED, _ABSURD = 10.0, 1e4  # multiples of that size


class RewardLimit:
    """The largest reward that may set a scale or an end of the atoms. Replay keeps the real one."""

    def __init__(self) -> None:
        self._largest = [0.0] * _TIMES  # sizes, rising
        self._warned = False

    def for_sums(self, steps: int) -> float:
        """The limit on a sum of that many rewards."""
        return min((_TRUSTED + steps - 1) * self._largest[0] or math.inf, 1e35)

    def observe(self, rewards: NDArray[np.float64]) -> None:
        sizes = np.abs(rewards)
        self._largest = np.sort(np.append(sizes, self._largest))[-_TIMES:].tolist()
        usual = self._largest[0]
        if not self._warned and sizes.max() > _ABSURD * usual > 0:
            self._warned = True
            warnings.warn(
                f"A reward of {rewards[sizes.argmax()]:g} is an outlier: the others reach about "
                f"{usual:g}. Unless it comes {_TIMES} times, it sets neither the scale nor the "
                "atoms' range. Check the env, or the data that it reads.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self._largest, "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest, self._warned = state["largest"], state["warned"]
