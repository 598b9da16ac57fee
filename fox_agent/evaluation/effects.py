"""The effects in the agents' forecasts: their size, their steadiness, and whether they held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fox_agent.evaluation.decisions import BATCH
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Features

COLUMNS = (
    "feature",
    "direction",
    "size_bp",
    "t",
    "members",
    "folds",
    "test_slope",
    "test_t",
    "held",
)
BP = 1e-4
_TRAINING_ROWS, _TEST_ROWS = 30_000, 200_000
# The forecast is already shrunk, so on noise its size is well below one standard error. Nothing is
# listed unless it reaches the first, and then each effect that reaches the second.
_MIN_FORECAST_T, _MIN_EFFECT_T = 1.5, 0.5
_MIN_CORRELATION = 0.5  # with the feature, for an effect to have a direction
_ONE_SIDED_Z = 1.645


class FoldAgents(NamedTuple):
    """One fold's agents, each as a function from rows of features to the agent's `Effects`."""

    learned: Period
    test: Period | None
    features: Features
    agents: Sequence[Callable[[np.ndarray], Any]]


class _Sample(NamedTuple):
    """Rows of features, the returns that followed, and their times, counted from 0.

    ``share`` is how much of the period they cover.
    """

    features: np.ndarray
    returns: np.ndarray
    times: np.ndarray
    share: float


def effect_names(columns: Sequence[tuple[int, ...] | None], features: Features) -> list[str]:
    names = features.names
    return [
        "(residual network)" if each is None else " * ".join(names[c] for c in each) or "(drift)"
        for each in columns
    ]


def measure_effects(market: Market, folds: Sequence[FoldAgents]) -> list[dict[str, Any]]:
    """A record with the `COLUMNS` for each effect that stands out from noise, the largest first.

    The list depends on the training bars alone. docs/sizing.md defines the columns.
    """
    rows, totals = [], []
    for number, fold in enumerate(folds):
        sample = _sample(market, fold.learned, fold.features, _TRAINING_ROWS)
        for agent in fold.agents:
            table, total = _on_training(agent(sample.features), sample, fold.features)
            rows.append(table.assign(fold=number))
            totals.append(total)
    if np.sqrt(np.mean(np.square(totals))) < _MIN_FORECAST_T:
        return []
    records = [
        _summary(str(name), found, len(totals), len(folds))
        for name, found in pd.concat(rows).groupby("feature")
    ]
    records = sorted((r for r in records if r["t"] >= _MIN_EFFECT_T), key=lambda r: -r["size_bp"])
    tests = _on_test(market, folds, [record["feature"] for record in records])
    return [record | test for record, test in zip(records, tests, strict=True)]


def _on_training(effects: Any, sample: _Sample, features: Features) -> tuple[pd.DataFrame, float]:
    """One agent's row for each effect, and the t-statistic of its whole forecast."""
    parts = effects.contributions.mean(0, dtype=float)
    forecast, weights = parts.sum(1, keepdims=True), effects.noise[:, None] ** -2.0
    errors = sample.returns[:, None] - forecast
    # At a slope of 1, the size of a forecast in standard errors.
    both = np.c_[parts, forecast]
    t = 1 / _slopes(weights * both, both, errors, sample.times)[1] / sample.share**0.5
    sizes = np.sqrt(np.square(parts).mean(0))
    inputs = np.column_stack([effects.inputs[:, list(c or ())].prod(1) for c in effects.columns])
    is_varying = np.array([bool(each) for each in effects.columns])
    x, y = (each - each.mean(0) * is_varying for each in (inputs, parts))
    norms = np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
    by_member = np.einsum("mre,re->em", effects.contributions, parts) / len(parts)
    columns = {
        "feature": effect_names(effects.columns, features),
        "size": sizes,
        "t": t[:-1],
        "correlation": (x * y).sum(0) / norms.clip(1e-300),
        "by_member": list(by_member / sizes.clip(1e-300)[:, None]),
    }
    return pd.DataFrame(columns), float(t[-1])


def _summary(name: str, found: pd.DataFrame, agents: int, folds: int) -> dict[str, Any]:
    """Pool an effect's rows. An agent that lacks it counts as one in which its size is 0."""
    size, t = np.sqrt(np.square(found[["size", "t"]]).sum() / agents)
    correlation = found["correlation"] @ found["size"] / max(found["size"].sum(), 1e-300)
    direction = np.sign(correlation) * (abs(correlation) >= _MIN_CORRELATION)
    agrees = (found["correlation"] * direction >= 0).to_numpy()
    by_member = np.stack(found["by_member"].tolist()) * agrees[:, None]
    by_fold = np.bincount(found["fold"], by_member.mean(1), folds) * folds / agents
    return {
        "feature": name,
        "direction": ("mixed", "positive", "negative")[int(direction)],
        "size_bp": float(size / BP),
        "t": float(t),
        "members": float((by_member >= size / 2).mean(1).sum() / agents),
        "folds": float((by_fold >= size / 2).mean()),
    }


def _on_test(market: Market, folds: Sequence[FoldAgents], names: list[str]) -> list[dict[str, Any]]:
    """The slope of the test's returns on the seeds' mean forecast, with each effect as instrument.

    Unlike a joint regression, that can still judge two effects that are nearly the same.
    """
    found: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    for fold in folds:
        if fold.test is None or not names:
            return [dict.fromkeys(COLUMNS[-3:])] * len(names)
        sample = _sample(market, fold.test, fold.features, _TEST_ROWS // len(folds))
        found["times"].append(sample.times + sum(map(len, found["times"])))
        found["returns"].append(sample.returns)
        for rows in np.split(sample.features, range(BATCH, len(sample.features), BATCH)):
            each = [_columns_of(agent(rows), fold.features, names) for agent in fold.agents]
            found["columns"].append(np.mean(each, axis=0))
    times, returns, columns = map(np.concatenate, found.values())
    parts, forecast, noise = np.split(columns, [-2, -1], axis=1)
    excess, deviations = _slopes(parts / noise**2, forecast, returns[:, None] - forecast, times)
    tests = []
    for slope, deviation in zip((1 + excess).tolist(), deviations.tolist(), strict=True):
        margin = _ONE_SIDED_Z * deviation
        held = "yes" if slope > margin else "no" if slope + margin < 1 else "unclear"
        tests.append({"test_slope": slope, "test_t": slope / deviation, "held": held})
    return tests


def _columns_of(effects: Any, features: Features, names: list[str]) -> np.ndarray:
    """(rows, names + 2): the named effects, the whole forecast, and the noise."""
    parts = effects.contributions.mean(0, dtype=float)
    selection = np.equal.outer(effect_names(effects.columns, features), names)
    return np.c_[parts @ selection, parts.sum(1), effects.noise]


def _slopes(
    instruments: np.ndarray, x: np.ndarray, y: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slope of ``y`` on ``x`` by each instrument, and its standard error, clustered by time."""
    products = pd.DataFrame(instruments * y).groupby(times).sum().to_numpy()
    covariances = (instruments * x).sum(0)
    covariances[covariances == 0] = np.inf
    errors = np.linalg.norm(products, axis=0) / np.abs(covariances)
    return products.sum(0) / covariances, np.where(errors > 0, errors, np.inf)


def _sample(market: Market, period: Period, features: Features, limit: int) -> _Sample:
    """The latest bars of ``period``, of about ``limit`` rows at most."""
    times = market.timeline().times
    times = times[period.rows(times)]
    counts = [len(market.filled_rows(name, period)) for name in market.series]
    used = min(len(times) * limit // sum(counts) + 2, len(times))
    latest, parts = Period(times[-used], period.last), []
    for name in (name for name in market.series if market.filled_rows(name, latest)):
        fills, gains = market.ledger(name, latest).gains(
            1.0, market.account_capital, contract=market.contract
        )
        # The opening bar is not the period's, and the last fill has no next one.
        fills, gains = fills[fills > 0][:-1], gains[fills > 0][:-1]
        rows = market.feature_rows(name, latest, features)[fills - 1]
        parts.append((rows, gains, market.test_bars(name, latest).index.asi8[fills]))
    rows, returns, stamps = map(np.concatenate, zip(*parts, strict=True))
    return _Sample(rows, returns, np.unique(stamps, return_inverse=True)[1], used / len(times))
