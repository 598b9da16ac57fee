"""Volatility targeting: scale an account's positions so that their forecast risk is constant."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from fox_agent.evaluation.market import Market
from fox_envs import PortfolioLedger

WINDOW, MIN_RETURNS = 256, 20
# Of past squared returns. A share is uniform, since volatility reverts and a lull should not count
# for all. Chosen on synthetic series.
_HALF_LIFE, _UNIFORM_SHARE = 16, 0.2
_DECAY = 0.5 ** (np.arange(WINDOW)[::-1] / _HALF_LIFE)
_WEIGHTS = (1 - _UNIFORM_SHARE) * _DECAY / _DECAY.sum() + _UNIFORM_SHARE / WINDOW
# The no-trade band: a share of the target, and for contracts also a share of one.
_BAND, _CONTRACT_BAND = 0.1, 0.75
DEFAULT_MAX_LEVERAGE = 10.0
_LIMIT_ITERATIONS = 3


class VolatilityTarget:
    """Sizes the one account of ``market``, which is a single series or a portfolio.

    Args:
        market: Its `target_volatility` is set.
        history: Has the earlier bars that give the bars in a year, if ``market`` is too short to.
    """

    def __init__(self, market: Market, history: Market | None = None) -> None:
        timeline, self._market = market.timeline(), market
        self._times, self._rows = timeline.times, timeline.valuation_rows()[0]
        self._closes = np.column_stack(
            [
                np.r_[np.nan, bars["close"]][rows.searchsorted(self._rows, side="right")]
                for bars, rows in zip(market.series.values(), timeline.closes, strict=True)
            ]
        )
        changes = np.diff(self._closes, axis=0)
        units = market.account_capital / market.multiplier if market.contract else self._closes[:-1]
        self._returns = changes / units
        self._years = _years(self._times[self._rows])
        self._history = None
        if history is not None:
            known = history.timeline()
            times = known.times[known.valuation_rows()[0]]
            self._history = _years(times[times <= self._times[-1]])

    def weights(
        self, levels: np.ndarray, held: np.ndarray, time: pd.Timestamp | None = None
    ) -> np.ndarray:
        """The targets for the bar that opens at ``time``, or after the last, from earlier bars.

        They are the agent's ``levels`` times one factor. While the risk stays within a band of the
        target, an asset that keeps its side keeps what is ``held``.
        """
        row = len(self._times) if time is None else self._times.searchsorted(time)
        count = max(int(self._rows.searchsorted(row)) - 1, 0)  # of the returns so far
        risk, is_known = _risk_model(self._returns[max(count - WINDOW, 0) : count])
        ideal, years = levels * is_known, self._years[: count + 1]
        if not ideal.any():
            return np.zeros(len(levels))
        if self._history is not None and len(self._history) > len(years):
            years = self._history
        target = (self._market.target_volatility or 0.0) * (years[-1] / (len(years) - 1)) ** 0.5
        # A net limit changes the mix, and with it the risk.
        for _ in range(_LIMIT_ITERATIONS if "max_net" in self._market.terms else 1):
            ideal = self._limited(ideal * target / max(risk(ideal), 1e-12), count)
        kept = self._limited(np.where(held * ideal > 0, held, ideal), count)
        is_near = abs(risk(kept) - risk(ideal)) <= _BAND * risk(ideal)
        if self._market.contract:
            return np.rint(kept if is_near or abs(kept - ideal) < _CONTRACT_BAND else ideal) + 0.0
        return (kept if is_near else ideal) + 0.0

    def _limited(self, weights: np.ndarray, row: int) -> np.ndarray:
        market, terms = self._market, self._market.terms
        gross = terms.get("max_gross") or terms.get("max_leverage") or DEFAULT_MAX_LEVERAGE
        if market.portfolio:
            limits = {"max_gross": gross, "max_net": terms.get("max_net")}
            return PortfolioLedger.apply_limits(weights, **limits)
        if market.contract:
            value = abs(self._closes[row, 0]) * market.multiplier
            gross = max(gross * market.account_capital // max(value, 1e-12), 1)
        return weights.clip(-gross, gross)


def side_levels(market: Market, held: np.ndarray) -> np.ndarray:
    """What the agent observes of scaled positions: the largest entry of its list on each's side."""
    positions = market.positions
    return np.select([held > 0, held < 0], [positions.max(initial=0), positions.min(initial=0)])


def _years(times: pd.DatetimeIndex) -> np.ndarray:
    return ((times - times.min()) / pd.Timedelta(days=365.25)).to_numpy()


def _risk_model(returns: np.ndarray) -> tuple[Callable[[np.ndarray], float], np.ndarray]:
    """A function from weights to the deviation of their return, and the assets that it covers.

    ``returns`` is (bars, assets), with NaN before an asset lists. The covariance is one factor,
    the mean of the standardised returns, plus the Ledoit-Wolf estimate for the residuals. Shrinking
    the factor too would count many like assets as more than the one bet that they are.
    """
    is_listed = np.isfinite(returns)
    weights = _WEIGHTS[WINDOW - len(returns) :, None] * is_listed
    scaled = np.where(is_listed, returns, 0.0) * np.sqrt(weights / weights.sum(0).clip(1e-300))
    deviations = np.linalg.norm(scaled, axis=0)
    is_known = (is_listed.sum(0) >= MIN_RETURNS) & (deviations > 0)
    if is_known.sum() < 2:
        return lambda held: float(np.abs(held) @ deviations), is_known
    from sklearn.covariance import ledoit_wolf_shrinkage  # slow to import

    mimicking = is_known / deviations.clip(1e-300)  # the portfolio whose return is the factor
    mimicking /= max(np.linalg.norm(scaled @ mimicking), 1e-12)
    factor = scaled @ mimicking
    residuals = scaled - np.outer(factor, betas := factor @ scaled)
    own = np.linalg.norm(residuals, axis=0)
    standardised = residuals[:, is_known] / own[is_known].clip(1e-300)
    shrinkage = ledoit_wolf_shrinkage(standardised, assume_centered=True)

    def risk(held: np.ndarray) -> float:
        hedged = held - (exposure := betas @ held) * mimicking
        sample, diagonal = np.square(residuals @ held).sum(), np.square(own * hedged).sum()
        return float(exposure**2 + sample + shrinkage * (diagonal - sample)) ** 0.5

    return risk, is_known
