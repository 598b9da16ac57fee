"""Numba's disk cache, made safe for read-only installations and full disks."""

from __future__ import annotations

import contextlib
from typing import Any

from numba.core.caching import FunctionCache


class _Cache(FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the call that has compiled
            super().save_overload(signature, compiled)


def cached(dispatcher: Any) -> Any:
    """Do to a function under `njit` what `cache=True` would."""
    # `cache=True` lets a failed write raise from the first call, and Numba has no public way to
    # choose another cache. A test fails if it stops reading `_cache`.
    with contextlib.suppress(RuntimeError):  # no folder is writable, so compile in every process
        dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher
