"""Whether the agent did better than each baseline, and whether that amounts to an edge."""

from __future__ import annotations

from typing import Any

import numpy as np

from fox_agent.evaluation.bootstrap import mean_interval
from fox_agent.evaluation.wording import BASELINES

BETTER, WORSE, UNCLEAR = "better", "worse", "not distinguishable"
MIN_BARS = 60

# Below this mean log return per bar, a difference is rounding error.
_NEGLIGIBLE = 1e-12


def judge(
    agent: np.ndarray,
    buy_and_hold: np.ndarray,
    fixed_exposure: np.ndarray,
    *,
    per_year: float,
    confidence: float,
    unfair: str | None = None,
) -> dict[str, Any]:
    """Compare log returns after costs, bar by bar.

    The two baselines share the error rate (Bonferroni), so both statements hold together at
    ``confidence``. An edge is claimed only if the agent beats both, and also beats a fixed
    position of its own average size: leverage in a rising market, or a permanent short in a
    falling one, beats both baselines with no skill at timing. Requiring all three can only
    lower the rate of false claims, so the third needs no share of its own.

    Args:
        agent: (seeds, bars).
        buy_and_hold: (bars,).
        fixed_exposure: (seeds, bars), each seed's average exposure held throughout.
        per_year: Bars per year.
        confidence: Of the verdicts together.
        unfair: Why the test proves nothing, such as that the agent was trained on these bars.
    """
    level = 1 - (1 - confidence) / len(BASELINES)
    rivals = {"buy_and_hold": buy_and_hold, "flat": 0.0, "fixed_exposure": fixed_exposure}
    against = {name: _compare(agent - logs, per_year, level) for name, logs in rivals.items()}
    results = {name: comparison["result"] for name, comparison in against.items()}
    edge = not unfair and all(result == BETTER for result in results.values())

    if unfair:
        headline = f"Not a fair test: {unfair}"
    elif agent.shape[1] < MIN_BARS:
        headline = f"No verdict: the test period has fewer than {MIN_BARS} bars"
    elif edge:
        headline = "The agent shows an edge after costs"
    elif all(results[name] == BETTER for name in BASELINES):
        headline = "No edge shown: a fixed position of the same size may explain the gain"
    elif results["flat"] == WORSE:
        headline = "No edge: the agent loses money after costs"
    else:
        headline = "No edge shown after costs"
    statements = [
        f"{results[name].capitalize()} {'from' if results[name] == UNCLEAR else 'than'} {label}"
        for name, label in BASELINES.items()
    ]
    return {
        "edge": edge,
        "headline": headline,
        "statements": statements,
        "confidence": confidence,
        "interval_level": level,
        "against": against,
    }


def _compare(differences: np.ndarray, per_year: float, level: float) -> dict[str, Any]:
    interval = mean_interval(differences, level)
    result = UNCLEAR
    if differences.shape[1] >= MIN_BARS:
        if interval.low > _NEGLIGIBLE:
            result = BETTER
        elif interval.high < -_NEGLIGIBLE:
            result = WORSE
    return {
        "result": result,
        "annual_log_return_difference": interval.estimate * per_year,
        "interval": [interval.low * per_year, interval.high * per_year],
    }
