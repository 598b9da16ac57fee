"""Detect damage in binary files, which `torch.load` and pickle mostly read as data.

A `torch.save` archive has checksums that `torch.load` never reads. A pickle has none, so an object
adds its own, and defers unpickling its contents until that has been checked.
"""

import io
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, Any

__all__: list[str] = []

_MAGIC = b"PK\x03\x04"
_FOLDER = 0x10  # torch reads nothing from an entry with this attribute, and leaves memory as it was
_CHUNK = 1 << 20


def is_damaged(file: IO[bytes]) -> bool:
    """Return whether a zip archive differs from what was written. The file's position is kept.

    A file that does not begin as an archive is left for `torch.load` to judge.
    """
    start = file.tell()
    try:
        if file.read(len(_MAGIC)) != _MAGIC:
            return False
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            if not entries or any(map(_has_bad_metadata, entries)):
                return True
            if any(entry.CRC for entry in entries):  # torch can be told to write none
                for entry in entries:
                    with archive.open(entry) as member:
                        while member.read(_CHUNK):  # the last read compares the CRC
                            pass
        return False
    except Exception:  # a damaged header can make zipfile raise nearly anything
        return True
    finally:
        file.seek(start)


def _has_bad_metadata(entry: zipfile.ZipInfo) -> bool:
    """Detect faults in the zip directory that zipfile overlooks and torch acts on."""
    stored = entry.compress_type == zipfile.ZIP_STORED
    as_folder = bool(entry.external_attr & _FOLDER)
    return (stored and entry.file_size != entry.compress_size) or (as_folder and entry.CRC != 0)


def crc32(parts: Iterable[bytes | memoryview]) -> int:
    """Return the CRC-32 of several buffers in turn, without copying them."""
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return total


def dumps_within(contents: Any, owner: object) -> bytes:
    """Pickle part of `owner`'s state to bytes, which can be checked before they are unpickled.

    `contents` may refer to `owner`, as a bound method does.
    """

    class OwnerPickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return "owner" if obj is owner else None

    file = io.BytesIO()
    OwnerPickler(file, protocol=5).dump(contents)
    return file.getvalue()


def loads_within(data: bytes, owner: object) -> Any:
    """Invert `dumps_within`, with references to the old owner leading to this one."""

    class OwnerUnpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return owner

    return OwnerUnpickler(io.BytesIO(data)).load()
