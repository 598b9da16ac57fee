"""Put any error into one message."""

import traceback

from fox_agent.errors import Refusal
from fox_agent.experiment.messages import Message, is_from_envs, message_of


def describe(error: BaseException) -> Message:
    """A refusal speaks for itself. Other errors, such as an env's, say where they arose."""
    if isinstance(error, Refusal) or is_from_envs(error):
        return message_of(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        return Message(f"{error.filename}: {error.strerror}")
    text = str(error).strip()
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return Message(
        f"{type(error).__name__}{text and ': '}{text} ",
        f"(in {origin.name}, {origin.filename}:{origin.lineno})",
        Message(command=". Add --debug for the traceback"),
    )
