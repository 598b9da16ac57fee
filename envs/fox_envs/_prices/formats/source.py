"""Reading a source into a `Table`: decompress, detect the format by content, and decode text."""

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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fox_envs._errors import BarsError, Option, PriceFileNotFoundError
from fox_envs._prices.formats.columnar import is_feather, read_feather, read_parquet
from fox_envs._prices.formats.delimited import read_table
from fox_envs._prices.formats.excel import is_workbook, read_workbook
from fox_envs._prices.formats.json_tables import is_json, read_json
from fox_envs._prices.formats.limits import check_size
from fox_envs._prices.notes import Notes, listed
from fox_envs._prices.options import Options
from fox_envs._prices.table import APPLIED, Table, from_frame

_HEAD_BYTES, _SAMPLE_BYTES = 1000, 4096
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1254", "gb18030", "cp932", "cp949", "cp950"),
)


_STREAMS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
}
_CORRUPTION_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,  # an encrypted zip, or one with an unknown method
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
# Price files compress by a ratio of 5 to 10.
_SUSPECT_RATIO = 50
# A zip that holds one of these is a document, not an archive.
_WORKBOOK_PARTS = ("[Content_Types].xml", "content.xml")
_SUFFIXES = (
    (".csv", ".tsv", ".parquet"),
    (".json", ".jsonl", ".ndjson", ".feather", ".arrow", ".xlsx", ".xls"),
)


def read_source(source: Any, options: Options, notes: Notes) -> Table:
    if isinstance(source, pd.DataFrame):
        table = from_frame(source)
        table.attrs = {
            **source.attrs,
            APPLIED: [*source.attrs.get(APPLIED, ()), *options.feature_columns],
        }
    elif is_workbook(data := read_bytes(source, options.max_bytes)):
        return read_workbook(data, _stated_names(options), options, notes)
    elif data.startswith(b"PAR1"):
        table = from_frame(read_parquet(data, options.max_bytes))
    elif is_feather(data):
        table = from_frame(read_feather(data, options.max_bytes))
    else:
        data = to_utf8(data, options.encoding, notes)
        table = _from_text(data, options, notes)
    if options.sheet is not None:
        notes.warn(Option("sheet", repr(options.sheet)), " was not used, since this is no workbook")
    return table


def _from_text(data: bytes, options: Options, notes: Notes) -> Table:
    head = data[:_HEAD_BYTES]
    if b"\0" in head:
        raise _not_text(data)
    if re.match(rb"\s*(<!doctype|<html|<\?xml|<table)", head, re.IGNORECASE):
        raise BarsError(
            "this is a web page or XML, not a price table: did the download fail? "
            "If a spreadsheet opens it, save it from there as CSV"
        )
    if is_json(head):
        return read_json(data, options.max_bytes, notes)
    return read_table(data, _stated_names(options), notes)


def _not_text(data: bytes) -> BarsError:
    # UTF-16 and UTF-32 text has zero bytes too, but no other control characters.
    is_binary = re.search(rb"[\x01-\x08]", data[:_HEAD_BYTES])
    return BarsError(
        "this is not a text file: give CSV, TSV, JSON, Excel, Parquet or Feather, or read it "
        "yourself and pass the DataFrame",
        *(() if is_binary else (", or set ", Option("encoding"))),
    )


def _stated_names(options: Options) -> list[str]:
    stated = options.columns if isinstance(options.columns, Mapping) else {}
    return [name for name in (*stated, *stated.values()) if isinstance(name, str)]


def to_utf8(data: bytes, encoding: str | None, notes: Notes) -> bytes:
    """Transcode to UTF-8, with no byte-order mark and with line feeds as line ends."""
    is_wide = b"\0" in data[:_HEAD_BYTES].rstrip(b"\0")  # Trailing zeros are only padding.
    if is_detected := encoding is None and (is_wide or not data.isascii()):
        encoding = _detect_encoding(data, is_wide)
        if not encoding.startswith("utf-8"):
            notes.info(f"read the text as {encoding}")
    if encoding is not None:
        try:
            data = data.decode(encoding).replace("\ufeff", "").encode()
        except (UnicodeError, LookupError) as error:
            raise BarsError(
                f"the text is not {encoding} ({error}): set ", Option("encoding")
            ) from error
        if is_detected and not encoding.startswith("utf"):
            notes.suffix = f" (read as {encoding}; if that is wrong, set ", Option("encoding"), ")"
    data = data.rstrip(b"\0\x1a")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _detect_encoding(data: bytes, is_wide: bool) -> str:
    import chardet

    sample = data[:_SAMPLE_BYTES]
    if not is_wide and (first := re.search(rb"[\x80-\xff]", data)):
        # Rows of numbers would drown the few letters, so chardet sees the distinct non-ASCII words.
        words = re.split(rb"[\0\d,;\t\r\n]+", data[max(first.start() - 80, 0) :][:_SAMPLE_BYTES])
        sample = b" ".join(dict.fromkeys(word for word in words if not word.isascii()))
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise _not_text(data)
    return encoding


def read_bytes(source: Any, max_bytes: int) -> bytes:
    """The source's bytes, decompressed. Compression is detected by magic number."""
    if hasattr(source, "read"):
        data = _read(source, max_bytes)
    else:
        if re.match(r"\w\w+://", os.fspath(source)):
            raise BarsError("this is a URL: download the file, and give its path")
        path = Path(source).expanduser()
        if path.is_dir():
            raise BarsError("this is a folder: give the path of one price file")
        if not path.exists():
            raise PriceFileNotFoundError(f"there is no price file at {str(path)!r}")
        check_size(path.stat().st_size, max_bytes)
        with path.open("rb") as file:
            data = file.read() if path.is_file() else _read(file, max_bytes)  # a pipe has no size
    try:
        for magic, opener in _STREAMS.items():
            if data.startswith(magic):
                data = _decompress(opener, data, max_bytes)
        return _unarchive(data, max_bytes)
    except _CORRUPTION_ERRORS as error:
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


def _decompress(opener: Callable[[io.BytesIO], Any], compressed: bytes, max_bytes: int) -> bytes:
    """Decompress a stream. One that may be a bomb is first measured without being stored."""
    kept, size = [], 0
    blocks = _blocks(opener(io.BytesIO(compressed)), max_bytes)
    for block in blocks:
        kept.append(block)
        if (size := size + len(block)) > _SUSPECT_RATIO * len(compressed):
            kept.clear()
            deque(blocks, maxlen=0)
            return _read(opener(io.BytesIO(compressed)), max_bytes)
    return b"".join(kept)


def _read(file: Any, max_bytes: int) -> bytes:
    return b"".join(_blocks(file, max_bytes))


def _blocks(file: Any, max_bytes: int) -> Iterator[bytes]:
    size = 0
    while part := file.read(min(max_bytes + 1, 1 << 24)):
        block = part.encode() if isinstance(part, str) else part
        check_size(size := size + len(block), max_bytes)
        yield block
