"""Load the bars that a config names, from files and DataFrames, with the `fox_envs` loader."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fox_agent.errors import InvalidInputError, MissingFileError
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.store.folder import RunFolder, is_run
from fox_agent.experiment.store.layout import bars_file
from fox_agent.io import checksums
from fox_envs import (
    BarsError,
    Note,
    Option,
    demo_bars,
    load_assets,
    load_bars,
    with_peers,
    with_standing,
)
from fox_envs._internal import PEER_NAMES, cross_sectional_names, to_common_zone

DEMO_NAME = "NASDAQ Composite"
# A run has no negative_prices option: it allows them when it trades contracts.
_AS_SETTING: dict[Any, Option] = {Option("negative_prices", "True"): Option("contract")}


class LoadedSeries(NamedTuple):
    """Bars by name, with the loader's notes and warnings."""

    series: dict[str, pd.DataFrame]
    notes: list[str]
    warnings: list[Note]


def read_series(config: Config, source: RunSource, *, for_agent: bool = True) -> LoadedSeries:
    """Load every series. With ``for_agent``, a portfolio's get their cross-sectional features."""
    loaded = _read_all(config, source)
    if not config.trading.portfolio:
        return loaded
    if len(loaded.series) < 2:
        raise InvalidInputError("a portfolio needs at least 2 assets: give more series")
    return (
        loaded._replace(series=with_cross_sectional(loaded.series, config)) if for_agent else loaded
    )


def with_cross_sectional(
    series: dict[str, pd.DataFrame], config: Config
) -> dict[str, pd.DataFrame]:
    """Add the cross-sectional and the pair features, or compute them again.

    Their horizons do not follow ``lookback``, since a search tries several on the same bars.
    """
    stale = [name for name in PEER_NAMES if name not in config.columns]
    series = {name: bars.drop(columns=stale, errors="ignore") for name, bars in series.items()}
    return with_peers(with_standing(series, config.columns))


def cross_sectional_columns(config: Config) -> list[str]:
    return [*cross_sectional_names(config.columns), *PEER_NAMES] * config.trading.portfolio


def _read_all(config: Config, source: RunSource) -> LoadedSeries:
    if config.run.demo:
        return LoadedSeries({DEMO_NAME: demo_bars()}, [], [])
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
    loaded, is_panel = (
        LoadedSeries({}, [], []),
        config.trading.portfolio and len(config.run.prices) == 1,
    )
    for index in range(len(config.run.prices)):
        path, name, options = paths.get(index), source.names.get(index), given
        if path is not None:
            if not path.is_file():
                raise MissingFileError(f"there is no price file {path}")
            if (stored := _stored_series_name(path)) is not None:
                name, options = name or stored, needed | {"adjust": False}
            name = name or (path.name if distinct else str(path))
        # A file name may not be valid UTF-8, which the report must be.
        name = str(name).encode(errors="replace").decode()
        if name in loaded.series:
            raise InvalidInputError(f"two series are named {name}: give them in a dict, by name")
        read_into(source.frames.get(index, path), name, options, loaded, is_panel)
    series, zone_notes = to_common_zone(loaded.series, config.trading.portfolio)
    return LoadedSeries(series, loaded.notes + zone_notes, loaded.warnings)


def read_into(
    bars: Any, name: str, options: dict[str, Any], into: LoadedSeries, is_panel: bool
) -> None:
    """Load one file or DataFrame ``into`` the result. A panel holds all of a portfolio's assets."""

    def subject(source: str | None) -> str:
        is_an_asset = is_panel and source and not (isinstance(bars, Path) and source == str(bars))
        return f"{name}, {source}" if is_an_asset else name

    def on_note(note: Note) -> None:
        if note.stops_run:
            raise BarsError(*note.parts, source=note.source)
        if note.is_warning:
            into.warnings.append(dataclasses.replace(note, source=subject(note.source)))
        else:
            into.notes.append(note.render(name, flags=True))

    try:
        if is_panel:
            into.series.update(load_assets(bars, **options, on_note=on_note))
        else:
            into.series[name] = load_bars(bars, **options, on_note=on_note)
            del into.series[name].attrs["notes"]
    except BarsError as error:
        parts = (_AS_SETTING.get(part, part) for part in error.parts)
        raise BarsError(*parts, source=subject(error.source)) from error.__cause__


def _stored_series_name(path: Path) -> str | None:
    """The series' name if ``path`` is a run's stored copy of a DataFrame, or else None.

    The loading options have already been applied to such a copy, and must not be applied twice.
    """
    if not (path.match(bars_file("*")) and is_run(path.parent)):
        return None
    own = RunFolder.read(checksums.verified(path).parent).config.run.prices
    with checksums.reading(path.parent / "data.json") as saved:
        names = list(saved["series"])
    stored = zip(map(Path, own), names, strict=False)
    return next((name for each, name in stored if each.resolve() == path.resolve()), None)
