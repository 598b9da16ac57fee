"""SHA-256 checksums of a run's files, in a manifest named checksums.json in their folder.

A file's entry is removed before the file is rewritten and added again afterwards, so a crash leaves
it unchecked, and never wrongly refused. In an older folder with no manifest, nothing is checked.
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

MANIFEST = "checksums.json"


def verified(path: Path) -> Path:
    """Return `path`, or raise DamagedFileError if the file does not match its checksum."""
    expected = _read_manifest(path.parent)["files"].get(path.name)
    if expected is not None and path.exists() and _file_digest(path) != expected:
        raise DamagedFileError(path)
    return path


@contextmanager
def rewriting(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Drop these files' checksums, and record new ones if the block ends without an error."""
    names = list(names)
    forget(folder, names)
    yield
    written = {name: _file_digest(folder / name) for name in names if (folder / name).exists()}
    _update_manifest(folder, files=_read_manifest(folder)["files"] | written)


def forget(folder: Path, names: Iterable[str]) -> None:
    """Remove these files' entries from the manifest."""
    files, gone = _read_manifest(folder)["files"], set(names)
    _update_manifest(folder, files={name: files[name] for name in files if name not in gone})


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Return the run's original settings. config.yaml may be edited, so it has no checksum."""
    return _read_manifest(folder)["settings"]


def recorded_id(folder: Path) -> str | None:
    return _read_manifest(folder).get("id")


def record_run(folder: Path, id: str | None, settings: dict[str, Any]) -> None:
    """Store the run's id and settings in the manifest."""
    _update_manifest(folder, id=id, settings=settings)


def write_with_checksum(path: Path, document: dict[str, Any]) -> None:
    """Write JSON that holds its own checksum, which detects damage but not tampering."""
    write_json(path, document | {"sha256": digest(document)})


def read_with_checksum(path: Path) -> dict[str, Any]:
    """Invert `write_with_checksum`, or raise DamagedFileError."""
    document = read_json(path)
    if document.pop("sha256", None) != digest(document):
        raise DamagedFileError(path)
    return document


def digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(to_json(document).encode()).hexdigest()


def as_stored(value: Any) -> Any:
    """Return `value` after a round trip through JSON, to compare it with a stored one."""
    return json.loads(json.dumps(value))


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a verified JSON file. A missing key or wrong type in the block counts as damage."""
    document = read_json(path)
    verified(path)
    try:
        yield document
    except Refusal:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(path) from error


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    return read_with_checksum(path) if path.exists() else {"files": {}, "settings": {}}


def _update_manifest(folder: Path, **parts: Any) -> None:
    if (before := _read_manifest(folder)) != before | parts:
        write_with_checksum(folder / MANIFEST, before | parts)
