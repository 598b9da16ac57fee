"""Numba compilation that also works where nothing can be cached, or the cache is damaged.

fox_kernels has the like, but importing that package would import torch.
"""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

# Numba notices a change only in a function's own file, and both ledgers use these too.
_SHARED = [
    zlib.crc32((Path(__file__).parent / "_ledger" / n).read_bytes())
    for n in ("holding.py", "terms.py")
]

F = TypeVar("F", bound=Callable[..., object])


class _CheckedFiles(IndexDataCacheFile):
    """A damaged file counts as missing, so its function is compiled and written again."""

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # unpickling damage can raise anything
            return {}

    def save(self, key: Any, data: Any) -> None:
        code = self._dump(data)
        super().save(key, (key, zlib.crc32(code), code))

    def load(self, key: Any) -> Any:
        """Damaged machine code would crash the process, or worse, run."""
        with suppress(Exception):
            saved_key, checksum, code = super().load(key)
            if saved_key == key and checksum == zlib.crc32(code):
                return pickle.loads(code)
        return None


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # The stamp keeps these entries and Numba's plain ones from being taken for each other.
        stamp = "checked", self._impl.locator.get_source_stamp(), _SHARED
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk must not stop the call that has compiled
            super().save_overload(signature, compiled)


def in_place(function: F) -> F:
    """`compiled`, for one that makes no array. Counting references would take half of its time."""
    return compiled(function, _nrt=False)


def compiled(function: F, **options: bool) -> F:
    """Compile on first use, and keep the machine code on disk if a folder has room for it."""
    machine_code = numba.njit(error_model="numpy", nogil=True, **options)(function)
    # `cache=True` lets a failed write raise from the first call, and Numba has no public way to
    # choose another cache. A test fails if it stops reading `_cache` or `_cache_file`.
    with suppress(RuntimeError):  # no folder is writable, so compile in every process
        machine_code._cache = _Cache(function)
    return machine_code
