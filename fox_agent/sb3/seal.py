"""A checksum over a pickled buffer, since pickle has none and reads most damage as data.

All but the rows goes into one string of bytes, which is unpickled only once it has been checked.
"""

from __future__ import annotations

import inspect
import io
import pickle
import traceback
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.save_util import load_from_pkl

from fox_agent.errors import InvalidInputError


def sealed(contents: dict[str, Any], rows: NDArray[np.uint8], owner: object) -> dict[str, Any]:
    """`contents` may refer to `owner`, the object that is being pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return "owner" if obj is owner else None

    file = io.BytesIO()
    Pickler(file, protocol=5).dump(contents)
    return {"contents": (data := file.getvalue()), "rows": rows, "checksum": _checksum(data, rows)}


def unsealed(state: dict[str, Any], owner: object) -> dict[str, Any]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return owner

    if state["checksum"] != _checksum(state["contents"], state["rows"]):
        raise InvalidInputError(
            "The saved replay is damaged: it does not match its checksum. Use an earlier copy."
        )
    contents: dict[str, Any] = Unpickler(io.BytesIO(state["contents"])).load()
    return contents


def file_being_loaded() -> Any:
    """The path given to `load_replay_buffer`, if that is running. Pickle does not pass it on."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is load_from_pkl.__code__:
            return frame.f_locals.get("path")
    return None


def _checksum(contents: bytes, rows: NDArray[np.uint8]) -> int:
    return zlib.crc32(rows.data, zlib.crc32(contents))
