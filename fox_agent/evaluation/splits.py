"""Chronological training, validation and test periods, for one split or a walk forward."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_envs._internal import first_bar_at

MIN_PERIOD_BARS = 20


@dataclass(frozen=True)
class Period:
    """A span of bars, from ``first`` to ``last`` inclusive."""

    first: pd.Timestamp
    last: pd.Timestamp

    def rows(self, index: pd.DatetimeIndex) -> range:
        """The row numbers of ``index`` that fall in the period."""
        return range(index.searchsorted(self.first), index.searchsorted(self.last, side="right"))

    def to_dict(self) -> dict[str, str]:
        return {"first": self.first.isoformat(), "last": self.last.isoformat()}

    @classmethod
    def from_dict(cls, saved: dict[str, str]) -> Period:
        return cls(pd.Timestamp(saved["first"]), pd.Timestamp(saved["last"]))


@dataclass(frozen=True)
class Fold:
    """One split: fit on ``train``, select the checkpoint on ``validation``, score on ``test``."""

    train: Period
    validation: Period
    test: Period

    def periods(self) -> dict[str, Period]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def learned(self, with_validation: bool) -> Period:
        """The period that an agent learns from."""
        return Period(self.train.first, self.validation.last) if with_validation else self.train

    def to_dict(self) -> dict[str, dict[str, str]]:
        return {name: period.to_dict() for name, period in self.periods().items()}

    @classmethod
    def from_dict(cls, saved: dict[str, dict[str, str]]) -> Fold:
        return cls(**{name: Period.from_dict(period) for name, period in saved.items()})


def shared_timeline(series: Iterable[pd.DataFrame]) -> pd.DatetimeIndex:
    """The union of all the series' bar times.

    All series are split at the same dates. If each were split by its own length, one's training
    period could overlap the test period of a correlated one.
    """
    return reduce(pd.DatetimeIndex.union, (bars.index for bars in series))


def row_at(timeline: pd.DatetimeIndex, date: str, setting: str) -> int:
    """The first row at or after ``date``, which is read in the bars' own time zone."""
    try:
        # The year must come first: pandas would read 01/10/2017 as January, whatever was meant.
        moment = pd.Timestamp(date) if re.match(r"\s*\d{4}", date) else pd.NaT
    except ValueError:
        moment = pd.NaT
    if moment is pd.NaT:
        raise InvalidInputError(f"{setting} must be a date such as 2021-06-30, not {date!r}")
    if moment.tz is not None and timeline.tz is None:
        raise InvalidInputError(f"{setting} has a UTC offset but the bars have none: leave it out")
    ends = timeline[[0, -1]] if moment.tz else timeline[[0, -1]].tz_localize(None)
    if not ends[0] <= moment <= ends[1]:
        raise InvalidInputError(
            f"{setting} {date} is outside the bars, which run from {timeline[0]} to {timeline[-1]}"
        )
    return first_bar_at(timeline, moment)


def make_folds(
    timeline: pd.DatetimeIndex,
    *,
    validation_fraction: float,
    test_fraction: float,
    folds: int = 1,
    rolling: bool = False,
    validation_start: str | None = None,
    test_start: str | None = None,
) -> list[Fold]:
    """Split ``timeline`` into walk-forward folds, with consecutive test periods up to its end.

    The fractions place the first fold, unless dates are given. Later folds keep the length of its
    validation period, and with ``rolling`` that of its training period too.
    """
    size = len(timeline)
    if test_start is None:
        first_test = size - round(size * test_fraction)
    else:
        first_test = row_at(timeline, test_start, "test_start")
    if validation_start is None:
        validation = round(size * validation_fraction)
    else:
        validation = first_test - row_at(timeline, validation_start, "validation_start")
        if validation <= 0:
            raise InvalidInputError(
                "validation_start must come before the start of the test period"
            )
    train = first_test - validation
    lengths = {"training": train, "validation": validation, "test": (size - first_test) // folds}
    for name, length in lengths.items():
        if length < MIN_PERIOD_BARS:
            raise InvalidInputError(
                f"a {name} period would have {max(length, 0)} of the {size:,} usable bars, and "
                f"needs at least {MIN_PERIOD_BARS}: give more bars, or change "
                + ("folds, " if folds > 1 else "")
                + "validation_fraction or test_fraction"
            )

    def period(start: int, stop: int) -> Period:
        return Period(timeline[start], timeline[stop - 1])

    edges = np.linspace(first_test, size, folds + 1).round().astype(int)
    return [
        Fold(
            train=period(start - first_test if rolling else 0, start - validation),
            validation=period(start - validation, start),
            test=period(start, stop),
        )
        for start, stop in pairwise(edges)
    ]
