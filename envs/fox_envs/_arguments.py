"""Checks of the numbers that users pass to constructors."""

import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from fox_envs._errors import InvalidInputError, InvalidTypeError

OBSERVATION_LIMIT = 10.0
MAX_ENVS = 65_536
MAX_ORDERS = 100_000
MAX_LOOKBACK = 100_000
# FoxRegime-v0 draws whole episodes in advance, for all its envs.
MAX_REGIME_BARS = 100_000_000


def number(name: str, value: Any, low: float = -math.inf, below: float = math.inf) -> float:
    """Return `value` as a finite float in [low, below)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InvalidTypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not math.isfinite(result):
        raise InvalidInputError(f"{name} must be finite, got {value!r}")
    if not low <= result < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InvalidInputError(f"{name} must be at least {low:g}{limit}, got {value!r}")
    return result


def integer(name: str, value: Any, low: int, limit: float = math.inf) -> int:
    """Return `value` as an int in [low, limit]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise InvalidInputError(f"{name} must be at least {low}, got {value!r}")
    if int(value) > limit:
        raise InvalidInputError(f"{name} must be at most {limit:,}, got {value!r}")
    return int(value)


def check_names(settings: Iterable[str], *takers: Callable[..., Any]) -> None:
    known = [name for each in takers for name in each.__kwdefaults__ or ()]
    for name in settings:
        if name not in known:
            # Not a TypeError, to which gym.make would append all the bars.
            raise InvalidInputError(
                f"there is no setting {name!r}; the settings are {', '.join(known)}"
            )


def choices(name: str, values: Any) -> tuple[Any, ...]:
    """Return `values` as a tuple of one or more different entries."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidTypeError(f"{name} must be a sequence of numbers, got {values!r}")
    result = tuple(itertools.islice(values, MAX_ORDERS + 1))
    if len(result) > MAX_ORDERS:
        raise InvalidInputError(f"{name} must hold at most {MAX_ORDERS:,} values")
    if not result or len(set(result)) < len(result):
        raise InvalidInputError(f"{name} must hold one or more different values, got {result!r}")
    return result
