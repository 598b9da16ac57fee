"""Numba compilation that also works where nothing can be cached.

fox_kernels has the like, but importing that package would import torch.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., object])


class _BestEffortCache(FunctionCache):
    def save_overload(self, *entry: Any) -> None:
        with suppress(OSError):
            super().save_overload(*entry)


def compiled(function: F) -> F:
    """Compile on first use, and keep the machine code on disk if a folder has room for it."""
    machine_code = numba.njit(error_model="numpy")(function)
    # `cache=True` lets a failed write raise from the first call, and Numba has no public way to
    # choose another cache. A test fails if it stops reading `_cache`.
    with suppress(RuntimeError):  # no folder is writable, so compile in every process
        machine_code._cache = _BestEffortCache(function)
    return machine_code
