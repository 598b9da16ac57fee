"""Time zones: inferring one from UTC offsets, applying `timezone=`, and finding a common zone."""

import datetime as dt
import zoneinfo
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np
import pandas as pd

from fox_envs._errors import BarsError, Option
from fox_envs._prices.notes import Notes, counted, listed
from fox_envs._prices.options import as_zone
from fox_envs._prices.table import Table

# Many zones share their rules. These are tried first, so that a note names a familiar one.
_MARKETS = (
    *("America/New_York", "America/Chicago", "America/Los_Angeles", "America/Denver"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Europe/Moscow", "Europe/Istanbul"),
    *("Australia/Sydney", "Pacific/Auckland", "America/Sao_Paulo", "America/Mexico_City"),
    *("America/Santiago", "Asia/Jerusalem", "Africa/Cairo"),
)
_PROBES = 50


def first_bar_at(index: pd.DatetimeIndex, time: pd.Timestamp) -> int:
    """The position of the first bar at or after `time`, or `len(index)` if there is none.

    A naive `time` is in the bars' local time. At a DST change, a nonexistent time gives the next
    bar, and an ambiguous one the earlier.
    """
    if time.tz is None or index.tz is None:
        index, time = index.tz_localize(None), time.tz_localize(None)
    reached = index >= time
    return int(reached.argmax()) if reached.any() else len(index)


def shared_zone(indexes: Iterable[pd.DatetimeIndex]) -> dt.tzinfo | None:
    """A zone in which every zone-aware index keeps its local times, or None."""
    aware = [index.as_unit("us") for index in indexes if index.tz is not None]
    if not aware:
        return None
    instants = np.concatenate([index.tz_convert(None) for index in aware])
    offsets = np.concatenate([index.tz_localize(None) for index in aware]) - instants
    own = (index.tz for index in aware if _fits(index.tz, instants, offsets))
    return next(own, None) or _zone_of(instants, offsets)


def to_common_zone(
    series: Mapping[str, pd.DataFrame], portfolio: bool
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Convert the series to one zone, taking naive times as UTC. Also returns notes on that.

    For an intraday `portfolio` that assumption could leak future prices, so it raises.
    """
    if len({str(bars.index.tz) for bars in series.values()}) < 2:
        return dict(series), []
    naive = [name for name, bars in series.items() if bars.index.tz is None]
    if portfolio and naive and any(_is_intraday(bars.index) for bars in series.values()):
        raise BarsError(
            f"the times of {listed(naive)} have no zone and the other assets' have one, so their "
            "intraday bars cannot be aligned: name the zone of those times, as in ",
            Option("timezone", '"America/New_York"'),
        )
    zone = shared_zone(bars.index for bars in series.values()) or "UTC"
    aware = {n: bars.tz_localize("UTC") if n in naive else bars for n, bars in series.items()}
    notes = ["times without a zone are taken as UTC"] * bool(naive)
    notes.append(f"all times are shown in {zone}")
    return {name: bars.tz_convert(zone) for name, bars in aware.items()}, notes


def _is_intraday(index: pd.DatetimeIndex) -> bool:
    return (index[1:] - index[:-1]).median() < pd.Timedelta(20, "h")


def localize_by_offsets(
    instants: np.ndarray, offsets: np.ndarray, notes: Notes
) -> pd.DatetimeIndex:
    """Localise UTC `instants` to a zone with the written `offsets`, keeping the local times."""
    known = ~np.isnat(instants)
    if not known.any():
        return pd.DatetimeIndex(instants)
    times, ahead = instants[known], offsets[known]
    if (zone := _zone_of(times, ahead)) is not None:
        fixed = isinstance(zone, dt.timezone)
        notes.info(f"times are in {zone}" if fixed else f"the UTC offsets change as in {zone}")
        return _in_zone(instants, zone)

    # No zone fits, as with a broker's own DST rules. Take the offset that moves the fewest bars to
    # another day, and on a tie the latest.
    days = (times + ahead).astype("datetime64[D]")
    offset = max(
        pd.unique(ahead[np.argsort(times)[::-1]])[:_PROBES],
        key=lambda each: np.count_nonzero((times + each).astype(days.dtype) == days),
    )
    zone = dt.timezone(offset.item())
    notes.warn(
        f"the UTC offsets change as in no time zone, so all times are shown in {zone}; "
        "for another, set ",
        Option("timezone"),
    )
    return _in_zone(instants, zone)


def in_stated_zone(
    times: pd.DatetimeIndex, zone: dt.tzinfo, table: Table, notes: Notes
) -> pd.DatetimeIndex:
    """Apply `timezone=`. Row order resolves the ambiguous hour at the end of DST."""
    notes.info(f"times are in {zone}")
    if times.tz is not None:
        return times.tz_convert(zone)
    known = ~times.isna()
    # A date stands for its first moment, even where the clocks skip midnight.
    are_dates = (times == times.normalize())[known].all()
    early, late = (
        times.tz_localize(
            zone, np.full(len(times), summer), "shift_forward" if are_dates else "NaT"
        )
        for summer in (True, False)
    )
    if (skipped := early.isna() & known).any():
        row = int(skipped.argmax())
        raise BarsError(
            f"{times[row]} on {table.place(row)} did not exist in {zone}, where the clocks went "
            "forward: correct it, or change ",
            Option("timezone"),
        )
    repeated = np.flatnonzero(early.asi8 != late.asi8)
    if times[known][0] > times[known][-1]:
        repeated = repeated[::-1]
    second, unsure = np.zeros(len(times), bool), np.zeros(len(times), bool)
    for _, night in pd.Series(times[repeated], repeated).groupby(times[repeated].normalize()):
        if (back := night.diff() < pd.Timedelta(0)).any():
            second[night.index] = back.cummax()
        elif (night.value_counts() == 2).all():
            second[night.index] = night.duplicated()
        else:
            unsure[night.index] = not are_dates
    if unsure.any():
        notes.warn(
            f"took {counted(int(unsure.sum()), 'time')} that the clocks of {zone} showed twice "
            f"to be the first of the two ({table.where(unsure)})"
        )
    return early.where(~second, late)


def _in_zone(instants: np.ndarray, zone: dt.tzinfo) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(instants).tz_localize("UTC").tz_convert(zone)


def _zone_of(instants: np.ndarray, offsets: np.ndarray) -> dt.tzinfo | None:
    """A zone that gives each instant its offset. Parquet can store only a fixed or a named one."""
    changes = np.flatnonzero(offsets[1:] != offsets[:-1])[:_PROBES]
    if not len(changes):
        return dt.timezone(offsets[0].item()) if offsets[0] else pd.DatetimeTZDtype(tz="UTC").tz
    spread = np.linspace(0, len(instants) - 1, _PROBES).astype(int)
    probes = [
        (instants[at].item().replace(tzinfo=dt.UTC), offsets[at].item())
        for at in (*changes, *(changes + 1), *spread)
    ]
    for zone in _named_zones():
        likely = all(time.astimezone(zone).utcoffset() == offset for time, offset in probes)
        if likely and _fits(zone, instants, offsets):
            return as_zone(zone.key)  # pandas 2 tells a ZoneInfo from its own zone of that name
    return None


def _fits(zone: dt.tzinfo, instants: np.ndarray, offsets: np.ndarray) -> bool:
    return bool((_in_zone(instants, zone).tz_localize(None) == instants + offsets).all())


def _named_zones() -> Iterator[zoneinfo.ZoneInfo]:
    yield from map(zoneinfo.ZoneInfo, _MARKETS)
    yield from _all_zones()


@cache
def _all_zones() -> list[zoneinfo.ZoneInfo]:
    return [zoneinfo.ZoneInfo(key) for key in sorted(zoneinfo.available_timezones()) if "/" in key]
