"""A checksum over a pickled buffer, since pickle has none and reads most damage as data.

All but the rows and frames is one string of bytes, which is unpickled only once it is checked.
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

Bytes = NDArray[np.uint8]


def sealed(
    contents: dict[str, Any], rows: Bytes, blocks: list[Bytes], owner: object
) -> dict[str, Any]:
    """`contents` may refer to `owner`, the object that is being pickled."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return "owner" if obj is owner else None

    file = io.BytesIO()
    Pickler(file, protocol=5).dump(contents)
    state = {"contents": file.getvalue(), "rows": rows, "blocks": blocks}
    return state | {"checksum": _checksum(state)}


def unsealed(state: dict[str, Any], owner: object) -> dict[str, Any]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return owner

    if state["checksum"] != _checksum(state):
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


def _checksum(state: dict[str, Any]) -> int:
    total = zlib.crc32(state["contents"])
    for array in (state["rows"], *state.get("blocks", ())):
        total = zlib.crc32(array.data, total)
    return total
