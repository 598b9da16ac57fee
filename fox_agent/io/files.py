"""The text files of a run: versioned JSON and CSV tables, each written atomically."""

from __future__ import annotations

import datetime as dt
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.errors import DamagedFileError, InvalidInputError
from fox_agent.io.atomic import replacing

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_TIMES = ("time", "entry_time", "exit_time")


def write_text(path: Path, text: str) -> None:
    if path.is_symlink():  # in a folder from someone else, it could point to any file
        path.unlink()
    with replacing(path) as file:
        file.write(text.encode("utf-8"))


def to_json(document: dict[str, Any]) -> str:
    """Return strict JSON with a format version. NaN and infinity become null."""
    return json.dumps({"format": FORMAT_VERSION, **without_nan(document)}, indent=2)


def without_nan(document: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(document), parse_constant=lambda name: None)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, to_json(document) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Invert `write_json`. A damaged file, or one of a newer format, is refused."""
    try:
        document = json.loads(path.read_bytes())
        version = int(document.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedFileError(path) from None
    if version > FORMAT_VERSION:
        raise InvalidInputError(
            f"{path} has format {version}, and this fox-agent reads format {FORMAT_VERSION}: "
            "upgrade fox-agent"
        )
    return document


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file: floats at full precision, and times in local time with their UTC offset.

    A portfolio's table can have millions of rows. Arrow writes those about 50 times as fast as
    `DataFrame.to_csv`. Times are formatted here, since Arrow's own format differs and is slow.
    """
    import pyarrow as pa
    from pyarrow import csv

    columns, needs_quotes = {}, False
    numbers: dict[str, Any] = {}
    for name, column in table.items():
        if name in ("series", "agent", "env") and column.dtype != float:
            column = column.astype("category")
            names = [_escape_formula(each) for each in column.cat.categories]
            needs_quotes |= any(mark in each for each in names for mark in ',"\r\n')
            columns[name] = pa.array(names).take(column.cat.codes.to_numpy())
        elif column.dtype == float:
            # Formatting is most of the work, so reuse an equal column's, such as a single seed's.
            same = (n for n, other in numbers.items() if (other == column.to_numpy()).all())
            twin, numbers[name] = next(same, None), column.to_numpy()
            columns[name] = columns[twin] if twin else _number_text(numbers[name])
        else:
            columns[name] = _time_text(column) if name in _TIMES else pa.array(column)
    style = "needed" if needs_quotes else "none"
    options = csv.WriteOptions(include_header=False, batch_size=16_384, quoting_style=style)
    with replacing(path) as file:
        file.write(",".join(columns).encode() + b"\n")
        csv.write_csv(pa.table(columns), file, options)


def read_table(path: Path, series: Iterable[str], time_dtype: Any) -> pd.DataFrame:
    """Invert `write_table`, given the table's series names and the dtype of its times."""
    import pandas as pd

    text = dict.fromkeys(["series", "side", "reason", *_TIMES], str)
    try:
        types = defaultdict(lambda: float, text, seed=int, bars=int)
        table = pd.read_csv(path, dtype=types, keep_default_na=False)
        for name in _TIMES[1:] if "entry_time" in table else _TIMES[:1]:
            times = pd.to_datetime(table[name], utc=True, format="ISO8601")
            table[name] = times.dt.tz_convert(getattr(time_dtype, "tz", None)).astype(time_dtype)
    except (ValueError, KeyError):
        raise DamagedFileError(path) from None
    if "series" in table:
        unescaped = {_escape_formula(name): name for name in series}
        table["series"] = table["series"].replace(unescaped)
    return table


def _number_text(values: Any) -> Any:
    """Return floats as Arrow strings. A run of equal values is formatted only once."""
    import numpy as np
    import pyarrow as pa

    changes = np.r_[True, values[1:] != values[:-1]][: len(values)]
    text = pa.array(values[changes]).cast(pa.string())
    return text if changes.all() else text.take(changes.cumsum() - 1)


def _time_text(times: pd.Series) -> Any:
    """Return times as pandas writes them, formatting each distinct date, time and offset once."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow import compute

    def formatted(values: np.ndarray, to_text: Any) -> Any:
        codes, distinct = pd.factorize(values)
        return pa.array(to_text(distinct), pa.string()).take(codes)

    def offsets(seconds: np.ndarray) -> list[str]:
        zones = (dt.timezone(dt.timedelta(seconds=int(each))) for each in seconds)
        return [dt.time(tzinfo=zone).isoformat()[8:] for zone in zones]

    index = pd.DatetimeIndex(times).as_unit("us")
    local = index.tz_localize(None).asi8
    days, time_of_day = np.divmod(local, 86_400_000_000)
    parts = [formatted(days, lambda each: each.astype("M8[D]").astype(str))]
    if index.tz is not None or time_of_day.any():

        def time_text(each: np.ndarray) -> Any:
            text = pa.array(each, pa.time64("us")).cast(pa.string())
            whole = text if (each % 1_000_000).any() else compute.utf8_slice_codeunits(text, 0, 8)
            return compute.binary_join_element_wise(" ", whole, "")

        parts.append(formatted(time_of_day, time_text))
    if index.tz is not None:
        parts.append(formatted((local - index.asi8) // 1_000_000, offsets))
    return compute.binary_join_element_wise(*parts, "")


def _escape_formula(name: str) -> str:
    """Prefix a quote to a series name that a spreadsheet would run as a formula."""
    return f"'{name}" if name.startswith(("-", "=", "+", "@", "\t", "\r")) else name
