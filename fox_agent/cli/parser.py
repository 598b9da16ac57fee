"""The commands and their flags. Imports nothing heavy, so that ``--help`` is quick."""

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from fox_agent import __version__
from fox_agent.errors import InvalidInputError
from fox_agent.experiment.config.schema import (
    BACKTEST_SETTINGS,
    BOOLEANS,
    COMPARE_SETTINGS,
    EVALUATE_SETTINGS,
    PREDICT_SETTINGS,
    REFIT_SETTINGS,
    SECTIONS,
    SETTINGS,
    Setting,
    convert,
    keywords_of,
    required_type,
    suggestion,
)
from fox_agent.experiment.config.settings import COUNTERFACTUAL_DEFAULTS, EXPLORING_DEFAULTS

_EXAMPLES = """examples:
  fox-agent train --demo
  fox-agent train FoxHedging-v0 --env-kwargs bars=prices.csv fee=0.001
  fox-agent train CartPole-v1 --steps 50000
  fox-agent compare CartPole-v1 Acrobot-v1 --agents sb3-dqn sb3-dqn-per c51
  fox-agent train prices.csv --fee 0.0005 --seeds 5
  fox-agent walk-forward prices.csv --seeds 5
  fox-agent search prices.csv --space gamma=0.5,0.9 learning_rate=1e-4..1e-2
  fox-agent backtest prices.csv --strategy rules.py:cross
  fox-agent refit runs/prices-20250101-120000 newer.csv
  fox-agent predict runs/prices-20250101-120000 latest.csv --position 1"""


class UsageError(InvalidInputError):
    """The command line itself is wrong."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse ``argv``. The settings that it gave, and only those, are in ``.settings``."""
    parser = _Parser(
        prog="fox-agent",
        description="Train a C51 agent on a Gymnasium env or on prices, and judge it honestly.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fox-agent {__version__}")
    commands = _add_commands(parser)
    arguments, rest = parser.parse_known_args(_normalised(argv) or ["--help"])
    for word in rest:
        if word.startswith("-"):
            flag = word.split("=")[0]
            usage = commands[arguments.command].format_help()
            advice = suggestion(flag, re.findall(r"--[\w-]+", usage))
            raise UsageError(
                f"{arguments.command} has no setting {flag}. "
                + (advice or f"See fox-agent {arguments.command} --help")
            )
    if rest:  # Files that came after a flag.
        if not hasattr(arguments, "sources"):
            parser.error(f"unexpected argument {rest[0]!r}")
        arguments.sources += rest
    if arguments.command == "predict" and any(re.fullmatch(r" ?-?[\d.]+", w) for w in rest):
        raise UsageError("separate the files' positions with commas: --position 1,-1")
    known = COMPARE_SETTINGS if arguments.command == "compare" else SETTINGS
    given = {name: value for name, value in vars(arguments).items() if name in known}
    arguments.settings = {name: convert(name, known[name].hint, given[name]) for name in given}
    return arguments


def source_of(words: Sequence[str]) -> str | list[str] | None:
    """The source that positional arguments name. Only a lone word can be an env id."""
    return list(words) if words[1:] else words[0] if words else None


def _add_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}

    def command(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        commands[name] = sub = group.add_parser(
            name,
            prog=f"fox-agent {name}",
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"%(prog)s {usage}",
            allow_abbrev=False,
        )
        sub.add_argument("--debug", action="store_true", help="Show an error's traceback.")
        if name != "doctor":
            sub.add_argument("--json", action="store_true", help="Print the result as JSON.")
        if name not in ("doctor", "compare"):
            sub.add_argument(
                "--trust", action="store_true", help="Run stored code that you did not store."
            )
        return sub

    for name, summary, usage in [
        ("train", "train, and test on what was held out", "(ENV_ID | FILE... | --demo)"),
        ("walk-forward", "retrain and test again and again through time", "(FILE... | --demo)"),
        (
            "search",
            "choose settings on validation, and test the winner once",
            "SOURCE [--space ...]",
        ),
    ]:
        sub = command(name, summary, f"{usage} [--config FILE] [--SETTING VALUE ...]")
        sub.add_argument("sources", nargs="*", metavar="SOURCE", help="An env id or price files.")
        sub.add_argument("--config", metavar="FILE", help="Settings in TOML or YAML. Flags win.")
        again = sub.add_mutually_exclusive_group()
        again.add_argument(
            "--resume",
            nargs="?",
            const="",
            metavar="RUN",
            help="Resume RUN, or the run in --out, or the source's latest run.",
        )
        again.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
        sub.add_argument("--quiet", action="store_true", help="Show no progress.")
        if name == "search":
            sub.add_argument(
                "--space",
                nargs="+",
                action="extend",
                metavar="SETTING=VALUES",
                help="A list or a range for each: gamma=0.5,0.9 learning_rate=1e-4..1e-2.",
            )
            sub.add_argument("--trials", metavar="N", help="Combinations to try. (default: 20)")
        _add_settings(sub, [each for each in SETTINGS if each != "strategy"], defaults=True)

    usage = "ENV_ID... [--agents AGENT...] [--SETTING VALUE ...]"
    sub = command("compare", "train several agents alike, and say which differ", usage)
    sub.add_argument("sources", nargs="*", metavar="ENV_ID", help="Gymnasium env ids.")
    sub.add_argument(
        "--agents",
        nargs="+",
        action="extend",
        metavar="AGENT",
        help="c51, random, or Stable-Baselines3's DQN with its own buffer (sb3-dqn) or with ours "
        "(sb3-dqn-per). Settings follow a colon: c51:use_per=false,n_steps=1. The headline is "
        "against the first. (default: sb3-dqn sb3-dqn-per c51)",
    )
    sub.add_argument("--quiet", action="store_true", help="Show no progress.")
    _add_settings(sub, COMPARE_SETTINGS, defaults=True, table=COMPARE_SETTINGS)

    usage = "(FILE... | --demo) --strategy (POSITIONS | FILE.py:FUNCTION) [--SETTING VALUE ...]"
    sub = command("backtest", "test a strategy of your own, as an agent is tested", usage)
    sub.add_argument("sources", nargs="*", metavar="FILE", help="Price files.")
    sub.add_argument("--config", metavar="FILE", help="Settings in TOML or YAML. Flags win.")
    sub.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    sub.add_argument("--quiet", action="store_true", help="Show only warnings and the result.")
    _add_settings(sub, BACKTEST_SETTINGS, defaults=True)

    sub = command("refit", "train a tested run's recipe on all the bars", "RUN [FILE...]")
    sub.add_argument("folder", metavar="RUN", help="A run that was tested on prices.")
    sub.add_argument("sources", nargs="*", metavar="FILE", help="Newer bars for each series.")
    sub.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
    sub.add_argument("--quiet", action="store_true", help="Show no progress.")
    _add_settings(sub, REFIT_SETTINGS, defaults=False)

    sub = command("evaluate", "test a run again, or on other data", "RUN [ENV_ID | FILE...]")
    sub.add_argument("folder", metavar="RUN", help="A run folder.")
    sub.add_argument("sources", nargs="*", metavar="SOURCE", help="In place of the run's own.")
    sub.add_argument("--out", dest="destination", metavar="FOLDER", help="Where the results go.")
    sub.add_argument("--overwrite", action="store_true", help="Replace the results in --out.")
    sub.add_argument(
        "--seed", dest="episode_seed", type=int, metavar="N", help="Seeds an env's episodes."
    )
    _add_settings(sub, EVALUATE_SETTINGS, defaults=False)

    sub = command("predict", "print the position to take on the next bar", "RUN FILE...")
    sub.add_argument("folder", metavar="RUN", help="A run that was trained on prices.")
    sub.add_argument(
        "sources", nargs="+", metavar="FILE", help="The latest bars. The last must have closed."
    )
    sub.add_argument(
        "--position",
        type=_numbers,
        default=0.0,
        metavar="X[,X...]",
        help="The position held now, as a share of equity or in contracts. Or one for each file, "
        "or for each of a portfolio's assets in their order. (default: 0)",
    )
    sub.add_argument(
        "--trade-return",
        type=_numbers,
        metavar="X[,X...]",
        help="The open trade's net log return, for bracket orders and the shaped reward.",
    )
    sub.add_argument(
        "--seed",
        dest="agent_seed",
        type=int,
        metavar="N",
        help="Which seed's agent decides. (default: the best on validation)",
    )
    _add_settings(sub, PREDICT_SETTINGS, defaults=False)

    command("doctor", "check the installation, and the GPU if there is one", "")
    return commands


def _numbers(text: str) -> float | list[float]:
    try:
        return [*map(float, text.split(","))] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number") from None


def _add_settings(
    parser: argparse.ArgumentParser,
    names: Iterable[str],
    defaults: bool,
    table: Mapping[str, Setting] = SETTINGS,
) -> None:
    """Without ``defaults``, a setting that is left out keeps the value that the run has."""
    settings = [table[name] for name in names]
    for section in SECTIONS:
        group = parser.add_argument_group(f"{section} settings")
        for setting in (each for each in settings if each.section == section):
            text = setting.help + (_default_note(setting) if defaults else "")
            group.add_argument(
                "--" + setting.name.replace("_", "-"),
                default=argparse.SUPPRESS,
                help=text.replace("%", "%%"),
                **_flag_options(setting.hint),
            )


def _flag_options(hint: Any) -> dict[str, Any]:
    """The `add_argument` keywords for a setting of this type."""
    kind = required_type(hint)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_origin(kind) is dict:
        return {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    if get_origin(kind) is tuple:
        return {"nargs": "+", **_flag_options(get_args(kind)[0])}
    return {"metavar": "|".join([{int: "N", float: "X"}.get(kind, "TEXT"), *keywords_of(hint)])}


def _default_note(setting: Setting) -> str:
    def shown(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    default = 0 if setting.name == "seed" else setting.default
    notes = [] if default in (None, (), {}) else [f"default: {shown(default)}"]
    if setting.name in EXPLORING_DEFAULTS:
        where = "prices" if setting.name in COUNTERFACTUAL_DEFAULTS else "prices, if it explores"
        notes.append(f"on {where}: {shown(EXPLORING_DEFAULTS[setting.name])}")
    return f" ({'; '.join(notes)})" if notes else ""


def _normalised(argv: Sequence[str]) -> list[str]:
    """Rewrite the spellings that argparse lacks.

    They are ``--num_envs``, ``--dueling false`` and a negative value such as ``-1,0,1``, which
    a leading space keeps from being taken for a flag.
    """
    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            words += [flag, value] if equals and _is_switch(flag) else [flag + equals + value]
        else:
            words.append(f" {word}" if re.match(r"-\.?\d", word) else word)
        if len(words) > 1 and _is_switch(words[-2]) and words[-1].lower() in BOOLEANS:
            truth, flag = BOOLEANS[words.pop().lower()], words.pop()
            words.append(flag if truth else f"--no-{flag[2:]}")
    return words


def _is_switch(flag: str) -> bool:
    setting = SETTINGS.get(flag[2:].replace("-", "_")) if flag.startswith("--") else None
    return setting is not None and required_type(setting.hint) is bool
