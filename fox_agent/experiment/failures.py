"""Put any error into the one message that the user sees."""

import dis
from types import TracebackType

_PACKAGES = ("fox_agent", "fox_callbacks", "fox_envs", "fox_kernels")


class Failure(Exception):
    """An error that is already described. Unlike some, it can be sent from a worker."""


def describe(error: BaseException) -> str:
    """Our refusals speak for themselves. Other errors, such as an env's, say where they arose."""
    text, origin = str(error).strip(), _origin(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    if origin is None or (text and arose_here(error) and _is_raise_statement(origin)):
        return text or type(error).__name__
    code = origin.tb_frame.f_code
    return (
        f"{type(error).__name__}{text and ': '}{text} (in {code.co_name}, "
        f"{code.co_filename}:{origin.tb_lineno}). Add --debug for the traceback"
    )


def arose_here(error: BaseException) -> bool:
    """Whether this project's own code raised ``error``, or called the built-in that did."""
    origin = _origin(error)
    return bool(origin and origin.tb_frame.f_globals.get("__name__", "").startswith(_PACKAGES))


def _origin(error: BaseException) -> TracebackType | None:
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    return origin


def _is_raise_statement(origin: TracebackType) -> bool:
    return dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
