"""Validation of constructor arguments, and the size limits of the envs."""

import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from fox_envs._errors import EnvTypeError, EnvValueError

OBSERVATION_LIMIT = 10.0
MAX_ENVS = 65_536
MAX_ORDERS = 100_000
MAX_LOOKBACK = 100_000
# FoxRegime-v0 samples each env's whole episode at reset.
MAX_REGIME_BARS = 100_000_000


def number(name: str, value: Any, low: float = -math.inf, below: float = math.inf) -> float:
    """Return `value` as a finite float in [low, below)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise EnvTypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not math.isfinite(result):
        raise EnvValueError(f"{name} must be finite, got {value!r}")
    if not low <= result < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise EnvValueError(f"{name} must be at least {low:g}{limit}, got {value!r}")
    return result


def integer(name: str, value: Any, low: int, limit: float = math.inf) -> int:
    """Return `value` as an int in [low, limit]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise EnvTypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise EnvValueError(f"{name} must be at least {low}, got {value!r}")
    if int(value) > limit:
        raise EnvValueError(f"{name} must be at most {limit:,}, got {value!r}")
    return int(value)


def check_names(settings: Iterable[str], *functions: Callable[..., Any]) -> None:
    """Raise if a setting is not a keyword-only parameter of one of `functions`."""
    known = [name for each in functions for name in each.__kwdefaults__ or ()]
    for name in settings:
        if name not in known:
            # Not a TypeError: gym.make would append its arguments, bars included, to the message.
            raise EnvValueError(
                f"there is no setting {name!r}; the settings are {', '.join(known)}"
            )


def choices(name: str, values: Any) -> tuple[Any, ...]:
    """Return `values` as a non-empty tuple of distinct entries."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise EnvTypeError(f"{name} must be a sequence of numbers, got {values!r}")
    result = tuple(itertools.islice(values, MAX_ORDERS + 1))
    if len(result) > MAX_ORDERS:
        raise EnvValueError(f"{name} must hold at most {MAX_ORDERS:,} values")
    if not result or len(set(result)) < len(result):
        raise EnvValueError(f"{name} must hold one or more different values, got {result!r}")
    return result


def discount(value: Any) -> float:
    if not 0 <= (gamma := number("gamma", value)) <= 1:
        raise EnvValueError(f"gamma must be between 0 and 1, got {value!r}")
    return gamma
