"""Messages whose advice can be followed from Python and from the command line alike."""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any, Self

from fox_agent.errors import Refusal, printable

# contextlib runs this package's context managers.
_OWN_FRAMES = (f"{__package__}.", "contextlib")


class Message(str):
    """Text in Python's words, to be an error's or a warning's. `command` is the command line's.

    Both are safe to print, whatever names they quote.

    Args:
        parts: Plain text, and other messages, in order.
        command: The command line's wording, if it is not that of the parts.
    """

    command: str

    def __new__(cls, *parts: str, command: str | None = None) -> Self:
        message = super().__new__(cls, printable("".join(parts)))
        own = (part.command if isinstance(part, Message) else part for part in parts)
        message.command = printable("".join(own) if command is None else command)
        return message


def option(name: str, value: Any = None) -> Message:
    """An argument that a message names: ``resume=True`` is ``--resume``."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return Message(name, command=flag)
    return Message(f"{name}={value!r}", command=flag if value is True else f"{flag} {value}")


def message_of(raised: BaseException) -> Message:
    """What an error or a warning says, in both wordings."""
    if len(raised.args) == 1 and isinstance(raised.args[0], Message):
        return raised.args[0]
    render = getattr(raised, "render", None) if is_from_envs(raised) else None
    return Message(str(raised), command=render(flags=True) if render else None)


def is_from_envs(raised: BaseException) -> bool:
    """Whether it is one of `fox_envs`' refusals or warnings, which needs them to be loaded."""
    envs = sys.modules.get("fox_envs")
    return envs is not None and isinstance(raised, envs.Refusal | envs.BarsWarning)


def caution(warning: Warning) -> None:
    """Warn at the line of the user's code that called into this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)


def describe(error: BaseException) -> Message:
    """A refusal speaks for itself. Other errors, such as an env's, say where they arose."""
    if isinstance(error, Refusal) or is_from_envs(error):
        return message_of(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        return Message(f"{error.filename}: {error.strerror}")
    text = " ".join(str(error).split())
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return Message(
        f"{type(error).__name__}{text and ': '}{text} ",
        f"(in {origin.name}, {origin.filename}:{origin.lineno})",
        Message(command=". Add --debug for the traceback"),
    )
