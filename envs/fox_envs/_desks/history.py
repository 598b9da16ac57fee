"""What a desk takes from price bars. Each figure at a bar uses that bar and earlier ones alone."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fox_envs._arguments import integer
from fox_envs._errors import EnvValueError
from fox_envs._prices.load import as_series, checked_loading, demo_bars

# The fewest bars before the first episode, over which the forecasts settle.
WARM_UP = 64
_DECAY = 0.94  # of the variance's moving average, as in RiskMetrics
_MIN_VOLATILITY = 1e-6


class History:
    """Window w starts at the close of bar `first + w`, and spans the next `steps` bars.

    Attributes:
        returns: (bars,) each bar's log return from the close before.
        volatility: (bars,) at each close, the forecast of the next return's standard deviation.
    """

    def __init__(
        self, bars: Any, loading: Mapping[str, Any] | None, warm_up: int | None, steps: int
    ) -> None:
        """`bars` is a DataFrame, a price file, or "demo" for the NASDAQ."""
        given = demo_bars() if isinstance(bars, str) and bars == "demo" else bars
        frame, *others = as_series(given, (), checked_loading(loading))
        if others or (frame["close"] <= 0).any():
            raise EnvValueError("bars must be one series, with prices above zero")
        self.bars, self.first = (
            frame,
            integer("warm_up", WARM_UP if warm_up is None else warm_up, WARM_UP),
        )
        self.windows = len(frame) - self.first - steps
        if self.windows < 1:
            raise EnvValueError(
                f"bars must hold over {self.first + steps:,} bars, for a warm-up of {self.first:,} "
                f"and {steps:,} steps, and has {len(frame):,}"
            )
        returns = np.log(frame["close"]).diff().fillna(0.0)
        variance = (returns**2).ewm(alpha=1 - _DECAY, adjust=False).mean()
        self.returns = returns.to_numpy()
        self.volatility = np.sqrt(variance.to_numpy()).clip(_MIN_VOLATILITY)
        values = frame[["close", "volume"]].to_numpy(float)
        self.digest = hashlib.sha256(values.tobytes()).hexdigest()[:16] + f" from {self.first}"


def refuse_unused(source: str, given: Mapping[str, Any]) -> None:
    """Refuse the terms in `given` that are set, since `source` would ignore them."""
    for name, value in given.items():
        if value is not None:
            raise EnvValueError(f"{name} has no effect {source}: leave it out")
