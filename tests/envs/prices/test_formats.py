"""Feather, JSON and Excel."""

import gzip
import io
import json
import pickle
import random

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from fox_envs import BarsError, BarsWarning
from tests.envs.prices.writing import DAILY, HOURLY, UTC, assert_same, lines, load, load_quietly
from tests.envs.samples import random_walk

OTHER = random_walk(60, seed=1)
NAMES = ["time", "open", "high", "low", "close", "volume"]
ROWS = [[int(time.timestamp()) * 1000, *values] for time, *values in UTC.itertuples()]
COLUMNS = dict(zip(NAMES, map(list, zip(*ROWS, strict=True)), strict=True))


def records(keys=NAMES, rows=ROWS):
    return [dict(zip(keys, row, strict=True)) for row in rows]


def feather(frame, **options):
    frame.to_feather(file := io.BytesIO(), **options)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def sheet(bars):
    return [NAMES, *map(list, bars.itertuples())]


@pytest.mark.parametrize("compression", ["lz4", "zstd", "uncompressed"])
def test_feather_loads(compression):
    bars = UTC.tz_convert("Europe/Berlin")
    assert_same(load(feather(bars.reset_index().assign(pair="X"), compression=compression)), bars)


def test_a_column_of_bytes_need_not_be_text():
    assert_same(load(feather(DAILY.assign(digest=b"\xff\xfe", tic=b"A")), symbol="A"))


def test_an_arrow_stream_loads():
    table = pa.Table.from_pandas(DAILY)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    assert_same(load(file.getvalue()))


TEXTS = [[str(cell) for cell in row] for row in ROWS]
SHAPES = {
    "ccxt": ROWS,
    "with a header": [NAMES, *ROWS],
    "binance": [[r[0], *t[1:], r[0] + 999, "5.5", 3] for r, t in zip(ROWS, TEXTS, strict=True)],
    "bybit": {"retCode": 0, "result": {"symbol": "X", "list": TEXTS[::-1]}, "time": 1700000000000},
    "kraken": {"error": [], "result": {"XXBTZUSD": ROWS, "last": 1700000000}},
    "polygon": {"ticker": "X", "resultsCount": 60, "results": records("tohlcv")},
    "alpaca": {"bars": {"X": records("tohlcv")}, "next_page_token": None},
    "finnhub": {"s": "ok", **dict(zip("tohlcv", COLUMNS.values(), strict=True))},
    "nasdaq data link": {"dataset": {"id": 9775409, "column_names": NAMES, "data": ROWS}},
    "pages": [{"page": 1, "data": records()[:30]}, {"page": 2, "data": records()[30:]}],
    "by time": {str(row[0]): row[1:] for row in ROWS},
    "alpha vantage": {
        "Meta Data": {"2. Symbol": "X", "3. Last Refreshed": "2024-01-02"},
        "Time Series": {
            row[0]: {f"{n}. {NAMES[n]}": row[n] for n in range(1, 6)} for row in TEXTS[::-1]
        },
    },
    "oanda": {
        "candles": [
            {"complete": True, "volume": v, "time": t, "mid": dict(zip("ohlc", p, strict=True))}
            for t, *p, v in TEXTS
        ]
    },
    "yahoo": {
        "chart": {
            "result": [
                {
                    "meta": {"validRanges": ["1d"], "pre": {"start": 1700000000, "gmtoffset": 0}},
                    "timestamp": COLUMNS["time"],
                    "indicators": {"quote": [{name: COLUMNS[name] for name in NAMES[:0:-1]}]},
                }
            ],
            "error": None,
        }
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_an_exchanges_json_loads(name):
    assert_same(load(json.dumps(SHAPES[name], indent=1).encode()), UTC)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values"])
def test_the_json_of_pandas_loads(orient):
    frames = [HOURLY.reset_index()] + [HOURLY] * (orient not in ("records", "values"))
    for frame in frames:
        assert_same(load(frame.to_json(orient=orient, date_format="iso").encode()), HOURLY)


@pytest.mark.parametrize("rows", [ROWS, records(), ROWS[:1], records()[:1]], ids="abcd")
def test_json_lines_load_compressed_and_with_a_byte_order_mark(rows):
    text = "\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")
    assert_same(load(gzip.compress(text)), UTC[: len(rows)])


def test_json_with_several_instruments_needs_the_symbol():
    doubled = [[row[0], *(2 * cell for cell in row[1:])] for row in ROWS]
    for document in (
        {"bars": {"AAA": records(), "BBB": records(rows=doubled)}, "splits": [[ROWS[0][0], 2]]},
        [{"ticker": "AAA", "candles": ROWS}, {"ticker": "BBB", "candles": doubled}],
    ):
        with pytest.raises(BarsError, match=r"'AAA', 'BBB'.*symbol="):
            load(json.dumps(document).encode())
        assert_same(load(json.dumps(document).encode(), symbol="BBB"), 2 * UTC)


def test_a_null_in_json_drops_its_row():
    rows = records()
    rows[3]["close"] = None
    with pytest.warns(BarsWarning, match="1 row with a missing price"):
        assert_same(load(json.dumps(rows).encode()), UTC.drop(UTC.index[3]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(ROWS).encode()[:-30], "JSON is damaged or incomplete"),
        (b"[" * 100_000, "JSON is damaged"),
        (b"[]", "no rows"),
        (b'{"code": -1121, "msg": "Invalid symbol."}', "Invalid symbol"),
        (feather(DAILY)[:-20], "Feather file is damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "workbook is damaged"),
        (pickle.dumps([1]), "not a text file.*pass the DataFrame"),
        (bytes(range(256)), "Parquet or Feather.*DataFrame$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(data, message):
    with pytest.raises(BarsError, match=message):
        load(data)


@pytest.mark.parametrize(
    "data",
    [
        feather(UTC),
        UTC.to_parquet(),
        json.dumps(SHAPES["yahoo"]).encode(),
        workbook(a=sheet(DAILY)),
    ],
    ids=["feather", "parquet", "json", "excel"],
)
def test_changed_bytes_give_bars_or_a_refusal_and_never_another_error(data):
    draw, refused = random.Random(0), 0
    for _ in range(25):
        changed = bytearray(data)
        changed[draw.randrange(len(data))] = draw.randrange(256)
        try:
            assert load_quietly(bytes(changed)).notna().all(axis=None)
        except BarsError:
            refused += 1
    assert refused


def test_a_workbook_loads_from_under_titles_and_beside_other_sheets():
    rows = [["Prices, in USD"], [], *([None, *row] for row in sheet(HOURLY))]
    about = [["Exported", pd.Timestamp("2024-01-31"), 60]]
    assert_same(load(workbook(About=about, Data=rows)), HOURLY)


def test_a_workbook_may_hold_dates_and_times_apart_or_whole_lines_in_one_cell():
    rows = [[t.date(), t.time(), *values] for t, *values in HOURLY.itertuples()]
    assert_same(load(workbook(a=[["Date", *NAMES], *rows])), HOURLY)
    assert_same(load(workbook(a=[[line] for line in lines()])))


def test_a_workbook_may_count_time_in_nanoseconds():
    assert_same(load(workbook(a=[[time * 10**6, *values] for time, *values in ROWS])), UTC)


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbooks_numbers_are_never_ambiguous(decimal):
    rows = [NAMES, ["Jan 2, 2024", 1.234, 1.236, 1.231, 1.235, 7]]
    assert load(workbook(a=rows), decimal=decimal)["close"].item() == 1.235


def test_a_workbook_with_prices_on_several_sheets_needs_the_sheet():
    data = workbook(AAA=sheet(DAILY), BBB=sheet(OTHER))
    with pytest.raises(BarsError, match=r"'AAA', 'BBB'.*sheet="):
        load(data)
    with pytest.raises(BarsError, match="sheet='C' is not there"):
        load(data, sheet="C")
    assert_same(load(data, sheet="bbb"), OTHER)
    with pytest.warns(BarsWarning, match="no workbook"):
        load(lines(), sheet="AAA")


def test_a_bad_cell_is_named_by_its_row_in_the_sheet():
    rows = [[], *sheet(DAILY)]
    rows[6][4] = "oops"
    with pytest.raises(BarsError, match="'oops' on row 7"):
        load(workbook(a=rows))
