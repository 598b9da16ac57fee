"""From a source in any format to a table. The content tells the format, not the name."""

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices.adjustment import SPENT
from fox_envs._prices.columnar import is_feather, read_feather, read_parquet
from fox_envs._prices.delimited import read_table
from fox_envs._prices.encoding import to_utf8
from fox_envs._prices.json_tables import is_json, read_json
from fox_envs._prices.notes import Notes
from fox_envs._prices.options import Options
from fox_envs._prices.source import read_bytes
from fox_envs._prices.table import Table, from_frame
from fox_envs._prices.workbook import is_workbook, read_workbook


def read_source(source: Any, options: Options, notes: Notes) -> Table:
    if isinstance(source, pd.DataFrame):
        table = from_frame(source)
        table.attrs = {**source.attrs, SPENT: [*source.attrs.get(SPENT, ()), *options.spent]}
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
    head = data[:1000]
    if b"\0" in head:
        # Text in a wide encoding has zeros too, but no other control characters.
        wide = () if re.search(rb"[\x01-\x08]", head) else (", or set ", Option("encoding"))
        raise BarsError(
            "this is not a text file: give CSV, TSV, JSON, Excel, Parquet or Feather, or read it "
            "yourself and pass the DataFrame",
            *wide,
        )
    if re.match(rb"\s*(<!doctype|<html|<\?xml|<table)", head, re.IGNORECASE):
        raise BarsError(
            "this is a web page or XML, not a price table: did the download fail? "
            "If a spreadsheet opens it, save it from there as CSV"
        )
    if is_json(head):
        return read_json(data, options.max_bytes, notes)
    return read_table(data, _stated_names(options), notes)


def _stated_names(options: Options) -> list[str]:
    stated = options.columns if isinstance(options.columns, Mapping) else {}
    return [name for name in (*stated, *stated.values()) if isinstance(name, str)]
