"""Put any error into one message."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fox_agent.errors import InvalidInputError, Refusal
from fox_agent.experiment.messages import Message, is_from_envs, message_of, option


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


@contextmanager
def naming_columns(function: str, columns: Collection[str]) -> Iterator[None]:
    """Explain a column that a user's function misses: the loader renames some and drops others."""
    try:
        yield
    except (KeyError, AttributeError) as error:
        if isinstance(error, KeyError):
            wanted = error.args[0] if error.args else None
        else:
            wanted = error.name if type(error.obj).__name__ == "DataFrame" else None
        if not isinstance(wanted, str) or wanted in columns:
            raise
        raise InvalidInputError(
            Message(
                f"{function} finds no {wanted!r}: the bars that it is given have the columns "
                f"{', '.join(columns)}. Name any other in ",
                option("extra"),
            )
        ) from error
