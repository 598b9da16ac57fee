"""A run's prices: read, split, and kept in the run folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fox_agent.errors import DamagedFileError, InvalidInputError
from fox_agent.evaluation.formatting import dates
from fox_agent.evaluation.market import COSTS, TERMS, Market
from fox_agent.evaluation.splits import Fold, Period, make_folds, shared_timeline
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.config.schema import SETTINGS
from fox_agent.experiment.config.settings import TradingSettings, price_budget
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.feature_functions import Derived
from fox_agent.experiment.data.new_bars import _check_spacing, column_warnings
from fox_agent.experiment.data.reading import read_series, standing_columns
from fox_agent.experiment.data.sources import Source
from fox_agent.experiment.isolation import quiet
from fox_agent.experiment.messages import Message, caution, option
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import FUNCTIONS, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing
from fox_agent.io.files import write_json
from fox_envs import BarsWarning, Features, Ledger, Note, suspected_leak
from fox_envs._internal import check_stamps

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
        derived: The functions that gave the series' last columns.
        has_test: False if the bars end with validation, which then stands in for the test period.
    """

    market: Market
    folds: list[Fold]
    features: list[Features]
    notes: list[str]
    cautions: list[Note]
    leaks: bool
    derived: Derived = dataclasses.field(default_factory=Derived)
    has_test: bool = True

    @classmethod
    def read(cls, config: Config, source: Source) -> Dataset:
        """Read and split the bars that ``config`` names."""
        series, notes, cautions = read_series(config, source)
        check_stamps(series)
        derived = Derived.add_to(series, user_code.gather(config.trading.features, source))
        split = config.evaluation
        folds = make_folds(
            shared_timeline(series.values()),
            validation_fraction=split.validation_fraction or 0,
            test_fraction=split.test_fraction or 0,
            folds=split.folds or 1,
            rolling=split.window == "rolling",
            validation_start=split.validation_start,
            test_start=split.test_start,
        )
        market, features = _fitted(config, series, folds)
        return cls(market, folds, features, notes, cautions, False, derived).screened(config)

    def screened(self, config: Config) -> Dataset:
        """With any leak in these bars named. A newer file's columns may have been made anew."""
        leaks = leaks_in(self.market.series, standing_columns(config))
        cautions = self.cautions + [Note((text,)) for text in leaks]
        return dataclasses.replace(self, cautions=cautions, leaks=self.leaks or any(leaks))

    def refitted(self, config: Config, folds: list[Fold]) -> Dataset:
        """The same bars under other settings."""
        series = self.market.series
        market, features = _fitted(config, series, folds, self.market.portfolio)
        return dataclasses.replace(self, market=market, folds=folds, features=features)

    def refolded(self, config: Config, fold: Fold) -> Dataset:
        """One fold with no test, and none of the bars that follow its validation period."""
        series = self.market.closed_by(fold.validation.last).series
        market = dataclasses.replace(market_of(config, series), portfolio=self.market.portfolio)
        cut = dataclasses.replace(self, market=market, has_test=False)
        return cut.refitted(config, [dataclasses.replace(fold, test=fold.validation)])

    def without_code(self) -> Dataset:
        return dataclasses.replace(self, derived=Derived())

    def budget(self, config: Config) -> dict[str, int]:
        """The default budget, for the fold that has the most bars to learn from."""
        learned = ["train", "validation"][: 1 + config.learns_validation]
        counts = (
            sum(len(bars) for name in learned for bars in self.market.bars_in(fold.periods()[name]))
            for fold in self.folds
        )
        return price_budget(max(counts), SETTINGS["steps_per_epoch"].default, config.counterfactual)

    @property
    def data_warnings(self) -> list[str]:
        """The cautions as they are stored and reported, whoever started the run."""
        return [note.render(flags=True) for note in self.cautions]

    def warn(self) -> None:
        warn_of(self.cautions)

    def holds(self, config: Config, source: Source) -> bool:
        """Whether the bars that ``config`` names are these."""
        theirs = read_series(config, source).series
        ours = (bars.drop(columns=[*self.derived.history]) for bars in self.market.series.values())
        pairs = zip(theirs.values(), ours, strict=True)
        return all(_in_utc(first).equals(_in_utc(second)) for first, second in pairs)

    def describe(self) -> list[str]:
        sizes = [f"{name}: {len(bars):,} bars" for name, bars in self.market.series.items()]
        lines = list(self.notes or sizes)
        for number, fold in enumerate(self._periods(), 1):
            periods = ", ".join(f"{name} {dates(span)}" for name, span in fold.items())
            lines.append(
                f"Fold {number}: {periods}" if len(self.folds) > 1 else f"Split: {periods}"
            )
        return lines

    def _periods(self) -> list[dict[str, Any]]:
        folds = (fold.to_dict().items() for fold in self.folds)
        return [{name: p for name, p in fold if name != "test" or self.has_test} for fold in folds]

    def save(self, run: RunFolder) -> None:
        self.save_features(run)
        save_bars(run.path, self.market.series)
        with checksums.rewriting(run.path, [FUNCTIONS, "data.json"]):
            if self.derived.history:
                with replacing(run.path / FUNCTIONS) as file:
                    file.write(self.derived.packed())
            document = {
                "series": list(self.market.series),
                "folds": self._periods(),
                "notes": self.notes,
                "cautions": self.data_warnings,
                "leaks": self.leaks,
                "functions": self.derived.history,
            }
            write_json(run.path / "data.json", document)

    def save_features(self, run: RunFolder) -> None:
        for folder, features in zip(map(run.fold_folder, run.folds), self.features, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            with checksums.rewriting(folder, ["features.json"]):
                features.save(folder / "features.json")

    @staticmethod
    def is_saved(run: RunFolder) -> bool:
        return (run.path / "data.json").exists()

    @classmethod
    def load(cls, run: RunFolder) -> Dataset:
        """The run's own copy, which no later change to the user's files can alter."""
        paths = [run.fold_folder(fold) / "features.json" for fold in run.folds]
        features = [Features.load(checksums.verified(path)) for path in paths]
        with checksums.reading(run.path / "data.json") as saved:
            series = read_kept(run, saved["series"])
            zone = next(iter(series.values())).index.tz
            folds = [_in_zone({"test": each["validation"]} | each, zone) for each in saved["folds"]]
            if len(folds) != len(features):
                raise DamagedFileError(run.path / "data.json")
            return cls(
                market_of(run.config, series),
                folds,
                features,
                list(saved["notes"]),
                [Note((text,)) for text in saved["cautions"]],
                saved["leaks"],
                Derived(saved.get("functions", {}), run.path / FUNCTIONS),
                "test" in saved["folds"][0],
            )

    def with_source(self, config: Config, source: Source) -> Dataset:
        """The last fold's features on the bars that ``config`` names, with the same periods."""
        series, notes, cautions = read_series(config, source)
        own = next(iter(self.market.series.values())).index
        had_volume = {bool(bars["volume"].any()) for bars in self.market.series.values()}
        for name, bars in series.items():
            _check_spacing(name, bars.index, self.market.series)
            if (has_volume := bool(bars["volume"].any())) not in had_volume:
                theirs, ours = ("volume", "without") if has_volume else ("no volume", "with")
                cautions.append(
                    Note((f"{name} has {theirs}, and the agent was trained {ours} it",))
                )
            if (bars.index.tz is None) != (own.tz is None):
                series[name] = bars.tz_localize("UTC" if own.tz else None)
                notes.append(f"{name}: times without a zone are taken as UTC")
            if own.tz and str(series[name].index.tz) == "UTC":  # as epochs are, in any market
                series[name] = series[name].tz_convert(own.tz)
        given = config.columns
        doubts = [
            doubt
            for name, bars in series.items()
            for doubt in column_warnings(name, bars, self.market.series.values(), given)
        ]
        doubts += self.derived.add_to_new(series, self.market.series, source)
        cautions += [Note((doubt,)) for doubt in doubts]
        return dataclasses.replace(
            self, market=market_of(config, series), notes=notes, cautions=cautions
        )

    def period_from(self, row: int) -> Period:
        """From a row of the shared timeline to its end, less what the features need to warm up."""
        timeline = shared_timeline(self.market.series.values())
        needed, series = self.features[-1].lookback + 1, self.market.series
        if self.market.portfolio:  # whose assets come and go
            series = {"the portfolio": pd.DataFrame(index=timeline)}
        for name, bars in series.items():
            if len(bars) < needed + 2:
                raise InvalidInputError(
                    f"{name} has {len(bars)} bars, and a test needs {needed + 2}"
                )
            row = max(row, timeline.searchsorted(bars.index[needed]))
        for name, bars in series.items():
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


def leaks_in(series: Mapping[str, pd.DataFrame], causal: Container[str] = ()) -> list[str]:
    """For each extra column that seems to know the future, why."""
    found = (
        next(filter(None, (suspected_leak(bars, column) for bars in series.values())), None)
        for column in next(iter(series.values())).columns[_OHLCV:]
        if column not in causal
    )
    return list(filter(None, found))


def warn_of(cautions: Iterable[Note]) -> None:
    for note in cautions:
        caution(BarsWarning(*note.parts, source=note.source))


def save_bars(folder: Path, series: Mapping[str, pd.DataFrame]) -> None:
    names = [bars_file(place) for place in range(len(series))]
    with checksums.rewriting(folder, names):
        for name, bars in zip(names, series.values(), strict=True):
            with replacing(folder / name) as file:
                # Prices seldom repeat, and looking for those that do takes most of the time.
                bars.to_parquet(file, use_dictionary=False)


def _fitted(
    config: Config, series: dict[str, pd.DataFrame], folds: list[Fold], assets: int = 0
) -> tuple[Market, list[Features]]:
    market, lookback = market_of(config, series), config.trading.lookback
    market = dataclasses.replace(market, portfolio=assets or market.portfolio)
    # A move of this many points is the whole of an account's capital, for one contract.
    points = market.share / market.multiplier if market.contract else None
    columns = list(next(iter(series.values())).columns[_OHLCV:])
    for fold in folds:
        market.check(fold, Features(lookback=lookback).bars_needed)
    with quiet:
        features = [
            Features.fit(
                market.bars_in(fold.train, lookback),
                columns,
                lookback,
                config.counterfactual,
                points,
            )
            for fold in folds
        ]
        # The env has the last word on costs and orders.
        for name in market.within(folds[0].validation).series:
            market.env(name, folds[0].validation, features[0])
            if not market.terms and "impact" not in market.costs:
                break
    return market, features


def _in_zone(saved: dict[str, Any], zone: Any) -> Fold:
    """A stored time has an offset, and the bars have the zone."""
    periods = Fold.from_dict(saved).periods().values()
    if zone is None:
        return Fold(*periods)
    return Fold(*(Period(p.first.tz_convert(zone), p.last.tz_convert(zone)) for p in periods))


def _in_utc(bars: pd.DataFrame) -> pd.DataFrame:
    return bars.tz_convert("UTC") if bars.index.tz else bars


def market_of(config: Config, series: dict[str, pd.DataFrame]) -> Market:
    trading = config.trading
    menu = ("sizes", "stop_losses", "take_profits") if trading.bracket else ("positions",)
    return Market(
        series,
        costs=costs_of(trading),
        capital=trading.initial_capital,
        menu={name: getattr(trading, name) for name in menu},
        reward=trading.reward,
        terms={
            name: value
            for name in TERMS
            if (value := getattr(trading, name)) or (name == "max_net" and value is not None)
        },
        portfolio=len(series) * trading.portfolio,
    )


def costs_of(trading: TradingSettings) -> dict[str, float]:
    Ledger.check(contract=trading.contract)
    others = {"impact": trading.impact, "commission": trading.contract.get("commission")}
    costs = {name: getattr(trading, name) for name in COSTS}
    return costs | {name: float(cost) for name, cost in others.items() if cost}


def time_dtype(run: RunFolder) -> Any:
    """The unit and the zone of the run's times, which all its series share."""
    return _read_kept(run.path / bars_file(0), columns=[]).index.dtype


def read_kept(run: RunFolder, names: list[str]) -> dict[str, pd.DataFrame]:
    return {name: _read_kept(run.path / bars_file(place)) for place, name in enumerate(names)}


def _read_kept(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    with checksums.verified(path).open("rb") as file:
        try:
            return pd.read_parquet(file, columns=columns)
        except (ValueError, OSError) as error:
            raise DamagedFileError(path) from error
