"""Prices that switch between a calm and a wild regime, and the best way to size positions on them.

The regimes are hidden. Each seed draws how long they last, the signal's strength and the fee.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.shared.known_series import BP, bridge_extremes

CALM, WILD = 0.01, 0.04
POSITIONS = np.arange(-12, 13) / 4
KINDS = ("drift", "column", "reversal")
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_BINS = 21


@dataclass
class Regimes:
    """
    Attributes:
        expected: At each bar's close, the expected return of the next bar.
        is_wild: That bar's regime.
    """

    bars: pd.DataFrame
    expected: np.ndarray
    is_wild: np.ndarray
    fee: float

    def growth(self, positions: np.ndarray, first: int) -> float:
        """Expected log growth a bar, after costs, of positions decided from bar `first` on."""
        held = self._growths(positions[:, None], slice(first, first + len(positions)))[:, 0]
        return float(np.mean(held - self.fee * np.abs(np.diff(positions, prepend=0.0))))

    def best(self, first: int, menu: np.ndarray = POSITIONS) -> np.ndarray:
        """The positions of one who knows the process and the next bar's regime."""
        gains = self._growths(menu, slice(None))
        edges = np.unique(np.quantile(self.expected, np.arange(1, _BINS) / _BINS))
        keys = 2 * np.searchsorted(edges, self.expected) + self.is_wild
        states = np.unique(keys, return_inverse=True)[1]
        moves = sparse.csr_array((np.ones(len(states) - 1), (states[:-1], states[1:]))).toarray()
        moves /= moves.sum(1, keepdims=True)
        means = pd.DataFrame(gains).groupby(states).mean().to_numpy()
        costs, later = self.fee * np.abs(menu[:, None] - menu), np.zeros_like(means)
        for _ in range(1_000):
            later = moves @ ((means + later)[:, None] - costs).max(2)
            later -= later[:, :1]
        taken = [int(np.abs(menu).argmin())]
        for values in (gains + later[states])[first:]:
            taken.append(int((values - costs[taken[-1]]).argmax()))
        return menu[taken[1:]]

    def _growths(self, positions: np.ndarray, rows: slice) -> np.ndarray:
        deviations = np.where(self.is_wild[rows], WILD, CALM)[:, None]
        returns = self.expected[rows, None] + deviations * _NODES
        gains = (positions[..., None] * returns[:, None]).clip(-0.9999)
        return np.log1p(gains) @ _WEIGHTS / _WEIGHTS.sum()


def make(kind: str, seed: int, count: int = 28_000, duration: float | None = None) -> Regimes:
    """A "drift" is steady, a "column" of the user's tells a return whose size ignores the regime,
    and a "reversal" takes back a share of the last return. With "noise" nothing is expected."""
    rng = np.random.default_rng([seed, *kind.encode()])
    is_wild = np.cumsum(rng.random(count + 1) < 1 / (duration or rng.uniform(150, 500))) % 2 == 1
    deviations = np.where(is_wild[:-1], WILD, CALM)
    returns, expected, columns = deviations * rng.standard_normal(count), np.zeros(count), {}
    if kind == "drift":
        expected += rng.uniform(8, 14) * BP
    elif kind == "column":
        memory = rng.uniform(5, 30)
        draws = pd.Series(rng.standard_normal(count)).ewm(alpha=1 / memory, adjust=False).mean()
        columns["signal"] = draws.to_numpy() * np.sqrt(2 * memory - 1)
        expected += rng.uniform(12, 20) * BP * columns["signal"]
    share = rng.uniform(0.11, 0.15) * (kind == "reversal")
    for t in range(count - 1):
        expected[t] -= share * returns[t]
        returns[t + 1] += expected[t]
    bodies = np.log1p(returns)
    above, below = bridge_extremes(bodies, deviations**2, rng)
    close = 100 * np.exp(np.cumsum(bodies))
    opening = close / np.exp(bodies)
    prices = {
        "open": opening,
        "high": opening * np.exp(above),
        "low": opening * np.exp(below),
        "close": close,
        "volume": rng.lognormal(7, 0.5, count),
    }
    times = pd.date_range("2015-01-05", periods=count, freq="h", tz="UTC", name="time")
    bars = pd.DataFrame(prices | columns, times)
    return Regimes(bars, expected, is_wild[1:], rng.uniform(1, 5) * BP)
