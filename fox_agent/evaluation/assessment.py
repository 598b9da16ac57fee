"""Settle every seed's orders over the test period, and set the result beside the baselines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation import backtest
from fox_agent.evaluation.backtest import account_of, settle, settle_all, total_account
from fox_agent.evaluation.bootstrap import figure_intervals
from fox_agent.evaluation.decisions import Segment, decide
from fox_agent.evaluation.doubts import Doubt, doubts_about, stricter
from fox_agent.evaluation.flags import price_flags, result_flags
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import (
    average,
    bars_per_year,
    beta,
    combine,
    figures_of,
    log_growth,
    log_returns,
    measure,
    monthly_returns,
)
from fox_agent.evaluation.splits import Period
from fox_agent.evaluation.verdict import judge

Orders = Mapping[int, Mapping[str, np.ndarray]]

_STRESSES = {"zero_costs": 0.0, "double_costs": 2.0}
_HIGHEST_FEE = 0.1


@dataclass(frozen=True)
class Assessment:
    """
    Attributes:
        metrics: The content of metrics.json.
        trades: The content of trades.csv.
        round_trips: The content of round_trips.csv.
        agent: Each seed's account, all series together.
        buy_and_hold: The baseline's account.
        records: The ledger's record by seed and series.
        actions: The agents' actions by seed and series. A backtest has none.
    """

    metrics: dict[str, Any]
    trades: pd.DataFrame
    round_trips: pd.DataFrame
    agent: dict[int, pd.DataFrame]
    buy_and_hold: pd.DataFrame
    records: dict[int, dict[str, pd.DataFrame]]
    actions: Orders = field(default_factory=dict)


def assess(market: Market, segments: Mapping[int, Sequence[Segment]], **terms: Any) -> Assessment:
    """`assess_orders` for each seed's segments, which cover the same consecutive periods."""
    actions = {
        seed: {name: decide(market, name, own) for name in market.series}
        for seed, own in segments.items()
    }
    orders = {
        seed: {name: market.orders(each) for name, each in own.items()}
        for seed, own in actions.items()
    }
    periods = [segment.period for segment in next(iter(segments.values()))]
    return replace(assess_orders(market, periods, orders, **terms), actions=actions)


def assess_orders(
    market: Market,
    folds: Sequence[Period],
    orders: Orders,
    *,
    confidence: float,
    unfair: str | None = None,
    tries: int = 1,
    own_costs: Mapping[str, float] | None = None,
) -> Assessment:
    """Judge orders, by seed and series, that cover consecutive periods in one account.

    ``own_costs`` are those of the run's own test, so that the verdict can say if these are lower.
    `judge` describes the other keywords.
    """
    period = Period(folds[0].first, folds[-1].last)
    records = {seed: settle_all(market, period, own) for seed, own in orders.items()}
    parts = {seed: {n: account_of(r) for n, r in own.items()} for seed, own in records.items()}
    agent = {seed: combine(list(own.values())) for seed, own in parts.items()}
    # Buy-and-hold goes through the agent's ledger, so it too pays to enter.
    long = {name: np.ones(len(each)) for name, each in next(iter(orders.values())).items()}
    holdings = {name: account_of(each) for name, each in settle_all(market, period, long).items()}
    held = combine(list(holdings.values()))
    per_year = bars_per_year(held.index)
    logs, held_logs = _logs(list(agent.values())), log_returns(held)
    by_seed = {seed: figures_of(each, per_year) for seed, each in agent.items()}

    def described(group: Sequence[pd.DataFrame]) -> dict[str, Any]:
        intervals = figure_intervals(_logs(group), per_year, confidence)
        return measure(group, per_year) | {"intervals": intervals}

    def again(other: Market, change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        changed = ({name: change(each) for name, each in own.items()} for own in orders.values())
        return described([total_account(settle_all(other, period, own)) for own in changed])

    def stressed(other: Market) -> dict[str, Any]:
        baseline = measure([total_account(settle_all(other, period, long))], per_year)
        return {"agent": again(other, np.asarray), "buy_and_hold": baseline}

    def by_series(name: str) -> dict[str, Any]:
        if len(market.series) == 1:
            return {"agent": overall, "buy_and_hold": baseline}
        own_year = bars_per_year(holdings[name].index)
        return {
            "agent": measure([each[name] for each in parts.values()], own_year),
            "buy_and_hold": measure([holdings[name]], own_year),
        }

    doubts = {
        name: list(
            doubts_about(
                market.test_bars(name, period), market.ledger(name, period), brackets=market.bracket
            )
        )
        for name in market.series
    }
    fixed = _logs([_fixed_exposure(own, holdings) for own in parts.values()])
    verdict_on = functools.partial(
        judge,
        per_year=per_year,
        confidence=confidence,
        unfair=unfair,
        tries=tries,
        relaxed=_relaxed(market.costs, own_costs or market.costs),
    )
    verdict, failed = verdict_on(logs, held_logs, fixed), None
    if verdict["edge"]:
        failed = _first_failed(
            market,
            period,
            orders,
            doubts,
            lambda own, kept: verdict_on(own * kept, held_logs * kept, fixed * kept)["edge"],
        )
    if failed:
        verdict = verdict_on(logs, held_logs, fixed, unproven=failed.reason)

    count = len(held) - 1
    overall, baseline = average(list(by_seed.values()), count, per_year), measure([held], per_year)
    round_trips = _joined(backtest.round_trips_of, records, market.cost_rate)
    traded = [each["trades"].to_numpy()[1:] > 0 for own in parts.values() for each in own.values()]
    metrics: dict[str, Any] = {
        "verdict": verdict | {"unproven": failed and failed.name},
        "test": period.to_dict() | {"bars": count, "bars_per_year": per_year},
        "costs": market.costs,
        "initial_capital": market.capital,
        "agent": {
            **overall,
            "intervals": figure_intervals(logs, per_year, confidence),
            "share_of_bars_traded": float(np.concatenate(traded).mean()),
            "beta": beta(logs, held_logs),
        },
        "buy_and_hold": {
            **baseline,
            "intervals": figure_intervals(held_logs[None], per_year, confidence),
            "beta": beta(held_logs[None], held_logs),
        },
        "flat": dict.fromkeys([*baseline, "beta"], 0.0),
        **{label: stressed(market.at_costs(multiple)) for label, multiple in _STRESSES.items()},
        "delayed": {"agent": again(market, backtest.delayed)},
        "break_even_fee": _break_even_fee(
            market, period, orders, overall["turnover"] * count / per_year
        ),
        "round_trips": _summary(round_trips, len(orders)),
        "seeds": [
            {"seed": seed, **average([each], count, per_year)} for seed, each in by_seed.items()
        ],
        "folds": [_fold(fold, held.index, list(agent), logs, held_logs) for fold in folds],
        "series": {name: by_series(name) for name in market.series},
        "months": monthly_returns(held.index, agent=logs.mean(axis=0), buy_and_hold=held_logs),
    }
    ruined = [
        seed
        for seed, own in records.items()
        if any(record["equity"].iloc[-1] <= 0 for record in own.values())
    ]
    volume = {name: market.ledger(name, period).traded[1:] for name in market.series}
    metrics["flags"] = price_flags(doubts, volume) | result_flags(
        metrics, logs.mean(axis=0), ruined
    )
    trades = _joined(backtest.fills_of, records, market.cost_rate)
    return Assessment(metrics, trades, round_trips, agent, held, records)


def _logs(accounts: Sequence[pd.DataFrame]) -> np.ndarray:
    return np.stack([log_returns(account) for account in accounts])


def _relaxed(costs: Mapping[str, float], own: Mapping[str, float]) -> list[str]:
    if not any(costs.values()):
        return ["no costs"]
    if not any(cost for name, cost in costs.items() if name != "borrow_rate"):
        return ["no cost to trade"]
    lower = [name for name, cost in costs.items() if cost < own[name]]
    return [f"{name.replace('_', ' ')} {costs[name]:g} in place of {own[name]:g}" for name in lower]


def _first_failed(
    market: Market,
    period: Period,
    orders: Orders,
    doubts: Mapping[str, list[Doubt]],
    is_edge: Callable[[np.ndarray, np.ndarray], bool],
) -> Doubt | None:
    """The doubt under which, with those before it, the edge is gone.

    ``is_edge`` takes log returns (seeds, bars), and which of the bars count.
    """
    kinds = {doubt.name: doubt for own in doubts.values() for doubt in own}
    for count, doubt in enumerate(kinds.values(), 1):
        if doubt.fatal:
            return doubt
        raised = {n: [d for d in own if d.name in list(kinds)[:count]] for n, own in doubts.items()}
        accounts = []
        for own in orders.values():
            records = {}
            for name, these in raised.items():
                at_close = any(each.exits_at_close for each in these)
                strict = stricter(own[name], these)
                records[name] = settle(market, name, period, strict, exits_at_close=at_close)
            accounts.append(total_account(records))
        kept = np.ones(len(accounts[0]) - 1, bool)
        for each in (each for these in raised.values() for each in these):
            if each.ignored is not None:
                kept &= ~accounts[0].index[1:].isin(each.ignored)
        if not is_edge(_logs(accounts), kept):
            return doubt
    return None


def _break_even_fee(
    market: Market, period: Period, orders: Orders, turnover: float
) -> float | None:
    """The fee at which the same orders gain nothing, with the other costs as they are.

    None if they gain nothing even without a fee, or still gain at the highest that can be set.
    """

    def growth(fee: float) -> float:
        other = market.with_costs(market.costs | {"fee": fee})
        ends = [backtest.final_equity(other, period, own) for own in orders.values()]
        return float(np.mean([log_growth(market.capital, end) for end in ends]))

    if turnover == 0 or (gain := growth(0.0)) <= 0:
        return None
    # Growth falls by about the fee for each turn of the equity, so a few secants find its root.
    low, at_low, fee = 0.0, gain, min(gain / turnover, _HIGHEST_FEE)
    for _ in range(20):
        at_fee = growth(fee)
        if abs(at_fee) < 1e-6 * gain or at_fee == at_low:
            break
        if at_fee > 0 and fee == _HIGHEST_FEE:
            return None
        step = at_fee * (fee - low) / (at_low - at_fee)
        if at_fee > 0:
            low, at_low = fee, at_fee
        fee = float(np.clip(fee + step, 0, _HIGHEST_FEE))
        if abs(step) < 1e-3 * fee:
            break
    return fee


def _fixed_exposure(
    parts: Mapping[str, pd.DataFrame], holdings: Mapping[str, pd.DataFrame]
) -> pd.DataFrame:
    """An account that keeps, in each series, the agent's average exposure to it."""
    accounts = []
    for name, held in holdings.items():
        exposure, equity = parts[name]["exposure"].iloc[1:].mean(), held["equity"].to_numpy()
        moves = np.divide(
            np.diff(equity), equity[:-1], out=np.zeros(len(equity) - 1), where=equity[:-1] > 0
        )
        growth = np.r_[equity[0], np.maximum(1 + exposure * moves, 0)]
        accounts.append(held.assign(equity=growth.cumprod()))
    return combine(accounts)


def _fold(
    period: Period, index: pd.DatetimeIndex, seeds: list[int], logs: np.ndarray, held: np.ndarray
) -> dict[str, Any]:
    rows = period.rows(index)
    bars = slice(rows.start - 1, rows.stop - 1)
    # An account that was ruined in an earlier fold has nothing left to gain or lose.
    growth = logs[:, bars].sum(axis=1)
    returns = zip(seeds, np.expm1(growth).tolist(), strict=True)
    return {
        "test": period.to_dict(),
        "agent_return": float(np.expm1(growth.mean())),
        "buy_and_hold_return": float(np.expm1(held[bars].sum())),
        "seeds": [{"seed": seed, "return": value} for seed, value in returns],
    }


def _joined(
    table_of: Callable[[pd.DataFrame, float], pd.DataFrame],
    records: Mapping[int, Mapping[str, pd.DataFrame]],
    cost_rate: float,
) -> pd.DataFrame:
    tables = []
    for seed, own in records.items():
        for code, record in enumerate(own.values()):
            table = table_of(record, cost_rate)
            table.insert(0, "seed", seed)
            table.insert(
                1, "series", pd.Categorical.from_codes([code], list(own)).repeat(len(table))
            )
            tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _summary(round_trips: pd.DataFrame, seeds: int) -> dict[str, Any]:
    """The count is a seed's mean. The rest is over all seeds' round trips, and None without any."""
    profit, returns = round_trips["profit"], round_trips["return"]
    figures = {
        "won": (profit > 0).mean(),
        "mean_profit": profit.mean(),
        "mean_return": returns.mean(),
        "best_return": returns.max(),
        "worst_return": returns.min(),
        "median_bars": round_trips["bars"].median(),
        "median_days": round_trips["days"].median(),
    }
    known = {name: float(value) if len(profit) else None for name, value in figures.items()}
    return {"count": len(profit) / seeds, **known}
