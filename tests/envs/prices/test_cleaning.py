import logging

import numpy as np
import pytest

from fox_envs import BarsError, BarsWarning
from tests.envs.prices.writing import (
    DAILY,
    HEADER,
    ROW,
    assert_same,
    lines,
    load,
    load_quietly,
    with_cell,
)

TEXT = lines()


def test_a_file_with_the_newest_bar_first_gives_the_same_bars(caplog):
    with caplog.at_level(logging.INFO, "fox_envs"):
        bars = load(lines(bars=DAILY[::-1]))
    assert_same(bars)
    assert any("newest bar came first" in note for note in bars.attrs["notes"])
    assert caplog.messages == bars.attrs["notes"]


def test_shuffled_rows_are_sorted_with_a_warning():
    with pytest.warns(BarsWarning, match="out of order"):
        assert_same(load(lines(bars=DAILY.sample(frac=1, random_state=0))))


def test_equal_duplicates_are_dropped_and_conflicting_ones_refused():
    doubled = TEXT[:5] + TEXT[4:]
    with pytest.warns(BarsWarning, match=r"1 duplicate row \(line 6\)"):
        assert_same(load(doubled))
    with pytest.raises(BarsError, match="line 5 and line 6 are both at 2023-11-23"):
        load(with_cell(doubled, 6, 4, "1490"))


@pytest.mark.parametrize(
    ("column", "cell", "name"),
    [
        (1, "0", "open"),
        (3, "-37.63", "low"),
        (4, "(5)", "close"),
        (2, "inf", "high"),
        (5, "-1", "volume"),
    ],
)
def test_an_impossible_value_is_refused_by_line(column, cell, name):
    with pytest.raises(BarsError, match=f"the {name} on line 13"):
        load(["title", "", *with_cell(TEXT, 11, column, cell)])


def test_a_missing_volume_is_zero_with_a_warning():
    with pytest.warns(BarsWarning, match="volume to 0 on line 3"):
        assert load(with_cell(TEXT, 3, 5, "-"))["volume"].iloc[1] == 0


@pytest.mark.parametrize("at", [2, 30, 61])
@pytest.mark.parametrize(
    "line",
    [HEADER, "Total,1,2,3,4,5", "Downloaded as of 01-19-2024 10:00am", "2023-12-01,0.24 Dividend"],
)
def test_a_line_that_is_no_bar_is_dropped_with_a_warning(line, at):
    with pytest.warns(BarsWarning, match=f"dropped 1.*line {at + 1}"):
        assert_same(load([*TEXT[:at], line, *TEXT[at:]]))


def test_blank_rows_are_dropped_quietly_and_still_counted_as_lines():
    text = [*TEXT[:3], "", "  ", ",,,,,", *TEXT[3:], ",,"]
    assert_same(load(text))
    with pytest.raises(BarsError, match="line 9"):
        load(with_cell(text, 9, 1, "x"))


def test_a_null_first_row_is_reported_like_any_other():
    with pytest.warns(BarsWarning, match=r"missing price \(line 2\)"):
        assert_same(load([HEADER, "2023-11-19" + ",null" * 5, *TEXT[1:]]))


def test_a_line_with_too_many_or_too_few_fields_is_refused():
    with pytest.raises(BarsError, match="line 8 has 7 fields"):
        load(with_cell(TEXT, 8, 1, "1,500.25"))
    with pytest.raises(BarsError, match="line 2 has 7 fields"):
        load(lines(HEADER, "{t},{o},{h},{l},{c},12,500"))
    with pytest.raises(BarsError, match="line 8 has 5 fields"):
        load([*TEXT[:7], TEXT[7].rsplit(",", 1)[0], *TEXT[8:]])


def test_a_last_line_that_was_cut_short_is_dropped():
    with pytest.warns(BarsWarning, match=r"line 61.*cut short"):
        assert_same(load([*TEXT[:-1], TEXT[-1].rsplit(",", 1)[0][:-4]]), DAILY[:-1])


def test_an_optional_last_column_may_be_left_off():
    assert_same(load([HEADER + ",Note", *TEXT[1:9], TEXT[9] + ",earnings", *TEXT[10:]]))


def test_a_quote_may_span_lines_but_not_swallow_rows():
    text = lines(HEADER + ",Note", ROW + ",x")
    assert_same(load(with_cell(text, 4, 6, '"two\nlines"')))
    with pytest.raises(BarsError, match="line 10"):
        load(with_cell(with_cell(text, 9, 1, "x"), 4, 6, '"two\nlines"'))
    with pytest.raises(BarsError, match="line 4 opens a quote"):
        load(with_cell(text, 4, 6, '"open'))


def test_swapped_highs_and_lows_are_refused_and_a_stray_close_warns():
    with pytest.raises(BarsError, match="high is below the low"):
        load(lines("Date,Open,Low,High,Close,Volume"))
    with pytest.warns(BarsWarning, match="outside the low and high on 1 bar of 60"):
        load(with_cell(TEXT, 5, 4, "1700"))


@pytest.mark.parametrize("header", [HEADER, ""])
def test_damage_to_one_line_never_crashes_and_never_alters_another_bar(header):
    rng, clean = np.random.default_rng(0), lines(header, bars=DAILY[:12])
    loaded = 0
    for _ in range(50):
        text, line = list(clean), rng.integers(bool(header), len(clean))
        at = rng.integers(len(text[line]))
        junk = rng.choice(
            ["", ",", '"', "\n", " ", "-", ";", "e", "é", "\0", "99999999999999999999"]
        )
        text[line] = text[line][:at] + junk + text[line][at + rng.integers(3) :]
        untouched = DAILY[:12].drop(DAILY.index[line - bool(header)])
        try:
            bars = load_quietly(text)
        except BarsError:
            continue
        assert_same(bars.loc[untouched.index], untouched)
        loaded += 1
    assert loaded >= 20  # About half of these files load. Refusing them all must not pass.


def test_a_dividend_row_among_the_bars_is_dropped():
    rows = lines()
    rows.insert(5, "2023-11-23,0.24 Dividend,,,,")
    with pytest.warns(BarsWarning, match=r"missing price \(line 6\)"):
        assert_same(load(rows))
