"""Return, risk and trading activity of an account.

An *account* is a DataFrame with one row per bar close. Its first row is the opening balance.

    equity     money, after all costs; 0 once ruined
    exposure   signed share of equity held
    traded     money bought and sold during the bar
    costs      money paid during the bar
    trades     orders filled during the bar
    gross      only for a portfolio: the sum of its holdings' sizes, as a share of equity

*Riskless* returns are the log returns of staying flat. The ratios are of gains beyond them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fox_envs import Timeline

FLOWS = ["traded", "costs", "trades"]

# Ruin has no finite log return, so it counts as keeping this share of the opening balance.
RUIN_SHARE = 1e-6


def bars_per_year(index: pd.DatetimeIndex) -> float:
    """Bars per calendar year as they occur in an account's index, nights and weekends included.

    A hole in the history before the first bar is no part of the period, which opens after it.
    """
    steps = np.diff(index.as_unit("us").asi8)
    steps[0] = min(steps[0], steps[1:].max(initial=0) or steps[0])
    return float(365.25 * 86_400e6 / steps.mean())


def log_growth(opening: float, closing: float) -> float:
    return float(np.log(max(closing / opening, RUIN_SHARE)))


def log_equity(account: pd.DataFrame) -> np.ndarray:
    equity = account["equity"].to_numpy()
    return np.log(np.maximum(equity, equity[0] * RUIN_SHARE))


def log_returns(account: pd.DataFrame) -> np.ndarray:
    """The log of each bar's change in equity."""
    return np.diff(log_equity(account))


def is_ruined(logs: np.ndarray) -> bool:
    """Whether any row of log returns (seeds, bars) ends with nothing."""
    return bool(logs.sum(axis=-1).min() < np.log(RUIN_SHARE) + 1e-6)


def mean_equity(accounts: Sequence[pd.DataFrame]) -> np.ndarray:
    """The geometric mean, which is 0 once all the accounts are ruined."""
    equities = [account["equity"].to_numpy() for account in accounts]
    if len(accounts) == 1:
        return equities[0]
    logs = np.mean([log_equity(account) for account in accounts], axis=0)
    return equities[0][0] * np.exp(logs - logs[0]) * np.any(equities, axis=0)


def drawdown(account: pd.DataFrame) -> np.ndarray:
    """The share of the highest equity so far that has been lost, from 0 down to -1."""
    equity = account["equity"].to_numpy()
    return equity / np.maximum.accumulate(equity) - 1


def beta(logs: np.ndarray, market: np.ndarray) -> float:
    """The mean slope of each seed's returns on the market's. NaN if the market never moves."""
    moves = np.expm1(market)
    moves -= moves.mean()
    return float((np.expm1(logs) @ moves).mean() / (moves @ moves)) if moves.any() else np.nan


def monthly_returns(index: pd.DatetimeIndex, **logs: np.ndarray) -> list[dict[str, Any]]:
    """Each calendar month's return, by the bars' own clock. ``index`` has the opening row too."""
    clock = index[1:].tz_localize(None).to_numpy()
    months = np.arange(clock[0].astype("M8[M]"), clock[-1].astype("M8[M]") + 1)
    starts = np.searchsorted(clock, months)
    has_bars = np.diff(starts, append=len(clock)) > 0
    returns = {n: np.expm1(np.add.reduceat(each, starts[has_bars])) for n, each in logs.items()}
    return pd.DataFrame({"month": months[has_bars].astype(str), **returns}).to_dict("records")


def moments(logs: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The sums that give every ratio, over runs of bars: (..., bars) -> (..., starts, 5)."""
    simple = np.expm1(logs)
    terms = (logs, simple, simple**2, np.minimum(simple, 0) ** 2)
    sums = [np.add.reduceat(term, starts, axis=-1) for term in terms]
    counts = np.broadcast_to(np.diff(starts, append=logs.shape[-1]), sums[0].shape)
    return np.stack([counts, *sums], -1)


def ratios(sums: np.ndarray, per_year: float) -> dict[str, np.ndarray]:
    """Annualised figures from sums of :func:`moments`, of returns beyond the riskless ones.

    An account that never moves has ratios of 0. One that gains without risk has none (NaN).
    """
    count, logs, total, squares, downside = np.moveaxis(sums, -1, 0)
    mean = total / count
    deviation = np.sqrt(np.maximum(squares - count * mean**2, 0) / np.maximum(count - 1, 1))

    def per_unit(risk: np.ndarray) -> np.ndarray:
        riskless = np.where(mean == 0, 0.0, np.nan)
        return np.divide(mean, risk, out=riskless, where=risk > 0) * np.sqrt(per_year)

    return {
        "growth": logs / count,
        "volatility": deviation * np.sqrt(per_year),
        "sharpe": per_unit(deviation),
        "sortino": per_unit(np.sqrt(downside / count)),
    }


@dataclass(frozen=True)
class Clock:
    """The periods over which returns are measured: an account's bars, or its longest ones.

    Attributes:
        rows: Those of an account at which the first period starts and each ends.
        times: The account's times at those rows.
        riskless: Each period's log return from staying flat.
    """

    rows: np.ndarray
    times: pd.DatetimeIndex
    riskless: np.ndarray | float = 0.0

    @classmethod
    def of(cls, timeline: Timeline, held: pd.DataFrame, flat: pd.DataFrame | None = None) -> Clock:
        """For accounts with the rows of ``timeline`` from its first, as the baselines' have.

        Times cannot tell which bars of different zones share a session. Those do that move
        together, so the clock is the one that shows the most risk in holding them all.
        """
        ways = [cls(r - timeline.first, timeline.times[r]) for r in timeline.valuation_rows()]
        clock = max(ways, key=lambda each: np.square(each.logs([held])).sum())
        return clock if flat is None else cls(clock.rows, clock.times, clock.logs([flat])[0])

    @property
    def periods(self) -> int:
        return len(self.rows) - 1

    @functools.cached_property
    def per_year(self) -> float:
        return bars_per_year(self.times)

    def logs(self, accounts: Sequence[pd.DataFrame]) -> np.ndarray:
        """Log returns, (accounts, periods)."""
        return np.stack([np.diff(log_equity(account)[self.rows]) for account in accounts])

    def measure(self, accounts: Sequence[pd.DataFrame]) -> dict[str, float]:
        """The figures of one account, or their mean over the accounts of several seeds.

        Each account is measured alone. Pooling them first would credit the agent with a
        diversification that no single trained agent has. Returns are averaged geometrically.
        """
        return self.average([self.figures_of(account) for account in accounts])

    def average(self, figures: Sequence[dict[str, float]]) -> dict[str, float]:
        """`measure`, from the `figures_of` each account."""
        mean = {name: float(np.mean([each[name] for each in figures])) for name in figures[0]}
        growth = mean.pop("growth")
        with np.errstate(over="ignore"):
            return {
                "return": float(np.expm1(growth * self.periods)),
                "annual_return": float(np.expm1(growth * self.per_year)),
                **mean,
            }

    def figures_of(self, account: pd.DataFrame) -> dict[str, float]:
        exposure, traded, costs, trades = (account[n].to_numpy()[1:] for n in ("exposure", *FLOWS))
        fills = np.flatnonzero(traded)
        sums = moments(self.logs([account])[0] - self.riskless, np.zeros(1, int))[0]
        figures = {name: float(value) for name, value in ratios(sums, self.per_year).items()}
        gross = account["gross"].to_numpy()[1:] if "gross" in account else np.abs(exposure)
        turns = (traded[fills] / account["equity"].to_numpy()[fills]).sum()
        return {
            **figures,
            "growth": figures["growth"] + float(np.mean(self.riskless)),
            "max_drawdown": float(drawdown(account[["equity"]].iloc[self.rows]).min()),
            "exposure": float(gross.mean()),
            "net_exposure": float(exposure.mean()),
            "turnover": float(turns / self.periods * self.per_year),
            "trades": float(trades.sum()),
            "costs": float(costs.sum()),
        }


def combine(accounts: Sequence[pd.DataFrame], timeline: Timeline) -> pd.DataFrame:
    """The sum of separate accounts, one for each series of ``timeline``, as their bars close."""
    if len(accounts) == 1:
        return accounts[0]
    rows = np.arange(timeline.first, len(timeline.times))
    total = pd.DataFrame(0.0, index=rows, columns=["equity", "exposure", *FLOWS])
    for own, closes in zip(accounts, timeline.closes, strict=True):
        account = own.set_axis(closes)
        held = account[["equity", "exposure"]].reindex(rows, method="ffill")
        equity = held["equity"].fillna(account["equity"].iloc[0])
        total["equity"] += equity
        total["exposure"] += equity * held["exposure"].fillna(0.0)
        total[FLOWS] += account[FLOWS].reindex(rows, fill_value=0.0)
    total["exposure"] = (total["exposure"] / total["equity"]).fillna(0.0)
    return total.set_axis(timeline.times[rows])
