"""Check a file of `torch.save` against its checksums, which `torch.load` never reads."""

import zipfile
from typing import IO

__all__: list[str] = []

_MAGIC = b"PK\x03\x04"
_FOLDER = 0x10  # torch reads nothing from an entry with this attribute, and leaves memory as it was
_CHUNK = 1 << 20


def is_damaged(file: IO[bytes]) -> bool:
    """Whether a zip archive differs from what was written. The file's position is kept.

    A file that does not begin as an archive is left for `torch.load` to judge.
    """
    start = file.tell()
    try:
        if file.read(len(_MAGIC)) != _MAGIC:
            return False
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            if not entries or any(map(_misdescribed, entries)):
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


def _misdescribed(entry: zipfile.ZipInfo) -> bool:
    """Faults in the directory that zipfile overlooks and torch acts on."""
    stored = entry.compress_type == zipfile.ZIP_STORED
    as_folder = bool(entry.external_attr & _FOLDER)
    return (stored and entry.file_size != entry.compress_size) or (as_folder and entry.CRC != 0)
