"""Tell env ids from price files and DataFrames, and name each series."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fox_agent.errors import FolderError, InvalidInputError, InvalidTypeError
from fox_agent.experiment.folder import bars_file
from fox_agent.experiment.messages import Message, option

if TYPE_CHECKING:
    import pandas as pd

Bars: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"
SourceLike: TypeAlias = "Bars | Sequence[Bars] | Mapping[str, Bars] | None"

_PRICE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".dat", ".parquet", ".pq", ".xls", ".xlsx"),
    *(".gz", ".bz2", ".xz", ".zip", ".zst"),
)


@dataclass(frozen=True)
class Source:
    """What a caller gave to train, test or predict on.

    Attributes:
        settings: The ``env`` or ``prices`` setting that it stands for. There, a DataFrame has
            the name of the file in which a run keeps it.
        frames: The DataFrames, by their place in ``prices``.
        names: The names of the series that are not named after a file, by the same place.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    frames: dict[int, pd.DataFrame] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, given: SourceLike) -> Source:
        if given is None:
            return cls()
        if isinstance(given, str) and not _is_file_name(given):
            return cls({"env": given})
        if isinstance(given, Mapping):
            items, names = list(given.values()), dict(enumerate(map(str, given)))
        else:
            items, names = list(given) if isinstance(given, list | tuple) else [given], {}
        if not items:
            raise InvalidInputError("the source is empty: give one or more DataFrames or files")
        paths, frames = [], {}
        for place, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                paths.append(_file(item))
            else:
                paths.append(bars_file(place))
                frames[place] = _frame(item)
                names.setdefault(place, f"bars-{place}" if items[1:] else "bars")
        return cls({"prices": tuple(paths)}, frames, names)

    def kept_in(self, folder: Path) -> dict[str, Any]:
        """`settings`, with each DataFrame as its file in the run at ``folder``."""
        if not self.frames:
            return self.settings
        paths = enumerate(self.settings["prices"])
        return {"prices": tuple(str(folder / p) if n in self.frames else p for n, p in paths)}


def _is_file_name(word: str) -> bool:
    """An id can hold a slash too, as ALE/Pong-v5 does, but it then ends with its version."""
    is_path = len(Path(word).parts) > 1 and not re.search(r"-v\d+$", word)
    return is_path or Path(word).exists() or word.lower().endswith(_PRICE_SUFFIXES)


def _file(path: str | os.PathLike[str]) -> str:
    if Path(path).is_dir():
        go_on = Message(f"give it as {option('resume')}", command="add --resume")
        raise FolderError(
            Message(
                f"{path} is a folder: name the price files in it, or ", go_on, " if it is a run"
            )
        )
    return os.fspath(path)


def _frame(item: Any) -> pd.DataFrame:
    import pandas as pd

    if not isinstance(item, pd.DataFrame):
        raise InvalidTypeError(
            "the source must be a pandas DataFrame of bars, a price file, a list or dict of "
            f"them, or an env id, not {type(item).__name__}"
        )
    return item
