"""From a path or an open file to bytes: decompressed, within the size limit, and in UTF-8."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fox_envs._errors import BarsError, MissingFileError, Option
from fox_envs._prices.encoding import guess_encoding
from fox_envs._prices.notes import Notes, listed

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
_WORKBOOK = "this is a spreadsheet workbook: save the sheet as CSV, or pass pandas.read_excel(path)"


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
        _check_size(path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            data = _read(file, max_bytes)
    try:
        for magic, opener in _STREAMS.items():
            if data.startswith(magic):
                data = _read(opener(io.BytesIO(data)), max_bytes)
        return _unarchive(data, max_bytes)
    except _DAMAGE as error:
        raise BarsError(f"the compressed file is damaged or incomplete ({error})") from error


def read_parquet(data: bytes, max_bytes: int) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        stored = sum(group.total_byte_size for group in groups)
        _check_size(max(stored, 8 * file.metadata.num_rows * file.metadata.num_columns), max_bytes)
        return file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise BarsError(f"the Parquet file is damaged or incomplete ({error})") from error


def to_utf8(data: bytes, encoding: str | None, notes: Notes) -> bytes:
    """The text in UTF-8, with no byte-order mark and with plain line feeds."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise BarsError(_WORKBOOK)
    if encoding is not None or not data.isascii() or b"\0" in data[:1000]:
        if encoding is None:
            encoding = guess_encoding(data)
            if encoding != "utf-8":
                notes.say(f"read the text as {encoding}")
        try:
            data = data.decode(encoding).replace("\ufeff", "").encode()
        except (UnicodeError, LookupError) as error:
            raise BarsError(
                f"the text is not {encoding} ({error}): set ", Option("encoding")
            ) from error
    data = data.rstrip(b"\0\x1a")
    if b"\0" in data[:1000]:
        raise BarsError(
            "this is not a text file: give CSV, TSV or Parquet, or set ", Option("encoding")
        )
    if re.match(rb"\s*(<!doctype|<html|<\?xml|<table)", data[:1000], re.IGNORECASE):
        raise BarsError("this is a web page or XML, not a price table: did the download fail?")
    if re.match(rb"\s*(\{|\[\s*[\[{])", data[:1000]):
        raise BarsError("this is JSON, not a price table: pass pandas.read_json(path) instead")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _unarchive(data: bytes, max_bytes: int) -> bytes:
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            if {"[Content_Types].xml", "content.xml"} & set(names):
                raise BarsError(_WORKBOOK)
            return _read(archive.open(_only_member(names)), max_bytes)
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            name = _only_member([member.name for member in tar if member.isfile()])
            return _read(tar.extractfile(name), max_bytes)
    return data


def _only_member(names: list[str]) -> str:
    files = [name for name in names if not re.search(r"/$|(^|/)(\.[^/]|__MACOSX)", name)]
    tables = [name for name in files if name.lower().endswith((".csv", ".tsv", ".parquet"))]
    if len(tables or files) != 1:
        held = listed(files) or "nothing"
        raise BarsError(f"the archive must hold one price file, and holds {held}: unpack it")
    return (tables or files)[0]


def _read(file: Any, max_bytes: int) -> bytes:
    parts, size = [], 0
    while part := file.read(min(max_bytes + 1, 1 << 24)):
        parts.append(part.encode() if isinstance(part, str) else part)
        size += len(parts[-1])
        _check_size(size, max_bytes)
    return b"".join(parts)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BarsError(
            f"the data is larger than the size limit of {max_bytes:,} bytes: "
            "split the file, or raise ",
            Option("max_bytes"),
            " if there is memory for five times its size",
        )
