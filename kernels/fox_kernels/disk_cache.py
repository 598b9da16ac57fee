"""Numba's disk cache, made safe for read-only installations, full disks and damaged files."""

from __future__ import annotations

import contextlib
import pickle
import zlib
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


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
        """Return the cached code, or None if its checksum fails: running it could crash."""
        with contextlib.suppress(Exception):
            saved_key, checksum, code = super().load(key)
            if saved_key == key and checksum == zlib.crc32(code):
                return pickle.loads(code)
        return None


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # The stamp keeps these entries and Numba's plain ones from being taken for each other.
        stamp = "checked", self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the call that has compiled
            super().save_overload(signature, compiled)


def cached(dispatcher: Any) -> Any:
    """Enable disk caching for an `njit` function, in place of `cache=True`."""
    # `cache=True` lets a failed write raise from the first call, and Numba has no public way to
    # choose another cache. A test fails if Numba stops reading `_cache` or `_cache_file`.
    with contextlib.suppress(RuntimeError):  # no folder is writable, so compile in every process
        dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher
