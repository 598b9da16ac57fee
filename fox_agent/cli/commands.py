"""One function per command, from parsed arguments to `fox_agent.experiment` to printed output."""

import argparse
import json
from pathlib import Path
from typing import Any

from fox_agent import experiment  # Lazy: each command loads only what it uses.
from fox_agent.cli.output import show_comparison, show_portfolio, show_prediction, show_results
from fox_agent.cli.parser import UsageError, source_of
from fox_agent.cli.streams import printing
from fox_agent.errors import printable
from fox_agent.experiment.config.resolution import CONFIG_SUFFIXES
from fox_agent.experiment.config.schema import SECTIONS, SETTINGS
from fox_agent.experiment.store import staging
from fox_agent.io.files import to_json

_MAX_CONFIG_BYTES = 2**20


def run_train(arguments: argparse.Namespace) -> int:
    """``train``, ``walk-forward`` and ``search``, which take the same arguments."""
    words, resume = list(arguments.sources), arguments.resume
    if resume and Path(resume).is_file():  # A source that followed the flag.
        words.append(resume)
        resume = True
    elif resume == "":
        resume = words.pop(0) if words and Path(words[0]).is_dir() else True
    options: dict[str, Any] = dict(arguments.settings)
    if arguments.command == "search":
        pairs = [word.partition("=") for word in arguments.space or ()]
        words += [word for word, equals, _ in pairs if not equals]  # Files that followed the flag.
        space = {name: values for name, equals, values in pairs if equals}
        if arguments.space and not space:
            raise UsageError("--space needs values to try, such as gamma=0.5,0.9")
        options |= {"space": space or None, "trials": arguments.trials}
    configs = [word for word in words if _is_config(word)]
    start = getattr(experiment, arguments.command.replace("-", "_"))
    trained = start(
        source_of([word for word in words if word not in configs]),
        config=configs + ([arguments.config] if arguments.config else []),
        resume=resume,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        progress=not arguments.quiet,
        **options,
    )
    show_results(trained, arguments.json)
    return 0


def _is_config(word: str) -> bool:
    """Tell a config file from a price file. A JSON config is a small object of settings."""
    path = Path(word)
    if path.suffix.lower() != ".json" or not path.is_file():
        return word.lower().endswith(CONFIG_SUFFIXES)
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        return False
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        return False
    known = {*SETTINGS, *SECTIONS} - {"symbol", "prices", "timezone"}  # Vendors use those too.
    names = {name.replace("-", "_") for name in document} if isinstance(document, dict) else set()
    return bool(names & known) or (isinstance(document, dict) and _names_files(document))


def _names_files(document: dict[str, Any]) -> bool:
    prices = document.get("prices")
    files = prices if isinstance(prices, list) else [prices]
    return document.keys() <= SETTINGS.keys() and all(isinstance(f, str | None) for f in files)


def run_compare(arguments: argparse.Namespace) -> int:
    settings = dict(arguments.settings)
    kwargs = settings.pop("env_kwargs", {})
    envs = [experiment.Task(env, kwargs) for env in arguments.sources]
    if not envs:
        raise UsageError(
            "name the envs before --agents: fox-agent compare CartPole-v1 --agents c51"
        )
    agents = arguments.agents or ["sb3-dqn", "sb3-dqn-per", "c51"]
    comparison = experiment.compare(agents, envs, progress=not arguments.quiet, **settings)
    show_comparison(comparison, arguments.json)
    return 0


def run_backtest(arguments: argparse.Namespace) -> int:
    tested = experiment.backtest(
        arguments.sources or None,
        config=arguments.config,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        progress=not arguments.quiet,
        **arguments.settings,
    )
    show_results(tested, arguments.json)
    return 0


def run_evaluate(arguments: argparse.Namespace) -> int:
    results = experiment.Run.open(arguments.folder).evaluate(
        source_of(arguments.sources),
        out=arguments.destination,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        seed=arguments.episode_seed,
        **arguments.settings,
    )
    show_results(results, arguments.json)
    return 0


def run_refit(arguments: argparse.Namespace) -> int:
    refitted = experiment.Run.open(arguments.folder).refit(
        arguments.sources or None,
        overwrite=arguments.overwrite,
        trust=arguments.trust,
        progress=not arguments.quiet,
        **arguments.settings,
    )
    show_results(refitted, arguments.json)
    return 0


def run_predict(arguments: argparse.Namespace) -> int:
    def predict() -> tuple[list[dict[str, Any]], bool]:
        opened = experiment.Run.open(arguments.folder)
        predictions = opened.predict(
            arguments.sources,
            arguments.position,
            trade_return=arguments.trade_return,
            seed=arguments.agent_seed,
            trust=arguments.trust,
            **arguments.settings,
        )
        return predictions, opened.settings["portfolio"]

    predictions, is_portfolio = staging.consistently(Path(arguments.folder), predict)
    with printing():
        if arguments.json:
            print(to_json({"predictions": predictions} if predictions[1:] else predictions[0]))
            return 0
        if is_portfolio:
            show_portfolio(predictions)
            return 0
        for number, prediction in enumerate(predictions):
            if predictions[1:]:
                print("\n" * bool(number) + printable(prediction["series"]))
            show_prediction(prediction)
    return 0


COMMANDS = {
    **dict.fromkeys(["train", "walk-forward", "search"], run_train),
    "compare": run_compare,
    "backtest": run_backtest,
    "evaluate": run_evaluate,
    "refit": run_refit,
    "predict": run_predict,
}
