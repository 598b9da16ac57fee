"""Read the bars that a config names, from files and DataFrames."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fox_agent.errors import InvalidInputError, MissingFileError
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.data.sources import Source
from fox_agent.experiment.store.folder import RunFolder, is_run
from fox_agent.experiment.store.layout import bars_file
from fox_agent.io import checksums
from fox_envs import BarsError, Note, Option, demo_bars, load_assets, load_bars, with_standing
from fox_envs._internal import in_one_zone, standing_names

DEMO_NAME = "NASDAQ Composite"
# A run takes prices below zero when it trades contracts, and has no option of its own for them.
_AS_SETTING: dict[Any, Option] = {Option("negative_prices", "True"): Option("contract")}


class Reading(NamedTuple):
    """Bars by name, what the loader inferred, and what it warned of."""

    series: dict[str, pd.DataFrame]
    notes: list[str]
    cautions: list[Note]


def read_series(config: Config, source: Source, *, for_agent: bool = True) -> Reading:
    """``for_agent``, a portfolio's assets get their standing as further columns."""
    found = _read_all(config, source)
    if not config.trading.portfolio:
        return found
    if len(found.series) < 2:
        raise InvalidInputError("a portfolio needs at least 2 assets: give more series")
    return found._replace(series=standing_of(found.series, config)) if for_agent else found


def standing_of(series: dict[str, pd.DataFrame], config: Config) -> dict[str, pd.DataFrame]:
    """Its horizons are the usual ones, since a search tries several lookbacks on the same bars."""
    return with_standing(series, config.columns)


def standing_columns(config: Config) -> list[str]:
    return standing_names(config.columns) if config.trading.portfolio else []


def _read_all(config: Config, source: Source) -> Reading:
    if config.run.demo:
        return Reading({DEMO_NAME: demo_bars()}, [], [])
    paths = {n: Path(path) for n, path in enumerate(config.run.prices) if n not in source.frames}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InvalidInputError("the same price file is given twice")
    distinct = len({path.name for path in paths.values()}) == len(paths)
    needed = {
        "extra": config.columns,
        "funding": config.trading.funding,
        "negative_prices": bool(config.trading.contract),
    }
    given = (
        dataclasses.asdict(config.loading) | {"columns": config.loading.columns or None} | needed
    )
    found, holds_all = Reading({}, [], []), config.trading.portfolio and len(config.run.prices) == 1
    for place in range(len(config.run.prices)):
        path, name, options = paths.get(place), source.names.get(place), given
        if path is not None:
            if not path.is_file():
                raise MissingFileError(f"there is no price file {path}")
            if (kept := _name_if_kept_frame(path)) is not None:
                name, options = name or kept, needed | {"adjust": False}
            name = name or (path.name if distinct else str(path))
        # Bytes of a name that are not UTF-8 could be written to no report.
        name = str(name).encode(errors="replace").decode()
        if name in found.series:
            raise InvalidInputError(f"two series are named {name}: give them in a dict, by name")
        _read(source.frames.get(place, path), name, options, found, holds_all)
    series, said = in_one_zone(found.series, config.trading.portfolio)
    return Reading(series, found.notes + said, found.cautions)


def _read(bars: Any, name: str, options: dict[str, Any], into: Reading, holds_all: bool) -> None:
    def subject(source: str | None) -> str:
        is_an_asset = holds_all and source and not (isinstance(bars, Path) and source == str(bars))
        return f"{name}, {source}" if is_an_asset else name

    def take(note: Note) -> None:
        if note.stops_run:
            raise BarsError(*note.parts, source=note.source)
        if note.is_warning:
            into.cautions.append(dataclasses.replace(note, source=subject(note.source)))
        else:
            into.notes.append(note.render(name, flags=True))

    try:
        if holds_all:
            into.series.update(load_assets(bars, **options, on_note=take))
        else:
            into.series[name] = load_bars(bars, **options, on_note=take)
            del into.series[name].attrs["notes"]
    except BarsError as error:
        parts = (_AS_SETTING.get(part, part) for part in error.parts)
        raise BarsError(*parts, source=subject(error.source)) from error.__cause__


def _name_if_kept_frame(path: Path) -> str | None:
    """The series' name, if ``path`` is a run's copy of a DataFrame, as that run's config says.

    The options that read the DataFrame have been applied to the copy, and must not be again.
    """
    if not (path.match(bars_file("*")) and is_run(path.parent)):
        return None
    own = RunFolder.read(checksums.verified(path).parent).config.run.prices
    with checksums.reading(path.parent / "data.json") as saved:
        names = list(saved["series"])
    kept = zip(map(Path, own), names, strict=False)
    return next((name for each, name in kept if each.resolve() == path.resolve()), None)
