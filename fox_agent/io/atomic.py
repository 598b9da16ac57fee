"""Atomic writes: a reader finds the old file or the new one, never half of one."""

import glob
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

__all__: list[str] = []


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once all of it is on the disk.

    Of several writers at once, the last to finish wins.
    """
    target = Path(path).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        with _locked_temporary(target) as (partial, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            partial.replace(target)
    except (OSError, RuntimeError) as error:
        # torch.save hides a failed write behind a RuntimeError about positions in its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        reason = f"{cause.strerror or cause}. Any earlier file there is unchanged"
        raise OSError(cause.errno, reason, os.fspath(path)) from error


@contextmanager
def _locked_temporary(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield a new file beside `target`, locked so that no other writer takes it for abandoned."""
    while True:
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                with suppress(OSError):  # where nothing can be locked, nothing is removed either
                    _lock(file, wait=True)
                if partial.exists():  # or else another writer removed it before the lock
                    yield partial, file
                    return
        finally:
            partial.unlink(missing_ok=True)


def _remove_abandoned(target: Path) -> None:
    """Delete the temporary files of killed writers, whose locks died with their processes."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        with suppress(OSError):
            if sys.platform == "win32":  # which cannot delete an open file
                partial.unlink()
            else:
                with partial.open("r+b") as file:
                    _lock(file, wait=False)
                    partial.unlink()


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
