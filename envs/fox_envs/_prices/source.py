"""From a path or an open file to bytes: decompressed, and within the size limit."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from fox_envs._errors import BarsError, MissingFileError
from fox_envs._prices.limits import check_size
from fox_envs._prices.notes import listed

_STREAMS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
}
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,  # an encrypted zip, or one with an unknown method
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
# Prices pack to a fifth or a tenth of their size.
_UNUSUAL_RATIO = 50
# A zip that holds one of these is a document, not an archive.
_WORKBOOK_PARTS = ("[Content_Types].xml", "content.xml")
_SUFFIXES = (
    (".csv", ".tsv", ".parquet"),
    (".json", ".jsonl", ".ndjson", ".feather", ".arrow", ".xlsx", ".xls"),
)


def read_bytes(source: Any, max_bytes: int) -> bytes:
    """The content, unpacked. Its kind is told from its first bytes, not from its name."""
    if hasattr(source, "read"):
        data = _read(source, max_bytes)
    else:
        if re.match(r"\w\w+://", os.fspath(source)):
            raise BarsError("this is a URL: download the file, and give its path")
        path = Path(source).expanduser()
        if path.is_dir():
            raise BarsError("this is a folder: give the path of one price file")
        if not path.exists():
            raise MissingFileError(f"there is no price file at {str(path)!r}")
        check_size(path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            data = file.read() if path.is_file() else _read(file, max_bytes)  # a pipe has no size
    try:
        for magic, opener in _STREAMS.items():
            if data.startswith(magic):
                data = _unpack(opener, data, max_bytes)
        return _unarchive(data, max_bytes)
    except _DAMAGE as error:
        raise BarsError(f"the compressed file is damaged or incomplete ({error})") from error


def _unarchive(data: bytes, max_bytes: int) -> bytes:
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            if set(_WORKBOOK_PARTS) & set(names):
                return data
            member = archive.getinfo(_only_member(names))
            check_size(member.file_size, max_bytes)
            return _read(archive.open(member), max_bytes)
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            name = _only_member([member.name for member in tar if member.isfile()])
            check_size(tar.getmember(name).size, max_bytes)
            return _read(tar.extractfile(name), max_bytes)
    return data


def _only_member(names: list[str]) -> str:
    files = [name for name in names if not re.search(r"/$|(^|/)(\.[^/]|__MACOSX)", name)]
    kinds = ([name for name in files if name.lower().endswith(ends)] for ends in _SUFFIXES)
    tables = next(filter(None, kinds), [])
    if len(tables or files) != 1:
        held = listed(files) or "nothing"
        raise BarsError(
            f"the archive must hold one price file, and holds {held}: unpack it, and give one"
        )
    return (tables or files)[0]


def _unpack(opener: Callable[[io.BytesIO], Any], packed: bytes, max_bytes: int) -> bytes:
    """A stream does not state its size, so one that swells is measured before it is kept."""
    kept, size = [], 0
    blocks = _blocks(opener(io.BytesIO(packed)), max_bytes)
    for block in blocks:
        kept.append(block)
        if (size := size + len(block)) > _UNUSUAL_RATIO * len(packed):
            kept.clear()
            deque(blocks, maxlen=0)
            return _read(opener(io.BytesIO(packed)), max_bytes)
    return b"".join(kept)


def _read(file: Any, max_bytes: int) -> bytes:
    return b"".join(_blocks(file, max_bytes))


def _blocks(file: Any, max_bytes: int) -> Iterator[bytes]:
    size = 0
    while part := file.read(min(max_bytes + 1, 1 << 24)):
        block = part.encode() if isinstance(part, str) else part
        check_size(size := size + len(block), max_bytes)
        yield block
