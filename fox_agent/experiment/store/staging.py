"""Replace a folder's run with another, atomically for readers and across crashes.

The folder itself stays, since it may be a link, a mount point or the working directory, and may
hold the user's files. So the new run is built in a staging folder inside it, and then:

1. The staging folder is renamed to `.fox-new`. This is the commit: readers go there from now on.
2. The old run's files are deleted, and the new run's are hard-linked into their place.
3. `.fox-new` is renamed and deleted, and readers are back in the folder itself.

Whoever next takes the lock finishes a swap that was killed. Readers take no lock and write
nothing: they read again if a swap came in between, as with a seqlock.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from fox_agent.errors import InvalidInputError
from fox_agent.experiment.store.layout import CONFIG, METRICS, RESULTS, TRIALS, run_entries
from fox_agent.io.atomic import replacing
from fox_agent.io.checksums import MANIFEST

T = TypeVar("T")

# An evaluation has its own staging folder, so that an interrupted run stays resumable.
NEXT_RUN, NEXT_RESULTS = ".fox-next", ".fox-results"
_COMMITTED, _DISCARDED = ".fox-new", ".fox-old"
# Each marks other files as complete, so it is deleted first and linked last.
_MARKERS = (CONFIG, METRICS)
_RETRY_SECONDS = 10 if sys.platform == "win32" else 0


def current(home: Path) -> Path:
    """Where the files of the run in ``home`` are."""
    return home / _COMMITTED if (home / _COMMITTED).is_dir() else home


def home_of(path: Path) -> Path:
    """The run folder that ``path`` is, or is staged in."""
    return path.parent if path.name in (NEXT_RUN, NEXT_RESULTS, _COMMITTED) else path


def consistently(home: Path, read: Callable[[], T]) -> T:
    """Call ``read`` until it has run with no swap in between."""
    while True:
        before = _version(home)
        try:
            result = read()
        except Exception:
            if _version(home) == before:
                raise
        else:
            if _version(home) == before:
                return result


def _version(home: Path) -> list[tuple[int, int] | None]:
    """A token that changes with every swap, since each brings a new checksums.json.

    The folder's own file is read before and after the committed one, to catch a swap in between.
    """

    def fingerprint(path: Path) -> tuple[int, int] | None:
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    return [fingerprint(folder / MANIFEST) for folder in (home, home / _COMMITTED, home)]


@contextmanager
def locked(home: Path, briefly: bool = False) -> Iterator[None]:
    """Keep other writers out of ``home``. The lock is released if the process dies.

    If it is held ``briefly``, other writers wait for it. Otherwise they are refused.
    """
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        queue = stack.enter_context(ExitStack())
        queue.enter_context(FileLock(home / ".queue.lock"))
        try:
            stack.enter_context(FileLock(home / ".lock", timeout=0))
        except Timeout:
            raise InvalidInputError(
                f"another fox-agent is training in {home}: wait for it to end, or stop it"
            ) from None
        if not briefly:
            queue.close()
        _finish_swap(home)
        _discard(home / NEXT_RESULTS)
        yield


def empty(stage: Path) -> Path:
    """Create ``stage`` as an empty folder, discarding any old one."""
    _discard(stage)
    stage.mkdir()
    return stage


def link(source: Path, target: Path, names: Iterable[str]) -> None:
    """Hard-link these entries of ``source`` into ``target``. No run file is changed in place."""
    for name in sorted(names, key=_MARKERS.__contains__):
        if (source / name).is_dir():
            (target / name).mkdir(exist_ok=True)
        elif not _is_same(source / name, target / name):
            try:
                os.link((source / name).resolve(), target / name)
            except OSError:  # Not every file system has hard links.
                with (source / name).open("rb") as original, replacing(target / name) as copy:
                    shutil.copyfileobj(original, copy)


def swap_in(stage: Path) -> None:
    """Commit ``stage``, replacing its parent's run, or only the results if it holds no run."""
    _with_retries(lambda: stage.rename(stage.with_name(_COMMITTED)))
    _finish_swap(stage.parent)


def _finish_swap(home: Path) -> None:
    if (new := current(home)) != home:
        _with_retries(lambda: _install(new, home))
    _discard(home / _COMMITTED)


def _install(new: Path, home: Path) -> None:
    """Delete the old files from ``home``, and link the new ones in. It is idempotent."""
    old = [*run_entries(home)] if (new / CONFIG).exists() else [*RESULTS, MANIFEST]
    folders = []
    for name in sorted(old, key=lambda name: name not in _MARKERS):
        path = home / name
        if path.is_dir() and not path.is_symlink() and name != TRIALS:
            folders.append(path)
        elif not _is_same(path, new / name):
            _remove(path)
    for folder in reversed(folders):
        with suppress(OSError):  # It holds files of the user's, or of both runs.
            folder.rmdir()
    link(new, home, run_entries(new))


def _discard(stage: Path) -> None:
    """Delete ``stage``. It is renamed first, so that a crash leaves no partial one."""
    discarded = stage.with_name(_DISCARDED)
    _with_retries(lambda: _remove(discarded))
    if os.path.lexists(stage):
        _with_retries(lambda: stage.rename(discarded))
        _with_retries(lambda: _remove(discarded))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _with_retries(change: Callable[[], object]) -> None:
    """Retry ``change`` on Windows, which cannot rename or delete a file that a reader has open."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.05)
    change()
