"""Validation of settings dataclasses, from each field's annotation and declared range."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from fox_agent.errors import SettingError, SettingTypeError

__all__: list[str] = []


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a finite number. `note` is appended to the error, to give a unit or an example."""

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    note: str = ""

    def checked(self, name: str, kind: type, value: Any) -> Any:
        """Validate `value`, and return it as a plain `kind`, int or float. An int may be 1e6."""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise SettingTypeError(name, value, self._requirement(kind))
        number: Any = value
        inside = self.at_least <= number <= self.at_most and self.above < number < self.below
        if not inside or (kind is int and number != int(number)):
            raise SettingError(name, value, self._requirement(kind))
        return kind(value)

    def _requirement(self, kind: type) -> str:
        bounds = [
            f"{name.replace('_', ' ')} {bound:,}"
            for name in ("at_least", "above", "at_most", "below")
            if math.isfinite(bound := getattr(self, name))
        ]
        noun = "a whole number" if kind is int else "a number"
        rule = f"{noun} that is {' and '.join(bounds)}" if bounds else noun
        return f"{rule} ({self.note})" if self.note else rule


def ranged(default: Any, **bounds: Any) -> Any:
    """Declare a field whose number, or each of whose numbers, lies within `Range(**bounds)`."""
    return dataclasses.field(default=default, metadata={Range: Range(**bounds)})


def check_fields(settings: Any) -> None:
    """Validate a frozen dataclass against its annotations and ranges. Call it in `__post_init__`.

    Values are converted to built-in types, which a weights-only checkpoint can hold.
    """
    hints = get_type_hints(type(settings))
    for field in dataclasses.fields(settings):
        limits, value = field.metadata.get(Range, Range()), getattr(settings, field.name)
        object.__setattr__(
            settings, field.name, _checked(field.name, hints[field.name], limits, value)
        )


def _checked(name: str, hint: Any, limits: Range, value: Any) -> Any:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        if value is None and NoneType in options:
            return None
        # A union of a number and literals, such as `int | Literal["auto"]`, lists the number first.
        words = [option for option in options if get_origin(option) is Literal]
        if words and isinstance(value, str) and words[0] is not options[0]:
            if value not in get_args(words[0]):
                either = " or ".join(["a number", *map(repr, get_args(words[0]))])
                raise SettingTypeError(name, value, either)
            return str(value)
        return _checked(name, options[0], limits, value)
    if origin is Literal:
        if value not in options:
            raise SettingError(name, value, " or ".join(map(repr, options)))
        return str(value)
    if origin is tuple and options[0] in (int, float):
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise SettingTypeError(name, value, "a list of numbers")
        return tuple(limits.checked(name, options[0], item) for item in value)
    if hint is bool:
        if value not in (True, False):
            raise SettingError(name, value, "True or False")
        return bool(value)
    return limits.checked(name, hint, value) if hint in (int, float) else value
