"""`Features`: the market part of an observation, and its fitted standardisation."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fox_envs._arguments import MAX_LOOKBACK, OBSERVATION_LIMIT, integer, number
from fox_envs._errors import BarsError, BarsWarning, EnvValueError
from fox_envs._features.indicators import (
    EXTENDED_NAMES,
    NAMES,
    REACH,
    SHORTEST_LOOKBACK,
    extended,
    indicators,
)
from fox_envs._leaks import warn_of_leaks
from fox_envs._prices.load import as_bars, as_series
from fox_envs._prices.vocabulary import OHLCV

VERSION = 3
# The built-in features are scale-free, except the last, the volatility level. That one and the
# user's columns are standardised.
FIRST_FITTED = len(NAMES) - 1


@dataclass(frozen=True)
class Features:
    """The built-in features, followed by the user's `columns`.

    `Features()` needs no fitting. `Features.fit` also standardises the volatility level and the
    user's columns, with `means` and `scales` from the training period. `extended` appends more
    horizons, gaps and calendar features. With `points`, for contracts, a return is the price change
    divided by `points`, so prices may cross zero.
    """

    columns: Sequence[str] = ()
    lookback: int = 64
    means: Sequence[float] = ()
    scales: Sequence[float] = ()
    extended: bool = False
    points: float | None = None

    def __post_init__(self) -> None:
        columns = (self.columns,) if isinstance(self.columns, str) else tuple(self.columns)
        if not all(isinstance(name, str) for name in columns) or len(set(columns)) < len(columns):
            raise EnvValueError(f"columns must be different column names, got {columns!r}")
        if not isinstance(self.extended, bool):
            raise EnvValueError(f"extended must be True or False, got {self.extended!r}")
        checked = {
            "columns": columns,
            "lookback": integer("lookback", self.lookback, SHORTEST_LOOKBACK, MAX_LOOKBACK),
            "means": tuple(number("means", mean) for mean in self.means),
            "scales": tuple(number("scales", scale, 1e-300) for scale in self.scales),
            "points": None if self.points is None else number("points", self.points, 1e-300),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if len(self.means) != len(self.scales) or len(self.means) not in (0, len(columns) + 1):
            raise EnvValueError("means and scales do not match the columns: use Features.fit")

    @classmethod
    def fit(
        cls,
        bars: Any,
        columns: Sequence[str] = (),
        lookback: int = 64,
        extended: bool = False,
        points: float | None = None,
    ) -> Self:
        """Fit on the training period's bars, or on a list of series."""
        plain = cls(columns, lookback, points=points)
        parts = []
        for frame in as_series(bars, plain.columns, plain._loading):
            warn_of_leaks(frame, plain.columns)
            warmed_up = lookback if len(frame) > 2 * lookback else 0
            parts.append(plain._raw(frame)[warmed_up:, FIRST_FITTED:])
        values = np.concatenate(parts)
        for name, empty in zip(plain.columns, np.isnan(values[:, 1:]).all(axis=0), strict=True):
            if empty:
                raise BarsError(f"column {name!r} has no values in the training period")
        means, scales = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        scales[scales <= 1e-12 * np.abs(means)] = 1.0
        return cls(plain.columns, lookback, means.tolist(), scales.tolist(), extended, points)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column that `transform` returns."""
        return (*NAMES, *self.columns, *(EXTENDED_NAMES if self.extended else ()))

    @property
    def bars_needed(self) -> int:
        """A bar's features depend on this many bars, itself included, and on no others."""
        return (REACH if self.extended else 1) * self.lookback + 1

    def transform(self, bars: pd.DataFrame) -> np.ndarray:
        """One float32 row per bar, within [-10, 10]. A missing value becomes 0."""
        return self._rows(as_bars(bars, self.columns, self._loading))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, atomically."""
        path = Path(path)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                json.dump({"version": VERSION} | asdict(self), file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote."""
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["version"] <= VERSION:
                fitted = saved["columns"], saved["lookback"], saved["means"], saved["scales"]
                points = saved["points"] if saved["version"] > 2 else None
                return cls(*fitted, saved["version"] > 1 and saved["extended"], points)
        except (ValueError, KeyError, TypeError) as error:
            raise EnvValueError(
                f"{path} is damaged, or is not a features file: {error!r}"
            ) from error
        raise EnvValueError(
            f"{path} has format version {saved['version']}, and only {VERSION} is known here: "
            "upgrade fox-agent"
        )

    @property
    def _loading(self) -> dict[str, Any]:
        """The loader options that these features imply."""
        return {"negative_prices": self.points is not None}

    def _raw(self, bars: pd.DataFrame) -> np.ndarray:
        """The built-in features and the user's columns, before standardising and clipping."""
        built_in = indicators(
            np.array(bars[list(OHLCV)], order="C"), self.lookback, self.points or 0.0
        )
        own = bars[list(self.columns)].to_numpy(float)
        return np.hstack([built_in, np.where(np.isfinite(own), own, np.nan)])

    def _rows(self, bars: pd.DataFrame) -> np.ndarray:
        """`transform`, for bars that the loader has already validated."""
        values = self._raw(bars)
        if self.means:
            values[:, FIRST_FITTED:] = (values[:, FIRST_FITTED:] - self.means) / self.scales
        else:
            clipped = (np.abs(values[:, len(NAMES) :]) > OBSERVATION_LIMIT).mean(axis=0)
            for name in np.array(self.columns)[clipped > 0.05]:
                warnings.warn(
                    f"column {str(name)!r} is often clipped to +-{OBSERVATION_LIMIT:g}: "
                    "standardise it with Features.fit(training_bars, columns)",
                    BarsWarning,
                    stacklevel=3,
                )
        if self.extended:
            more = extended(
                bars[list(OHLCV)].to_numpy(), bars.index, self.lookback, self.points or 0.0
            )
            values = np.hstack([values, more])
        values[np.isnan(values)] = 0.0
        return values.clip(-OBSERVATION_LIMIT, OBSERVATION_LIMIT).astype(np.float32)
