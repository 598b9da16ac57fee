"""A bar's time is its start, whichever ends a file gives."""

import json

import pandas as pd
import pytest

from fox_envs import load_bars
from tests.envs.prices.writing import assert_same, load
from tests.envs.samples import random_walk

BARS = random_walk(8, freq="5min", start="2022-09-14 10:00").tz_localize("UTC")
STARTS = BARS.index.asi8 // 1000
ENDS = STARTS + 300_000


@pytest.mark.parametrize(
    "times",
    [
        {"start": STARTS, "end": ENDS, "timestamp": ENDS},
        {"timestamp": ENDS - 1200, "end": ENDS, "begin": STARTS},
        {"time": ENDS, "bar_start": STARTS},
        {"closeTime": ENDS - 1, "open_ts": STARTS},
        {"timestamp": STARTS, "end": ENDS},
        {"timestamp": STARTS, "contract_start_time": STARTS[0] - 300_000},
        {"timestamp": ENDS, "end": ENDS},
        {"end": ENDS},
        {"close_time": ENDS - 1},
        {"endTime": ENDS - 1000},
        {"period_end": ENDS},
    ],
)
def test_the_start_is_taken_or_worked_out(times):
    records = BARS.assign(**times).astype(dict.fromkeys(times, str)).to_dict("records")
    assert_same(load(json.dumps({"data": {"rows": records}}).encode()), BARS)


def test_a_short_bar_and_a_gap_between_sessions_keep_their_starts():
    ends = pd.to_datetime(
        [f"2022-09-{d} {t}" for d in (14, 15) for t in ("14:30", "15:30", "16:00")]
    )
    ends = ends.union(ends[::3] - pd.Timedelta("1h"))
    bars = BARS.set_axis(ends.rename("Close Time"))
    parts = bars.assign(**{"Date": ends.strftime("%F"), "End Time": ends.strftime("%H:%M")})
    for source in (bars, bars.reset_index(), parts.reset_index(drop=True)):
        assert list(load_bars(source).index.strftime("%H:%M")) == 2 * [
            "12:30",
            "13:30",
            "14:30",
            "15:30",
        ]


@pytest.mark.parametrize(
    ("name", "ends", "starts"),
    [
        ("End Date", ["2022-09-15", "2022-09-16", "2022-09-19"], ["09-16", "09-19"]),
        ("close_time", pd.date_range("2022-09-15", periods=3), ["09-15", "09-16"]),
        ("period_end", ["2022-01-31", "2022-02-28", "2022-03-31"], ["02-01", "03-01"]),
    ],
)
def test_a_date_as_an_end_takes_in_that_day_and_a_midnight_does_not(name, ends, starts):
    bars = load_bars(BARS[:3].reset_index(drop=True).assign(**{name: ends}))
    assert list(bars.index.strftime("%m-%d"))[1:] == starts


def stamped(ends):
    """The same bars as a DataFrame, by index and by column, and as a file."""
    bars = BARS.set_axis(ends.rename("close_time"))
    return load_bars(bars), load_bars(bars.reset_index()), load(bars.to_csv().encode())


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("clock", ["0h", "16h", "23:59:59.999"])
@pytest.mark.parametrize(
    ("ends", "starts"),
    [("W-FRI", "W-MON"), ("W-SUN", "W-MON"), ("ME", "MS"), ("BME", "MS"), ("QE", "QS")],
)
def test_weeks_start_on_monday_and_months_on_the_first(ends, starts, clock, zone):
    ends = pd.date_range("2024-01-01", periods=8, freq=ends) + pd.Timedelta(clock)
    for bars in stamped(ends.tz_localize(zone)):
        assert list(bars.index) == list(pd.date_range("2024", periods=8, freq=starts, tz=zone))


def test_so_do_short_weeks_and_those_that_end_at_the_next_midnight():
    mondays = pd.date_range("2024-01-01", periods=8, freq="W-MON")
    for bars in stamped(mondays + pd.to_timedelta([3, 4, 4, 3, 4, 4, 4, 0], "D")):
        assert list(bars.index) == list(mondays)
    assert list(stamped(mondays + pd.Timedelta(7, "D"))[0].index) == list(mondays)


def test_a_day_that_closes_in_the_afternoon_starts_by_its_midnight():
    days = pd.bdate_range("2024-01-05", periods=8)
    for bars in stamped(days + pd.Timedelta("16h")):
        assert ((days - pd.Timedelta(1, "D") < bars.index) & (bars.index <= days)).all()
