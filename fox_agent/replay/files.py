"""Write a file atomically, and read a state back without running any code in it."""

from __future__ import annotations

import os
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch


def write(path: str | os.PathLike[str], dump: Callable[[BinaryIO], None]) -> None:
    """Replace `path` by what `dump` writes, once all of that is on the disk."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            dump(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:
        # torch.save hides a failed write behind a RuntimeError about positions in its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(
            cause.errno,
            f"Could not save the replay buffer to {path}: {cause.strerror or cause}. "
            "Any earlier file there is unchanged.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Any:
    """The tensors are mapped from the file, so loading does not hold the buffer in memory twice."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is not a saved replay buffer, or is damaged.") from error
