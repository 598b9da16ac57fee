"""Converts the state of envs and explorations to values that a weights-only load accepts."""

from typing import Any

import numpy as np
import torch

_NUMPY = "__numpy__"


def pack(value: Any) -> Any:
    """Return a copy with NumPy values as tagged tensors. Raise TypeError for unsupported types."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {_NUMPY: torch.from_numpy(np.array(value)), "scalar": isinstance(value, np.generic)}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict) and not any(isinstance(pack(key), dict) for key in value):
        return {key: pack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def unpack(value: Any) -> Any:
    """Invert `pack`."""
    if isinstance(value, dict) and _NUMPY in value:
        array = value[_NUMPY].numpy().copy()
        return array[()] if value["scalar"] else array
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    return type(value)(map(unpack, value)) if type(value) in (list, tuple) else value


def is_plain(value: Any) -> bool:
    """Return whether `value` holds only exact built-in types. NumPy's floats do not pass."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str)
