"""Settle every seed's orders over the test period, and set the result beside the baselines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation import formatting
from fox_agent.evaluation.accounts import (
    RECORDED,
    Records,
    account_of,
    carry_of,
    cash_records,
    contributions,
    delayed,
    final_equity,
    fixed_exposure,
    holding,
    settle_all,
    total_account,
)
from fox_agent.evaluation.bootstrap import figure_intervals
from fox_agent.evaluation.checks.data_quality import Doubt, doubts_about, stricter
from fox_agent.evaluation.checks.flags import account_flags, price_flags, result_flags
from fox_agent.evaluation.decisions import Segment, decide_all, span
from fox_agent.evaluation.fills import DETAILS, fills_of, round_trips_of
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import (
    Clock,
    beta,
    log_growth,
    log_returns,
    mean_equity,
    monthly_returns,
)
from fox_agent.evaluation.splits import Period
from fox_agent.evaluation.verdict import judge

Orders = Mapping[int, Mapping[str, np.ndarray]]

_STRESSES = {"zero_costs": 0.0, "double_costs": 2.0}
_OPEN_BARS = Doubt("open_bars", "the targets may have seen longer bars that had not closed")
_HIGHEST_FEE = 0.1
# No market is traded for less than this share of the value: a twentieth of a basis point.
_TOKEN_COST = 5e-6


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
        flat: The account of staying flat, if cash earns interest.
    """

    metrics: dict[str, Any]
    trades: pd.DataFrame
    round_trips: pd.DataFrame
    agent: dict[int, pd.DataFrame]
    buy_and_hold: pd.DataFrame
    records: dict[int, dict[str, pd.DataFrame]]
    actions: Orders = field(default_factory=dict)
    flat: pd.DataFrame | None = None


def assess(market: Market, segments: Mapping[int, Sequence[Segment]], **terms: Any) -> Assessment:
    """`assess_orders` for each seed's segments, which cover the same consecutive periods."""
    market = market.within(span(next(iter(segments.values()))))
    actions = {seed: decide_all(market, own) for seed, own in segments.items()}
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
    cautious: Mapping[str, np.ndarray] | None = None,
) -> Assessment:
    """Judge orders, by seed and series, that cover consecutive periods in one account.

    ``own_costs`` are those of the run's own test, so that the verdict can say if these are lower.
    An edge must also hold with the ``cautious`` orders, which wait for every bar that had started.
    `judge` describes the other keywords.
    """
    period = Period(folds[0].first, folds[-1].last)
    market = market.within(period)
    keys = (*RECORDED, *DETAILS, *["trade_return"] * market.observes_trade)
    carries = bool(market.terms.keys() & {"cash_rate", "funding"})
    keys += ("carry",) * carries
    records = {seed: settle_all(market, period, own, keys) for seed, own in orders.items()}
    agent = {seed: total_account(market, period, own) for seed, own in records.items()}
    holdings, cash = holding(market, period), cash_records(market, period)
    held = total_account(market, period, holdings)
    flat = None if cash is None else total_account(market, period, cash)
    clock = Clock.of(market.timeline(period), held, flat)
    per_year, riskless = clock.per_year, clock.riskless
    logs, (held_logs,) = clock.logs(list(agent.values())), clock.logs([held])
    by_seed = {seed: clock.figures_of(each) for seed, each in agent.items()}
    overall, baseline = clock.average(list(by_seed.values())), clock.measure([held])
    trades = _joined(lambda record: fills_of(record, market.multiplier), records)
    turns = overall["turnover"] * clock.periods / per_year
    break_even_fee = _break_even_fee(market, period, orders, turns, float(np.sum(riskless)))

    def again(other: Market, change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        changed = ({name: change(each) for name, each in own.items()} for own in orders.values())
        group = [total_account(other, period, settle_all(other, period, own)) for own in changed]
        intervals = figure_intervals(clock.logs(group), per_year, confidence, riskless)
        return clock.measure(group) | {"intervals": intervals}

    def stressed(other: Market) -> dict[str, Any]:
        account = total_account(other, period, holding(other, period))
        return {"agent": again(other, np.asarray), "buy_and_hold": clock.measure([account])}

    def by_series() -> dict[str, Any]:
        if market.portfolio:
            sides = (contributions(each, market.capital) for each in (records, {0: holdings}))
            ours, theirs = sides
            return {name: {"agent": ours[name], "buy_and_hold": theirs[name]} for name in ours}
        if len(market.series) == 1:
            return {name: {"agent": overall, "buy_and_hold": baseline} for name in market.series}
        found = {}
        for name, record in holdings.items():
            alone = Clock.of(market.only(name).timeline(period), record, cash and cash[name])
            found[name] = {
                "agent": alone.measure([account_of(own[name]) for own in records.values()]),
                "buy_and_hold": alone.measure([account_of(record)]),
            }
        return found

    doubts = {
        name: list(
            doubts_about(
                market.test_bars(name, period), market.ledger(name, period), brackets=market.bracket
            )
        )
        for name in market.series
    }
    fixed = np.stack(
        [fixed_exposure(market, period, clock, own, holdings, cash) for own in records.values()]
    )
    gains, held_gains = logs - riskless, held_logs - riskless
    verdict_on = functools.partial(
        judge,
        per_year=per_year,
        confidence=confidence,
        unfair=unfair,
        tries=tries,
        relaxed=_relaxed(market, own_costs or market.costs, trades),
        break_even_fee=break_even_fee,
        labels=formatting.baselines(market.portfolio),
    )
    verdict, failed = verdict_on(gains, held_gains, fixed), None

    def is_edge(own: np.ndarray, kept: np.ndarray | bool = True) -> bool:
        return verdict_on((own - riskless) * kept, held_gains * kept, fixed * kept)["edge"]

    if verdict["edge"]:
        failed = _first_failed(market, period, clock, orders, doubts, is_edge)
    if verdict["edge"] and not failed and cautious:
        account = total_account(market, period, settle_all(market, period, cautious))
        failed = None if is_edge(clock.logs([account])) else _OPEN_BARS
    if failed:
        verdict = verdict_on(gains, held_gains, fixed, unproven=failed.reason)

    round_trips = _joined(round_trips_of, records)
    traded = [
        (each["filled"].to_numpy() != 0)[1:] | (each["exit_reason"].to_numpy() != 0)[1:]
        for own in records.values()
        for each in own.values()
    ]
    by_row, held_by_row = np.stack([*map(log_returns, agent.values())]), log_returns(held)
    metrics: dict[str, Any] = {
        "verdict": verdict | {"unproven": failed and failed.name},
        "test": period.to_dict() | {"bars": clock.periods, "bars_per_year": per_year},
        "costs": market.costs,
        "terms": market.terms,
        "portfolio": bool(market.portfolio),
        "initial_capital": market.capital,
        "agent": {
            **overall,
            "intervals": figure_intervals(logs, per_year, confidence, riskless),
            "share_of_bars_traded": float(np.concatenate(traded).mean()),
            "beta": beta(logs, held_logs),
            **(
                {"carry": float(np.mean([carry_of(market, own) for own in records.values()]))}
                if carries
                else {}
            ),
        },
        "buy_and_hold": {
            **baseline,
            "intervals": figure_intervals(held_logs[None], per_year, confidence, riskless),
            "beta": beta(held_logs[None], held_logs),
        },
        "flat": dict.fromkeys([*baseline, "beta"], 0.0)
        | ({} if flat is None else clock.measure([flat])),
        **{label: stressed(market.at_costs(multiple)) for label, multiple in _STRESSES.items()},
        "delayed": {"agent": again(market, delayed)},
        "break_even_fee": break_even_fee,
        "round_trips": _summary(round_trips, len(orders)),
        "seeds": [{"seed": seed, **clock.average([each])} for seed, each in by_seed.items()],
        "folds": [_fold(fold, held.index, list(agent), by_row, held_by_row) for fold in folds],
        "series": by_series(),
        "months": monthly_returns(held.index, agent=by_row.mean(axis=0), buy_and_hold=held_by_row),
    }
    ruined = [
        seed
        for seed, own in records.items()
        if any(record["equity"].iloc[-1] <= 0 for record in own.values())
    ]
    volume = {name: market.unlimited().ledger(name, period).traded[1:] for name in market.series}
    metrics["flags"] = (
        price_flags(doubts, volume)
        | result_flags(metrics, logs.mean(axis=0), ruined)
        | account_flags(market, period, orders, records, trades)
    )
    return Assessment(metrics, trades, round_trips, agent, held, records, flat=flat)


def _relaxed(market: Market, own: Mapping[str, float], trades: pd.DataFrame) -> list[str]:
    costs = market.costs
    if not any(costs.values()):
        return ["no costs"]
    if not any(cost for name, cost in costs.items() if name != "borrow_rate"):
        return ["no cost to trade"]
    paid, value = trades["cost"].sum(), trades["value"].abs().sum()
    if paid < _TOKEN_COST * value * (1 - 1e-9):
        return ["next to no cost to trade"]
    lower = {name: costs.get(name, 0) for name in own if costs.get(name, 0) < own[name]}
    return [f"{n.replace('_', ' ')} {cost:g} in place of {own[n]:g}" for n, cost in lower.items()]


def _first_failed(
    market: Market,
    period: Period,
    clock: Clock,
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
        at_close = {n for n, these in raised.items() if any(d.exits_at_close for d in these)}
        accounts = []
        for own in orders.values():
            strict = {name: stricter(own[name], these) for name, these in raised.items()}
            records = settle_all(market, period, strict, exits_at_close=at_close)
            accounts.append(total_account(market, period, records))
        kept, timeline = np.ones(clock.periods, bool), market.timeline(period)
        for closes, these in zip(timeline.closes, raised.values(), strict=True):
            for ignored in (each.ignored for each in these if each.ignored is not None):
                kept[clock.rows.searchsorted(closes[1:][ignored] - timeline.first) - 1] = False
        if not is_edge(clock.logs(accounts), kept):
            return doubt
    return None


def _break_even_fee(
    market: Market, period: Period, orders: Orders, turnover: float, riskless: float
) -> float | None:
    """The fee at which the same orders gain nothing over cash, with the other costs as they are.

    None if they gain nothing even without a fee, or still gain at the highest that can be set.
    """

    def growth(fee: float) -> float:
        other = market.with_costs(market.costs | {"fee": fee})
        ends = [final_equity(other, period, own) for own in orders.values()]
        return float(np.mean([log_growth(market.capital, end) for end in ends])) - riskless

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
    table_of: Callable[[pd.DataFrame], pd.DataFrame], records: Mapping[int, Records]
) -> pd.DataFrame:
    tables = []
    for seed, own in records.items():
        for code, record in enumerate(own.values()):
            table = table_of(record)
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


def tables(found: Assessment) -> dict[str, pd.DataFrame]:
    return {
        "equity": _equity_table(found),
        "positions": _positions_table(found),
        "trades": found.trades,
        "round_trips": found.round_trips,
    }


def _equity_table(found: Assessment) -> pd.DataFrame:
    columns = {
        "time": found.buy_and_hold.index,
        "agent": mean_equity(list(found.agent.values())),
        "buy_and_hold": found.buy_and_hold["equity"].to_numpy(),
        **({} if found.flat is None else {"flat": found.flat["equity"].to_numpy()}),
        **{f"seed_{seed}": account["equity"].to_numpy() for seed, account in found.agent.items()},
    }
    return pd.DataFrame(columns, copy=False)


def _positions_table(found: Assessment) -> pd.DataFrame:
    names, parts = list(found.metrics["series"]), []
    for code, name in enumerate(names):
        held = {f"seed_{seed}": own[name]["position"] for seed, own in found.records.items()}
        times = next(iter(held.values())).index
        columns = {
            "series": pd.Categorical.from_codes([code], names).repeat(len(times)),
            "time": times,
            "agent": np.mean(list(held.values()), axis=0),
            **{label: each.to_numpy() for label, each in held.items()},
        }
        parts.append(pd.DataFrame(columns, copy=False))
    return pd.concat(parts, ignore_index=True)
