import numpy as np
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_bars
from tests.envs.prices.writing import DAILY, HEADER, HOURLY, ROW, assert_same, lines, load
from tests.envs.samples import random_walk

OTHER = random_walk(60, seed=1)
FINNISH = "Päivä,Avaus,Ylin,Alin,Päätös,Määrä"


def test_unknown_names_are_told_apart_by_their_values_with_a_warning():
    with pytest.warns(BarsWarning, match=r"by their values.*columns="):
        assert_same(load(lines("Päivä,Päätös,Ylin,Alin,Avaus,Määrä", "{t},{c},{h},{l},{o},{v}")))


ROLES = ["time", "open", "high", "low", "close", "volume"]


@pytest.mark.parametrize(
    "columns",
    [
        dict(zip(ROLES, FINNISH.split(","), strict=True)),
        dict(zip(FINNISH.split(","), ROLES, strict=True)),
        dict(zip(ROLES, range(6), strict=True)),
        ROLES,
    ],
)
def test_columns_can_be_named_in_several_ways(columns):
    assert_same(load(lines(FINNISH), columns=columns))


def test_columns_overrides_names_and_can_join_a_date_and_a_time():
    text = lines(
        "a,b,Open,High,Low,Close,Fix,Volume", "{t:%H%M},{t:%F},{o},{h},{l},9,{c},{v}", HOURLY
    )
    assert_same(load(text, columns={"time": ["b", "a"], "close": "fix"}), HOURLY)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"close": "Kurs"}, "'Kurs'.*'Open', 'High'"), ({"clos": 1}, "'clos'"), ({"low": 9}, "9")],
)
def test_a_wrong_columns_option_is_refused(columns, message):
    with pytest.raises(BarsError, match=message):
        load(lines(), columns=columns)


@pytest.mark.parametrize("role", ["open", "high", "low", "close"])
def test_a_missing_price_column_is_refused_not_replaced(role):
    frame = DAILY.assign(**{"Adj Close": DAILY["close"] * 0.98}).drop(columns=role)
    with pytest.raises(BarsError, match=f"which column is the {role}.*columns="):
        load(frame.to_csv().splitlines())


def test_two_columns_with_one_meaning_are_refused():
    text = lines(HEADER + ",Close", ROW + ",{o}")
    with pytest.raises(BarsError, match=r"\[4, 6\].*columns="):
        load(text)
    assert_same(load(text, columns={"close": 4}))


def test_too_few_headerless_rows_in_an_unusual_order_are_refused():
    with pytest.raises(BarsError, match="columns="):
        load(lines("", "{t},{l},{h},{o},{c},{v}", DAILY[:3]))
    assert_same(load(lines("", ROW, DAILY[:1])), DAILY[:1])


@pytest.mark.parametrize("header", ["DATE,SP500", "Date,Close", ""])
def test_a_lone_price_serves_as_all_four_with_a_warning(header):
    with pytest.warns(BarsWarning, match="only price"):
        bars = load(lines(header, "{t},{c}"))
    assert (bars.iloc[:, :4].to_numpy() == DAILY[["close"]].to_numpy()).all()


SEVERAL = {
    "stacked": pd.concat({"LOW": DAILY, "C": OTHER}, names=["Ticker"]),
    "by ticker": pd.concat({"C": OTHER, "LOW": DAILY}, axis=1),
    "by price": pd.concat({"C": OTHER, "LOW": DAILY}, axis=1).swaplevel(axis=1).sort_index(axis=1),
    "prefixed": OTHER.add_prefix("C.").join(DAILY.add_prefix("LOW.")),
}


@pytest.mark.parametrize("name", SEVERAL)
@pytest.mark.parametrize("as_text", [False, True])
def test_several_symbols_need_the_option(name, as_text):
    def read(**options):
        frame = SEVERAL[name]
        return load(frame.to_csv().encode(), **options) if as_text else load_bars(frame, **options)

    with pytest.raises(BarsError, match=r"(?i)'low'.*symbol="):
        read()
    with pytest.raises(BarsError, match="symbol="):
        read(symbol="IBM")
    assert_same(read(symbol="low"))
    assert_same(read(symbol="C"), OTHER)


def test_a_renamed_symbol_is_joined_with_a_warning():
    with pytest.warns(BarsWarning, match=r"'FB', 'META'.*symbol="):
        assert_same(load_bars(DAILY.assign(symbol=["FB"] * 20 + ["META"] * 40)))


def test_extra_columns_are_kept_on_request():
    text = lines(HEADER + ",Adj Close,Change %,note,RSI", ROW + ",{a},-1.5%,hello,{i}")
    text[3] = text[3].removesuffix("2")
    assert_same(load(text, adjust=False))
    bars = load(text, extra=True)
    assert list(bars.columns[5:]) == ["Change %", "RSI"]
    assert bars["Change %"].iloc[0] == -0.015
    np.testing.assert_array_equal(load(text, extra=["RSI"])["RSI"][:4], [0, 1, np.nan, 3])
    with pytest.raises(BarsError, match="'hello' on line 2"):
        load(text, extra=["note"])
    with pytest.raises(BarsError, match="'MACD'"):
        load(text, extra=["MACD"])


def test_a_volume_that_cannot_be_placed_is_warned_of():
    rows = lines("", "{t:%F},{v},{c},{h},{l},{o}")
    with pytest.warns(BarsWarning, match='columns={"volume": 1}'):
        assert_same(load(rows), DAILY.assign(volume=0.0))
    assert_same(load(rows, columns={"volume": 1}))


def test_a_running_total_is_not_the_volume_but_a_rising_volume_is():
    totals = DAILY.assign(volume=DAILY["volume"].cumsum())
    rising = lines("", bars=totals)
    assert_same(load([f"{row},{v}" for row, v in zip(rising, DAILY["volume"], strict=True)]))
    assert_same(load([f"{row},{trades}" for trades, row in enumerate(rising)]), totals)
