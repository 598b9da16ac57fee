"""The table of all settings, read from their dataclasses, and the parsing of their values.

`parse_settings` converts text, lists and NumPy values to each setting's declared type. The
dataclass then checks the range, when `resolution.resolve` builds it.
"""

import configparser
import datetime
import difflib
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import docstring_parser
import yaml

from fox_agent.agent.settings import (
    REMOVED_SETTINGS,
    C51Settings,
)
from fox_agent.errors import InvalidInputError, SettingError, UnknownSettingError
from fox_agent.experiment.config.settings import (
    ComparisonSettings,
    EvaluationSettings,
    LoadingSettings,
    RunSettings,
    TradingSettings,
)

SECTIONS: dict[str, type] = {
    "run": RunSettings,
    "trading": TradingSettings,
    "evaluation": EvaluationSettings,
    "loading": LoadingSettings,
    "agent": C51Settings,
}
PRICE_SECTIONS = ("trading", "evaluation", "loading")

BOOLEANS = configparser.ConfigParser.BOOLEAN_STATES


@dataclass(frozen=True)
class Setting:
    """One field of a settings dataclass. ``hint`` is its annotation."""

    name: str
    section: str
    hint: Any
    default: Any
    help: str


def _settings_of(section: str, owner: type) -> Iterable[Setting]:
    parameters = docstring_parser.parse(owner.__doc__ or "", docstring_parser.Style.GOOGLE).params
    helps = {each.arg_name: " ".join((each.description or "").split()) for each in parameters}
    defaults = owner()
    for name, hint in get_type_hints(owner).items():
        yield Setting(name, section, hint, getattr(defaults, name), helps.get(name, ""))


SETTINGS = {each.name: each for item in SECTIONS.items() for each in _settings_of(*item)}
COMPARE_SETTINGS = {each.name: each for each in _settings_of("run", ComparisonSettings)} | {
    name: SETTINGS[name] for name in ("env_kwargs", "out", "cluster")
}

# The settings that each command other than `train` accepts.
READING_SETTINGS = [n for n, each in SETTINGS.items() if each.section == "loading" and n != "extra"]
EVALUATE_SETTINGS = (
    *(
        "env_kwargs",
        "episodes",
        "eval_max_steps",
        "eval_epsilon",
        "cvar",
        "confidence",
        "test_start",
    ),
    *("fee", "spread", "slippage", "borrow_rate", "initial_capital", "features"),
    *("impact", "cash_rate", "max_leverage", "max_gross", "max_net"),
    *READING_SETTINGS,
)
PREDICT_SETTINGS = ("cvar", "features", *READING_SETTINGS)
# Settings that say where and how a run is made, and change none of its results.
_EXECUTION = ("out", "jobs", "threads", "accelerator", "checkpoint_seconds", "cluster")
INCIDENTAL = (*_EXECUTION, "prices", "max_bytes")
REFIT_SETTINGS = (*_EXECUTION, "features", *READING_SETTINGS)
BACKTEST_SETTINGS = (
    *("prices", "demo", "out", "strategy"),
    *("fee", "spread", "slippage", "borrow_rate", "initial_capital"),
    *("contract", "session", "funding", "cash_rate", "max_leverage", "impact"),
    *("portfolio", "max_gross", "max_net"),
    *("test_fraction", "test_start", "folds", "window", "confidence", "extra"),
    *READING_SETTINGS,
)


def parse_settings(
    values: Mapping[str, Any],
    known: Collection[str] = SETTINGS,
    otherwise: str = "is fixed once a run is trained. These can change",
) -> dict[str, Any]:
    """Normalise the names in ``values``, and convert each value to its declared type.

    A setting that is not in ``known`` is refused, with ``otherwise`` as the reason.
    """
    result = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in SETTINGS:
            raise UnknownSettingError(key, suggestion(name, known))
        if name not in known:
            raise InvalidInputError(f"{name} {otherwise}: {', '.join(known)}")
        result[name] = convert(name, SETTINGS[name].hint, value)
    return result


def suggestion(name: str, known: Iterable[str]) -> str:
    """Advice for an unknown name: that it was removed, or the nearest of ``known``."""
    if name in REMOVED_SETTINGS:
        return "It has been removed: leave it out."
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {near[0]}?" if near else ""


class _Loader(yaml.SafeLoader):
    """YAML in which 1e-3 is a number, as it is from version 1.2 on."""


# YAML 1.1 would read the time 16:00 as the number 960.
_Loader.yaml_implicit_resolvers = {
    first: [("tag:yaml.org,2002:str", re.compile(r"^\d+(:\d\d)+$")), *resolvers]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)


def read_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def required_type(hint: Any) -> Any:
    """``hint`` without its ``| None``, and without the words that may stand for a number."""
    if get_origin(hint) in (Union, UnionType):
        return next(option for option in get_args(hint) if option is not NoneType)
    return hint


def keywords_of(hint: Any) -> tuple[str, ...]:
    """The keywords that a hint such as ``int | Literal["auto"]`` allows besides its first type."""
    others = [each for each in get_args(hint) if each is not required_type(hint)]
    return tuple(word for each in others if get_origin(each) is Literal for word in get_args(each))


def convert(name: str, hint: Any, value: Any) -> Any:
    """Convert ``value``, which may be text, or raise a `SettingError` that names the setting."""
    kind, words = required_type(hint), keywords_of(hint)
    # A flag that takes several values gives a list, even of one word.
    word = value[0] if words and isinstance(value, list) and len(value) == 1 else value
    text = word.strip().lower() if isinstance(word, str) else None
    if text in words:
        return text
    if NoneType in get_args(hint) and (value is None or text in ("none", "null")):
        return None
    try:
        return _convert(kind, _plain(value))
    except (ValueError, TypeError, KeyError, OverflowError, yaml.YAMLError):
        typed = isinstance(value, list) and all(isinstance(part, str) for part in value)
        requirement = " or ".join([_requirement(kind), *map(repr, words)])
        raise SettingError(name, " ".join(value) if typed else value, requirement) from None


def _plain(value: Any) -> Any:
    """Convert paths, and NumPy's and pandas' values and containers, to built-in types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__name__ == "datetime64":  # Its `tolist` may give a count of nanoseconds.
        return str(value)
    if isinstance(value, datetime.time | datetime.tzinfo):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes)
        and not hasattr(value, "shape")
    ):
        return [_plain(item) for item in value]
    return value


def _convert(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if origin is tuple:
        item = get_args(kind)[0]
        parts = value if isinstance(value, list) else [value]
        if item is not str:  # Names and paths may hold commas and spaces; numbers do not.
            parts = re.findall(r"[^\s,\[\]()]+", " ".join(map(str, parts)))
        return tuple(_convert(item, part) for part in parts)
    if origin is dict:
        return _mapping(value)
    if origin is Literal:
        return {option: option for option in get_args(kind)}[value]
    if kind is bool:
        return BOOLEANS[str(value).lower()]
    if kind is str:
        if not isinstance(value, str | int | datetime.date):
            raise TypeError(value)
        return str(value)
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number) or number != kind(number):
        raise ValueError(value)
    # A float would round a large seed.
    return int(value) if kind is int and str(value).isdigit() else kind(number)


def _mapping(value: Any) -> dict[str, Any]:
    """Parse a dict, a YAML mapping, or a list of ``name=value`` words."""
    if isinstance(value, dict):
        # Only plain values, which the config can keep. A key may have been read as a date.
        return json.loads(json.dumps({str(key): item for key, item in value.items()}))
    pairs: dict[str, Any] = {}
    for part in value if isinstance(value, list) else [value]:
        if str(part).lstrip().startswith("{"):
            pairs |= read_yaml(part)
        else:
            key, text = str(part).split("=", 1)
            pairs[key] = read_yaml(text)
    return _mapping(pairs)


def _requirement(kind: Any) -> str:
    origin = get_origin(kind)
    if origin is tuple:
        nouns = {int: "whole numbers", float: "numbers", str: "names"}
        return f"a list of {nouns[get_args(kind)[0]]}"
    if origin is dict:
        return "pairs such as name=value, of numbers, text and lists"
    if origin is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
