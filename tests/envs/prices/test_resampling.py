import datetime as dt
import json

import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_bars
from tests.envs.prices.writing import DAILY, assert_same, lines, load, load_quietly
from tests.envs.samples import random_walk

# Seconds after 14:00, the price and the size. Two are alike in all three, and 14:02 has none.
TRADES = [
    (1, 70.5, 2),
    (9, 70.75, 0.5),
    (9, 70.25, 1),
    (9, 70.25, 1),
    (58, 70.4, 30),
    (61, 70.3, 4),
]
TRADES += [(187, 70.6, 0.25)]
START = pd.Timestamp("2024-05-06 14:00", tz="UTC")
BARS = [[70.5, 70.75, 70.25, 70.4, 34.5], [70.3] * 4 + [4], [70.6] * 4 + [0.25]]
JOIN = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


def trades(header, row):
    rows = [
        row.format(
            s=int(START.timestamp()) + second,
            t=START + pd.Timedelta(second, "s"),
            p=price,
            q=size,
            signed=size * (-1) ** at,
            value=price * size,
            id=3_100_000_007 + at,
            side=("buy", "sell")[at % 2],
        )
        for at, (second, price, size) in enumerate(TRADES)
    ]
    return [header] * bool(header) + rows


def assert_joined(bars):
    assert bars.to_numpy().tolist() == BARS
    assert list(bars.index) == [START + pd.Timedelta(minute, "min") for minute in (0, 1, 3)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{s},{p},{q}"),
        ("", "{t},{q},{p}"),
        ("time,price,qty", "{t},{p},{q}"),
        ("timestamp,symbol,side,size,price", "{s}.0,X,{side},{q},{p}"),
        ("id,timestamp,amount,price", "{id},{s}000,{signed},{p}"),
    ],
)
def test_trades_are_named_as_such_and_the_advice_joins_them(header, row):
    text = trades(header, row)
    with pytest.raises(BarsError, match=r'trades, not bars.*resample="1min"'):
        load_quietly(text)
    assert_joined(load(text, resample="1min"))
    assert_joined(load(text[: bool(header)] + text[bool(header) :][::-1], resample="1min"))


@pytest.mark.parametrize("first_id", ["310000", "500"])
def test_trades_among_ids_are_told_apart_with_a_warning(first_id):
    text = trades("", "{id},{p},{q},{value},{s}000,True,True")
    text = [first_id + row.removeprefix("310000") for row in text]
    with pytest.raises(BarsError, match="resample="):
        load(text)
    with pytest.warns(BarsWarning, match="by their values"):
        assert_joined(load(text, resample="1min"))
    assert_joined(load(text, resample="1min", columns={"time": 4, "close": 1, "volume": 2}))


def test_trades_load_from_json_whose_letters_mean_other_things():
    rows = [
        {"a": 500 + at, "p": str(p), "q": str(q), "l": 900 + at, "T": 1000 * (1715004000 + s)}
        for at, (s, p, q) in enumerate(TRADES)
    ]
    assert_joined(load_quietly(json.dumps(rows).encode(), resample="1min"))


def test_trades_at_distinct_times_still_load_and_the_warning_offers_to_join_them():
    text = trades("time,price,qty", "{t},{p},{q}")
    with pytest.warns(BarsWarning, match=r"only price.*resample="):
        assert len(load(text[:3] + text[5:])) == 5


@pytest.mark.parametrize(
    ("length", "rule"),
    [("2h", "2h"), ("120m", "2h"), (dt.timedelta(days=1), "D"), ("1W", "W-MON"), ("1M", "MS")],
)
def test_bars_are_joined_as_pandas_joins_them(length, rule):
    bars = random_walk(1500, freq="h", start="2024-01-03 05:00").assign(rsi=range(1500))
    expected = bars.resample(rule, closed="left", label="left").agg(JOIN | {"rsi": "last"})
    expected.index = pd.DatetimeIndex(expected.index, freq=None)
    assert_same(load_bars(bars, resample=length, extra=True), expected.astype(float))


@pytest.mark.parametrize(("length", "count"), [("1h", 73), ("4h", 18), ("1D", 3)])
def test_bars_start_on_the_datas_own_clock_when_it_goes_back(length, count):
    bars = random_walk(146, freq="30min", start="2023-11-04 04:00").tz_localize("UTC")
    joined = load_bars(bars.tz_convert("America/New_York"), resample=length)
    assert len(joined) == count
    assert not (joined.index.hour % (pd.Timedelta(length) // pd.Timedelta("1h"))).any()
    assert joined["volume"].sum() == bars["volume"].sum()


def test_a_day_without_its_midnight_is_still_a_bar():
    bars = random_walk(48, freq="h", start="2018-11-03 03:00").tz_localize("UTC")
    joined = load_bars(bars.tz_convert("America/Sao_Paulo"), resample="1D")
    assert list(joined.index.day) == [3, 4, 5]


def test_the_last_bars_do_not_depend_on_where_the_file_starts():
    bars = random_walk(400, freq="h")
    assert_same(load_bars(bars[101:], resample="7h")[-30:], load_bars(bars, resample="7h")[-30:])


def test_a_length_that_does_not_fit_is_warned_of_and_nonsense_is_refused():
    with pytest.warns(BarsWarning, match="do not fit into bars of 5min"):
        assert_same(load(lines(), resample="5min"), DAILY)
    for length in ("0min", "-1h", "soon", 5, "99999999999D"):
        with pytest.raises(ValueError, match="resample must be"):
            load(lines(), resample=length)
