"""Whether the agent did better than each baseline, and whether that amounts to an edge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fox_agent.evaluation.bootstrap import MIN_BARS, mean_interval
from fox_agent.evaluation.formatting import BASELINES
from fox_agent.evaluation.metrics import RUIN_SHARE, is_ruined

BETTER, WORSE, UNCLEAR = "better", "worse", "not distinguishable"
USUAL_CONFIDENCE = 0.95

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
    tries: int = 1,
    relaxed: Sequence[str] = (),
    break_even_fee: float | None = None,
    unproven: str | None = None,
    labels: Mapping[str, str] = BASELINES,
) -> dict[str, Any]:
    """Compare log returns after costs, and beyond those of staying flat, bar by bar.

    The two baselines and all tries share the error rate (Bonferroni), so their statements hold
    together at ``confidence``, however alike the tries were. An edge is claimed only if the agent
    beats both, and also beats a fixed position of its own average size: a permanent short in a
    falling market beats both baselines with no skill at timing. Requiring all three can only
    lower the rate of false claims, so the third needs no share of its own.

    Args:
        agent: (seeds, bars).
        buy_and_hold: (bars,). It is sized to each seed's risk before it is compared.
        fixed_exposure: (seeds, bars), each seed's average exposure held throughout.
        per_year: Bars per year.
        confidence: Of the verdicts together.
        unfair: Why the test proves nothing, such as that the agent was trained on these bars.
        tries: How many recipes have been tested on these bars, this one included.
        relaxed: The ways in which the costs are easier than usual.
        break_even_fee: The fee at which the gain is gone, which a relaxed headline gives.
        unproven: Why a gain that passes these comparisons is still no edge.
        labels: What the baselines are called.
    """
    level = 1 - (1 - confidence) / len(BASELINES) / tries
    rivals = {
        "buy_and_hold": _at_risk_of(agent, buy_and_hold),
        "flat": 0.0,
        "fixed_exposure": fixed_exposure,
    }
    ruined = is_ruined(agent)
    against = {
        name: _compare(agent - logs, per_year, level, ruined) for name, logs in rivals.items()
    }
    results = {name: comparison["result"] for name, comparison in against.items()}
    beats_all = all(result == BETTER for result in results.values())
    edge = beats_all and not unfair and not unproven

    relaxed = [*relaxed, *[f"{confidence * 100:g}% confidence"] * (confidence < USUAL_CONFIDENCE)]
    terms = f"on relaxed terms ({', '.join(relaxed)})" if relaxed else "after costs"
    if unfair:
        headline = f"Not a fair test: {unfair}"
    elif ruined:
        headline = "No edge: the account is wiped out"
    elif agent.shape[1] < MIN_BARS:
        headline = f"No verdict: the test period has fewer than {MIN_BARS} bars"
    elif edge:
        headline = f"The agent shows an edge {'only ' * bool(relaxed)}{terms}"
    elif beats_all:
        headline = f"No edge shown: {unproven}"
    elif all(results[name] == BETTER for name in BASELINES):
        headline = "No edge shown: a fixed position of the same size may explain the gain"
    elif results["flat"] == WORSE:
        headline = f"No edge: the agent loses money {terms}"
    else:
        headline = f"No edge shown {terms}"
    if relaxed and terms not in headline:
        headline += f", {terms}"
    if tries > 1 and not unfair:
        headline += f", allowing for {tries:,} tries"
    if relaxed and break_even_fee is not None and not unfair:
        headline += f". It breaks even at a fee of {break_even_fee * 1e4:,.3g} bp"
    statements = [
        f"{results[name].capitalize()} {'from' if results[name] == UNCLEAR else 'than'} {label}"
        for name, label in labels.items()
    ]
    return {
        "edge": edge,
        "headline": headline,
        "statements": statements,
        "confidence": confidence,
        "interval_level": level,
        "tries": tries,
        "relaxed": relaxed,
        "ruined": ruined,
        "against": against,
    }


def _at_risk_of(agent: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """The rival's log returns, held in the size that gives each seed's volatility.

    A seed that never moves has no risk to match, and a ruined one no size that means anything.
    """
    simple = np.expm1(rival)
    risks, own = np.expm1(agent).std(axis=1, keepdims=True), simple.std()
    if own == 0 or is_ruined(agent):
        return rival
    return np.log1p(np.maximum(np.where(risks > 0, risks / own, 1.0) * simple, RUIN_SHARE - 1))


def _compare(
    differences: np.ndarray, per_year: float, level: float, ruined: bool
) -> dict[str, Any]:
    if ruined:
        # Ruin is final, and no draw that a resample might leave out. The range is over seeds.
        means = differences.mean(axis=1)
        estimate, low, high = float(means.mean()), float(means.min()), float(means.max())
        result = WORSE if estimate < -_NEGLIGIBLE else UNCLEAR
    else:
        estimate, low, high = mean_interval(differences, level)
        result = BETTER if low > _NEGLIGIBLE else WORSE if high < -_NEGLIGIBLE else UNCLEAR
        if differences.shape[1] < MIN_BARS:
            result = UNCLEAR
    return {
        "result": result,
        "annual_log_return_difference": estimate * per_year,
        "interval": [low * per_year, high * per_year],
    }
