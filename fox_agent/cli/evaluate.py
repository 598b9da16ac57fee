"""``fox-agent evaluate``, and the test with which ``train`` ends."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fox_agent.cli.messages import say, warn
from fox_agent.cli.output import show_env_result, show_prices_result
from fox_agent.evaluation.files import to_json, write_json, write_text, write_trades
from fox_agent.experiment.config import Config, merge, resolve
from fox_agent.experiment.folder import Job, RunFolder, check_no_results, is_run, new_folder
from fox_agent.experiment.sources import source_settings

if TYPE_CHECKING:
    from fox_agent.evaluation.splits import Period
    from fox_agent.experiment.dataset import Dataset


def run(arguments: argparse.Namespace) -> int:
    trained = RunFolder.open(Path(arguments.folder))
    for job in trained.jobs:
        trained.training(job)
    source = source_settings(arguments.sources)
    if source and ("prices" in source) != trained.config.trades:
        kind = "price files" if trained.config.trades else "an env id"
        raise ValueError(f"{trained.path} can be evaluated on {kind}, not {arguments.sources[0]}")
    changes = arguments.settings | source
    saved = trained.config.values()
    if "env" in source:
        del saved["env_kwargs"]
    config = resolve(merge(saved, changes))
    seed = arguments.episode_seed
    if seed is not None and (config.trades or seed < 0):
        raise ValueError("--seed seeds an env's episodes, and must be at least 0")

    out = Path(arguments.destination) if arguments.destination else None
    if not changes and seed is None:
        out = out or trained.path
    if out and not is_run(out):
        check_no_results(out, arguments.overwrite)
    elif out and (changes or seed is not None or not out.samefile(trained.path)):
        raise FileExistsError(f"--out {out} would replace the results of the run that is there")

    if config.trades:
        prices, period = _prices_to_test(trained, config, changes)
        result = judge_on_prices(trained, config, prices, period)
    else:
        result = judge_on_env(trained, config, seed or 0)
    result.publish(out or new_folder(trained.path / "evaluations"), arguments.json)
    return 0


class Result:
    """An evaluation's figures, and on prices its trades and report."""

    def __init__(self, metrics: dict[str, Any], trades: Any = None, report: str = "") -> None:
        self._metrics, self._trades, self._report = metrics, trades, report

    def publish(self, folder: Path, as_json: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self._report:
            write_trades(folder / "trades.csv", self._trades)
            write_text(folder / "report.html", self._report)
        write_json(folder / "metrics.json", self._metrics)
        if as_json:
            print(to_json({"folder": str(folder), **self._metrics}))
        else:
            (show_prices_result if self._report else show_env_result)(self._metrics, folder)


def judge_on_env(trained: RunFolder, config: Config, seed: int = 0) -> Result:
    """Greedy episodes whose starts neither training nor validation used."""
    from fox_agent.agent.seeding import derived_seed
    from fox_agent.experiment.agents import load_agent

    rows = []
    for job in trained.jobs:
        agent = load_agent(
            trained,
            job,
            config,
            env=config.run.env,
            env_kwargs=config.run.env_kwargs,
            eval_max_steps=config.agent.eval_max_steps,
        )
        returns = agent.evaluate(None, config.run.episodes, derived_seed(seed, "test"))
        figures = {f"{f.__name__}_return": float(f(returns)) for f in (np.mean, np.std, min, max)}
        steps = trained.training(job)["best"]["steps"]
        rows.append({"seed": job.seed, "checkpoint_steps": steps, **figures})
        rows[-1]["returns"] = returns.tolist()
    means = [row["mean_return"] for row in rows]
    return Result(
        {
            "env": config.run.env,
            "episodes": config.run.episodes,
            "mean_return": float(np.mean(means)),
            "median_return": float(np.median(means)),
            "seeds": rows,
        }
    )


def judge_on_prices(
    trained: RunFolder, config: Config, prices: Dataset, period: Period | None = None
) -> Result:
    """Each fold's agents on its test period, or the last fold's on ``period``."""
    from fox_agent.evaluation.assessment import assess
    from fox_agent.evaluation.backtest import Segment
    from fox_agent.evaluation.report import render_report
    from fox_agent.experiment.agents import load_agent

    last = trained.folds[-1]
    periods = {last: period} if period else {n: fold.test for n, fold in enumerate(prices.folds)}
    jobs = [job for job in trained.jobs if job.fold in periods]
    agents = {job: load_agent(trained, job, config) for job in jobs}
    segments = {
        seed: [
            Segment(periods[n], prices.features[n], agents[Job(n, seed)].predict) for n in periods
        ]
        for seed in config.seeds
    }
    unfair = None
    if prices.leaks:
        unfair = "a feature seems to know the future"
    elif period and period.first <= prices.folds[last].validation.last:
        unfair = "the agent was trained or chosen on these dates, or on later ones"
    found = assess(prices.market, segments, confidence=config.evaluation.confidence, unfair=unfair)

    best = trained.best_seed(last)
    trainings = {job: trained.training(job) for job in jobs}
    for number, fold in zip(periods, found.metrics["folds"], strict=True):
        fold |= prices.folds[number].to_dict() | {"test": fold["test"]}
        for row in fold["seeds"]:
            row["checkpoint"] = trainings[Job(number, row["seed"])]["best"]
    found.metrics.update(best_seed=best, cvar=config.agent.cvar, data_warnings=prices.cautions)
    report = render_report(
        found,
        prices.market,
        curves=list(trainings.values()),
        distribution=_last_distribution(agents[Job(last, best)], prices, found.records[best]),
        notes=prices.notes,
        settings=config.to_yaml(),
    )
    return Result(found.metrics, found.trades, report)


def _last_distribution(
    agent: Any, prices: Dataset, records: dict[str, Any]
) -> tuple[Any, Any] | None:
    """Atoms and probabilities of the first action branch, at the first series' last bar."""
    if agent.settings.head == "scalar":
        return None
    name, record = next(iter(records.items()))
    state = record.iloc[-1]
    seen = prices.market.observe(name, prices.features[-1], state.position, state.trade_return)
    atoms, probabilities = agent.return_distribution(seen)
    return (atoms[0], probabilities[0]) if prices.market.bracket else (atoms, probabilities)


def _prices_to_test(
    trained: RunFolder, config: Config, changes: dict[str, Any]
) -> tuple[Dataset, Period | None]:
    from fox_agent.evaluation.splits import row_at, shared_timeline
    from fox_agent.experiment.dataset import Dataset

    prices = Dataset.load(RunFolder(trained.path, config))
    if "prices" in changes:
        prices = prices.with_files(config)
        for note in prices.notes:
            say(note)
        for caution in prices.cautions:
            warn(caution)
    elif config.loading != trained.config.loading:
        raise ValueError("the run's own bars are already read: name the file to read anew")
    timeline = shared_timeline(prices.market.series.values())
    if changes.get("test_start"):
        return prices, prices.period_from(row_at(timeline, changes["test_start"], "test_start"))
    if "prices" in changes:
        return prices, prices.period_from(int((timeline <= prices.folds[-1].validation.last).sum()))
    return prices, None
