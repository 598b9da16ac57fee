import io

import pandas as pd
import pytest

from fox_envs import BarsError, BarsWarning, load_bars
from fox_envs._prices.times.zones import first_bar_at, shared_zone
from tests.envs.prices.writing import DAILY, HEADER, UTC, assert_same, lines, load
from tests.envs.samples import random_walk

PRICES = ",{o},{h},{l},{c},{v}"
NEW_YORK = "America/New_York"


def zoned(zone, count=400, freq="23h", start="2018-01-01"):
    return random_walk(count, freq=freq, start=start).tz_localize("UTC").tz_convert(zone)


def at(*times):
    return [HEADER, *(f"{time},5,6,4,5,{volume}" for volume, time in enumerate(times, 1))]


def clock(bars):
    return list(bars.index.tz_localize(None))


@pytest.mark.parametrize("offset", ["+10:00", "+1000", "+10", "-03:30", "+05:45", " +10:00"])
def test_daily_bars_with_an_offset_keep_their_dates(offset):
    bars = load(lines(HEADER, "{t}" + offset + PRICES))
    assert clock(bars) == clock(DAILY)
    assert bars.index[0] == pd.Timestamp(f"{DAILY.index[0]}{offset}")
    assert first_bar_at(bars.index, DAILY.index[1]) == 1


@pytest.mark.parametrize(
    "zone",
    [NEW_YORK, "Europe/London", "America/Sao_Paulo", "Australia/Lord_Howe", "Asia/Tehran", "UTC"],
)
def test_the_clock_is_the_files_own_in_a_long_file_in_its_end_and_after_parquet(zone):
    written = zoned(zone)
    for part in (written, written[-20:]):
        bars = load(lines(HEADER, "{t}" + PRICES, part[::-1]))
        assert clock(bars) == clock(part)
        assert_same(bars.tz_convert(zone), part)
        assert pd.read_parquet(io.BytesIO(bars.to_parquet())).to_csv() == bars.to_csv()
        assert load(bars.to_parquet()).to_csv() == bars.to_csv()


def test_a_dataframe_of_times_with_several_offsets_keeps_its_clock():
    bars = zoned(NEW_YORK)
    assert_same(load_bars(bars.set_axis([pd.Timestamp(str(time)) for time in bars.index])), bars)


def test_a_brokers_own_summer_time_keeps_its_instants_and_its_dates():
    times = ["2024-03-08 00:00+02:00", "2024-03-11 00:00+03:00", "2024-03-12 00:00+02:00"]
    with pytest.warns(BarsWarning, match=r"no time zone.*shown in UTC\+03:00.*timezone="):
        index = load(at(*times)).index
    assert list(index) == list(map(pd.Timestamp, times))
    assert list(index.day) == [8, 11, 12]
    assert list(load(at(*times), timezone="UTC").index.hour) == [22, 21, 22]


def test_rows_from_several_zones_keep_their_instants():
    text = at("2024-03-08 20:00+09:00", "2024-03-08 12:00Z", "2024-03-08 08:00-05:00")
    with pytest.warns(BarsWarning, match="shown in UTC-05:00"):
        assert list(load(text).index.hour) == [6, 7, 8]


@pytest.mark.parametrize("zone", [NEW_YORK, "Europe/Dublin"])
@pytest.mark.parametrize("freq", ["h", "20min"])
@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_rows_decides_an_hour_that_repeats(zone, freq, step):
    bars = zoned(zone, 60, freq, "2023-11-04 20:00" if zone == NEW_YORK else "2023-10-28 20:00")
    text = lines(HEADER, "{t:%F %T}" + PRICES, bars[::step])
    with pytest.raises(BarsError, match="timezone="):
        load(text)
    assert_same(load(text, timezone=zone), bars)


def test_a_repeated_hour_that_is_there_once_is_the_first_with_a_warning():
    with pytest.warns(BarsWarning, match=r"showed twice.*line 3"):
        bars = load(at("2023-11-05 00:30", "2023-11-05 01:30"), timezone=NEW_YORK)
    assert bars.index[1] == pd.Timestamp("2023-11-05 01:30-04:00")


def test_a_skipped_time_is_refused_but_a_date_without_its_midnight_is_read():
    with pytest.raises(BarsError, match="on line 3 did not exist in America/New_York"):
        load(at("2024-03-10 01:30", "2024-03-10 02:30"), timezone=NEW_YORK)
    bars = load(at("2018-11-03", "2018-11-04", "2018-11-05"), timezone="America/Sao_Paulo")
    assert list(bars.index.day) == [3, 4, 5]


def test_epochs_are_shown_in_a_stated_zone():
    text = lines(HEADER, "{s}" + PRICES, UTC)
    assert_same(load(text, timezone="Asia/Tokyo"), UTC.tz_convert("Asia/Tokyo"))
    with pytest.raises(ValueError, match=r"timezone must be.*'Mars'"):
        load(text, timezone="Mars")


def test_a_time_is_found_on_the_bars_clock_though_it_was_skipped_or_repeated():
    days = pd.bdate_range("2018-10-29", periods=10, tz="America/Sao_Paulo")
    assert days[first_bar_at(days, pd.Timestamp("2018-11-04"))].day == 5
    assert first_bar_at(days, pd.Timestamp("2019-01-01")) == 10
    night = pd.date_range("2023-11-05", periods=8, freq="30min", tz=NEW_YORK)
    assert first_bar_at(night, pd.Timestamp("2023-11-05 01:15")) == 3
    assert first_bar_at(night, pd.Timestamp("2023-11-05 01:15-05:00")) == 5


def test_series_share_a_zone_only_if_all_keep_their_clocks():
    year = zoned(NEW_YORK).index
    winter, summer = year[:20].tz_convert("-05:00"), year[200:220].tz_convert("-04:00")
    assert str(shared_zone([winter, year])) == NEW_YORK
    assert str(shared_zone([winter, summer, DAILY.index])) == NEW_YORK
    assert shared_zone([year, year.tz_convert("UTC")]) is None
    assert shared_zone([DAILY.index]) is None
