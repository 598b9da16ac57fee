"""A column that may be the volume or the symbol is used or named."""

import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_bars
from tests.envs.prices.writing import DAILY, HEADER, ROW, assert_same, lines, load, with_cell
from tests.envs.samples import random_walk

PRICES = "Date,Open,High,Low,Close"
BARE = ROW.removesuffix(",{v}")
NO_VOLUME = DAILY.assign(volume=0.0)
OTHER = random_walk(60, seed=1, price=7.0)


@pytest.mark.parametrize("name", ["volumn", "Voulme", "vlm", "Määrä", "amount", "Turnover", ""])
@pytest.mark.parametrize("rows", [1, 2, 60])
def test_a_column_that_may_be_the_volume_is_named_and_both_answers_work(name, rows):
    text = lines(f"{PRICES},{name}", bars=DAILY[:rows])
    with pytest.warns(BarsWarning, match=rf"column '?{name or 5}.*\"volume\": 5.*\"volume\": None"):
        assert_same(load(text), NO_VOLUME[:rows])
    assert_same(load(text, columns={"volume": 5}), DAILY[:rows])
    assert_same(load(text, columns={"volume": None}), NO_VOLUME[:rows])


@pytest.mark.parametrize(
    ("names", "cells"),
    [("traded", "100"), ("traded", "{k}K"), ("volumn", "{v} lots"), ("Volume,traded", "0,{v}")],
)
def test_so_is_one_that_is_constant_or_has_units_or_stands_beside_an_empty_volume(names, cells):
    with pytest.warns(BarsWarning, match=f"may be in column '{names.split(',')[-1]}'"):
        load(lines(f"{PRICES},{names}", f"{BARE},{cells}"))


def test_columns_that_cannot_be_the_volume_are_only_noted():
    text = lines(f"n,{PRICES},Adj Close,Change %,EMA,MACD", "{i}," + BARE + ",{a},3%,{c},-{i}")
    notes = load(text, adjust=False).attrs["notes"]
    assert "unused columns: 'n', 'Adj Close', 'Change %', 'EMA', 'MACD'" in notes


def test_a_feature_is_a_suspect_only_by_its_name():
    load_bars(DAILY.rename(columns={"volume": "RSI"}), extra=True)
    with pytest.warns(BarsWarning, match="'volumn'"):
        load_bars(DAILY.rename(columns={"volume": "volumn"}), extra=True)


@pytest.mark.parametrize("mark", ["-1", "-1.0", "-999"])
def test_a_volume_that_is_marked_as_absent_is_zero_with_a_warning(mark):
    with pytest.warns(BarsWarning, match="means that there is none"):
        assert_same(load(lines(HEADER, f"{BARE},{mark}")), NO_VOLUME)


def test_a_volume_of_minus_one_on_some_rows_is_zero_there():
    with pytest.warns(BarsWarning, match="0 on lines 3, 5"):
        bars = load(with_cell(with_cell(lines(), 3, 5, "-1"), 5, 5, "-1"))
    assert_same(
        bars, DAILY.assign(volume=DAILY["volume"].mask(bars.index.isin(bars.index[[1, 3]]), 0))
    )


def panel(name, first, second, bars=(DAILY, OTHER)):
    frames = [
        each.assign(**{name: label}) for each, label in zip(bars, (first, second), strict=True)
    ]
    return pd.concat(frames).sort_index(kind="stable")


@pytest.mark.parametrize("name", ["tic", "Stock Symbol", "Wertpapier", "market"])
@pytest.mark.parametrize("labels", [("AAA", "BBB"), ("btc-usd", "eth-usd"), (7203, 6758)])
def test_a_symbol_column_is_found_whatever_it_is_called(name, labels):
    text = panel(name, *labels).to_csv().encode()
    with pytest.raises(BarsError, match=rf"'{name}'.*'{labels[0]}', '{labels[1]}'.*symbol="):
        load(text)
    assert_same(load(text, symbol=labels[0]))
    assert_same(load_bars(panel(name, *labels), symbol=labels[1]), OTHER)


def test_it_is_found_beside_a_column_that_only_sounds_like_one():
    frame = panel("papier", "AAA", "BBB").assign(series="EQ")
    with pytest.raises(BarsError, match="'papier'"):
        load_bars(frame)
    assert_same(load_bars(frame, symbol="AAA"))


@pytest.mark.parametrize("bars", [(DAILY[::2], OTHER[1::2]), (DAILY[:30], OTHER[30:])])
def test_instruments_whose_times_never_meet_are_warned_of(bars):
    frame = panel("papier", "AAA", "BBB", bars)
    for columns, named in ((None, True), ({"symbol": None}, False)):
        notes = []
        assert len(load_bars(frame, columns=columns, on_note=notes.append)) == 60
        assert (
            any(n.is_warning and "'papier' may name instruments" in str(n) for n in notes) == named
        )
    assert_same(load_bars(frame, symbol="AAA"), bars[0])


def test_other_labels_are_not_taken_for_symbols():
    assert_same(load_bars(DAILY.assign(weekday=DAILY.index.day_name(), mood=["UP", "DOWN"] * 30)))
