"""Read a saved buffer without running any code in the file, and say which file is at fault."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fox_agent.errors import DiskFullError, InvalidInputError
from fox_agent.io.archive import is_damaged


def read(path: str | os.PathLike[str]) -> Any:
    """The tensors are mapped from the file, so loading does not hold the buffer in memory twice."""
    with open(path, "rb") as file:
        if is_damaged(file):
            raise ValueError("It does not match its checksums.")
    # Nothing is written either way. But a private mapping counts in full as the process's memory,
    # and torch opens the file of a shared one for writing.
    shared = os.name == "posix" and os.access(path, os.W_OK)
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED) if shared else nullcontext():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


@contextmanager
def naming(path: Any) -> Iterator[None]:
    """Turn whatever goes wrong with the contents of a file into a refusal that names it."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, MemoryError, Warning):
        raise
    except DiskFullError:
        raise
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error
    except Exception as error:  # unpickling damage can raise anything
        raise InvalidInputError(
            f"{path} is not a saved replay buffer, or is damaged. Use an earlier copy."
        ) from error
