# ruff: noqa: RUF001
import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_bars
from tests.envs.prices.writing import (
    DAILY,
    HEADER,
    HOURLY,
    UTC,
    assert_same,
    lines,
    load,
    with_cell,
)
from tests.envs.samples import random_walk


def spelt(time, bars):
    return lines(HEADER, f'"{time}"' + ",{o},{h},{l},{c},{v}", bars)


@pytest.mark.parametrize(
    "pattern",
    [
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%m/%d", "%Y. %m. %d.", "%Y%m%d"),
        *("%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%y%m%d", "%d%m%y", "%d%m%Y", "%m%d%Y", "%Y%m%d.0"),
        *("%d %b %Y", "%B %d, %Y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%b-%d", "%d-%b-%y", "%y-%b-%d"),
        *("%Y년 %m월 %d일", "%Y-%m-%d 00:00:00", " %Y-%m-%d "),
    ],
)
def test_a_spelling_of_dates_is_read(pattern):
    assert_same(load(spelt(f"{{t:{pattern}}}", DAILY)))


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y, %H:%M", "%Y%m%d%H%M"),
        *("%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%Y%m%d %H%M", "%a %b %d %H:%M:%S %Y"),
        *("%Y-%m-%d_%H:%M:%S,000", "%b %d, %Y %I:%M%p"),
    ],
)
def test_a_spelling_of_times_is_read(pattern):
    assert_same(load(spelt(f"{{t:{pattern}}}", HOURLY)), HOURLY)


@pytest.mark.parametrize("pattern", ["%Y-%m-%d %I-%p", "%Y%m%d%H", "%d/%m/%Y %I %p"])
def test_whole_hours_are_read(pattern):
    bars = HOURLY.set_axis(HOURLY.index.floor("h"))
    assert_same(load(spelt(f"{{t:{pattern}}}", bars)), bars)


@pytest.mark.parametrize("pattern", ["%Y-%m", "%b %Y", "%m/%Y"])
def test_months_are_read(pattern):
    bars = random_walk(30, freq="MS", start="2019-01-01")
    assert_same(load(spelt(f"{{t:{pattern}}}", bars)), bars)


def test_taiwans_years_are_read():
    assert load([HEADER, "113/01/02,5,6,4,5,1"]).index[0] == pd.Timestamp("2024-01-02")


def test_a_price_that_is_missing_does_not_make_its_column_the_time():
    bars = random_walk(30, price=45_000.0).tz_localize("UTC")
    with pytest.warns(BarsWarning, match="missing price"):
        assert_same(load(with_cell(spelt("{s}", bars)[1:], 1, 1, "NaN")), bars[1:])


def test_months_can_be_named_in_other_languages():
    dates = ["3 févr. 2024", "4. März 2024", "5 de mayo de 2024", "6 juil. 2024", "7 дек. 2024 г."]
    bars = load([HEADER] + [f"{date},5,6,4,5,1" for date in dates])
    assert list(bars.index.strftime("%m-%d")) == ["02-03", "03-04", "05-05", "07-06", "12-07"]


@pytest.mark.parametrize(
    "time", ["{s}", "{s}.0", "{s}000", "{s}000000", "{s}000000000", "{s:.9e}", "{s:,}"]
)
def test_an_epoch_is_read_in_any_unit(time):
    assert_same(load(spelt(time, UTC)), UTC)


def test_an_epoch_may_change_unit_or_pass_through_1970():
    assert_same(load(spelt("{s}", UTC)[:30] + spelt("{s}000", UTC)[30:]), UTC)
    old = random_walk(60, freq="YS", start="1962-01-01").tz_localize("UTC")
    assert_same(load(spelt("{s}", old)), old)
    assert_same(load(spelt("{s}000", old)), old)


def test_an_epoch_that_a_spreadsheet_rounded_is_refused_unless_there_is_a_date_too():
    with pytest.raises(BarsError, match="spreadsheet has rounded"):
        load(spelt("{s:.5E}", DAILY))
    assert_same(load(lines("Unix," + HEADER, "{s:.5E},{t:%Y-%m-%d},{o},{h},{l},{c},{v}")))


def test_serial_day_numbers_are_read():
    assert_same(load(spelt("{x}", DAILY)))
    assert_same(load(spelt("{x:de.6f}", HOURLY)), HOURLY)


@pytest.mark.parametrize(
    "time", ["{t}", "{t:%d/%m/%Y %H:%M %z}", "{t:%Y-%m-%d %H:%M %Z}", "{t:%d.%m.%Y %H:%M GMT%z}"]
)
def test_offsets_that_change_with_the_season_keep_their_clock(time):
    bars = random_walk(80, freq="h", start="2023-10-28").tz_localize("UTC")
    bars = bars.tz_convert("Europe/Berlin")
    assert_same(load(spelt(time, bars), dayfirst=True), bars)


def test_times_with_and_without_an_offset_are_refused():
    with pytest.raises(BarsError, match="line 5 has no UTC offset"):
        load(with_cell(spelt("{t}", UTC), 5, 0, "2023-12-06 06:30"))


def test_dates_that_could_be_day_or_month_first_need_the_option():
    bars = random_walk(10, start="2024-03-01")
    text = spelt("{t:%d/%m/%Y}", bars)
    with pytest.raises(BarsError, match=r"'01/03/2024' on line 2.*dayfirst="):
        load(text)
    assert_same(load(text, dayfirst=True), bars)
    assert load(text, dayfirst=False).index[1] == pd.Timestamp("2024-02-03")


def test_ambiguous_dates_with_dots_are_day_first_with_a_warning():
    bars = random_walk(10, start="2024-03-01")
    with pytest.warns(BarsWarning, match=r"day first.*dayfirst="):
        assert_same(load(spelt("{t:%d.%m.%Y}", bars)), bars)


def test_one_late_date_decides_the_order_for_the_whole_file():
    bars = random_walk(3000, freq="6min", start="2024-03-01")
    assert_same(load(spelt("{t:%m/%d/%Y %H:%M}", bars)), bars)


def test_dayfirst_does_not_touch_year_first_dates_and_cannot_force_the_impossible():
    assert_same(load(spelt("{t:%Y/%m/%d}", DAILY), dayfirst=True))
    with pytest.raises(BarsError, match=r"'20/11/2023' on line 2.*dayfirst="):
        load(spelt("{t:%d/%m/%Y}", DAILY), dayfirst=False)


def test_two_digit_years_cross_the_century():
    bars = random_walk(70, freq="360D", start="1955-01-20")
    assert_same(load(spelt("{t:%m/%d/%y}", bars)), bars)


@pytest.mark.parametrize("line", [2, 9, 61])
@pytest.mark.parametrize(
    "cell", ["2023-02-30", "2023-13-01", "0223-11-27", "2023-11-27 25:00", "7"]
)
def test_a_bar_with_an_impossible_time_is_refused_by_line(cell, line):
    with pytest.raises(BarsError, match=f"'{cell}' on line {line}, column 'Date'"):
        load(with_cell(lines(), line, 0, cell))


def test_a_file_that_mixes_day_first_and_month_first_is_refused():
    with pytest.raises(BarsError, match="'11/27/2023' on line 9"):
        load(with_cell(spelt("{t:%d/%m/%Y}", DAILY), 9, 0, "11/27/2023"))


@pytest.mark.parametrize("header", ["", "Date,Time,Open,High,Low,Close,Volume"])
@pytest.mark.parametrize("clock", ["%H:%M", "%H%M", "%H%M%S", "%I:%M:%S %p"])
def test_date_and_time_can_be_two_columns(header, clock):
    row = "{t:%Y%m%d},{t:" + clock + "},{o},{h},{l},{c},{v}"
    assert_same(load(lines(header, row, HOURLY)), HOURLY)


def test_a_dataframe_can_hold_the_time_of_day_apart():
    frame = HOURLY.assign(Time=HOURLY.index.time).set_axis(HOURLY.index.normalize())
    assert_same(load_bars(frame), HOURLY)


def test_row_numbers_and_prices_are_not_taken_for_times():
    dear = random_walk(price=45_000.0)
    for frame in (dear.reset_index(drop=True), dear.set_axis(list(range(40_000, 40_300)))):
        with pytest.raises(BarsError, match="no column holds dates"):
            load_bars(frame)
    with pytest.raises(BarsError, match="as a date"):
        load(spelt("{i}", DAILY))


def timed(header, spell, bars=HOURLY):
    rows = lines("", "{o},{h},{l},{c},{v}", bars)
    names = [f"{header},Open,High,Low,Close,Volume"] if header else []
    return names + [f"{spell(time)},{row}" for time, row in zip(bars.index, rows, strict=True)]


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        *(("Time", each) for each in ("%FD%T.000000000", "%d%b%Y:%T", "%H:%M %d/%m/%Y")),
        *(("", each) for each in ("%d.%m.%Y %H.%M", "%F %H.%M.%S", "%T,%F", "%F,%I:%M,%p")),
        ("Date,Time", "%F,%H.%M.%S"),
        ("Date,Time,AM/PM", "%F,%I:%M,%p"),
        ("Date,Hour,Minute", "%F,%H,%M"),
        ("Year,Month,Day,Time", "%Y,%b,%d,%T"),
        ("Day,Month,Year,Hour,Minute,Second", "%d,%m,%Y,%H,%M,%S"),
    ],
)
def test_a_time_can_be_spread_over_columns_or_have_other_marks(header, pattern):
    assert_same(load(timed(header, lambda time: time.strftime(pattern))), HOURLY)


@pytest.mark.parametrize(
    ("header", "spell"),
    [
        ("Date,Time", lambda t: f"{t:%F},{(t.hour + t.minute / 60) / 24:.9f}"),
        ("Time", lambda t: f"{t:%F} {'오후' if t.hour > 11 else '오전'} {t:%I:%M:%S}"),
        ("Time", lambda t: f"{t:%F} {'下午' if t.hour > 11 else '上午'}{t:%I:%M}"),
        ("Time", lambda t: (int(t.timestamp()) + 62_135_596_800) * 10**7),
    ],
    ids=["a share of the day", "korean", "chinese", ".net ticks"],
)
def test_a_time_can_be_in_a_spreadsheets_or_a_platforms_own_form(header, spell):
    assert_same(load(timed(header, spell)), HOURLY)


def test_nanoseconds_in_1990_are_not_ticks():
    bars = random_walk(60, freq="min", start="1990-03-01").tz_localize("UTC")
    assert_same(load(timed("Time", lambda time: time.value, bars)), bars)


def test_a_clock_without_its_zeros_can_be_minutes_after_midnight():
    bars = random_walk(60, freq="min")
    assert_same(load(timed("Date,Time", lambda t: f"{t:%F},{t.minute}", bars)), bars)


def test_six_digits_are_a_year_and_a_month_only_if_no_day_passes_the_12th():
    months, days = (random_walk(30, freq=freq, start="2020-01-01") for freq in ("MS", "D"))
    months.index -= pd.DateOffset(years=10)
    assert_same(load(timed("Date", lambda time: f"{time:%Y%m}", months)), months)
    assert_same(load(timed("Date", lambda time: f"{time:%y%m%d}", days)), days)


def test_the_ticker_pm_is_not_the_afternoon():
    bars = DAILY.shift(9, freq="h")
    assert_same(load(timed("", lambda time: f"{time},PM", bars)), bars)


def test_calendar_features_do_not_replace_a_dataframes_times():
    parts = {name: getattr(HOURLY.index, name) for name in ("year", "month", "day", "hour")}
    assert_same(load_bars(HOURLY.assign(**parts)), HOURLY)
