"""Backtest every seed over the test period, and compute the metrics, the verdict and the tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

from fox_agent.evaluation import formatting
from fox_agent.evaluation.accounts import RECORDED, Accounts, Orders, Records, accounts_of, delayed
from fox_agent.evaluation.bootstrap import metric_intervals
from fox_agent.evaluation.checks.data_quality import DataIssue, conservative_orders, find_issues
from fox_agent.evaluation.checks.flags import account_flags, price_flags, result_flags
from fox_agent.evaluation.decisions import Segment, decide_all, span
from fox_agent.evaluation.fills import DETAILS, fills_of, round_trips_of
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import (
    ReturnPeriods,
    beta,
    log_growth,
    log_returns,
    mean_equity,
    monthly_returns,
)
from fox_agent.evaluation.splits import Period
from fox_agent.evaluation.verdict import Verdict, judge

_OPEN_BARS = DataIssue("open_bars", "the targets may have seen longer bars that had not closed")
_HIGHEST_FEE = 0.1
# No real market costs less than this share of the traded value: 0.05 basis points.
_NEGLIGIBLE_COST = 5e-6


class Metrics(TypedDict):
    """The content of metrics.json for a test on prices. docs/report.md defines the figures."""

    verdict: Verdict
    test: dict[str, Any]
    costs: dict[str, float]
    terms: dict[str, Any]
    portfolio: bool
    target_volatility: float | None
    initial_capital: float
    agent: dict[str, Any]
    buy_and_hold: dict[str, Any]
    flat: dict[str, float]
    zero_costs: dict[str, dict[str, Any]]
    double_costs: dict[str, dict[str, Any]]
    delayed: dict[str, dict[str, Any]]
    break_even_fee: float | None
    round_trips: dict[str, float | None]
    sides: dict[str, dict[str, float | None]]
    seeds: list[dict[str, float]]
    folds: list[dict[str, Any]]
    series: dict[str, dict[str, Any]]
    months: list[dict[str, Any]]
    flags: dict[str, str]
    # Added by the caller, which knows where the orders came from.
    kind: NotRequired[str]
    best_seed: NotRequired[int]
    calibration: NotRequired[dict[str, Any] | None]
    effects: NotRequired[list[dict[str, Any]] | None]
    risk_aversion: NotRequired[float]
    cvar: NotRequired[float | None]
    counterfactual: NotRequired[bool]
    learned_validation: NotRequired[bool]
    data_warnings: NotRequired[list[str]]


@dataclass(frozen=True)
class Assessment:
    """The results of one test on prices.

    Attributes:
        metrics: The content of metrics.json.
        trades: The content of trades.csv.
        round_trips: The content of round_trips.csv.
        agent: Each seed's account, all series together.
        buy_and_hold: The benchmark's account.
        records: The ledger's record by seed and series.
        actions: The agents' actions by seed and series. Empty for a user's strategy.
        flat: The account of staying flat, if cash earns interest.
    """

    metrics: Metrics
    trades: pd.DataFrame
    round_trips: pd.DataFrame
    agent: dict[int, pd.DataFrame]
    buy_and_hold: pd.DataFrame
    records: dict[int, Records]
    actions: Mapping[int, Mapping[str, np.ndarray]] = field(default_factory=dict)
    flat: pd.DataFrame | None = None

    def tables(self) -> dict[str, pd.DataFrame]:
        """The CSV files' tables, by the stem of the file's name."""
        return {
            "equity": self._equity_table(),
            "positions": self._positions_table(),
            "trades": self.trades,
            "round_trips": self.round_trips,
        }

    def _equity_table(self) -> pd.DataFrame:
        columns = {
            "time": self.buy_and_hold.index,
            "agent": mean_equity(list(self.agent.values())),
            "buy_and_hold": self.buy_and_hold["equity"].to_numpy(),
            **({} if self.flat is None else {"flat": self.flat["equity"].to_numpy()}),
            **{f"seed_{seed}": each["equity"].to_numpy() for seed, each in self.agent.items()},
        }
        return pd.DataFrame(columns, copy=False)

    def _positions_table(self) -> pd.DataFrame:
        names, parts = list(self.metrics["series"]), []
        for code, name in enumerate(names):
            held = {f"seed_{seed}": each[name]["position"] for seed, each in self.records.items()}
            times = next(iter(held.values())).index
            columns = {
                "series": pd.Categorical.from_codes([code], names).repeat(len(times)),
                "time": times,
                "agent": np.mean(list(held.values()), axis=0),
                **{label: each.to_numpy() for label, each in held.items()},
            }
            parts.append(pd.DataFrame(columns, copy=False))
        return pd.concat(parts, ignore_index=True)


def assess(market: Market, segments: Mapping[int, Sequence[Segment]], **options: Any) -> Assessment:
    """Run each seed's policies and `assess_orders`. All seeds cover the same periods."""
    any_seed = next(iter(segments.values()))
    market = market.within(span(any_seed))
    decided = {seed: decide_all(market, each) for seed, each in segments.items()}
    actions = {seed: each.actions for seed, each in decided.items()}
    orders = {seed: each.orders for seed, each in decided.items()}
    folds = [segment.period for segment in any_seed]
    return replace(assess_orders(market, folds, orders, **options), actions=actions)


def assess_orders(
    market: Market,
    folds: Sequence[Period],
    orders: Mapping[int, Orders],
    *,
    confidence: float,
    in_sample: str | None = None,
    trials: int = 1,
    original_costs: Mapping[str, float] | None = None,
    lagged_orders: Orders | None = None,
) -> Assessment:
    """Backtest each seed's orders, and compare the result with the baselines.

    Args:
        market: What is traded.
        folds: Consecutive test periods, through which each seed keeps its accounts.
        orders: By seed.
        confidence: Of the intervals and the verdict.
        in_sample: As for `judge`.
        trials: As for `judge`.
        original_costs: The costs of the run's first test. The verdict says if these are lower.
        lagged_orders: The orders if each waits for every bar that had started by its time to
            close. An edge must hold with them too.
    """
    period = Period(folds[0].first, folds[-1].last)
    market = market.within(period)
    test = _Backtest(accounts_of(market, period), orders, confidence)
    trades = _stacked(lambda record: fills_of(record, market.multiplier), test.records)
    round_trips = _stacked(round_trips_of, test.records)
    issues = {name: test.data_issues(name) for name in market.series}
    agent = test.agent_metrics()
    break_even_fee = test.break_even_fee(agent["turnover"])
    verdict_of = functools.partial(
        judge,
        per_year=test.clock.per_year,
        confidence=confidence,
        in_sample=in_sample,
        trials=trials,
        relaxed=_relaxed_costs(market.costs, original_costs or market.costs, trades),
        break_even_fee=break_even_fee,
        labels=formatting.baselines(market.portfolio),
    )
    metrics = Metrics(
        verdict=test.verdict(verdict_of, issues, lagged_orders),
        test=period.to_dict() | {"bars": test.clock.periods, "bars_per_year": test.clock.per_year},
        costs=market.costs,
        terms=market.terms,
        portfolio=bool(market.portfolio),
        target_volatility=market.target_volatility,
        initial_capital=market.capital,
        agent=agent,
        buy_and_hold=test.benchmark_metrics(),
        flat=test.flat_metrics(),
        zero_costs=test.at_costs(0.0),
        double_costs=test.at_costs(2.0),
        delayed={"agent": test.rerun(test.accounts, delayed)},
        break_even_fee=break_even_fee,
        round_trips=_round_trip_metrics(round_trips, len(orders)),
        sides={
            side: _round_trip_metrics(round_trips[round_trips["side"] == side], len(orders))
            for side in ("long", "short")
        },
        seeds=[{"seed": seed, **test.clock.average([row])} for seed, row in test.by_seed.items()],
        folds=[test.fold_metrics(fold) for fold in folds],
        series=test.accounts.by_series([*test.records.values()], test.benchmark_records, test.cash),
        months=test.monthly_returns(),
        flags={},
    )
    has_volume = {n: market.unconstrained().ledger(n, period).traded[1:] for n in market.series}
    metrics["flags"] = (
        price_flags(issues, has_volume)
        | result_flags(metrics, test.returns.mean(axis=0), test.ruined_seeds())
        | account_flags(market, period, orders, test.records, trades)
    )
    return Assessment(
        metrics, trades, round_trips, test.agent, test.benchmark, test.records, flat=test.flat
    )


class _Backtest:
    """Every seed's backtest and the baselines', with a method for each group of metrics.

    Attributes:
        records: The ledger's records by seed.
        agent: The total account by seed.
        benchmark: Buy-and-hold's total account, from ``benchmark_records``.
        flat: The total account of staying flat, from ``cash``. Both are None without interest.
        returns: The agent's log returns, (seeds, periods of ``clock``).
        benchmark_returns: Buy-and-hold's, (periods,).
        by_seed: Each seed's `ReturnPeriods.statistics`.
    """

    def __init__(self, accounts: Accounts, orders: Mapping[int, Orders], confidence: float) -> None:
        self.accounts, self._orders, self._confidence = accounts, orders, confidence
        self._market, self._period = market, period = accounts.market, accounts.period
        self._has_carry = bool(market.terms.keys() & {"cash_rate", "funding"})
        keys = [*RECORDED, *DETAILS]
        keys += ["trade_return"] * market.observes_trade + ["carry"] * self._has_carry
        self.records = {seed: accounts.backtest(each, keys) for seed, each in orders.items()}
        self.agent = {seed: accounts.total(each) for seed, each in self.records.items()}
        self.benchmark_records, self.cash = accounts.buy_and_hold(), accounts.cash()
        self.benchmark = accounts.total(self.benchmark_records)
        self.flat = None if self.cash is None else accounts.total(self.cash)
        self.clock = ReturnPeriods.of(market.timeline(period), self.benchmark, self.flat)
        self.returns = self.clock.log_returns(list(self.agent.values()))
        self.benchmark_returns = self.clock.log_returns([self.benchmark])[0]
        self.by_seed = {seed: self.clock.statistics(each) for seed, each in self.agent.items()}
        # The same returns for each row of the accounts, where a period may span several rows.
        self._row_returns = np.stack([*map(log_returns, self.agent.values())])
        self._benchmark_row_returns = log_returns(self.benchmark)

    def agent_metrics(self) -> dict[str, Any]:
        traded = [
            (record["filled"].to_numpy() != 0)[1:] | (record["exit_reason"].to_numpy() != 0)[1:]
            for records in self.records.values()
            for record in records.values()
        ]
        metrics = {
            **self.clock.average(list(self.by_seed.values())),
            "intervals": self._intervals(self.returns),
            "share_of_bars_traded": float(np.concatenate(traded).mean()),
            "beta": beta(self.returns, self.benchmark_returns),
        }
        if self._has_carry:
            metrics["carry"] = float(np.mean([*map(self.accounts.carry, self.records.values())]))
        return metrics

    def benchmark_metrics(self) -> dict[str, Any]:
        returns = self.benchmark_returns
        return {
            **self.clock.measure([self.benchmark]),
            "intervals": self._intervals(returns[None]),
            "beta": beta(returns[None], returns),
        }

    def flat_metrics(self) -> dict[str, float]:
        if self.flat is not None:
            return self.clock.measure([self.flat]) | {"beta": 0.0}
        return dict.fromkeys([*self.clock.average(list(self.by_seed.values())), "beta"], 0.0)

    def at_costs(self, multiple: float) -> dict[str, dict[str, Any]]:
        """The agent's and the benchmark's metrics with every cost times ``multiple``."""
        accounts = accounts_of(self._market.at_costs(multiple), self._period)
        benchmark = self.clock.measure([accounts.total(accounts.buy_and_hold())])
        return {"agent": self.rerun(accounts), "buy_and_hold": benchmark}

    def rerun(
        self, accounts: Accounts, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> dict[str, Any]:
        """The agent's metrics in other ``accounts``, with each series' orders transformed."""
        totals = [
            accounts.total(accounts.backtest({n: transform(each) for n, each in orders.items()}))
            for orders in self._orders.values()
        ]
        intervals = self._intervals(self.clock.log_returns(totals))
        return self.clock.measure(totals) | {"intervals": intervals}

    def fold_metrics(self, fold: Period) -> dict[str, Any]:
        rows = fold.rows(self.benchmark.index)
        bars = slice(rows.start - 1, rows.stop - 1)
        # An account that was ruined in an earlier fold has nothing left to gain or lose.
        growth = self._row_returns[:, bars].sum(axis=1)
        returns = zip(self.agent, np.expm1(growth).tolist(), strict=True)
        return {
            "test": fold.to_dict(),
            "agent_return": float(np.expm1(growth.mean())),
            "buy_and_hold_return": float(np.expm1(self._benchmark_row_returns[bars].sum())),
            "seeds": [{"seed": seed, "return": value} for seed, value in returns],
        }

    def monthly_returns(self) -> list[dict[str, Any]]:
        agent, benchmark = self._row_returns.mean(axis=0), self._benchmark_row_returns
        return monthly_returns(self.benchmark.index, agent=agent, buy_and_hold=benchmark)

    def ruined_seeds(self) -> list[int]:
        return [
            seed
            for seed, records in self.records.items()
            if any(record["equity"].iloc[-1] <= 0 for record in records.values())
        ]

    def break_even_fee(self, annual_turnover: float) -> float | None:
        """The fee at which the same orders only match cash, with the other costs unchanged.

        None if they do not beat cash even with no fee, or still do at the highest fee allowed.
        """
        market, risk_free = self._market, float(np.sum(self.clock.risk_free))

        def excess_growth(fee: float) -> float:
            accounts = accounts_of(market.with_costs(market.costs | {"fee": fee}), self._period)
            ends = map(accounts.final_equity, self._orders.values())
            return float(np.mean([log_growth(market.capital, end) for end in ends])) - risk_free

        turnover = annual_turnover * self.clock.periods / self.clock.per_year
        if turnover == 0 or (gain := excess_growth(0.0)) <= 0:
            return None
        # The secant method. Each step backtests every seed, but growth falls by about the fee
        # times the turnover, so the first guess is close.
        low, at_low, fee = 0.0, gain, min(gain / turnover, _HIGHEST_FEE)
        for _ in range(20):
            at_fee = excess_growth(fee)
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

    def data_issues(self, name: str) -> list[DataIssue]:
        market, period = self._market, self._period
        bars, ledger = market.test_bars(name, period), market.ledger(name, period)
        return list(find_issues(bars, ledger, brackets=market.bracket))

    def verdict(
        self,
        verdict_of: Callable[..., Verdict],
        issues: Mapping[str, list[DataIssue]],
        lagged_orders: Orders | None,
    ) -> Verdict:
        """``verdict_of`` these returns, with no edge unless it survives the data-quality checks."""
        clock, accounts = self.clock, self.accounts
        excess, benchmark = self.returns - clock.risk_free, self.benchmark_returns - clock.risk_free
        fixed = np.stack(
            [
                accounts.fixed_exposure(clock, records, self.benchmark_records, self.cash)
                for records in self.records.values()
            ]
        )

        def is_edge(totals: Sequence[pd.DataFrame], counted: np.ndarray | bool = True) -> bool:
            agent = clock.log_returns(totals) - clock.risk_free
            return verdict_of(agent * counted, benchmark * counted, fixed * counted)["edge"]

        verdict, failed = verdict_of(excess, benchmark, fixed), None
        if verdict["edge"]:
            failed = self._first_failed_check(issues, is_edge)
            if not failed and lagged_orders:
                lagged = accounts.total(accounts.backtest(lagged_orders))
                failed = None if is_edge([lagged]) else _OPEN_BARS
        if failed:
            verdict = verdict_of(excess, benchmark, fixed, unproven=failed.reason)
        verdict["unproven"] = failed.name if failed else None
        return verdict

    def _first_failed_check(
        self,
        issues: Mapping[str, list[DataIssue]],
        is_edge: Callable[[Sequence[pd.DataFrame], np.ndarray], bool],
    ) -> DataIssue | None:
        """Allow for one more kind of issue at a time, and return the one that removes the edge.

        ``is_edge`` takes each seed's total account, and a mask of the periods that count.
        """
        clock, accounts, timeline = self.clock, self.accounts, self._market.timeline(self._period)
        kinds = {issue.name: issue for each in issues.values() for issue in each}
        for count, issue in enumerate(kinds.values(), 1):
            if issue.fatal:
                return issue
            so_far = list(kinds)[:count]
            active = {n: [i for i in each if i.name in so_far] for n, each in issues.items()}
            at_close = {n for n, each in active.items() if any(i.exits_at_close for i in each)}
            totals = []
            for orders in self._orders.values():
                strict = {n: conservative_orders(orders[n], each) for n, each in active.items()}
                totals.append(accounts.total(accounts.backtest(strict, exits_at_close=at_close)))
            counted = np.ones(clock.periods, bool)
            for closes, each in zip(timeline.closes, active.values(), strict=True):
                for excluded in (i.excluded for i in each if i.excluded is not None):
                    rows = closes[1:][excluded] - timeline.first
                    counted[clock.rows.searchsorted(rows) - 1] = False
            if not is_edge(totals, counted):
                return issue
        return None

    def _intervals(self, returns: np.ndarray) -> dict[str, list[float]]:
        clock = self.clock
        return metric_intervals(returns, clock.per_year, self._confidence, clock.risk_free)


def _relaxed_costs(
    costs: Mapping[str, float], original: Mapping[str, float], trades: pd.DataFrame
) -> list[str]:
    """How ``costs`` are unrealistically low or below the ``original``, worded for the headline."""
    if not any(costs.values()):
        return ["no costs"]
    if not any(cost for name, cost in costs.items() if name != "borrow_rate"):
        return ["no cost to trade"]
    paid, value = trades["cost"].sum(), trades["value"].abs().sum()
    if paid < _NEGLIGIBLE_COST * value * (1 - 1e-9):
        return ["next to no cost to trade"]
    return [
        f"{name.replace('_', ' ')} {costs.get(name, 0):g} in place of {cost:g}"
        for name, cost in original.items()
        if costs.get(name, 0) < cost
    ]


def _stacked(
    table_of: Callable[[pd.DataFrame], pd.DataFrame], records: Mapping[int, Records]
) -> pd.DataFrame:
    """``table_of`` every record, concatenated, with "seed" and "series" columns in front."""
    tables = []
    for seed, by_series in records.items():
        for code, record in enumerate(by_series.values()):
            table = table_of(record)
            series = pd.Categorical.from_codes([code], list(by_series)).repeat(len(table))
            table.insert(0, "seed", seed)
            table.insert(1, "series", series)
            tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _round_trip_metrics(round_trips: pd.DataFrame, seeds: int) -> dict[str, float | None]:
    """The count and the profit are means per seed. The rest pool all seeds, or are None."""
    profit, returns = round_trips["profit"], round_trips["return"]
    pooled = {
        "won": (profit > 0).mean(),
        "mean_profit": profit.mean(),
        "mean_return": returns.mean(),
        "best_return": returns.max(),
        "worst_return": returns.min(),
        "median_bars": round_trips["bars"].median(),
        "median_days": round_trips["days"].median(),
    }
    known = {name: float(value) if len(profit) else None for name, value in pooled.items()}
    return {"count": len(profit) / seeds, "profit": float(profit.sum()) / seeds, **known}
