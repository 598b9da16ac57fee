"""The errors with which fox-agent refuses something. Each is also the built-in that fits it.

A refusal's message names the cause and the fix, and its attributes hold the same facts for code.
"""

import re
from typing import Any

__all__ = ["CheckpointError", "InvalidInputError", "Refusal", "SettingError", "UntrustedCodeError"]

# Control characters, line separators, the marks that reorder text, and undecodable bytes.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """``text`` on one line, with what a terminal would act on spelt as an escape: ``\\x1b``."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Refusal(Exception):
    """The base of them all. Its message is whole, and needs no traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It quotes names from files and folders.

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
    """An argument is of the wrong kind, or unknown."""


class MissingFileError(Refusal, FileNotFoundError):
    """A file or folder that was named does not exist."""


class OccupiedError(Refusal, FileExistsError):
    """Writing there would replace something that was not given up."""


class FolderError(Refusal, IsADirectoryError):
    """A folder was named where a file is needed."""


class DiskFullError(Refusal, OSError):
    """There is no room to save."""


class WorkerError(Refusal, RuntimeError):
    """Another process failed."""


class DamagedFileError(InvalidInputError):
    """The file at `path`, which belongs to a run, is not as it was written."""

    def __init__(self, path: Any) -> None:
        super().__init__(f"{path} is damaged: restore it, or train again")
        self.path = path


class UntrustedCodeError(InvalidInputError):
    """A run folder holds or names code that this user did not store."""


class SettingError(InvalidInputError):
    """`setting` was given `value`, and must be as `requirement` says."""

    def __init__(self, setting: str, value: Any, requirement: str) -> None:
        super().__init__(f"{setting} must be {requirement}, not {value!r}.")
        self.setting, self.value, self.requirement = setting, value, requirement


class SettingTypeError(SettingError, TypeError):
    """The value is not even of the right kind."""


class UnknownSettingError(InvalidInputError, TypeError):
    """No setting is called `setting`."""

    def __init__(self, setting: str, advice: str = "") -> None:
        super().__init__(f"unknown setting {setting!r}. {advice}".rstrip())
        self.setting = setting


class CheckpointError(InvalidInputError):
    """A checkpoint cannot be used.

    Attributes:
        problem: What is wrong with it, to follow its name: "is cut short".
        advice: What to do about it, as a sentence. It may be empty.
        path: Where it is, if that is known.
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
