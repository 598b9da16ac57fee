"""``fox-agent train`` and ``fox-agent walk-forward``, which is ``train`` with several folds."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fox_agent.cli.messages import plain_warnings, say, warn
from fox_agent.experiment import folder as run_folder
from fox_agent.experiment.config import (
    CONFIG_SUFFIXES,
    SETTINGS,
    Config,
    merge,
    read_config,
    resolve,
)
from fox_agent.experiment.folder import Job, RunFolder
from fox_agent.experiment.parallel import train_all
from fox_agent.experiment.sources import source_settings

if TYPE_CHECKING:
    from fox_agent.experiment.dataset import Dataset

# Settings that may differ when a run is resumed: they leave what has been learned valid.
_RESUMABLE = {
    *("steps", "epochs", "seeds", "jobs", "threads", "accelerator", "out"),
    *("checkpoint_seconds", "episodes", "confidence"),
}


def run(arguments: argparse.Namespace) -> int:
    walk_forward = arguments.command == "walk-forward"
    sources, path = list(arguments.sources), None
    resuming = arguments.resume is not None
    if resuming and Path(arguments.resume).is_file():  # A source that followed the flag.
        sources.append(arguments.resume)
    elif arguments.resume:
        path = Path(arguments.resume)
    elif resuming and sources and Path(sources[0]).is_dir():
        path = Path(sources.pop(0))
    given = _given(arguments, sources)

    if resuming and path is None:
        if not given.get("out"):
            stem = run_folder.stem_of(resolve(given, walk_forward=walk_forward))
            path = run_folder.latest_run(stem)
        elif run_folder.is_run(Path(given["out"])):
            path = Path(given["out"])
    if path is None:
        return _start(resolve(given, walk_forward=walk_forward), arguments)
    return _resume(RunFolder.open(path), given, arguments)


def _given(arguments: argparse.Namespace, sources: list[str]) -> dict[str, Any]:
    """The settings that the user chose: the config files', under the command line's."""
    files = [word for word in sources if word.lower().endswith(CONFIG_SUFFIXES)]
    named = source_settings([word for word in sources if word not in files])
    if named.keys() & arguments.settings.keys():
        raise ValueError("the source is given twice: as an argument and as a flag")
    files += [arguments.config] if arguments.config else []
    return merge(*(read_config(Path(file)) for file in files), arguments.settings | named)


def _start(config: Config, arguments: argparse.Namespace) -> int:
    out = Path(config.run.out) if config.run.out else None
    if out is not None:
        run_folder.check_unused(out, arguments.overwrite)
    # Whatever can be refused is refused before a folder is made or an old run is removed.
    prices = _checked_source(config)
    new = RunFolder(
        out or run_folder.new_folder(run_folder.RUNS, run_folder.stem_of(config)), config
    )
    with new.locked():
        run_folder.check_unused(new.path, arguments.overwrite)
        new.clear()
        new.write_config()
        return _finish(new, prices, arguments)


def _resume(old: RunFolder, given: dict[str, Any], arguments: argparse.Namespace) -> int:
    saved = old.config.values()
    changed = {name: value for name, value in given.items() if name != "seed" or value is not None}
    asked = resolve(merge(saved, changed))
    for name, value in asked.values().items():
        if name not in _RESUMABLE and value != saved.get(name, SETTINGS[name].default):
            raise ValueError(
                f"{old.path} was started with {name} {saved.get(name)!r}, not {value!r}, and a "
                "resumed run keeps its settings: leave that one out, or start a new run"
            )
    if asked.epochs < old.config.epochs or asked.run.seeds < old.config.run.seeds:
        raise ValueError("a resumed run can take more steps and more seeds, but not fewer")
    resumed = dataclasses.replace(old, config=asked)
    with resumed.locked():
        prices = _checked_source(asked, resumed)
        # A larger budget unmakes the run's results, so first see that training can go on.
        for job in old.jobs if asked.epochs > old.config.epochs else ():
            if old.is_finished(job):
                from fox_agent.experiment.fit import check_can_go_on

                check_can_go_on(resumed, job)
        resumed.write_config()
        if not arguments.quiet:
            say("Resuming" + (", on the bars as they were first read" if prices else ""))
        return _finish(resumed, prices, arguments)


def _checked_source(config: Config, saved: RunFolder | None = None) -> Dataset | None:
    prices = None
    if config.trades:
        from fox_agent.experiment.dataset import Dataset

        prices = Dataset.load(saved) if saved and Dataset.are_saved(saved) else Dataset.read(config)
    # Otherwise torch is left for the workers to import first.
    if not config.trades or config.run.accelerator not in ("auto", "cpu"):
        from fox_agent.experiment.agents import check_accelerator, make_agent

        check_accelerator(config.run.accelerator)
        make_agent(config, Job(0, config.seeds[0]), prices)
    return prices


def _finish(target: RunFolder, prices: Dataset | None, arguments: argparse.Namespace) -> int:
    if prices is not None:
        if not prices.are_saved(target):
            prices.save(target)
        for caution in prices.cautions:
            warn(caution)
    config = target.config
    if (steps := config.epochs * config.agent.steps_per_epoch) <= config.agent.learning_starts:
        warn(
            f"the agent will learn nothing in {steps:,} steps, since learning_starts is "
            f"{config.agent.learning_starts:,}: raise --steps"
        )
    if not arguments.quiet:
        for line in [*(prices.describe() if prices else []), f"Run folder: {target.path}"]:
            say(line)
    train_all(target, arguments.quiet, plain_warnings)

    from fox_agent.cli.evaluate import judge_on_env, judge_on_prices

    result = judge_on_prices(target, config, prices) if prices else judge_on_env(target, config)
    result.publish(target.path, arguments.json)
    return 0
