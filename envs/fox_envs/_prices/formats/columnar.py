"""Parquet and Feather readers, which check the decompressed size first."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError
from fox_envs._prices.formats.limits import check_shape, check_size

_STREAM = b"\xff\xff\xff\xff"
# The first four bytes of an LZ4 frame and of a zstd frame.
_FRAMES = (0x184D2204, 0xFD2FB528)
# Neither compresses better than this, so a larger length is a false match in the data.
_BEST_RATIO = 2**16
# Corrupt pandas metadata surfaces as one of Python's built-in errors.
_CORRUPTION_ERRORS = (
    pa.ArrowException,
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


def is_feather(data: bytes) -> bool:
    return data.startswith((b"ARROW1", b"FEA1", _STREAM))


def read_parquet(data: bytes, max_bytes: int) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(pa.BufferReader(data))
        check_shape(metadata.num_rows, metadata.num_columns, max_bytes)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_size(sum(group.total_byte_size for group in groups), max_bytes)
        columns = map(metadata.schema.column, range(metadata.num_columns))
        texts = [column.path for column in columns if column.physical_type == "BYTE_ARRAY"]
        file = pq.ParquetFile(
            pa.BufferReader(data), read_dictionary=texts, page_checksum_verification=True
        )
        return _as_frame(file.read(), max_bytes)
    except BarsError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise BarsError(f"the Parquet file is damaged or incomplete ({error})") from error


def read_feather(data: bytes, max_bytes: int) -> pd.DataFrame:
    import pyarrow.feather

    check_size(_decompressed_size(data), max_bytes)
    try:
        if data.startswith(_STREAM):
            return _as_frame(pa.ipc.open_stream(data).read_all(), max_bytes)
        return _as_frame(pyarrow.feather.read_table(pa.BufferReader(data)), max_bytes)
    except BarsError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise BarsError(f"the Feather file is damaged or incomplete ({error})") from error


def _decompressed_size(data: bytes) -> float:
    """The decompressed size, for which Arrow has no API.

    Each compressed buffer is an aligned 8-byte length, followed by an LZ4 or zstd frame.
    """
    words = np.frombuffer(data, "<u8", len(data) // 8)
    starts = words.view("<u4")[2::2]
    lengths = words[:-1][(starts == _FRAMES[0]) | (starts == _FRAMES[1])]
    return float(lengths[lengths <= _BEST_RATIO * len(data)].sum(dtype=float))


def _as_frame(table: pa.Table, max_bytes: int) -> pd.DataFrame:
    check_shape(table.num_rows, table.num_columns, max_bytes)
    table.validate(full=True)
    check_size(sum(_decoded_size(part) for column in table for part in column.chunks), max_bytes)
    return table.to_pandas()


def _decoded_size(cells: pa.Array) -> int:
    """The size in bytes of a dictionary-encoded text column, once decoded."""
    if not pa.types.is_dictionary(cells.type) or pa.types.is_primitive(cells.type.value_type):
        return 0
    lengths = pc.binary_length(cells.dictionary.cast(pa.large_binary()))
    return int(pc.sum(lengths.take(cells.indices), min_count=0).as_py())
