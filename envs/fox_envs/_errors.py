"""What this package raises and warns of on purpose. Each error is also the built-in that fits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym


@dataclass(frozen=True)
class Option:
    """An argument of `load_bars` that a message names, and the value it shows, as typed."""

    name: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.value}"

    def as_flag(self) -> str:
        flag = "--" + self.name.replace("_", "-")
        if self.value.startswith("{"):  # one word to a shell, though it holds spaces
            return f'{flag} "{self.value}"'
        return f"{flag}={self.value}" if self.value else flag


Part = str | Option
# A terminal obeys control characters, and reorders text at the bidirectional ones.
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
    """One thing that `load_bars` inferred or dropped.

    Attributes:
        parts: The message: text, and an `Option` wherever it names one.
        source: The file's path as it was given. None for an open file or a DataFrame.
        is_warning: Whether it needs a look.
        stops_run: Whether a result on these bars could be false, so that a run refuses them.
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
    """The base of every deliberate error. Its message names the cause and the fix."""

    __module__ = "fox_envs"


class InvalidInputError(Refusal, ValueError):
    """An argument, an action, a state or a file cannot be used."""


class InvalidTypeError(Refusal, TypeError):
    """An argument is missing, or of the wrong kind."""


class MissingFileError(Refusal, FileNotFoundError):
    """A file that was named does not exist."""


class ResetNeededError(Refusal, gym.error.ResetNeeded):
    """No episode is running."""


class BarsError(_RaisedMessage, InvalidInputError):
    """Bars cannot be read safely. It has a `Note`'s `parts`, `source` and `render`."""

    __module__ = "fox_envs"


class SeveralSymbolsError(BarsError):
    """One instrument was asked for, and the table holds those in `symbols`."""

    def __init__(self, *parts: Part, symbols: Sequence[str] = ()) -> None:
        super().__init__(*parts)
        self.symbols = list(symbols)


class NoPricesError(BarsError):
    """An instrument's price cells are all empty, as after a download that failed."""


class BarsWarning(_RaisedMessage, UserWarning):
    """Rows were dropped, or the data looks wrong. It has a `Note`'s fields, as `BarsError` does."""

    __module__ = "fox_envs"


class LeakWarning(BarsWarning):
    """The user's feature named `column` seems to know the future."""

    __module__ = "fox_envs"

    def __init__(self, *parts: Part, source: str | None = None, column: str | None = None) -> None:
        super().__init__(*parts, source=source)
        self.column = column
