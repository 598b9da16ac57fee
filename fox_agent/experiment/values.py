"""Turn what a flag or a config file gave into the type that its setting declares."""

import datetime
import json
import math
import re
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


class _Loader(yaml.SafeLoader):
    """YAML in which 1e-3 is a number, as it is from version 1.2 on."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)


def read_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def required_type(hint: Any) -> Any:
    """``hint`` without its ``| None``."""
    if get_origin(hint) in (Union, UnionType):
        return next(option for option in get_args(hint) if option is not NoneType)
    return hint


def convert(name: str, hint: Any, value: Any) -> Any:
    """Convert ``value``, which may be text, or raise a ValueError that names the setting."""
    kind = required_type(hint)
    if kind is not hint and str(value).strip().lower() in ("none", "null"):
        return None
    try:
        return _convert(kind, value)
    except (ValueError, TypeError, KeyError, OverflowError, yaml.YAMLError):
        shown = " ".join(map(str, value)) if isinstance(value, list) else value
        raise ValueError(f"{name} must be {_describe(kind)}, not {shown!r}") from None


def _convert(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if origin is tuple:
        item = get_args(kind)[0]
        parts = value if isinstance(value, list | tuple) else [value]
        if item is not str:  # Names and paths may hold commas and spaces; numbers do not.
            parts = re.findall(r"[^\s,\[\]()]+", " ".join(map(str, parts)))
        return tuple(_convert(item, part) for part in parts)
    if origin is dict:
        return _mapping(value)
    if origin is Literal:
        return {option: option for option in get_args(kind)}[value]
    if kind is bool:
        return TRUTHS[str(value).lower()]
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
    if isinstance(value, dict):
        return json.loads(json.dumps(value))  # Only plain values, which the config can keep.
    pairs: dict[str, Any] = {}
    for part in value if isinstance(value, list) else [value]:
        if str(part).lstrip().startswith("{"):
            pairs |= read_yaml(part)
        else:
            key, text = str(part).split("=", 1)
            pairs[key] = read_yaml(text)
    return _mapping(pairs)


def _describe(kind: Any) -> str:
    origin = get_origin(kind)
    if origin is tuple:
        nouns = {int: "whole numbers", float: "numbers", str: "names"}
        return f"a list of {nouns[get_args(kind)[0]]}"
    if origin is dict:
        return "pairs such as name=value"
    if origin is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
