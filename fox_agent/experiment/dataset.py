"""A run's prices: read, split, and kept in the run folder."""

from __future__ import annotations

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fox_agent.atomic import replacing
from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.files import read_json, write_json
from fox_agent.evaluation.market import COSTS, Market
from fox_agent.evaluation.splits import Fold, Period, make_folds, shared_timeline
from fox_agent.evaluation.wording import dates
from fox_agent.experiment.config import Config
from fox_agent.experiment.folder import RunFolder, bars_file
from fox_agent.experiment.messages import Message, caution, option
from fox_agent.experiment.reading import read_series
from fox_agent.experiment.sources import Source
from fox_envs import BarsWarning, Features, LeakWarning, Note

_OHLCV = 5


@dataclass(frozen=True)
class Dataset:
    """
    Attributes:
        market: The series, with the run's costs and orders.
        folds: The periods.
        features: One per fold, fitted on its training period alone.
        notes: What the loader inferred.
        cautions: What it dropped, and what looks wrong.
        leaks: Whether a feature seems to know the future.
    """

    market: Market
    folds: list[Fold]
    features: list[Features]
    notes: list[str]
    cautions: list[Note]
    leaks: bool

    @classmethod
    def read(cls, config: Config, source: Source) -> Dataset:
        """Read and split the bars that ``config`` names."""
        series, notes, cautions = read_series(config, source)
        market, split, trading = market_of(config, series), config.evaluation, config.trading
        folds = make_folds(
            shared_timeline(series.values()),
            validation_fraction=split.validation_fraction or 0,
            test_fraction=split.test_fraction or 0,
            folds=split.folds or 1,
            rolling=split.window == "rolling",
            validation_start=split.validation_start,
            test_start=split.test_start,
        )
        columns = list(next(iter(series.values())).columns[_OHLCV:])
        for fold in folds:
            market.check(fold, Features(lookback=trading.lookback).bars_needed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LeakWarning)
            features = [
                Features.fit(market.bars_in(fold.train), columns, trading.lookback)
                for fold in folds
            ]
            warnings.simplefilter("ignore", BarsWarning)
            # The env has the last word on costs and orders.
            market.env(next(iter(series)), folds[0].validation, features[0])
        leaks = dict.fromkeys(str(w.message) for w in caught if w.category is LeakWarning)
        cautions += [Note((text,)) for text in leaks][: len(columns)]
        return cls(market, folds, features, notes, cautions, bool(leaks))

    @property
    def data_warnings(self) -> list[str]:
        """The cautions as they are stored and reported, whoever started the run."""
        return [note.render(flags=True) for note in self.cautions]

    def warn(self) -> None:
        for note in self.cautions:
            caution(BarsWarning(*note.parts, source=note.source))

    def holds(self, config: Config, source: Source) -> bool:
        """Whether the bars that ``config`` names are these."""
        pairs = zip(
            read_series(config, source).series.values(), self.market.series.values(), strict=True
        )
        return all(theirs.equals(ours) for theirs, ours in pairs)

    def describe(self) -> list[str]:
        sizes = [f"{name}: {len(bars):,} bars" for name, bars in self.market.series.items()]
        lines = list(self.notes or sizes)
        for number, fold in enumerate(self.folds, 1):
            periods = ", ".join(f"{name} {dates(span)}" for name, span in fold.to_dict().items())
            lines.append(
                f"Fold {number}: {periods}" if len(self.folds) > 1 else f"Split: {periods}"
            )
        return lines

    def save(self, run: RunFolder) -> None:
        for number, bars in enumerate(self.market.series.values()):
            with replacing(run.path / bars_file(number)) as file:
                bars.to_parquet(file)
        for fold, features in enumerate(self.features):
            run.fold_folder(fold).mkdir(exist_ok=True)
            features.save(run.fold_folder(fold) / "features.json")
        document = {
            "series": list(self.market.series),
            "folds": [fold.to_dict() for fold in self.folds],
            "notes": self.notes,
            "cautions": self.data_warnings,
            "leaks": self.leaks,
        }
        write_json(run.path / "data.json", document)

    @staticmethod
    def is_saved(run: RunFolder) -> bool:
        return (run.path / "data.json").exists()

    @classmethod
    def load(cls, run: RunFolder) -> Dataset:
        """The run's own copy, which no later change to the user's files can alter."""
        saved = read_json(run.path / "data.json")
        series = {
            name: _read_kept(run.path / bars_file(number))
            for number, name in enumerate(saved["series"])
        }
        return cls(
            market_of(run.config, series),
            [Fold.from_dict(fold) for fold in saved["folds"]],
            [Features.load(run.fold_folder(fold) / "features.json") for fold in run.folds],
            saved["notes"],
            [Note((text,)) for text in saved["cautions"]],
            saved["leaks"],
        )

    def with_source(self, config: Config, source: Source) -> Dataset:
        """The last fold's features on the bars that ``config`` names, with the same periods."""
        series, notes, cautions = read_series(config, source)
        own = next(iter(self.market.series.values())).index
        had_volume = {bool(bars["volume"].any()) for bars in self.market.series.values()}
        for name, bars in series.items():
            _check_spacing(name, bars.index, own)
            if (has_volume := bool(bars["volume"].any())) not in had_volume:
                theirs, ours = ("volume", "without") if has_volume else ("no volume", "with")
                cautions.append(
                    Note((f"{name} has {theirs}, and the agent was trained {ours} it",))
                )
            if (bars.index.tz is None) != (own.tz is None):
                series[name] = bars.tz_localize("UTC" if own.tz else None)
                notes.append(f"{name}: times without a zone are taken as UTC")
        return dataclasses.replace(
            self, market=market_of(config, series), notes=notes, cautions=cautions
        )

    def period_from(self, row: int) -> Period:
        """From a row of the shared timeline to its end, less what the features need to warm up."""
        timeline = shared_timeline(self.market.series.values())
        needed = self.features[-1].bars_needed
        for name, bars in self.market.series.items():
            if len(bars) < needed + 2:
                raise InvalidInputError(
                    f"{name} has {len(bars)} bars, and a test needs {needed + 2}"
                )
            row = max(row, timeline.searchsorted(bars.index[needed]))
        for name, bars in self.market.series.items():
            if row >= len(timeline) or bars.index[-2] < timeline[row]:
                known = self.folds[-1].validation.last
                if bars.index[-2] > known:
                    raise InvalidInputError(
                        f"{name} has too few bars to test on from {timeline[row]}: it ends at "
                        f"{bars.index[-1]}"
                    )
                raise InvalidInputError(
                    Message(
                        f"{name} has no bars to test on: the agent was trained and chosen on "
                        f"those up to {known}. ",
                        option("test_start"),
                        " takes in earlier ones, though not as a fair test",
                    )
                )
        return Period(timeline[row], timeline[-1])


def market_of(config: Config, series: dict[str, pd.DataFrame]) -> Market:
    trading = config.trading
    menu = ("sizes", "stop_losses", "take_profits") if trading.bracket else ("positions",)
    return Market(
        series,
        costs={name: getattr(trading, name) for name in COSTS},
        capital=trading.initial_capital,
        menu={name: getattr(trading, name) for name in menu},
        reward=trading.reward,
    )


def time_dtype(run: RunFolder) -> Any:
    """The unit and the zone of the run's times, which all its series share."""
    return _read_kept(run.path / bars_file(0), columns=[]).index.dtype


def _read_kept(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    with path.open("rb") as file:
        try:
            return pd.read_parquet(file, columns=columns)
        except (ValueError, OSError) as error:
            raise InvalidInputError(f"{path} is damaged: restore it, or train again") from error


def _check_spacing(name: str, index: pd.DatetimeIndex, trained: pd.DatetimeIndex) -> None:
    if len(index) < 2:
        return
    theirs, ours = ((each[1:] - each[:-1]).median() for each in (index, trained))
    if not 2 / 3 < theirs / ours < 3 / 2:
        raise InvalidInputError(
            f"{name} has a bar every {_in_words(theirs)}, but the run was trained on one every "
            f"{_in_words(ours)}"
        )


def _in_words(spacing: pd.Timedelta) -> str:
    seconds = spacing.total_seconds()
    units = {"day": 86_400, "hour": 3_600, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= length), "second")
    count = seconds / units.get(unit, 1)
    return unit if count == 1 else f"{count:g} {unit}s"
