"""The package's errors, warnings and loader notes. Each error also subclasses a built-in one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym


@dataclass(frozen=True)
class Option:
    """A `load_bars` argument named in a message, with an optional value as Python source."""

    name: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.value}"

    def as_flag(self) -> str:
        flag = "--" + self.name.replace("_", "-")
        if self.value.startswith("{"):  # quoted, since it contains spaces
            return f'{flag} "{self.value}"'
        return f"{flag}={self.value}" if self.value else flag


Part = str | Option
# Control and bidirectional characters, which a terminal would act on.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _Message:
    parts: tuple[Part, ...]
    source: str | None

    def render(self, source: str | None = None, *, flags: bool = False) -> str:
        """The message, with control characters escaped. With no arguments it is what `str` gives.

        Args:
            source: A name to begin with in place of `self.source`, or "" for none.
            flags: Spell options as a command line does: `--max-bytes` for `max_bytes=`.
        """
        name = self.source if source is None else source
        text = "".join(
            part.as_flag() if flags and isinstance(part, Option) else str(part)
            for part in self.parts
        )
        text = f"{name}: {text}" if name else text
        return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


@dataclass(frozen=True)
class Note(_Message):
    """A report of something that `load_bars` inferred or dropped.

    Attributes:
        parts: The message, as strings and an `Option` for each option that it names.
        source: The file's path as it was given. None for an open file or a DataFrame.
        is_warning: Whether the user should check it.
        stops_run: Whether `train` and `backtest` refuse these bars, since results could be false.
    """

    parts: tuple[Part, ...]
    source: str | None = None
    is_warning: bool = False
    stops_run: bool = False

    def __str__(self) -> str:
        return self.render()


class _RaisedMessage(_Message, Exception):
    def __init__(self, *parts: Part, source: str | None = None) -> None:
        self.parts, self.source = parts, source
        # Unpickling passes this text back in, and then restores the fields.
        super().__init__(self.render())


class Refusal(Exception):
    """The base class of every error that this package raises for bad input or misuse."""

    __module__ = "fox_envs"


class EnvValueError(Refusal, ValueError):
    """An argument, action, saved state or file has an invalid value."""


class EnvTypeError(Refusal, TypeError):
    """An argument is missing or has the wrong type."""


class PriceFileNotFoundError(Refusal, FileNotFoundError):
    """The price file does not exist."""


class ResetNeededError(Refusal, gym.error.ResetNeeded):
    """No episode is running."""


class BarsError(_RaisedMessage, EnvValueError):
    """Bars cannot be read safely. It has a `Note`'s `parts`, `source` and `render`."""

    __module__ = "fox_envs"


class SeveralSymbolsError(BarsError):
    """The table holds several instruments, listed in `symbols`, where one is needed."""

    def __init__(self, *parts: Part, symbols: Sequence[str] = ()) -> None:
        super().__init__(*parts)
        self.symbols = list(symbols)


class NoPricesError(BarsError):
    """An instrument's price cells are all empty, as after a download that failed."""


class BarsWarning(_RaisedMessage, UserWarning):
    """Rows were dropped, or the data looks wrong. It has a `Note`'s fields, as `BarsError` does."""

    __module__ = "fox_envs"


class LeakWarning(BarsWarning):
    """The user's feature named `column` shows signs of look-ahead bias."""

    __module__ = "fox_envs"

    def __init__(self, *parts: Part, source: str | None = None, column: str | None = None) -> None:
        super().__init__(*parts, source=source)
        self.column = column
