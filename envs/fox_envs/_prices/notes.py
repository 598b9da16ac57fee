"""The loader's log of notes and warnings, and the formatting that its messages share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fox_envs._errors import Note, Option, Part


@dataclass
class Notes:
    """The notes on one source, in the order in which they were made."""

    source: str | None = None
    entries: list[Note] = field(default_factory=list)
    # Appended to every warning and error. It names a detected code page, which may be their cause.
    suffix: tuple[Part, ...] = ()

    def info(self, *parts: Part) -> None:
        self.entries.append(Note(parts, self.source))

    def warn(self, *parts: Part) -> None:
        self.entries.append(Note((*parts, *self.suffix), self.source, is_warning=True))


def columns_option(roles: Mapping[str, object]) -> Option:
    """A `columns=` option for a message. It gives positions, which need no shell quoting."""
    return Option("columns", "{" + ", ".join(f'"{r}": {c}' for r, c in roles.items()) + "}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def quoted(value: object) -> str:
    """A cell or a line, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def listed(values: list[str], most: int = 12) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more
