"""Trade the test period with every seed's agents, and set the result beside the baselines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation.backtest import (
    Segment,
    account_of,
    decide,
    fills_of,
    settle_all,
    span,
    total_account,
)
from fox_agent.evaluation.bootstrap import figure_intervals
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import bars_per_year, combine, log_returns, measure
from fox_agent.evaluation.splits import Period, shared_timeline
from fox_agent.evaluation.verdict import judge

# An agent that trades on more than this share of bars holds a position for four bars or fewer.
CHURN_SHARE = 0.25
# On short bars far fewer trades will do the harm: costs of this much, in all and in a year.
CHURN_COSTS = 0.1
_STRESSES = {"zero_costs": 0.0, "double_costs": 2.0}


@dataclass(frozen=True)
class Assessment:
    """
    Attributes:
        metrics: The content of metrics.json.
        trades: The content of trades.csv.
        agent: Each seed's account, all series together.
        buy_and_hold: The baseline's account.
        records: The env's record by seed and series.
    """

    metrics: dict[str, Any]
    trades: pd.DataFrame
    agent: dict[int, pd.DataFrame]
    buy_and_hold: pd.DataFrame
    records: dict[int, dict[str, pd.DataFrame]]


def assess(
    market: Market,
    segments: Mapping[int, Sequence[Segment]],
    *,
    confidence: float,
    unfair: str | None = None,
) -> Assessment:
    """Judge each seed's segments, which cover the same consecutive periods, as one account."""
    folds = next(iter(segments.values()))
    period = span(folds)
    per_year = bars_per_year(shared_timeline(market.series.values()))
    actions = {
        seed: {name: decide(market, name, own) for name in market.series}
        for seed, own in segments.items()
    }
    records = {seed: settle_all(market, period, taken) for seed, taken in actions.items()}
    agent = {seed: total_account(record) for seed, record in records.items()}
    accounts = list(agent.values())
    holdings = _hold(market, period)
    held = total_account(holdings)
    flat = held.assign(equity=market.capital, exposure=0.0, traded=0.0, costs=0.0, trades=0.0)

    def described(group: Sequence[pd.DataFrame]) -> dict[str, Any]:
        intervals = figure_intervals(_logs(group), per_year, confidence)
        return measure(group, per_year) | {"intervals": intervals}

    def stressed(multiple: float) -> dict[str, Any]:
        other = market.at_costs(multiple)
        group = [total_account(settle_all(other, period, taken)) for taken in actions.values()]
        baseline = total_account(_hold(other, period))
        return {"agent": described(group), "buy_and_hold": measure([baseline], per_year)}

    def by_series(name: str) -> dict[str, Any]:
        own_year = bars_per_year(market.series[name].index)
        return {
            "agent": measure([account_of(each[name]) for each in records.values()], own_year),
            "buy_and_hold": measure([account_of(holdings[name])], own_year),
        }

    fixed = [_fixed_exposure(record, holdings) for record in records.values()]
    metrics: dict[str, Any] = {
        "verdict": judge(
            _logs(accounts),
            log_returns(held),
            _logs(fixed),
            per_year=per_year,
            confidence=confidence,
            unfair=unfair,
        ),
        "test": period.to_dict() | {"bars": len(held) - 1, "bars_per_year": per_year},
        "costs": market.costs,
        "initial_capital": market.capital,
        "agent": described(accounts),
        "buy_and_hold": described([held]),
        "flat": measure([flat], per_year),
        **{label: stressed(multiple) for label, multiple in _STRESSES.items()},
        "seeds": [{"seed": seed, **measure([each], per_year)} for seed, each in agent.items()],
        "folds": [_fold(segment.period, agent, held, per_year) for segment in folds],
        "series": {name: by_series(name) for name in market.series},
    }
    traded = [
        account_of(each)["trades"].iloc[1:] > 0 for r in records.values() for each in r.values()
    ]
    metrics["agent"]["share_of_bars_traded"] = float(np.concatenate(traded).mean())
    metrics["flags"] = _flags(metrics, records)
    return Assessment(metrics, _trades(market, records), agent, held, records)


def _hold(market: Market, period: Period) -> dict[str, pd.DataFrame]:
    """Buy-and-hold goes through the agent's ledger, so it too pays to enter."""
    actions = {name: [1] * len(period.rows(bars.index)) for name, bars in market.series.items()}
    return settle_all(market.long_only(), period, actions)


def _logs(accounts: Sequence[pd.DataFrame]) -> np.ndarray:
    return np.stack([log_returns(account) for account in accounts])


def _fixed_exposure(
    records: Mapping[str, pd.DataFrame], holdings: Mapping[str, pd.DataFrame]
) -> pd.DataFrame:
    """An account that keeps, in each series, the agent's average exposure to it."""
    accounts = []
    for name, record in records.items():
        held = account_of(holdings[name])
        exposure = account_of(record)["exposure"].iloc[1:].mean()
        growth = (1 + exposure * held["equity"].pct_change().fillna(0.0)).clip(lower=0)
        accounts.append(held.assign(equity=held["equity"].iloc[0] * growth.cumprod()))
    return combine(accounts)


def _fold(
    period: Period, agent: Mapping[int, pd.DataFrame], held: pd.DataFrame, per_year: float
) -> dict[str, Any]:
    rows = period.rows(held.index)
    with_opening = slice(rows.start - 1, rows.stop)
    # An account that was ruined in an earlier fold has nothing left to gain or lose.
    returns = {
        seed: float(np.expm1(log_returns(each)[rows.start - 1 : rows.stop - 1].sum()))
        for seed, each in agent.items()
    }
    return {
        "test": period.to_dict(),
        "agent_return": float(np.expm1(np.log1p(list(returns.values())).mean())),
        "buy_and_hold_return": measure([held.iloc[with_opening]], per_year)["return"],
        "seeds": [{"seed": seed, "return": value} for seed, value in returns.items()],
    }


def _trades(market: Market, records: Mapping[int, Mapping[str, pd.DataFrame]]) -> pd.DataFrame:
    rate = market.costs["fee"] + market.costs["spread"] + market.costs["slippage"]
    fills = {
        (seed, name): fills_of(record, rate)
        for seed, by_name in records.items()
        for name, record in by_name.items()
    }
    return pd.concat(fills, names=["seed", "series", "time"]).reset_index()


def _flags(
    metrics: Mapping[str, Any], records: Mapping[int, Mapping[str, pd.DataFrame]]
) -> dict[str, str]:
    """What a reader of the verdict should also know, by a short name."""
    agent, flags = metrics["agent"], {}
    free, double = (metrics[label]["agent"]["return"] for label in _STRESSES)
    share, costs = agent["share_of_bars_traded"], metrics["costs"]
    years = metrics["test"]["bars"] / metrics["test"]["bars_per_year"]
    yearly_costs = agent["turnover"] * (costs["fee"] + costs["spread"] + costs["slippage"])
    if share > CHURN_SHARE or yearly_costs * min(years, 1) > CHURN_COSTS:
        flags["churn"] = (
            f"Churn: the agent trades on {share:.0%} of bars, so its result rests on the costs "
            f"assumed: {free:+,.1%} without costs, {agent['return']:+,.1%} with them."
        )
    if agent["return"] > 0 >= double:
        flags["thin_margin"] = f"At double costs the gain becomes {double:+,.1%}."
    if agent["trades"] == 0:
        flags["never_traded"] = "The agent stayed flat throughout."
    ruined = [
        str(seed)
        for seed, by_name in records.items()
        if any(record["equity"].iloc[-1] <= 0 for record in by_name.values())
    ]
    if ruined:
        flags["ruin"] = f"An account lost everything, with seed {', '.join(ruined)}."
    if not any(costs.values()):
        flags["no_costs"] = "Trading was free in this test, which it is nowhere else."
    if len(records) == 1:
        flags["one_seed"] = "The verdict is about this one trained agent. --seeds 5 tests five."
    return flags
