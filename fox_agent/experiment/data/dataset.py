"""A run's prices: loaded, split into folds, and stored in the run folder."""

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
from fox_agent.experiment.config.settings import TradingSettings, price_budget
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.feature_functions import FeatureFunctions
from fox_agent.experiment.data.new_bars import check_spacing, column_warnings
from fox_agent.experiment.data.reading import cross_sectional_columns, read_series
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.messages import Message, option, warn
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import FUNCTIONS, bars_file
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing
from fox_agent.io.files import write_json
from fox_envs import BarsWarning, Features, Ledger, Note, suspected_leak
from fox_envs._internal import check_close_stamps

_OHLCV = 5


@dataclass(frozen=True)
class Dataset:
    """The bars, periods and fitted features of a run on prices.

    Attributes:
        market: The series, with the run's costs and actions.
        folds: The periods.
        features: One per fold, fitted on its training period alone.
        notes: What the loader inferred.
        warnings: The loader's warnings: what it dropped, and what looks wrong.
        leaks: Whether an extra column seems to leak the future.
        functions: The user's feature functions, which gave the series' last columns.
        has_test: False if the bars end with validation, which then stands in for the test period.
    """

    market: Market
    folds: list[Fold]
    features: list[Features]
    notes: list[str]
    warnings: list[Note]
    leaks: bool
    functions: FeatureFunctions = dataclasses.field(default_factory=FeatureFunctions)
    has_test: bool = True

    @classmethod
    def read(cls, config: Config, source: RunSource) -> Dataset:
        """Read and split the bars that ``config`` names."""
        series, notes, warnings = read_series(config, source)
        check_close_stamps(series)
        functions = FeatureFunctions.add_to(
            series, user_code.gather(config.trading.features, source)
        )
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
        market, features = _market_and_features(config, series, folds)
        return cls(market, folds, features, notes, warnings, False, functions).with_leak_warnings(
            config
        )

    def with_leak_warnings(self, config: Config) -> Dataset:
        """A copy with a warning for each column that seems to leak the future."""
        leaks = leaks_in(self.market.series, cross_sectional_columns(config))
        warnings = self.warnings + [Note((text,)) for text in leaks]
        return dataclasses.replace(self, warnings=warnings, leaks=self.leaks or any(leaks))

    def refitted(self, config: Config, folds: list[Fold]) -> Dataset:
        """A copy with the same bars, and the market and features of other settings."""
        series = self.market.series
        market, features = _market_and_features(config, series, folds, self.market.portfolio)
        return dataclasses.replace(self, market=market, folds=folds, features=features)

    def with_single_fold(self, config: Config, fold: Fold) -> Dataset:
        """A copy with one fold and no test period, cut off where its validation period ends."""
        series = self.market.closed_by(fold.validation.last).series
        market = dataclasses.replace(market_of(config, series), portfolio=self.market.portfolio)
        cut = dataclasses.replace(self, market=market, has_test=False)
        return cut.refitted(config, [dataclasses.replace(fold, test=fold.validation)])

    def without_code(self) -> Dataset:
        return dataclasses.replace(self, functions=FeatureFunctions())

    def budget(self, config: Config) -> dict[str, int]:
        """The default training budget, for the fold with the most training bars."""
        learned = ["train", "validation"][: 1 + config.learns_validation]
        counts = (
            sum(len(bars) for name in learned for bars in self.market.bars_in(fold.periods()[name]))
            for fold in self.folds
        )
        return price_budget(max(counts), config.agent, config.counterfactual)

    @property
    def data_warnings(self) -> list[str]:
        """The warnings as they are stored, always in the command line's wording."""
        return [note.render(flags=True) for note in self.warnings]

    def warn(self) -> None:
        warn_all(self.warnings)

    def has_same_bars(self, config: Config, source: RunSource) -> bool:
        """Whether the bars that ``config`` names equal this dataset's."""
        theirs = read_series(config, source).series
        ours = (
            bars.drop(columns=[*self.functions.history]) for bars in self.market.series.values()
        )
        pairs = zip(theirs.values(), ours, strict=True)
        # A stored run lacks the features that were added since.
        return all(_in_utc(new.filter(old.columns)).equals(_in_utc(old)) for new, old in pairs)

    def describe(self) -> list[str]:
        """Lines for the progress display: the loader's notes and each fold's periods."""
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
            if self.functions.history:
                with replacing(run.path / FUNCTIONS) as file:
                    file.write(self.functions.packed())
            document = {
                "series": list(self.market.series),
                "folds": self._periods(),
                "notes": self.notes,
                "cautions": self.data_warnings,
                "leaks": self.leaks,
                "functions": self.functions.history,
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
        """Load the run's own copy, which no later change to the user's files can alter."""
        paths = [run.fold_folder(fold) / "features.json" for fold in run.folds]
        features = [Features.load(checksums.verified(path)) for path in paths]
        with checksums.reading(run.path / "data.json") as saved:
            series = read_stored_bars(run, saved["series"])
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
                FeatureFunctions(saved.get("functions", {}), run.path / FUNCTIONS),
                "test" in saved["folds"][0],
            )

    def with_source(self, config: Config, source: RunSource) -> Dataset:
        """A copy on the bars that ``config`` names, with the same folds and fitted features."""
        series, notes, warnings = read_series(config, source)
        own = next(iter(self.market.series.values())).index
        had_volume = {bool(bars["volume"].any()) for bars in self.market.series.values()}
        for name, bars in series.items():
            check_spacing(name, bars.index, self.market.series)
            if (has_volume := bool(bars["volume"].any())) not in had_volume:
                theirs, ours = ("volume", "without") if has_volume else ("no volume", "with")
                warnings.append(
                    Note((f"{name} has {theirs}, and the agent was trained {ours} it",))
                )
            if (bars.index.tz is None) != (own.tz is None):
                series[name] = bars.tz_localize("UTC" if own.tz else None)
                notes.append(f"{name}: times without a zone are taken as UTC")
            # Unix times are read as UTC in any market.
            if own.tz and str(series[name].index.tz) == "UTC":
                series[name] = series[name].tz_convert(own.tz)
        given = config.columns
        texts = [
            text
            for name, bars in series.items()
            for text in column_warnings(name, bars, self.market.series.values(), given)
        ]
        texts += self.functions.add_to_new(series, self.market.series, source)
        warnings += [Note((text,)) for text in texts]
        return dataclasses.replace(
            self, market=market_of(config, series), notes=notes, warnings=warnings
        )

    def period_from(self, row: int) -> Period:
        """A test period from ``row`` of the shared timeline, or after the features' warm-up."""
        timeline = shared_timeline(self.market.series.values())
        needed, series = self.features[-1].lookback + 1, self.market.series
        if self.market.portfolio:  # Its assets list and delist.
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
    """A message for each extra column, other than the ``causal``, that seems to leak the future."""
    found = (
        next(filter(None, (suspected_leak(bars, column) for bars in series.values())), None)
        for column in next(iter(series.values())).columns[_OHLCV:]
        if column not in causal
    )
    return list(filter(None, found))


def warn_all(warnings: Iterable[Note]) -> None:
    for note in warnings:
        warn(BarsWarning(*note.parts, source=note.source))


def save_bars(folder: Path, series: Mapping[str, pd.DataFrame]) -> None:
    names = [bars_file(index) for index in range(len(series))]
    with checksums.rewriting(folder, names):
        for name, bars in zip(names, series.values(), strict=True):
            with replacing(folder / name) as file:
                # Prices seldom repeat, and looking for those that do takes most of the time.
                bars.to_parquet(file, use_dictionary=False)


def _market_and_features(
    config: Config, series: dict[str, pd.DataFrame], folds: list[Fold], assets: int = 0
) -> tuple[Market, list[Features]]:
    """Build the market, and fit each fold's features on its training period."""
    market, lookback = market_of(config, series), config.trading.lookback
    market = dataclasses.replace(market, portfolio=assets or market.portfolio)
    # The price move, in points, that equals an account's capital on one contract.
    points = market.account_capital / market.multiplier if market.contract else None
    columns = list(next(iter(series.values())).columns[_OHLCV:])
    for fold in folds:
        market.check(fold, Features(lookback=lookback).bars_needed)
    features = [
        Features.fit(
            market.bars_in(fold.train, lookback), columns, lookback, config.counterfactual, points
        )
        for fold in folds
    ]
    # Building an env validates the costs and the actions. Some terms depend on each series' bars.
    for name in market.within(folds[0].validation).series:
        market.env(name, folds[0].validation, features[0])
        if not market.terms and "impact" not in market.costs:
            break
    return market, features


def _in_zone(saved: dict[str, Any], zone: Any) -> Fold:
    """Parse a stored fold, whose times have only a UTC offset, into the bars' time zone."""
    periods = Fold.from_dict(saved).periods().values()
    if zone is None:
        return Fold(*periods)
    return Fold(*(Period(p.first.tz_convert(zone), p.last.tz_convert(zone)) for p in periods))


def _in_utc(bars: pd.DataFrame) -> pd.DataFrame:
    return bars.tz_convert("UTC") if bars.index.tz else bars


def market_of(config: Config, series: dict[str, pd.DataFrame]) -> Market:
    trading = config.trading
    choices = ("sizes", "stop_losses", "take_profits") if trading.bracket else ("positions",)
    return Market(
        series,
        costs=costs_of(trading),
        capital=trading.initial_capital,
        choices={name: getattr(trading, name) for name in choices},
        reward=trading.reward,
        terms={
            name: value
            for name in TERMS
            if (value := getattr(trading, name)) or (name == "max_net" and value is not None)
        },
        portfolio=len(series) * trading.portfolio,
        target_volatility=trading.target_volatility,
    )


def costs_of(trading: TradingSettings) -> dict[str, float]:
    Ledger.check(contract=trading.contract)
    others = {"impact": trading.impact, "commission": trading.contract.get("commission")}
    costs = {name: getattr(trading, name) for name in COSTS}
    return costs | {name: float(cost) for name, cost in others.items() if cost}


def time_dtype(run: RunFolder) -> Any:
    """The unit and the zone of the run's times, which all its series share."""
    return _read_bars(run.path / bars_file(0), columns=[]).index.dtype


def read_stored_bars(run: RunFolder, names: list[str]) -> dict[str, pd.DataFrame]:
    return {name: _read_bars(run.path / bars_file(index)) for index, name in enumerate(names)}


def _read_bars(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    with checksums.verified(path).open("rb") as file:
        try:
            return pd.read_parquet(file, columns=columns)
        except (ValueError, OSError) as error:
            raise DamagedFileError(path) from error
