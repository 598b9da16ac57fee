"""`backtest`: test a user's strategy with the same ledger, verdict and report as an agent."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError, MissingFileError, Refusal
from fox_agent.evaluation.assessment import assess_orders
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.report.prices import render_report
from fox_agent.experiment.config.resolution import Config, names_function, resolve
from fox_agent.experiment.config.schema import BACKTEST_SETTINGS, convert, parse_settings
from fox_agent.experiment.data import user_code
from fox_agent.experiment.data.dataset import leaks_in, market_of, save_bars, warn_all
from fox_agent.experiment.data.reading import read_series
from fox_agent.experiment.data.sources import PathLike, RunSource, SourceLike, merge_arguments
from fox_agent.experiment.data.strategy import Strategy, prepare
from fox_agent.experiment.execution.progress import Reporter
from fox_agent.experiment.messages import Message, option, public_call
from fox_agent.experiment.run import Run
from fox_agent.experiment.store import owner
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import TARGETS
from fox_agent.experiment.store.multiple_testing import Trial
from fox_agent.experiment.store.owner import ResultFiles
from fox_agent.io import checksums
from fox_agent.io.atomic import replacing
from fox_agent.io.files import write_json
from fox_envs import Note

_SPLIT = ("test_fraction", "test_start", "folds", "window")


@public_call
def backtest(
    bars: SourceLike = None,
    positions: Any = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Test a strategy as an agent is tested. It is the "agent" of the results.

    Args:
        bars: A DataFrame of bars, a price file, or a list or dict of them.
        positions: A Series of targets as shares of equity, each decided at its bar's close and
            filled at the next open. The test spans its index. Several series take a dict or a
            DataFrame, by name. Or a function from training bars to a policy, which is a function
            from bars to such targets: it is walked forward, and checked for looking ahead. Or
            text, as for the setting ``strategy``. With ``contract``, targets are whole contracts.
            With ``portfolio``, they are shares of one account's equity, and a function is given
            one DataFrame, in which ``bars["close"]`` has a column for each asset.
        config: As for `train`.
        overwrite: Replace the run in ``out``.
        trust: As for `train`.
        progress: Whether to show how the bars were read.
        settings: Those of ``fox-agent backtest --help``, such as ``fee``, ``folds`` and ``out``.
    """
    reporter, source = Reporter(progress), RunSource.of([bars] if isinstance(bars, str) else bars)
    source = dataclasses.replace(source, trust=convert("trust", bool, trust))
    keywords = parse_settings(settings, BACKTEST_SETTINGS, "is no setting of backtest. These are")
    if positions is not None:
        if keywords.get("strategy"):
            raise InvalidInputError("give the strategy as positions or as strategy, not both")
        keywords["strategy"] = _name_of(positions)
    # A config file may be shared with `train`, whose other settings are ignored.
    resolved = _backtest_config(merge_arguments(config, keywords, source, BACKTEST_SETTINGS))
    out = Path(resolved.run.out) if resolved.run.out else None
    if out is not None:
        owner.check_unused(out, overwrite)

    loaded = read_series(resolved, source, for_agent=False)
    is_named = positions is None or isinstance(positions, str | os.PathLike)
    if is_named:
        positions = _load_strategy(str(resolved.run.strategy), loaded.series, source.trust)
    if not callable(positions) and (split := keywords.keys() & _SPLIT):
        raise InvalidInputError(
            Message(option(min(split)), " needs a function: the test spans precomputed positions")
        )
    strategy = prepare(loaded.series, positions, resolved)
    if leaks := leaks_in(loaded.series) if callable(positions) else []:
        strategy = dataclasses.replace(strategy, leak=strategy.leak or leaks[0])
    warnings = loaded.warnings + [Note((text,)) for text in leaks]
    reporter.note(*loaded.notes, *strategy.notes)
    warn_all(warnings)

    trial = Trial.of(_recipe(strategy), loaded.series, strategy.period)
    results = _evaluate(
        strategy,
        market_of(resolved, loaded.series),
        resolved,
        trials=trial.count(*filter(None, [out])),
        notes=loaded.notes,
        data_warnings=[note.render(flags=True) for note in warnings],
    )
    path = out or owner.new_folder(owner.stem_of(resolved, source.names.get(0)))
    # A strategy that cannot be found again by name is stored as its targets.
    stores_targets = (
        not is_named or Path(str(resolved.run.strategy)).resolve() == (path / TARGETS).resolve()
    )
    if stores_targets:
        resolved = resolve(resolved.values() | {"strategy": str(path / TARGETS)})

    def fill(run: RunFolder) -> None:
        _store_inputs(run.path, loaded.series, strategy if stores_targets else None)
        trial.record(path)
        results.write(run.path)

    resolved = source.with_stored_paths(path, resolved, len(loaded.series))
    with owner.creating(path, resolved, overwrite, fill) as run:
        return Run(run)


def _name_of(positions: Any) -> str:
    """The ``strategy`` setting for ``positions``: its own name, or the file that will store it."""
    return os.fspath(positions) if isinstance(positions, str | os.PathLike) else TARGETS


def _backtest_config(given: dict[str, Any]) -> Config:
    if not given.get("strategy"):
        wanted = "a file of positions, or a function as file.py:function"
        raise InvalidInputError(
            Message(
                "backtest needs a strategy: give ",
                Message("positions", command=f"--strategy with {wanted}"),
            )
        )
    if not (given.get("prices") or given.get("demo")):
        raise InvalidInputError(
            Message("backtest needs bars: give prices, or ", option("demo", True))
        )
    return resolve(given, walk_forward=True)


def _load_strategy(name: str, series: Mapping[str, pd.DataFrame], trust: bool) -> Any:
    """Import the function, or read the file of targets, that ``name`` refers to."""
    if names_function(name):
        return user_code.find(name, trust)
    table = _read_targets(Path(name), next(iter(series.values())).index.tz)
    if len(series) == table.shape[1] == 1:
        return table.iloc[:, 0]
    if set(table.columns) != series.keys():
        raise InvalidInputError(
            f"{name} must have the time and a column for each of {', '.join(series)}, and has "
            f"{table.shape[1] + 1} columns"
        )
    # A series needs no target before its first, or at a time when only the others have a bar.
    known = table.notna()
    if Path(name).name == TARGETS:  # A run's own copy is empty wherever no target was given.
        return {each: table[each][known[each]] for each in series}
    needed = {n: known[n].cummax() & known.index.isin(bars.index) for n, bars in series.items()}
    return {name: table[name][known[name] | needed[name]] for name in series}


def _read_targets(path: Path, zone: Any) -> pd.DataFrame:
    """Read a CSV or Parquet file of targets. Times with no offset are in the bars' ``zone``."""
    if not path.is_file():
        raise MissingFileError(
            f"there is no file of positions {path}. A function is named as file.py:function"
        )
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        table = pd.read_parquet(checksums.verified(path)) if is_parquet else pd.read_csv(path)
        if not isinstance(table.index, pd.DatetimeIndex):
            cells = table.pop(table.columns[0])
            texts = cells.astype(str)
            has_offsets = pd.Timestamp(texts.iloc[0]).tz is not None
            times = pd.to_datetime(texts, format="ISO8601", utc=has_offsets, errors="coerce")
            if (unparsed := times.isna() & cells.notna()).any():
                raise ValueError(f"{texts[unparsed].iloc[0]!r} is not an ISO 8601 time")
            table.index = pd.DatetimeIndex(times)
        if zone is not None and table.index.tz is None:
            table = table.tz_localize(zone, ambiguous="infer", nonexistent="shift_forward")
    except Refusal:
        raise
    except Exception as error:  # pandas lets through the errors of pytz, Arrow and each codec.
        reason = str(error).partition("\n")[0]
        raise InvalidInputError(
            f"{path} must be a CSV or Parquet file with times such as 2021-06-30 09:30 in its "
            f"first column, and a column of targets for each series: {reason}"
        ) from error
    return table.sort_index()


def _recipe(strategy: Strategy) -> dict[str, Any]:
    """Identify a trial by its targets, so the same targets at other costs are not a new one."""
    values = (np.ascontiguousarray(each) for each in strategy.targets.values())
    return {"targets": [hashlib.sha256(each.data).hexdigest() for each in values]}


def _store_inputs(
    folder: Path, series: Mapping[str, pd.DataFrame], strategy: Strategy | None
) -> None:
    """Store the bars, and the targets of ``strategy`` if it is given."""
    save_bars(folder, series)
    with checksums.rewriting(folder, [TARGETS, "data.json"]):
        if strategy is not None:
            with replacing(folder / TARGETS) as file:
                pd.concat(strategy.targets, axis=1, sort=True).to_parquet(file)
        write_json(folder / "data.json", {"series": list(series)})


def _evaluate(
    strategy: Strategy,
    market: Market,
    config: Config,
    *,
    trials: int = 1,
    notes: Sequence[str] = (),
    data_warnings: Sequence[str] = (),
) -> ResultFiles:
    """The strategy's results, in which it is the agent with seed 0."""
    market = market.within(strategy.period)
    orders, lagged_orders = (
        {n: each[n][market.filled_rows(n, strategy.period)] for n in market.series if each}
        for each in (strategy.orders, strategy.lagged_orders)
    )
    for series_orders in orders.values():
        largest = np.abs(series_orders[:, 0]).max()
        if largest * market.cost_rate >= 1 and not market.contract:
            raise InvalidInputError(
                f"at a position of {largest:g}, costs of {market.cost_rate:g} would take all "
                "equity in one trade: costs are shares of traded value (5 basis points are 0.0005)"
            )
    assessment = assess_orders(
        market,
        strategy.tests,
        {0: orders},
        confidence=config.evaluation.confidence,
        in_sample=strategy.leak and "the positions seem to know the future",
        trials=trials,
        lagged_orders=lagged_orders,
    )
    for fold, periods in zip(assessment.metrics["folds"], strategy.folds, strict=True):
        fold |= periods
    if strategy.leak:
        assessment.metrics["flags"] = {"leak": strategy.leak, **assessment.metrics["flags"]}
    # Only a function has training periods, and only a function can be run on fewer bars.
    if assessment.metrics["verdict"]["edge"] and "train" not in strategy.folds[0]:
        assessment.metrics["flags"]["unchecked"] = (
            "The positions came ready-made, so only a strong leak would show. A model that was "
            "fitted on these bars gives a false edge. Give the strategy as a function to have it "
            "walked forward and checked for looking ahead."
        )
    assessment.metrics.update(
        {"kind": "backtest", "best_seed": 0, "cvar": None, "calibration": None}
    )
    assessment.metrics["data_warnings"] = list(data_warnings)
    report = render_report(assessment, market, notes=[*notes, *strategy.notes])
    return ResultFiles(assessment.metrics, report, assessment.tables())
