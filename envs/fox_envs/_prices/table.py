"""`Table`: raw cells with no roles yet, which every file format and DataFrame is read into."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fox_envs._errors import BarsError, Part
from fox_envs._prices.notes import listed
from fox_envs._prices.vocabulary import names_end

# The `attrs` key that lists corporate-action columns which must not adjust the prices again.
APPLIED = "spent_columns"
SAMPLE_ROWS = 500


@dataclass
class Table:
    names: list[str]  # empty where a column has none
    columns: list[pa.ChunkedArray]  # text, int64, float64 or timestamps; null where empty
    places: np.ndarray  # each row's line in the file, or its position in the DataFrame
    unit: str = "line"
    # Further header rows, one of which may give each column's symbol.
    levels: list[list[str]] = field(default_factory=list)
    # Whether a program wrote the file, so that the point in 1.234 is a decimal point.
    machine_written: bool = False
    # The number of fields by line number, for the lines that had too few.
    short_lines: dict[int, int] = field(default_factory=dict)
    # A DataFrame's `attrs`, which may hold metadata from an earlier load.
    attrs: dict[Any, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.places)

    def rows(self, keep: np.ndarray) -> Self:
        """The rows that a mask, or a list of positions, selects."""
        if keep.dtype == bool:
            if keep.all():
                return self
            keep = np.flatnonzero(keep)
        return replace(self, columns=[c.take(keep) for c in self.columns], places=self.places[keep])

    def sample(self) -> Self:
        """Rows from both ends, enough to tell what kind of values a column holds."""
        if len(self) <= 2 * SAMPLE_ROWS:
            return self
        columns = [
            pa.chunked_array(c[:SAMPLE_ROWS].chunks + c[-SAMPLE_ROWS:].chunks) for c in self.columns
        ]
        places = np.concatenate([self.places[:SAMPLE_ROWS], self.places[-SAMPLE_ROWS:]])
        return replace(self, columns=columns, places=places)

    def label(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.names[column] else f"column {column}"

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def where(self, mask: np.ndarray) -> str:
        """The locations of the masked rows for a message, such as "lines 4, 9, 12, ..."."""
        places = np.sort(self.places[mask])
        shown = ", ".join(map(str, places[:5])) + (", ..." if len(places) > 5 else "")
        return f"{self.unit}{'s' * (len(places) > 1)} {shown}"

    def find(self, name: object, *option: Part) -> int:
        """The index of the column given by a name, or by a position counted from 0.

        `option` is the option that gave the name, for the error message.
        """
        text = str(name).strip()
        if isinstance(name, str):
            for fold in (str, str.casefold):
                if fold(text) in (names := [fold(each) for each in self.names]):
                    return names.index(fold(text))
        if text.isdecimal() and int(text) < len(self.names):
            return int(text)
        raise BarsError(
            *option, f" names {name!r}, but there is no such column. {self.describe_columns()}"
        )

    def describe_columns(self) -> str:
        """A sentence that lists the columns, for an error message."""
        if any(self.names):
            return f"The columns are {listed(self.names, 30)}."
        return f"The {len(self.names)} columns have no names, and are counted from 0."


def from_frame(frame: pd.DataFrame) -> Table:
    """Convert a DataFrame. Index levels become the last columns, so positions are kept."""
    labels = [label if isinstance(label, tuple) else (label,) for label in frame.columns]
    levels = [[_name(part) for part in level] for level in zip(*labels, strict=True)] or [[]]
    columns = [_cells(frame.iloc[:, position]) for position in range(frame.shape[1])]
    if not isinstance(frame.index, pd.RangeIndex):
        for depth, name in enumerate(frame.index.names):
            columns.append(_cells(frame.index.get_level_values(depth).to_series()))
            is_time = pa.types.is_timestamp(columns[-1].type)
            for level in levels:
                level.append("index" if is_time and not names_end(_name(name)) else _name(name))
    return Table(levels[0], columns, np.arange(len(frame)), "row", levels[1:], attrs=frame.attrs)


def normalize_unicode(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """NFKC-normalise the cells, which turns full-width digits and no-break spaces to ASCII."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    # Older versions of Arrow's utf8_normalize do not recompose accents or Korean syllables.
    cells = [unicodedata.normalize("NFKC", cell) for cell in text.to_pylist()]
    return pa.chunked_array([cells], pa.string())


def _name(label: object) -> str:
    return "" if label is None or isinstance(label, int | np.integer) else str(label).strip()


def _cells(values: pd.Series) -> pa.ChunkedArray:
    values = values.infer_objects()
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind == "M":
        cells = pa.array(values)
    elif values.dtype.kind in "iu":
        cells = pa.array(values).cast(pa.int64(), safe=False)
    elif values.dtype.kind in "fb":
        cells = pa.array(values.to_numpy(float, na_value=np.nan), from_pandas=True)
    elif values.dtype.kind == "m":
        cells = pa.array((pd.Timestamp(0) + values).dt.strftime("%H:%M:%S"))
    elif pd.api.types.infer_dtype(values) == "bytes":
        cells = pa.array(values.str.decode("utf-8", "replace").astype("string"))
    else:
        cells = pa.array(values.astype("string"))
    if pa.types.is_large_string(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
