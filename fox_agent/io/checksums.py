"""Checksums of a run's files, kept in a checksums.json beside them.

A file is taken off the list before it is rewritten and put back afterwards, so that a crash leaves
it unchecked, and never wrongly refused. The first release's folders have no list.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fox_agent.errors import DamagedFileError, Refusal
from fox_agent.io.files import read_json, to_json, write_json

LIST = "checksums.json"


def verified(path: Path) -> Path:
    """``path``, unless it differs from what was written there."""
    expected = _read_list(path.parent)["files"].get(path.name)
    if expected is not None and path.exists() and _of_file(path) != expected:
        raise DamagedFileError(path)
    return path


@contextmanager
def rewriting(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """List those of ``names`` that exist once the block has ended without an error."""
    names = list(names)
    forget(folder, names)
    yield
    written = {name: _of_file(folder / name) for name in names if (folder / name).exists()}
    _update(folder, files=_read_list(folder)["files"] | written)


def forget(folder: Path, names: Iterable[str]) -> None:
    files, gone = _read_list(folder)["files"], set(names)
    _update(folder, files={name: files[name] for name in files if name not in gone})


def recorded_settings(folder: Path) -> dict[str, Any]:
    """The settings that the run was made with. config.yaml has no checksum: it may be edited."""
    return _read_list(folder)["settings"]


def recorded_id(folder: Path) -> str | None:
    return _read_list(folder).get("id")


def record_run(folder: Path, id: str | None, settings: dict[str, Any]) -> None:
    _update(folder, id=id, settings=settings)


def write_signed(path: Path, document: dict[str, Any]) -> None:
    """Write JSON that holds its own checksum."""
    write_json(path, document | {"sha256": digest(document)})


def read_signed(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if document.pop("sha256", None) != digest(document):
        raise DamagedFileError(path)
    return document


def digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(to_json(document).encode()).hexdigest()


def as_stored(value: Any) -> Any:
    """``value`` as it comes back from a JSON file."""
    return json.loads(json.dumps(value))


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's content. If the block misses a key or a type in it, it is named as damaged."""
    document = read_json(path)
    verified(path)
    try:
        yield document
    except Refusal:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(path) from error


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_list(folder: Path) -> dict[str, Any]:
    return read_signed(folder / LIST) if (folder / LIST).exists() else {"files": {}, "settings": {}}


def _update(folder: Path, **parts: Any) -> None:
    if (before := _read_list(folder)) != before | parts:
        write_signed(folder / LIST, before | parts)
