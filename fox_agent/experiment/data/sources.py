"""What a call runs on: an env id, price files or DataFrames, and the config files it names."""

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
class RunSource:
    """The env or the prices, and the feature functions, that a caller passed.

    Attributes:
        settings: The equivalent ``env`` or ``prices`` setting. A DataFrame appears there as the
            name of the file in which the run will store it.
        frames: The DataFrames, by their index in ``prices``.
        names: The names of the series that are not named after a file, by the same index.
        functions: The features that were passed as callables, by name.
        trust: Whether to run stored code that this user has not signed.
        desk_frame: A desk's bars, if they were passed as a DataFrame.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    frames: dict[int, pd.DataFrame] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    trust: bool = False
    desk_frame: pd.DataFrame | None = None

    def extract_objects(self, keywords: Mapping[str, Any]) -> tuple[RunSource, dict[str, Any]]:
        """`extract_functions`, and likewise a DataFrame of ``bars`` in ``env_kwargs``."""
        source, keywords = self.extract_functions(keywords)
        terms = keywords.get("env_kwargs")
        if not (isinstance(terms, Mapping) and hasattr(terms.get("bars"), "columns")):
            return source, keywords
        keywords["env_kwargs"] = {**terms, "bars": bars_file(0)}
        return dataclasses.replace(source, desk_frame=_frame(terms["bars"])), keywords

    def extract_functions(self, keywords: Mapping[str, Any]) -> tuple[RunSource, dict[str, Any]]:
        """Move the callables in ``features`` into a copy of this source.

        In the keywords that are returned, each is replaced by its entry in functions.pkl.
        """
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
    def of(cls, given: SourceLike) -> RunSource:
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
        for index, item in enumerate(items):
            if isinstance(item, str | os.PathLike):
                paths.append(_file(item))
            else:
                paths.append(bars_file(index))
                frames[index] = _frame(item)
                names.setdefault(index, f"bars-{index}" if items[1:] else "bars")
        return cls({"prices": tuple(paths)}, frames, names)

    def with_stored_paths(self, folder: Path, config: Config, series: int = 0) -> Config:
        """Point ``config`` at the files in ``folder`` that will store the DataFrames and functions.

        ``series`` is the number that were loaded, since one DataFrame may hold several.
        """
        indices: Container[int] = self.frames
        if self.frames and series > len(config.run.prices):
            indices = range(series)
            config = resolve(config.values() | {"prices": [*map(bars_file, indices)]})
        return with_stored_paths(folder, config, indices, self.functions)


def with_stored_paths(
    folder: Path, config: Config, indices: Container[int], names: Iterable[str]
) -> Config:
    """Point ``config`` at the run's copies of the prices at ``indices`` and features ``names``."""
    values = config.values()
    if config.trades:
        paths = enumerate(values["prices"])
        values["prices"] = [
            folder / bars_file(n) if n in indices or _is_stored_in(folder, Path(path)) else path
            for n, path in paths
        ]
    for name in names:
        values["features"] = values["features"] | {name: f"{folder / FUNCTIONS}:{name}"}
    return resolve(values)


def _is_stored_in(folder: Path, prices: Path) -> bool:
    """Whether ``prices`` is a file of the run in ``folder``, and so is deleted with that run."""
    is_copy = re.fullmatch(bars_file(r"\d+"), prices.name) is not None
    return is_copy and prices.parent.resolve() == folder.resolve()


def _is_file_name(word: str) -> bool:
    """Tell a path from an env id. An id with a slash, as ALE/Pong-v5 has, ends in its version."""
    is_path = len(Path(word).parts) > 1 and not re.search(r"-v\d+$", word)
    return is_path or Path(word).exists() or word.lower().endswith(_PRICE_SUFFIXES)


def _file(path: str | os.PathLike[str]) -> str:
    if Path(path).is_dir():
        resume = Message(f"give it as {option('resume')}", command="add --resume")
        raise FolderError(
            Message(
                f"{path} is a folder: name the price files in it, or ", resume, " if it is a run"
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


def merge_arguments(
    files: PathLike | Sequence[PathLike] | None,
    keywords: dict[str, Any],
    source: RunSource,
    used: Collection[str] = SETTINGS,
) -> dict[str, Any]:
    """Merge the config files, the keywords and the source, and keep the settings in ``used``.

    Code that a run's config names must be signed, unless a later layer replaces that setting.
    """
    if source.settings.keys() & keywords.keys():
        other = Message("keyword", command="flag")
        raise InvalidInputError(
            Message("the source is given twice: as an argument and as a ", other)
        )
    files = [files] if isinstance(files, str | os.PathLike) else files or []
    paths = [_after_pending_swap(Path(file)) for file in files]
    layers = [*map(read_config, paths), keywords | source.settings]
    given = {name: value for name, value in merge(*layers).items() if name in used}
    for index, path in enumerate(() if source.trust else paths):
        if (signatures := signatures_in(path)) is not None:
            from_file = given.keys() & layers[index].keys() - merge(*layers[index + 1 :]).keys()
            check_settings({name: given[name] for name in from_file}, signatures, path)
    return given


def _after_pending_swap(config: Path) -> Path:
    """Finish any interrupted swap in the folder of a run's config, so that the file is there."""
    if config.name == CONFIG and staging.current(config.parent) != config.parent:
        with staging.locked(config.parent, briefly=True):
            pass
    return config
