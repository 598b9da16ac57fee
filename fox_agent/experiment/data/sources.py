"""Tell env ids from price files and DataFrames, and name each series."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fox_agent.errors import FolderError, InvalidInputError, InvalidTypeError
from fox_agent.experiment.config.resolution import Config, merge, read_config, resolve
from fox_agent.experiment.config.schema import SETTINGS
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store import staging
from fox_agent.experiment.store.folder import signatures_in
from fox_agent.experiment.store.layout import CONFIG, FUNCTIONS, bars_file
from fox_agent.experiment.store.trust import check_settings

if TYPE_CHECKING:
    import pandas as pd


Bars: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"
SourceLike: TypeAlias = "Bars | Sequence[Bars] | Mapping[str, Bars] | None"

_PRICE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".dat", ".parquet", ".pq", ".xls", ".xlsx"),
    *(".feather", ".arrow", ".json", ".jsonl", ".ods"),
    *(".gz", ".bz2", ".xz", ".zip", ".zst"),
)

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """What a caller gave to train, test or predict on.

    Attributes:
        settings: The ``env`` or ``prices`` setting that it stands for. There, a DataFrame has
            the name of the file in which a run keeps it.
        frames: The DataFrames, by their place in ``prices``.
        names: The names of the series that are not named after a file, by the same place.
        functions: The features that were given as functions, and not by where to find them.
        trust: Whether stored code may run though this user did not store it.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    frames: dict[int, pd.DataFrame] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    trust: bool = False

    def taking_functions(self, keywords: Mapping[str, Any]) -> tuple[Source, dict[str, Any]]:
        """Move functions out of ``features``, where each leaves the place at which it is kept."""
        given = keywords.get("features")
        if callable(given) or (isinstance(given, list | tuple) and any(map(callable, given))):
            raise InvalidTypeError('features must be functions by name: features={"rsi": rsi}')
        if not isinstance(given, Mapping):
            return self, {n: v for n, v in keywords.items() if n != "features" or v is not None}
        functions = {str(name): each for name, each in given.items() if callable(each)}
        specs = {
            str(n): f"{FUNCTIONS}:{n}" if callable(each) else each for n, each in given.items()
        }
        return dataclasses.replace(self, functions=functions), {**keywords, "features": specs}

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

    def kept_in(self, folder: Path, config: Config, series: int = 0) -> Config:
        """``config``, with each DataFrame and function as its file in the run at ``folder``.

        One DataFrame may have held several ``series``.
        """
        places: Container[int] = self.frames
        if self.frames and series > len(config.run.prices):
            places = range(series)
            config = resolve(config.values() | {"prices": [*map(bars_file, places)]})
        return kept_in(folder, config, places, self.functions)


def kept_in(folder: Path, config: Config, places: Container[int], names: Iterable[str]) -> Config:
    """``config``, with the run's own copies as those of its prices and its feature functions."""
    values = config.values()
    if config.trades:
        paths = enumerate(values["prices"])
        values["prices"] = [
            folder / bars_file(n) if n in places or _is_kept_in(folder, Path(path)) else path
            for n, path in paths
        ]
    for name in names:
        values["features"] = values["features"] | {name: f"{folder / FUNCTIONS}:{name}"}
    return resolve(values)


def _is_kept_in(folder: Path, prices: Path) -> bool:
    """Whether it is a file of the run in ``folder``, and so goes when that run is replaced."""
    is_copy = re.fullmatch(bars_file(r"\d+"), prices.name) is not None
    return is_copy and prices.parent.resolve() == folder.resolve()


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


def layered(
    files: PathLike | Sequence[PathLike] | None,
    keywords: dict[str, Any],
    source: Source,
    used: Collection[str] = SETTINGS,
) -> dict[str, Any]:
    """Those ``used`` of the settings in the config files, and over them the keywords and source.

    What a run's config names is stored code, unless a later layer has replaced that setting.
    """
    if source.settings.keys() & keywords.keys():
        other = Message("keyword", command="flag")
        raise InvalidInputError(
            Message("the source is given twice: as an argument and as a ", other)
        )
    files = [files] if isinstance(files, str | os.PathLike) else files or []
    paths = [_settled(Path(file)) for file in files]
    layers = [*map(read_config, paths), keywords | source.settings]
    given = {name: value for name, value in merge(*layers).items() if name in used}
    for place, path in enumerate(() if source.trust else paths):
        if (signatures := signatures_in(path)) is not None:
            own = given.keys() & layers[place].keys() - merge(*layers[place + 1 :]).keys()
            check_settings({name: given[name] for name in own}, signatures, path)
    return given


def _settled(config: Path) -> Path:
    """A run's config is in its place once any swap that was cut short has been finished."""
    if config.name == CONFIG and staging.current(config.parent) != config.parent:
        with staging.locked(config.parent, briefly=True):
            pass
    return config
