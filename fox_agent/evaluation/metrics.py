"""Return, risk and trading activity of an account.

An *account* is a DataFrame with one row per bar close. Its first row is the opening balance.

    equity     money, after all costs; 0 once ruined
    exposure   signed share of equity held
    traded     money bought and sold during the bar
    costs      money paid during the bar
    trades     orders filled during the bar
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fox_agent.evaluation.splits import shared_timeline

FLOWS = ["traded", "costs", "trades"]

# Ruin has no finite log return, so it counts as keeping this share of the opening balance.
_RUIN_SHARE = 1e-6


def bars_per_year(index: pd.DatetimeIndex) -> float:
    """Bars per calendar year as they really occur, so nights and weekends are accounted for."""
    return (len(index) - 1) / ((index[-1] - index[0]) / pd.Timedelta(days=365.25))


def log_equity(account: pd.DataFrame) -> np.ndarray:
    equity = account["equity"].to_numpy()
    return np.log(np.maximum(equity, equity[0] * _RUIN_SHARE))


def log_returns(account: pd.DataFrame) -> np.ndarray:
    """The log of each bar's change in equity."""
    return np.diff(log_equity(account))


def drawdown(account: pd.DataFrame) -> pd.Series:
    """The share of the highest equity so far that has been lost, from 0 down to -1."""
    return account["equity"] / account["equity"].cummax() - 1


def moments(logs: np.ndarray) -> np.ndarray:
    """Per bar, the terms whose sums give every ratio: (..., bars) -> (..., bars, 5)."""
    simple = np.expm1(logs)
    return np.stack([np.ones_like(logs), logs, simple, simple**2, np.minimum(simple, 0) ** 2], -1)


def ratios(sums: np.ndarray, per_year: float) -> dict[str, np.ndarray]:
    """Annualised figures from sums of :func:`moments`, with a risk-free rate of 0.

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


def measure(accounts: Sequence[pd.DataFrame], per_year: float) -> dict[str, float]:
    """The figures of one account, or their mean over the accounts of several seeds.

    Each account is measured alone. Pooling them first would credit the agent with a
    diversification that no single trained agent has. Returns are averaged geometrically.
    """
    figures = pd.DataFrame([_measure(account, per_year) for account in accounts])
    mean = figures.mean(skipna=False).to_dict()
    growth = mean.pop("growth")
    with np.errstate(over="ignore"):
        return {
            "return": float(np.expm1(growth * (len(accounts[0]) - 1))),
            "annual_return": float(np.expm1(growth * per_year)),
            **mean,
        }


def _measure(account: pd.DataFrame, per_year: float) -> dict[str, float]:
    bars = account.iloc[1:]
    before = account["equity"].to_numpy()[:-1]
    turned = np.divide(bars["traded"].to_numpy(), before, np.zeros(len(bars)), where=before > 0)
    sums = moments(log_returns(account)).sum(axis=0)
    return {
        **{name: float(value) for name, value in ratios(sums, per_year).items()},
        "max_drawdown": float(drawdown(account).min()),
        "exposure": float(bars["exposure"].abs().mean()),
        "net_exposure": float(bars["exposure"].mean()),
        "turnover": float(turned.mean() * per_year),
        "trades": float(bars["trades"].sum()),
        "costs": float(bars["costs"].sum()),
    }


def combine(accounts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The sum of separate accounts, one per series, on their shared timeline."""
    if len(accounts) == 1:
        return accounts[0]
    timeline = shared_timeline(accounts)
    # Series may open at different times; the sum has a single opening row, the latest of them
    # that comes before any account's first bar.
    first_bar = min(account.index[1] for account in accounts)
    timeline = timeline[timeline.searchsorted(first_bar) - 1 :]
    total = pd.DataFrame(0.0, index=timeline, columns=["equity", "exposure", *FLOWS])
    for account in accounts:
        held = account[["equity", "exposure"]].reindex(timeline, method="ffill")
        equity = held["equity"].fillna(account["equity"].iloc[0])
        total["equity"] += equity
        total["exposure"] += equity * held["exposure"].fillna(0.0)
        total[FLOWS] += account[FLOWS].reindex(timeline, fill_value=0.0)
    total["exposure"] = (total["exposure"] / total["equity"]).fillna(0.0)
    return total
