"""Price series whose expected return is known at every bar, and the best way to trade them.

Volatility is about 1% a bar and clusters, and shocks have heavy tails. Each seed draws its own
fee, tails, clustering and signal parameters, within the ranges below.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

POSITIONS = np.array([-1.0, 0.0, 1.0])
BP = 1e-4


@dataclass
class Series:
    """
    Attributes:
        expected: At each bar's close, the expected return from the next open to the one after.
        context: Whole numbers which, with `expected`, tell what is expected later.
    """

    bars: pd.DataFrame
    expected: np.ndarray
    context: np.ndarray
    fee: float

    def profit(self, positions: np.ndarray, first: int) -> float:
        """Expected profit a bar, after costs, of positions decided from bar `first` on."""
        traded = np.abs(np.diff(positions, prepend=0.0))
        return float(
            np.mean(positions * self.expected[first:][: len(positions)] - self.fee * traded)
        )

    def best(self, first: int) -> np.ndarray:
        """The positions of one who knows the process."""
        return best_positions(self.expected, self.context, self.fee, first, len(self.expected))


def best_positions(
    expected: np.ndarray, context: np.ndarray, fee: float, first: int, known: int
) -> np.ndarray:
    """From row `first` on, by value iteration on how `expected` moves in the first `known` rows."""
    edges = np.unique(np.quantile(expected[:known], np.linspace(0, 1, 41)[1:-1]))
    states = np.unique(context * 41 + np.searchsorted(edges, expected), return_inverse=True)[1]
    moves = sparse.csr_array(
        (np.ones(known - 1), (states[: known - 1], states[1:known])), (states.max() + 1,) * 2
    )
    moves = sparse.diags_array(1 / moves.sum(1).clip(1)) @ moves
    totals, counts = (
        np.bincount(states[:known], each, states.max() + 1) for each in (expected[:known], None)
    )
    gains = np.outer(totals / counts.clip(1), POSITIONS)
    costs = fee * np.abs(POSITIONS[:, None] - POSITIONS)
    later = np.zeros_like(gains)
    for _ in range(500):
        later = moves @ ((gains + later)[:, None] - costs).max(2)
        later -= later[:, 1:2]
    return follow((np.outer(expected, POSITIONS) + later[states])[first:], fee)


def follow(worth: np.ndarray, fee: float) -> np.ndarray:
    """From flat, take at each bar the position whose `worth` less the fee to reach it is most."""
    costs = fee * np.abs(POSITIONS[:, None] - POSITIONS)
    table, held, taken = (worth[:, None] - costs).argmax(2).tolist(), 1, []
    for row in table:
        taken.append(held := row[held])
    return POSITIONS[taken]


class _World:
    """What every kind starts from. `shocks[t]` is the surprise in bar t's return."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self.count, self.rng, self.fee = count, rng, rng.uniform(2, 5) * BP
        freedom, answer = rng.uniform(4, 7), rng.uniform(0.04, 0.09)
        lasting, self.freedom = rng.uniform(0.96, 0.99), freedom
        draws = rng.standard_t(freedom, count) * np.sqrt(1 - 2 / freedom)
        variance = np.ones(count + 1)
        for t, draw in enumerate(draws):
            variance[t + 1] = (
                1 - lasting + variance[t] * (lasting + answer * (min(draw**2, 25) - 1))
            )
        self.shocks = 0.01 * np.sqrt(variance[:-1]) * draws
        self.next_volatility = 0.01 * np.sqrt(variance[1:])
        self.index = pd.date_range("2015-01-05", periods=count, freq="h", tz="UTC")
        self.volume = np.exp(0.5 * rng.standard_normal(count)) * 1_000
        self.gaps = np.zeros(count)
        self.context = np.zeros(count, int)
        self.columns: dict[str, np.ndarray] = {}

    def variances(self) -> np.ndarray:
        """Each bar's own variance, given its shock: Student's t is a scale mixture of normals."""
        usual = np.roll(self.next_volatility, 1) ** 2
        scale = (self.freedom - 2) * usual + self.shocks**2
        return scale / self.rng.chisquare(self.freedom + 1, self.count)

    def strength(self, low: float, high: float) -> float:
        return self.rng.uniform(low, high)

    def slow(self, memory: float) -> np.ndarray:
        """A standard normal process that forgets over `memory` bars."""
        draws = pd.Series(self.rng.standard_normal(self.count))
        return draws.ewm(alpha=1 / memory, adjust=False).mean().to_numpy() * np.sqrt(2 * memory - 1)

    def react(self, rule: Callable[[np.ndarray, int], float]) -> np.ndarray:
        """Expected returns that `rule(returns, t)` takes from the returns up to bar t."""
        returns, expected = self.shocks.copy(), np.zeros(self.count)
        for t in range(self.count - 1):
            expected[t] = rule(returns, t)
            returns[t + 1] += expected[t]
        return expected


def bridge_extremes(
    ends: np.ndarray, variances: np.ndarray, rng: np.random.Generator, pieces: int = 16
) -> tuple[np.ndarray, np.ndarray]:
    """The maximum and minimum of Brownian bridges from 0 to `ends`."""
    each = variances[:, None] / pieces
    steps = np.sqrt(each) * rng.standard_normal((len(ends), pieces))
    steps += (ends - steps.sum(1))[:, None] / pieces
    middles = steps.cumsum(1) - steps / 2
    up, down = np.sqrt(steps**2 + 2 * each * rng.exponential(size=(2, *steps.shape))) / 2
    return (middles + up).max(1), (middles - down).min(1)


def reversal(world: _World) -> np.ndarray:
    share = world.strength(0.11, 0.15)
    return world.react(lambda returns, t: -share * returns[t])


def trend(world: _World) -> np.ndarray:
    """A hidden drift that wanders, as a Kalman filter sees it. The fee is high."""
    world.fee, memory, size = 10 * BP, world.strength(40, 150), world.strength(12, 15) * BP
    kept, doubt, belief = 1 - 1 / memory, size**2, np.zeros(world.count)
    for t in range(1, world.count):
        gain = doubt / (doubt + world.next_volatility[t - 1] ** 2)
        belief[t] = kept * (belief[t - 1] + gain * world.shocks[t])
        doubt = kept**2 * (1 - gain) * doubt + (1 - kept**2) * size**2
    return belief


def switching(world: _World) -> np.ndarray:
    """Momentum when volatility is low, and reversal when it is high."""
    share, level = world.strength(0.11, 0.15), world.strength(0.4, 0.6)
    world.context = (world.next_volatility > np.quantile(world.next_volatility, level)).astype(int)
    return world.react(lambda returns, t: share * (1 - 2 * world.context[t]) * returns[t])


def hour(world: _World) -> np.ndarray:
    """Some hours of the day rise and others fall, in runs of one to four."""
    world.context = world.index.hour.to_numpy()
    sides = world.rng.permutation(np.resize([1, -1, 0], 24 // (run := world.rng.integers(1, 5))))
    return world.strength(13, 17) * BP * np.repeat(sides, run)[world.context]


def drift(world: _World) -> np.ndarray:
    return np.full(world.count, world.rng.choice([-1, 1]) * world.strength(4, 6) * BP)


def noise(world: _World) -> np.ndarray:
    world.fee = 5 * BP
    return np.zeros(world.count)


def weekday(world: _World) -> np.ndarray:
    world.context = world.index.day_of_week.to_numpy() * 24 + world.index.hour.to_numpy()
    sides = world.rng.permutation([1, 1, -1, -1, 0, 0, 0])
    return world.strength(8, 11) * BP * sides[world.context // 24]


def big_moves(world: _World) -> np.ndarray:
    """Only moves of more than 1.5 deviations are partly taken back."""
    share, limits = world.strength(0.2, 0.3), 1.5 * np.roll(world.next_volatility, 1)
    return world.react(lambda returns, t: -share * returns[t] * (abs(returns[t]) > limits[t]))


def volume(world: _World) -> np.ndarray:
    """Moves on heavy volume go on, and those on light volume come back."""
    share, heavy = world.strength(0.11, 0.15), np.log(world.volume / 1_000) / 0.5
    return world.react(lambda returns, t: share * np.tanh(2 * heavy[t]) * returns[t])


def overnight(world: _World) -> np.ndarray:
    """Each day's opening gap closes over the rest of that day."""
    world.context = world.index.hour.to_numpy()
    opening = 0.01 * world.rng.standard_normal(world.count // 24 + 1)
    world.gaps[::24] = opening[: len(world.gaps[::24])]
    fading = -world.strength(0.07, 0.09) * np.repeat(opening, 24)[: world.count]
    return fading * (world.context < 23)


def one_column(world: _World) -> np.ndarray:
    """One of twenty columns of the user's own is a signal."""
    world.columns = {f"x{n}": world.slow(world.strength(2, 30)) for n in range(20)}
    return world.strength(7, 10) * BP * world.columns["x7"]


def many_columns(world: _World) -> np.ndarray:
    """Each of twenty columns is a faint signal, which suits ridge regression best."""
    world.columns = {f"x{n}": world.slow(world.strength(2, 30)) for n in range(20)}
    total = np.column_stack(list(world.columns.values())) @ world.rng.standard_normal(20)
    return world.strength(8, 11) * BP * total / total.std()


def two_columns(world: _World) -> np.ndarray:
    """Prices rise when two of five columns agree in sign, and fall when they differ."""
    world.columns = {f"x{n}": world.slow(world.strength(10, 40)) for n in range(5)}
    return world.strength(7, 9) * BP * np.sign(world.columns["x1"] * world.columns["x3"])


def pull_back(world: _World) -> np.ndarray:
    """The price is drawn back to its exponential average."""
    memory, size, away = world.strength(10, 40), world.strength(8, 11) * BP, [0.0]

    def rule(returns: np.ndarray, t: int) -> float:
        away[0] = (away[0] + returns[t]) * (1 - 1 / memory)
        return -size * away[0] / (0.01 * np.sqrt(memory / 2))

    return world.react(rule)


def crashes(world: _World) -> np.ndarray:
    """A steady drift. While the column `stress` is high, 3% of bars crash by 8%, and the rest
    gain enough to leave the mean as it was."""
    world.shocks *= 0.5
    world.columns = {"stress": world.slow(30)}
    stressed = np.roll(world.columns["stress"] > 0.84, 1)
    world.shocks -= 0.08 * stressed * ((world.rng.random(world.count) < 0.03) - 0.03)
    return np.full(world.count, 10 * BP)


MAIN = {kind.__name__: kind for kind in (reversal, trend, switching, hour, drift)}
_MORE = (weekday, big_moves, volume, overnight, one_column, many_columns, two_columns, pull_back)
MORE = {kind.__name__: kind for kind in _MORE}
KINDS = MAIN | MORE | {"noise": noise, "crashes": crashes}


def make(
    kind: str, seed: int, count: int = 48_000, gap_at: int | None = None, fair: bool = False
) -> Series:
    """With `gap_at`, that bar opens 25% lower. With `fair`, highs and lows are those of a
    martingale, so that a stop neither gains nor loses by itself. Otherwise wicks revert."""
    world = _World(count, np.random.default_rng([seed, list(KINDS).index(kind)]))
    expected = KINDS[kind](world)
    bodies = np.log1p((world.shocks + np.append(0.0, expected[:-1])).clip(-0.5, 0.5))
    gaps = np.log1p(world.gaps)
    if gap_at is not None:
        gaps[gap_at] = np.log(0.75)
    close = 100 * np.exp(np.cumsum(gaps + bodies))
    opening = close / np.exp(bodies)
    wicks = 0.3 * np.roll(world.next_volatility, 1) * world.rng.exponential(size=(2, count))
    if fair:
        above, below = bridge_extremes(bodies, world.variances(), world.rng)
        wicks = np.stack([above - bodies.clip(0), bodies.clip(max=0) - below])
    opening *= np.exp(5 * BP * world.rng.standard_normal(count))  # a trade of its own
    prices = {
        "open": opening,
        "high": np.maximum(opening, close) * np.exp(wicks[0]),
        "low": np.minimum(opening, close) * np.exp(-wicks[1]),
        "close": close,
        "volume": world.volume,
    }
    bars = pd.DataFrame(prices | world.columns, world.index.rename("time"))
    return Series(bars, expected, world.context, world.fee)


PATHS = ("cascades", "spikes", "cascades under stress")


def with_paths(kind: str, seed: int, count: int = 48_000) -> Series:
    """A drift, and something within bars that only a stop or a take-profit can use.

    In a cascade, a fall of 1.2% from the open goes on by 1.5% more. A spike of 3% up is over by
    the close. Neither changes the bar's expected return.
    """
    rng = np.random.default_rng([seed, PATHS.index(kind), 1])
    world = _World(count, rng)
    bodies = 0.007 * rng.standard_normal(count)
    above, below = bridge_extremes(bodies, np.full(count, 0.007**2), rng)
    columns = {"stress": world.slow(30)} if kind.endswith("stress") else {}
    if kind == "spikes":
        above = above + 0.03 * (rng.random(count) < 0.08)
    else:
        prone = np.roll(columns["stress"] > 0, 1) if columns else np.ones(count, bool)
        falls = 0.015 * (prone & (below < -0.012))
        bodies, below = bodies - falls + prone * falls[prone].mean(), below - falls
    expected = np.full(count, world.strength(6, 9) * BP)
    bodies = np.log1p(bodies + expected)
    close = 100 * np.exp(np.cumsum(bodies))
    opening = close / np.exp(bodies)
    prices = {
        "open": opening,
        "high": opening * np.exp(np.maximum(above, bodies)),
        "low": opening * np.exp(np.minimum(below, bodies)),
        "close": close,
        "volume": world.volume,
    }
    bars = pd.DataFrame(prices | columns, world.index.rename("time"))
    return Series(bars, expected, world.context, world.fee)
