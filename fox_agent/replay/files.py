"""Read a saved buffer without running any code in the file."""

from __future__ import annotations

import os
import pickle
from typing import Any

import torch

from fox_agent.errors import InvalidInputError


def read(path: str | os.PathLike[str]) -> Any:
    """The tensors are mapped from the file, so loading does not hold the buffer in memory twice."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise InvalidInputError(f"{path} is not a saved replay buffer, or is damaged.") from error
