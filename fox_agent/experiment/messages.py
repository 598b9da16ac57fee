"""Error and warning messages with two wordings: one for Python, and one for the command line."""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, ParamSpec, Self, TypeVar

from fox_agent.errors import Refusal, printable

P = ParamSpec("P")
T = TypeVar("T")

# The frame that made the public call in progress.
_CALLER: ContextVar[FrameType | None] = ContextVar("caller", default=None)


class Message(str):
    """A message worded for Python, with the command line's wording in `command`.

    Control characters are escaped in both, since they may quote names from files.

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
    """The name of an argument in both wordings: ``resume=True`` and ``--resume``."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return Message(name, command=flag)
    return Message(f"{name}={value!r}", command=flag if value is True else f"{flag} {value}")


def message_of(raised: BaseException) -> Message:
    """The message of an error or a warning, in both wordings."""
    if len(raised.args) == 1 and isinstance(raised.args[0], Message):
        return raised.args[0]
    render = getattr(raised, "render", None) if is_from_envs(raised) else None
    return Message(str(raised), command=render(flags=True) if render else None)


def is_from_envs(raised: BaseException) -> bool:
    """Whether `fox_envs` raised it on purpose. Does not import `fox_envs`, which is slow."""
    envs = sys.modules.get("fox_envs")
    return envs is not None and isinstance(raised, envs.Refusal | envs.BarsWarning)


def public_call(function: Callable[P, T]) -> Callable[P, T]:
    """Attribute each `warn` inside ``function`` to the line that called it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _CALLER.set(sys._getframe(1))
        try:
            return function(*args, **kwargs)
        finally:
            _CALLER.reset(token)

    return call


def warn(warning: Warning) -> None:
    """Issue ``warning`` at the caller of the `public_call` in progress, if there is one."""
    if (caller := _CALLER.get()) is None:
        warnings.warn(warning, stacklevel=2)
        return
    file, line, names = caller.f_code.co_filename, caller.f_lineno, caller.f_globals
    module, registry = names.get("__name__", file), names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, type(warning), file, line, module, registry)


def describe(error: BaseException) -> Message:
    """An error on one line. Unless it is a `Refusal`, that includes its type and origin."""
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
