"""Whether predicted returns can be believed: their means, and their lower tail."""

from __future__ import annotations

from typing import Any

import numpy as np

from fox_agent.evaluation.bootstrap import MIN_BARS, mean_interval

TAIL = 0.05
_BINS = 10
# Predictions that vary by less than this share of the outcomes' spread are constant.
_CONSTANT = 1e-5


def quantile_of(atoms: np.ndarray, probabilities: np.ndarray, level: float = TAIL) -> np.ndarray:
    """(..., atoms) -> (...). Each atom's mass is spread halfway to each of its neighbours."""
    atoms = np.broadcast_to(atoms, probabilities.shape)
    middles = (atoms[..., 1:] + atoms[..., :-1]) / 2
    edges = np.concatenate([atoms[..., :1], middles, atoms[..., -1:]], axis=-1)
    below = probabilities.cumsum(axis=-1)
    at = (below >= level).argmax(axis=-1)[..., None]
    low, high, mass, through = (
        np.take_along_axis(values, place, axis=-1)[..., 0]
        for values, place in ((edges, at), (edges, at + 1), (probabilities, at), (below, at))
    )
    return high - (high - low) * (through - level) / mass


def calibrate(
    means: np.ndarray,
    quantiles: np.ndarray,
    realised: np.ndarray,
    *,
    horizon: str,
    confidence: float = 0.95,
) -> dict[str, Any]:
    """The slope of realised on predicted return, and how often the `TAIL` quantile was breached.

    The arrays are (bars,) or (bars, predictions), in order of time, with NaN where nothing is
    scored. Predictions for one bar, such as those of several seeds, are resampled together. A
    figure that cannot be estimated is None.

    Args:
        means: Predicted mean returns.
        quantiles: Predicted `TAIL` quantiles.
        realised: The returns that followed.
        horizon: What was predicted, to follow "Predicted and realised".
        confidence: Of the intervals.
    """
    table = np.stack([np.c_[np.asarray(each, float)] for each in (means, quantiles, realised)])
    scored = np.isfinite(table).all(axis=0)
    bars = scored.any(axis=1)
    scored = scored[bars]
    found: dict[str, Any] = {"horizon": horizon, "bars": len(scored), "quantile": TAIL, "bins": []}
    found |= dict.fromkeys(["slope", "slope_interval", "breached", "breached_interval"])
    if len(scored) < MIN_BARS:
        return found
    predicted, tails, outcomes = table[:, bars][:, scored]
    bar_of = np.nonzero(scored)[0]

    def around(estimate: float, influence: np.ndarray) -> list[float]:
        """The interval of an estimate whose error is the sum of each prediction's influence."""
        interval = mean_interval(np.bincount(bar_of, influence)[None] * len(scored), confidence)
        return [estimate + interval.low, estimate + interval.high]

    breaches = outcomes < tails
    found["breached"] = share = float(breaches.mean())
    if 0 < share < 1:
        bounds = around(share, (breaches - share) / len(breaches))
        found["breached_interval"] = np.clip(bounds, 0, 1).tolist()
    if predicted.std() > _CONSTANT * outcomes.std() > 0:
        x, y = predicted - predicted.mean(), outcomes - outcomes.mean()
        found["slope"] = slope = float(x @ y / (x @ x))
        found["slope_interval"] = around(slope, x * (y - slope * x) / (x @ x))
        edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS)
        bins = np.searchsorted(edges, predicted)
        found["bins"] = [
            {"predicted": float(predicted[rows].mean()), "realised": float(outcomes[rows].mean())}
            for rows in (bins == each for each in np.unique(bins))
        ]
    return found
