"""How the loader speaks: refusals, warnings, and notes of what it inferred."""

from dataclasses import dataclass, field

PRICES = ("open", "high", "low", "close")
OHLCV = (*PRICES, "volume")


class BarsError(ValueError):
    """Bars cannot be read safely. The message names the cause and the fix."""

    __module__ = "fox_envs"


class BarsWarning(UserWarning):
    """Rows were dropped, or the data looks wrong."""

    __module__ = "fox_envs"


@dataclass
class Notes:
    """All that was inferred or dropped, in order. `warnings` is the part that needs a look."""

    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        self.lines.append(text)

    def warn(self, text: str) -> None:
        self.lines.append(text)
        self.warnings.append(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def quoted(value: object) -> str:
    """A cell or a line, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def listed(values: list[str], most: int = 12) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more
