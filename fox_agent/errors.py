"""The errors that fox-agent raises on purpose. Each also derives from the matching built-in.

A message names the cause and the fix. Attributes hold the same facts, for code.
"""

import re
from typing import Any

__all__ = [
    "CheckpointError",
    "InvalidInputError",
    "Refusal",
    "SettingError",
    "UntrustedCodeError",
    "WorkerError",
]

# Control characters, line separators, bidirectional marks, and undecodable bytes (surrogates).
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Return `text` on one line, with terminal control characters escaped, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Refusal(Exception):
    """The base class. Its message is complete, so it can be shown without a traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())  # Messages quote untrusted file names.

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ with the message alone.
        return _rebuilt, (type(self), self.args), self.__dict__


def _rebuilt(kind: type[Refusal], args: tuple[Any, ...]) -> Refusal:
    error = kind.__new__(kind)
    error.args = args
    return error


class InvalidInputError(Refusal, ValueError):
    """An env, an observation, a file or a combination of settings cannot be used."""


class InvalidTypeError(Refusal, TypeError):
    """An argument has the wrong type, or is unknown."""


class MissingFileError(Refusal, FileNotFoundError):
    """A file or folder that was named does not exist."""


class OccupiedError(Refusal, FileExistsError):
    """The destination exists, and overwriting it was not requested."""


class FolderError(Refusal, IsADirectoryError):
    """A folder was named where a file is needed."""


class DiskFullError(Refusal, OSError):
    """There is not enough disk space."""


class WorkerError(Refusal, RuntimeError):
    """A worker process failed or was killed."""


class DamagedFileError(InvalidInputError):
    """The run's file at `path` has changed since it was written."""

    def __init__(self, path: Any) -> None:
        super().__init__(f"{path} is damaged: restore it, or train again")
        self.path = path


class UntrustedCodeError(InvalidInputError):
    """A run folder holds or names code that this user did not store."""


class SettingError(InvalidInputError):
    """The `value` of `setting` does not meet `requirement`."""

    def __init__(self, setting: str, value: Any, requirement: str) -> None:
        super().__init__(f"{setting} must be {requirement}, not {value!r}.")
        self.setting, self.value, self.requirement = setting, value, requirement


class SettingTypeError(SettingError, TypeError):
    """A setting's value has the wrong type."""


class UnknownSettingError(InvalidInputError, TypeError):
    """No setting is called `setting`."""

    def __init__(self, setting: str, advice: str = "") -> None:
        super().__init__(f"unknown setting {setting!r}. {advice}".rstrip())
        self.setting = setting


class CheckpointError(InvalidInputError):
    """A checkpoint cannot be used.

    Attributes:
        problem: What is wrong, as a predicate that follows the file's name: "is damaged".
        advice: What to do about it, as a sentence. It may be empty.
        path: The file, if known.
    """

    def __init__(self, problem: str, advice: str = "", path: Any = None) -> None:
        super().__init__(f"{path or 'This checkpoint'} {problem}. {advice}".rstrip())
        self.problem, self.advice, self.path = problem, advice, path


class DamagedCheckpointError(CheckpointError):
    """The file at `path` cannot be read at all."""

    def __init__(self, path: Any) -> None:
        problem = "is cut short, damaged, or not a checkpoint of weights and plain values"
        super().__init__(problem, "Use an earlier checkpoint.", path)


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """There is no file at `path`."""

    def __init__(self, path: Any) -> None:
        super().__init__("does not exist", "", path)
        self.args = (f"There is no checkpoint at {path}.",)
