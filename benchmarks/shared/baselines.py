"""What a quant would try first: ridge regression or boosted trees, traded with a no-trade band.

Each gets the agent's features, with rows weighted by their inverse variance. Its size is chosen
by cross-validation on blocks of time, and its forecast is scaled by its out-of-fold slope. Ridge
may also choose the basic features alone, or add a column for each hour and weekday.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.shared.known_series import best_positions
from fox_envs import Features

FOLDS, BLOCKS, LOOKBACK = 5, 80, 64
PENALTIES = np.logspace(1, 7, 13)
TREES = 150

# Given inputs, targets and weights, a model gives a function from inputs to (sizes, rows).
Forecasts = Callable[[np.ndarray], np.ndarray]
Model = Callable[[np.ndarray, np.ndarray, np.ndarray], Forecasts]


def ridge(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Forecasts:
    center, mean = np.average(x, 0, weights), np.average(y, 0, weights)
    weighted = (x - center).T * weights
    gram, moments = weighted @ (x - center), weighted @ (y - mean)
    slopes = [np.linalg.solve(gram + each * np.eye(len(gram)), moments) for each in PENALTIES]
    return lambda other: mean + slopes @ (other - center).T


def trees(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Forecasts:
    model = HistGradientBoostingRegressor(
        learning_rate=0.04,
        max_iter=TREES,
        max_depth=3,
        min_samples_leaf=100,
        max_bins=63,
        early_stopping=False,
    ).fit(x, y, weights)
    return lambda other: np.array(list(model.staged_predict(other))[::5])


def positions(model: Model, bars: pd.DataFrame, known: int, fee: float) -> np.ndarray:
    """The position decided at each bar from row `known - 1` on, having learned up to that row."""
    columns = list(bars.columns[5:])
    x = Features.fit(bars[:known], columns, LOOKBACK, extended=True).transform(bars).astype(float)
    x = ((x - x[:known].mean(0)) / x[:known].std(0).clip(1e-9)).clip(-4, 4)
    hours = bars.index.hour.to_numpy()
    offers = [(x, hours)]  # inputs, and what the band may depend on
    if model is ridge:
        levels = np.hstack([np.eye(24)[hours], np.eye(7)[bars.index.day_of_week]])
        offers = [
            (x[:, : len(Features(columns).names)], 0 * hours),
            (x, 0 * hours),
            (np.hstack([x, levels / levels[:known].std(0).clip(0.05)]), hours),
        ]
    rows = np.arange(LOOKBACK, known - 2)
    y = bars["open"].pct_change().shift(-2).to_numpy()[rows]
    y = y.clip(*np.quantile(y, [0.0005, 0.9995]))
    variance = bars["close"].pct_change().pow(2).ewm(span=30).mean().to_numpy()[rows]
    weights = 1 / variance.clip(np.median(variance) / 10)
    weights /= weights.mean()
    folds = np.arange(len(rows)) * BLOCKS // len(rows) % FOLDS

    tried = []
    for inputs, context in offers:
        known_inputs, parts = inputs[rows], [folds == fold for fold in range(FOLDS)]
        fitted = [model(known_inputs[~out], y[~out], weights[~out]) for out in parts]
        guesses = np.hstack([f(known_inputs[out]) for f, out in zip(fitted, parts, strict=True)])
        guesses = guesses[:, folds.argsort(stable=True).argsort()]
        losses = (guesses - y) ** 2 @ weights
        guess = guesses[size := losses.argmin()]
        slope = np.clip((weights * guess) @ y / ((weights * guess) @ guess), 0, 1.25)
        forecast = slope * np.mean([each(inputs)[size] for each in fitted], 0)
        tried.append((losses[size], forecast, context))
    _, forecast, context = min(tried, key=lambda each: each[0])
    return best_positions(forecast, context, fee, known - 1, known)
