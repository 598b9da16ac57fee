"""Return, risk and trading activity of an account.

An *account* is a DataFrame with one row per bar close. Its first row is the opening balance.

    equity     money, after all costs; 0 once ruined
    exposure   signed share of equity held
    traded     money bought and sold during the bar
    costs      money paid during the bar
    trades     orders filled during the bar
    gross      only for a portfolio: the sum of its holdings' sizes, as a share of equity

The *risk-free* return is the log return of staying flat. Sharpe and Sortino use excess returns.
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

    The first step runs from the opening balance, so a gap in the data there is not counted.
    """
    steps = np.diff(index.as_unit("us").asi8)
    steps[0] = min(steps[0], steps[1:].max(initial=0) or steps[0])
    return float(365.25 * 86_400e6 / steps.mean())


def log_growth(opening: float, closing: float) -> float:
    """The log return between two balances, floored at ruin."""
    return float(np.log(max(closing / opening, RUIN_SHARE)))


def log_equity(account: pd.DataFrame) -> np.ndarray:
    equity = account["equity"].to_numpy()
    return np.log(np.maximum(equity, equity[0] * RUIN_SHARE))


def log_returns(account: pd.DataFrame) -> np.ndarray:
    """The account's log return on each bar."""
    return np.diff(log_equity(account))


def is_ruined(logs: np.ndarray) -> bool:
    """Whether any seed's log returns (seeds, bars) end in ruin."""
    return bool(logs.sum(axis=-1).min() < np.log(RUIN_SHARE) + 1e-6)


def mean_equity(accounts: Sequence[pd.DataFrame]) -> np.ndarray:
    """The geometric mean of the accounts' equity curves. It is 0 once all are ruined."""
    equities = [account["equity"].to_numpy() for account in accounts]
    if len(accounts) == 1:
        return equities[0]
    logs = np.mean([log_equity(account) for account in accounts], axis=0)
    return equities[0][0] * np.exp(logs - logs[0]) * np.any(equities, axis=0)


def drawdown(account: pd.DataFrame) -> np.ndarray:
    """The loss from the running peak of equity, from 0 down to -1."""
    equity = account["equity"].to_numpy()
    return equity / np.maximum.accumulate(equity) - 1


def beta(logs: np.ndarray, market: np.ndarray) -> float:
    """The mean slope of each seed's returns on the market's. NaN if the market never moves."""
    centred = np.expm1(market)
    centred -= centred.mean()
    return (
        float((np.expm1(logs) @ centred).mean() / (centred @ centred)) if centred.any() else np.nan
    )


def monthly_returns(index: pd.DatetimeIndex, **logs: np.ndarray) -> list[dict[str, Any]]:
    """Each calendar month's return in the bars' local time. ``index`` includes the opening row."""
    local = index[1:].tz_localize(None).to_numpy()
    months = np.arange(local[0].astype("M8[M]"), local[-1].astype("M8[M]") + 1)
    starts = np.searchsorted(local, months)
    has_bars = np.diff(starts, append=len(local)) > 0
    returns = {n: np.expm1(np.add.reduceat(each, starts[has_bars])) for n, each in logs.items()}
    return pd.DataFrame({"month": months[has_bars].astype(str), **returns}).to_dict("records")


def moments(logs: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Sufficient statistics for `ratios`, for each chunk: (..., bars) -> (..., chunks, 5).

    A chunk begins at each of ``starts``. The five are the count, and the sums of log returns,
    simple returns, their squares, and the squares of the negative ones.
    """
    simple = np.expm1(logs)
    terms = (logs, simple, simple**2, np.minimum(simple, 0) ** 2)
    sums = [np.add.reduceat(term, starts, axis=-1) for term in terms]
    counts = np.broadcast_to(np.diff(starts, append=logs.shape[-1]), sums[0].shape)
    return np.stack([counts, *sums], -1)


def ratios(sums: np.ndarray, per_year: float) -> dict[str, np.ndarray]:
    """Mean log return, and annualised volatility, Sharpe and Sortino, from summed `moments`.

    An account that never moves has ratios of 0. One that gains with no risk has NaN.
    """
    count, logs, total, squares, downside = np.moveaxis(sums, -1, 0)
    mean = total / count
    deviation = np.sqrt(np.maximum(squares - count * mean**2, 0) / np.maximum(count - 1, 1))

    def per_unit(risk: np.ndarray) -> np.ndarray:
        no_risk = np.where(mean == 0, 0.0, np.nan)
        return np.divide(mean, risk, out=no_risk, where=risk > 0) * np.sqrt(per_year)

    return {
        "growth": logs / count,
        "volatility": deviation * np.sqrt(per_year),
        "sharpe": per_unit(deviation),
        "sortino": per_unit(np.sqrt(downside / count)),
    }


@dataclass(frozen=True)
class ReturnPeriods:
    """The periods over which returns are measured.

    Each is one bar. Where the series have bars of different lengths, it is one of the longest.

    Attributes:
        rows: The account's rows at which the first period starts and each period ends.
        times: The account's times at those rows.
        risk_free: Each period's log return from staying flat.
    """

    rows: np.ndarray
    times: pd.DatetimeIndex
    risk_free: np.ndarray | float = 0.0

    @classmethod
    def of(
        cls, timeline: Timeline, benchmark: pd.DataFrame, flat: pd.DataFrame | None = None
    ) -> ReturnPeriods:
        """The periods for accounts whose rows are those of ``timeline``, from its first on.

        Timestamps cannot tell which bars of different time zones share a session. Bars that do are
        correlated, so of the possible alignments this takes the one that gives ``benchmark`` the
        highest variance.
        """
        alignments = [cls(r - timeline.first, timeline.times[r]) for r in timeline.valuation_rows()]
        clock = max(alignments, key=lambda each: np.square(each.log_returns([benchmark])).sum())
        return clock if flat is None else cls(clock.rows, clock.times, clock.log_returns([flat])[0])

    @property
    def periods(self) -> int:
        return len(self.rows) - 1

    @functools.cached_property
    def per_year(self) -> float:
        return bars_per_year(self.times)

    def log_returns(self, accounts: Sequence[pd.DataFrame]) -> np.ndarray:
        """Log returns, (accounts, periods)."""
        return np.stack([np.diff(log_equity(account)[self.rows]) for account in accounts])

    def measure(self, accounts: Sequence[pd.DataFrame]) -> dict[str, float]:
        """The metrics of one account, or their mean over the accounts of several seeds.

        Each account is measured alone. Pooling them first would credit the agent with a
        diversification that no single trained agent has. Returns are averaged geometrically.
        """
        return self.average([self.statistics(account) for account in accounts])

    def average(self, metrics: Sequence[dict[str, float]]) -> dict[str, float]:
        """`measure`, given each account's `statistics`."""
        mean = {name: float(np.mean([each[name] for each in metrics])) for name in metrics[0]}
        growth = mean.pop("growth")
        with np.errstate(over="ignore"):
            return {
                "return": float(np.expm1(growth * self.periods)),
                "annual_return": float(np.expm1(growth * self.per_year)),
                **mean,
            }

    def statistics(self, account: pd.DataFrame) -> dict[str, float]:
        """One account's metrics, with its mean log return per period as "growth"."""
        exposure, traded, costs, trades = (account[n].to_numpy()[1:] for n in ("exposure", *FLOWS))
        fills = np.flatnonzero(traded)
        sums = moments(self.log_returns([account])[0] - self.risk_free, np.zeros(1, int))[0]
        metrics = {name: float(value) for name, value in ratios(sums, self.per_year).items()}
        gross = account["gross"].to_numpy()[1:] if "gross" in account else np.abs(exposure)
        turnover = (traded[fills] / account["equity"].to_numpy()[fills]).sum()
        return {
            **metrics,
            "growth": metrics["growth"] + float(np.mean(self.risk_free)),
            "max_drawdown": float(drawdown(account[["equity"]].iloc[self.rows]).min()),
            "exposure": float(gross.mean()),
            "net_exposure": float(exposure.mean()),
            "turnover": float(turnover / self.periods * self.per_year),
            "trades": float(trades.sum()),
            "costs": float(costs.sum()),
        }


def combine(accounts: Sequence[pd.DataFrame], timeline: Timeline) -> pd.DataFrame:
    """Sum separate accounts, one per series of ``timeline``, each updated as its bars close."""
    if len(accounts) == 1:
        return accounts[0]
    rows = np.arange(timeline.first, len(timeline.times))
    total = pd.DataFrame(0.0, index=rows, columns=["equity", "exposure", *FLOWS])
    for unaligned, closes in zip(accounts, timeline.closes, strict=True):
        account = unaligned.set_axis(closes)
        held = account[["equity", "exposure"]].reindex(rows, method="ffill")
        equity = held["equity"].fillna(account["equity"].iloc[0])
        total["equity"] += equity
        total["exposure"] += equity * held["exposure"].fillna(0.0)
        total[FLOWS] += account[FLOWS].reindex(rows, fill_value=0.0)
    total["exposure"] = (total["exposure"] / total["equity"]).fillna(0.0)
    return total.set_axis(timeline.times[rows])
