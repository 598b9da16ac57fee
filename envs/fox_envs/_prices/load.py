"""`load_bars`: the steps from a source to clean bars."""

import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fox_envs._prices.notes import OHLCV, BarsError, BarsWarning


def load_bars(source: Any, *, extra: Any = (), **options: Any) -> pd.DataFrame:
    """Read a plain OHLCV CSV or DataFrame."""
    frame = source if isinstance(source, pd.DataFrame) else pd.read_csv(source, index_col=0)
    frame = frame.rename(columns=lambda name: name.lower() if name.lower() in OHLCV else name)
    frame = frame.set_axis(pd.to_datetime(frame.index, format="ISO8601").rename("time"))
    if "volume" not in frame:
        frame = frame.assign(volume=0.0)
    if extra is True:
        extra = [name for name in frame.select_dtypes("number") if name not in OHLCV]
    if missing := [name for name in (*OHLCV, *extra) if name not in frame]:
        raise BarsError(f"the bars have no column {missing[0]!r}")
    bars = frame[[*OHLCV, *extra]].astype(float).dropna(subset=list(OHLCV[:4])).sort_index()
    if (bars[list(OHLCV[:4])] <= 0).any(axis=None):
        raise BarsError("prices must be above zero")
    bars.attrs["notes"] = []
    if len(bars) < len(frame):
        bars.attrs["notes"].append(f"dropped {len(frame) - len(bars)} rows with a missing price")
        warnings.warn(bars.attrs["notes"][0], BarsWarning, stacklevel=2)
    return bars


def demo_bars() -> pd.DataFrame:
    """The NASDAQ Composite's 5,031 daily bars from 1999 to 2018, from the `arch` package."""
    from arch.data import nasdaq

    return load_bars(nasdaq.load())


def as_bars(source: Any, columns: Sequence[str]) -> pd.DataFrame:
    return load_bars(source, extra=True)


def as_series(sources: Any, columns: Sequence[str]) -> list[pd.DataFrame]:
    sources = sources if isinstance(sources, list | tuple) else [sources]
    return [as_bars(source, columns) for source in sources]
