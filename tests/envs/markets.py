"""Bars of any length, zone and calendar, cut from one underlying path of quarter-hour prices."""

from typing import NamedTuple

import numpy as np
import pandas as pd

TICK = pd.Timedelta(minutes=15)
ZONES = (
    "UTC",
    "America/New_York",
    "Europe/London",
    "Asia/Tokyo",
    "Asia/Kolkata",
    "Pacific/Auckland",
)
CALENDARS = ("always", "weekdays", "session")
LENGTHS = ("30min", "1h", "4h", "1D", "1W")


class Listing(NamedTuple):
    length: str
    zone: str = "UTC"
    calendar: str = "always"
    stamped_at_close: bool = False


def paths(random, count, days=120, correlation=0.8):
    """Log returns by the end of each quarter of an hour, over both continents' clock changes."""
    times = pd.date_range("2021-02-01", periods=96 * days, freq=TICK, tz="UTC") + TICK
    shared, own = random.normal(size=(len(times), 1)), random.normal(size=(len(times), count))
    return pd.DataFrame(1e-3 * (correlation**0.5 * shared + (1 - correlation) ** 0.5 * own), times)


def cut(returns, listing):
    """The bars, and for each the true times of its "open" and its "close"."""
    after = 100 * np.exp(returns.cumsum())
    ticks = pd.DataFrame({"before": after.shift(fill_value=100.0), "after": after})
    ticks = ticks.assign(open=ticks.index - TICK, close=ticks.index)
    clock = pd.DatetimeIndex(ticks["open"]).tz_convert(listing.zone).tz_localize(None)
    is_open = (clock.day_of_week < 5) | (listing.calendar == "always")
    is_open &= ((clock.hour >= 9) & (clock.hour < 16)) | (listing.calendar != "session")
    ticks, clock = ticks[is_open], clock[is_open]
    if listing.length == "1W":
        starts = clock.to_period("W").start_time
    else:
        starts = clock.floor(listing.length)
    if pd.Timedelta(listing.length) <= pd.Timedelta(hours=1):  # An hour may come twice.
        starts = pd.DatetimeIndex(ticks["open"]) - (clock - starts)
    else:
        starts = starts.tz_localize(listing.zone, nonexistent="shift_forward", ambiguous=True)
    groups = ticks.groupby(starts.tz_convert(listing.zone))
    first, last = groups.first(), groups.last()
    bars = pd.DataFrame({"open": first["before"], "close": last["after"], "volume": 1e6})
    bars["high"] = np.maximum(groups["after"].max(), bars["open"])
    bars["low"] = np.minimum(groups["after"].min(), bars["open"])
    truth = pd.DataFrame({"open": first["open"], "close": last["close"]})
    stamps = pd.DatetimeIndex(truth["close"] if listing.stamped_at_close else bars.index)
    stamps = stamps.tz_convert(listing.zone).rename("time")
    return bars.set_axis(stamps)[["open", "high", "low", "close", "volume"]], truth.set_axis(stamps)


def random_listings(random, count):
    """Each has a zone of its own, since bars with the same times are taken to open together."""
    zones = random.permutation(ZONES)[:count]
    return [Listing(random.choice(LENGTHS), zone, random.choice(CALENDARS)) for zone in zones]
