"""Every position's return at every bar. One history gives them all, as orders move no price."""

import numpy as np

from fox_envs._ledger.bars import payments
from fox_envs._ledger.holding import CLOSE, DURATION, FLATTEN, OPEN, SPACING, TRADABLE, VOLUME
from fox_envs._ledger.terms import BORROW_RATE, CASH_RATE, COMMISSION, COST_RATE, IMPACT, MULTIPLIER


def holding_gains(
    bars: np.ndarray, positions: np.ndarray, terms: np.ndarray, capital: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tradable bars, the asset's return at each, and (fills, positions) returns on equity.

    All are before trading costs, and the asset's is before interest too.

    A decision earns from its fill to the next one, so an overnight gap counts for the decision
    that held through it, unless its session ends flat first.
    """
    fills = np.flatnonzero(bars[:, TRADABLE])
    stops, is_flat = np.append(fills, len(bars))[1:], ends_flat(bars, fills)
    closings = np.append(np.flatnonzero(flattens(bars)), len(bars) - 1)
    last = closings[np.searchsorted(closings[:-1], fills)]
    entry = bars[fills, OPEN]
    final = np.where(is_flat, bars[last, CLOSE], np.append(bars[:, OPEN], bars[-1, CLOSE])[stops])
    starts, paid = bars[:, SPACING].cumsum(), payments(bars).cumsum()
    closes = starts + bars[:, DURATION]
    years = np.append(starts, closes[-1])[stops] - starts[fills]
    held = np.where(is_flat, closes[last] - starts[fills], years)
    funding = paid[np.where(is_flat, last, stops.clip(max=len(bars) - 1))] - paid[fills]
    # `forgone` is the yearly interest that each position loses against all cash.
    if terms[MULTIPLIER]:
        moves, forgone = (final - entry - funding) * terms[MULTIPLIER] / capital, 0 * positions
    else:
        moves = final / entry - 1 - funding / entry
        forgone = (
            positions.clip(0, 1) * terms[CASH_RATE]
            + (positions - 1).clip(0) * max(terms[BORROW_RATE], terms[CASH_RATE])
            + (-positions).clip(0) * terms[BORROW_RATE]
        )
    rates = np.stack([positions, np.full(len(positions), terms[CASH_RATE]), -forgone])
    return fills, moves, np.column_stack([moves, years, held]) @ rates


def flattens(bars: np.ndarray) -> np.ndarray:
    """Per bar: whether the position is closed at its close, as the session ends."""
    return (bars[:, FLATTEN] > 0) & (bars[:, TRADABLE] > 0)


def ends_flat(bars: np.ndarray, fills: np.ndarray) -> np.ndarray:
    """Per fill: whether a session closes the position before the next fill."""
    closed = np.append(0, flattens(bars).cumsum())
    return np.diff(closed[np.append(fills, len(bars))]) > 0


def unit_trade_cost(bars: np.ndarray, terms: np.ndarray, capital: float) -> float:
    """The mean cost of changing the position by 1, as a fraction of equity."""
    prices, rate = np.abs(bars[:, OPEN]), terms[COST_RATE]
    if terms[IMPACT]:
        traded = bars[:, VOLUME] > 0
        order = 1.0 if terms[MULTIPLIER] else capital / prices[traded]
        rate += terms[IMPACT] * np.sqrt(order / bars[traded, VOLUME]).mean()
    if not terms[MULTIPLIER]:
        return float(rate)
    return float(rate * prices.mean() * terms[MULTIPLIER] + terms[COMMISSION]) / capital
