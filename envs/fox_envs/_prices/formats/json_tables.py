"""The JSON reader: finding the table of bars in the layouts of exchanges, vendors and pandas."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import pandas as pd

from fox_envs._errors import BarsError
from fox_envs._prices.formats.limits import JSON_SHARE, check_shape, check_size
from fox_envs._prices.formats.sniffing import is_data
from fox_envs._prices.notes import Notes, listed, quoted
from fox_envs._prices.table import Table, from_frame
from fox_envs._prices.times.dates import looks_like_time
from fox_envs._prices.vocabulary import count_roles, has_role

# The keys that lead to a table, and its columns by name or position.
_Columns: TypeAlias = dict[Any, list[Any]]
_Found: TypeAlias = tuple[tuple[str, ...], _Columns]

_HEADER_KEYS = ("columns", "column_names", "fields")
_SPACE = re.compile(r"[\s,]*")
_MAX_DEPTH = 8
_SAMPLE_SIZE = 20


def is_json(head: bytes) -> bool:
    """Whether the text starts as JSON does, and not as a title or header in square brackets."""
    row = rb"""\[\s*(-?\d+(\.\d+)?|"[^"]*")\s*,\s*["\d]"""
    return bool(re.match(rb"\s*(\{|\[\s*[\[{\]]|" + row + rb")", head))


def read_json(data: bytes, max_bytes: int, notes: Notes) -> Table:
    check_size(len(data), max_bytes, "the JSON", JSON_SHARE)
    text = data.decode()
    found = list(_TableFinder(max_bytes).tables(_parse(text), ()))
    if not found:
        raise BarsError(
            "the JSON holds no rows with a time and prices: did the download fail? "
            f"It begins with {quoted(' '.join(text[:200].split()))}"
        )
    best = max(found, key=lambda each: (count_roles(map(str, each[1])), len(each[1])))[1]
    alike = [each for each in found if each[1].keys() == best.keys()]
    if unused := [".".join(path) for path, columns in found if columns.keys() != best.keys()]:
        notes.info(f"did not use the JSON's {listed(unused)}")
    if len(alike) == 1 and alike[0][0]:
        notes.info(f"read the JSON's {quoted('.'.join(alike[0][0]))}")
    # As objects, so that a null does not turn whole numbers, such as nanoseconds, into floats.
    frame = pd.DataFrame(_stacked(alike) if len(alike) > 1 else best, dtype=object)
    return replace(from_frame(frame), machine_written=True)


def _parse(text: str) -> Any:
    """One document, or a list of them where one follows another, as in JSON lines."""
    decoder, documents, end = json.JSONDecoder(), [], 0
    try:
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            document, end = decoder.raw_decode(text, space.end())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        raise BarsError(f"the JSON is damaged or incomplete ({error})") from error
    first = documents[0]
    is_one_row = _is_flat(first) if isinstance(first, list) else _is_one_bar(first)
    return first if len(documents) == 1 and not is_one_row else documents


class _TableFinder:
    """Walks a document, and yields each part that is a table with a time and numbers."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def tables(self, node: Any, path: tuple[str, ...]) -> Iterator[_Found]:
        if not node or not isinstance(node, list | dict) or len(path) > _MAX_DEPTH:
            return
        if isinstance(node, dict):
            columns = self._from_object(node, path)
            parts = iter(node.items())
        else:
            columns = self._from_array(node, path)
            parts = ((_symbol_of(part), part) for part in node if isinstance(part, list | dict))
        if columns and _has_data(columns):
            yield path, columns
        else:
            for key, part in parts:
                yield from self.tables(part, (*path, key))

    def _from_array(self, rows: list[Any], path: tuple[str, ...]) -> _Columns | None:
        rows = [row for row in rows if row is not None]
        if rows and all(isinstance(row, dict) for row in rows):
            # Pages of results, or one entry for each instrument, have the tables inside them.
            if any(next(self.tables(row, (*path, "")), None) for row in rows[:_SAMPLE_SIZE]):
                return None
            return self._from_records(rows)
        if not rows or not all(isinstance(row, list) for row in rows) or not _is_flat(rows[0]):
            return None
        if count_roles(cell for cell in rows[0] if isinstance(cell, str)) >= 2:
            return self._from_rows(rows[1:], rows[0])
        return self._from_rows(rows, [])

    def _from_object(self, node: dict[str, Any], path: tuple[str, ...]) -> _Columns | None:
        header = next((node[key] for key in _HEADER_KEYS if isinstance(node.get(key), list)), None)
        rows = next((node[k] for k in ("data", "items") if _is_array_of(node.get(k), list)), None)
        if header and rows:
            index = node.get("index")
            own = {"index": index} if isinstance(index, list) and len(index) == len(rows) else {}
            return self._from_rows(rows, header) | own

        keys, values = list(node), list(node.values())
        are_rows = all(_is_row_label(key) for key in keys[:_SAMPLE_SIZE])
        if are_rows and all(isinstance(value, list | dict) for value in values):
            columns = self._from_array(values, path)
            return columns and columns | {"index": keys}
        if are_rows and _is_flat(values):
            return (
                {0: values, "index": keys}
                if all(map(looks_like_time, keys[:_SAMPLE_SIZE]))
                else None
            )
        if _is_array_of(values, dict) and _is_flat(list(values[0].values())):
            labels = list(dict.fromkeys(label for column in values for label in column))
            if labels and all(map(_is_row_label, labels[:_SAMPLE_SIZE])):
                check_shape(len(labels), len(keys), self._max_bytes)
                by_name = {key: [node[key].get(label) for label in labels] for key in keys}
                return by_name | {"index": labels}
        return self._from_parallel_arrays(node)

    def _from_parallel_arrays(self, node: dict[str, Any]) -> _Columns | None:
        arrays = list(_flat_arrays(node, 0))
        if len(arrays) < 2:
            return None
        timed = [cells for key, cells in arrays if has_role(key, "time")]
        length = Counter(map(len, timed or [cells for _, cells in arrays])).most_common(1)[0][0]
        arrays = [(key, cells) for key, cells in arrays if len(cells) == length]
        check_shape(length, len(arrays), self._max_bytes)
        columns = dict(arrays)
        # A name that comes twice belongs to two tables.
        return columns if len(columns) == len(arrays) and count_roles(columns) >= 2 else None

    def _from_rows(self, rows: list[list[Any]], header: list[Any]) -> _Columns:
        width = max(map(len, rows), default=0)
        check_shape(len(rows), width, self._max_bytes)
        names = [str(name.get("name") if isinstance(name, dict) else name) for name in header]
        if len(set(names)) < len(names):
            raise BarsError(f"the JSON's columns repeat a name: {listed(names, 30)}")
        keys = [*names[:width], *range(len(names), width)]
        return {key: [r[at] if at < len(r) else None for r in rows] for at, key in enumerate(keys)}

    def _from_records(self, records: list[dict[str, Any]]) -> _Columns:
        records = [_flattened(record, 0) for record in records]
        keys = dict.fromkeys(key for record in records for key in record)
        check_shape(len(records), len(keys), self._max_bytes)
        return {key: [record.get(key) for record in records] for key in keys}


def _is_flat(cells: list[Any]) -> bool:
    return not any(isinstance(cell, list | dict) for cell in cells[:_SAMPLE_SIZE])


def _is_one_bar(node: dict[str, Any]) -> bool:
    return _is_flat(list(node.values())) and count_roles(islice(node, _SAMPLE_SIZE)) >= 4


def _is_array_of(node: Any, kind: type) -> bool:
    return isinstance(node, list) and bool(node) and all(isinstance(part, kind) for part in node)


def _is_row_label(key: str) -> bool:
    return key.isdecimal() or looks_like_time(key)


def _flat_arrays(node: Any, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Arrays of plain values by name, also from objects inside this one, as Yahoo nests them."""
    if isinstance(node, list) and len(node) == 1:
        node = node[0]
    if isinstance(node, dict) and depth <= _MAX_DEPTH:
        for key, part in node.items():
            if isinstance(part, list) and part and _is_flat(part):
                yield key, part
            else:
                yield from _flat_arrays(part, depth + 1)


def _flattened(record: dict[str, Any], depth: int) -> dict[str, Any]:
    """{"mid": {"o": 1}} becomes {"mid.o": 1}. Arrays, like a trade's conditions, are left out."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            inner = _flattened(value, depth + 1)
            is_side = key.casefold() in ("bid", "ask", "mid")
            for name, cell in inner.items():
                flat[f"{key}.{name}" if is_side or name in flat or name in record else name] = cell
        elif not isinstance(value, list | dict):
            flat[key] = value
    return flat


def _has_data(columns: _Columns) -> bool:
    rows = islice(zip(*columns.values(), strict=True), _SAMPLE_SIZE)
    return any(is_data([str(cell) for cell in row]) for row in rows)


def _symbol_of(entry: Any) -> str:
    pairs = entry.items() if isinstance(entry, dict) else ()
    return next((v for k, v in pairs if isinstance(v, str) and has_role(k, "symbol")), "")


def _stacked(tables: list[_Found]) -> _Columns:
    """Concatenate the tables. The keys in which their paths differ become a symbol column."""
    keys = tables[0][1].keys()
    columns = {key: [cell for _, own in tables for cell in own[key]] for key in keys}
    shared = set(tables[0][0]).intersection(*(path for path, _ in tables))
    labels = [".".join(key for key in path if key not in shared) for path, _ in tables]
    if any(labels) and not any(has_role(str(key), "symbol") for key in keys):
        lengths = [len(next(iter(own.values()))) for _, own in tables]
        pairs = zip(labels, lengths, strict=True)
        columns["symbol"] = [label for label, length in pairs for _ in range(length)]
    return columns
