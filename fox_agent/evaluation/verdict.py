"""Significance tests of the agent against each baseline, and whether they amount to an edge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from fox_agent.evaluation.bootstrap import MIN_BARS, mean_interval
from fox_agent.evaluation.formatting import BASELINES
from fox_agent.evaluation.metrics import RUIN_SHARE, is_ruined

BETTER, WORSE, UNCLEAR = "better", "worse", "not distinguishable"
USUAL_CONFIDENCE = 0.95

# Below this mean log return per bar, a difference is rounding error.
_NEGLIGIBLE = 1e-12


class Comparison(TypedDict):
    """The agent's log return minus one baseline's, annualised, with its confidence interval."""

    result: str
    annual_log_return_difference: float
    interval: list[float]


class Verdict(TypedDict):
    """The "verdict" of metrics.json.

    Attributes:
        interval_level: The confidence of each comparison, after the Bonferroni correction.
        tries: The number of trials that the correction allows for.
        unproven: The name of the data-quality check that the edge failed, if any.
    """

    edge: bool
    headline: str
    statements: list[str]
    confidence: float
    interval_level: float
    tries: int
    relaxed: list[str]
    ruined: bool
    against: dict[str, Comparison]
    unproven: NotRequired[str | None]


def judge(
    agent: np.ndarray,
    buy_and_hold: np.ndarray,
    fixed_exposure: np.ndarray,
    *,
    per_year: float,
    confidence: float,
    in_sample: str | None = None,
    trials: int = 1,
    relaxed: Sequence[str] = (),
    break_even_fee: float | None = None,
    unproven: str | None = None,
    labels: Mapping[str, str] = BASELINES,
) -> Verdict:
    """Compare the agent's excess log returns after costs with each baseline's, bar by bar.

    The error rate is divided among the two baselines and all trials (Bonferroni), so the statements
    hold together at ``confidence``, however correlated the trials were. An edge is claimed only if
    the agent beats both, and also a fixed position of its own mean exposure: a permanent short in a
    falling market beats both baselines with no skill at timing. Requiring all three can only lower
    the false positive rate, so the third needs no correction of its own.

    Args:
        agent: (seeds, bars).
        buy_and_hold: (bars,). It is scaled to each seed's volatility before it is compared.
        fixed_exposure: (seeds, bars), each seed's average exposure held throughout.
        per_year: Bars per year.
        confidence: The family-wise confidence of the statements.
        in_sample: Why the test is not out-of-sample, if it is not: the agent was trained on these
            bars, or an input leaks the future.
        trials: How many configurations have been tested on these bars, this one included.
        relaxed: The ways in which the costs are easier than usual.
        break_even_fee: The fee at which the gain is gone. A headline on relaxed terms quotes it.
        unproven: Why a gain that passes these comparisons is still no edge.
        labels: What the baselines are called.
    """
    level = 1 - (1 - confidence) / len(BASELINES) / trials
    baselines = {
        "buy_and_hold": _volatility_matched(agent, buy_and_hold),
        "flat": 0.0,
        "fixed_exposure": fixed_exposure,
    }
    ruined = is_ruined(agent)
    against = {
        name: _compare(agent - logs, per_year, level, ruined) for name, logs in baselines.items()
    }
    results = {name: comparison["result"] for name, comparison in against.items()}
    beats_all = all(result == BETTER for result in results.values())
    edge = beats_all and not in_sample and not unproven

    relaxed = [*relaxed, *[f"{confidence * 100:g}% confidence"] * (confidence < USUAL_CONFIDENCE)]
    terms = f"on relaxed terms ({', '.join(relaxed)})" if relaxed else "after costs"
    if in_sample:
        headline = f"Not a fair test: {in_sample}"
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
    if trials > 1 and not in_sample:
        headline += f", allowing for {trials:,} trials"
    if relaxed and break_even_fee is not None and not in_sample:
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
        "tries": trials,
        "relaxed": relaxed,
        "ruined": ruined,
        "against": against,
    }


def _volatility_matched(agent: np.ndarray, benchmark: np.ndarray) -> np.ndarray:
    """The benchmark's log returns, levered to each seed's volatility.

    It is left unscaled for a seed that never moves, and after ruin.
    """
    simple = np.expm1(benchmark)
    risks, benchmark_risk = np.expm1(agent).std(axis=1, keepdims=True), simple.std()
    if benchmark_risk == 0 or is_ruined(agent):
        return benchmark
    return np.log1p(
        np.maximum(np.where(risks > 0, risks / benchmark_risk, 1.0) * simple, RUIN_SHARE - 1)
    )


def _compare(differences: np.ndarray, per_year: float, level: float, ruined: bool) -> Comparison:
    if ruined:
        # Ruin is absorbing, so a resample must not leave it out. Use the range over seeds.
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
