"""What every position would have earned at every bar. No order moves the price, so one history
tells them all."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fox_envs._bars import payments
from fox_envs._holding import CLOSE, CLOSING, DURATION, OPEN, RUIN_SHARE, SPACING, TRADED, VOLUME
from fox_envs._terms import BORROW_RATE, CASH_RATE, COMMISSION, COST_RATE, IMPACT, MULTIPLIER

if TYPE_CHECKING:
    from fox_envs._broker import Broker


def counterfactuals_of(broker: "Broker") -> dict[str, Any] | None:
    """None with brackets, or a shaped or custom reward, which depend on the path taken.

    Contracts and impact are valued on the opening capital. Margin and the cap are left out.
    """
    market, positions = broker.market, broker.orders[:, 0]
    if broker.reward != "log_return" or broker.observations.shape[1] > market.features.shape[1] + 1:
        return None
    rows, rewards, cost = [], [], _cost(market.bars, broker.terms, broker.capital)
    for offset, first, stop in zip(market.offsets, market.firsts, market.offsets[1:], strict=False):
        bars = market.bars[offset + first + 1 : stop]
        fills, gains = holding_gains(bars, positions, broker.terms, broker.capital)
        gains -= np.outer(_ends_flat(bars, fills), cost * np.abs(positions))
        rewards.append(np.zeros((len(bars), len(positions))))
        rewards[-1][fills] = np.log1p(gains.clip(RUIN_SHARE - 1))
        rows.append(np.arange(offset + first, stop - 1))
    decisions = np.concatenate(rows)
    # Where orders wait, a choice that costs nothing would hide that a session starts flat.
    kept = (market.bars[decisions + 1, TRADED] > 0) | (not market.bars[:, CLOSING].any())
    ends = (np.diff(decisions, append=0) != 1) | _flattens(market.bars)[decisions + 1]
    ended = np.append(0, ends.cumsum())[np.append(np.flatnonzero(kept), len(kept))]
    return {
        "observations": market.features[decisions[kept]],
        "rewards": np.concatenate(rewards)[kept],
        "levels": positions[:, None].copy(),
        "costs": np.array([cost]),
        "ends": np.diff(ended) > 0,
        "times": market.times[decisions[kept]].view(np.int64),
    }


def holding_gains(
    bars: np.ndarray, positions: np.ndarray, terms: np.ndarray, capital: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bars with a fill, and (fills, positions) gains as shares of equity, before its cost.

    A decision earns from its fill to the next one, so an overnight gap counts for the decision
    that held through it, unless its session ends flat first.
    """
    fills = np.flatnonzero(bars[:, TRADED])
    stops, is_flat = np.append(fills, len(bars))[1:], _ends_flat(bars, fills)
    closings = np.append(np.flatnonzero(_flattens(bars)), len(bars) - 1)
    last = closings[np.searchsorted(closings[:-1], fills)]
    entry = bars[fills, OPEN]
    final = np.where(is_flat, bars[last, CLOSE], np.append(bars[:, OPEN], bars[-1, CLOSE])[stops])
    starts, paid = bars[:, SPACING].cumsum(), payments(bars).cumsum()
    closes = starts + bars[:, DURATION]
    years = np.append(starts, closes[-1])[stops] - starts[fills]
    held = np.where(is_flat, closes[last] - starts[fills], years)
    funding = paid[np.where(is_flat, last, stops.clip(max=len(bars) - 1))] - paid[fills]
    # Holding earns interest at this rate less than cash does.
    if terms[MULTIPLIER]:
        moves, forgone = (final - entry - funding) * terms[MULTIPLIER] / capital, 0 * positions
    else:
        moves = final / entry - 1 - funding / entry
        forgone = (
            positions.clip(0, 1) * terms[CASH_RATE]
            + (positions - 1).clip(0) * max(terms[BORROW_RATE], terms[CASH_RATE])
            + (-positions).clip(0) * terms[BORROW_RATE]
        )
    interest = years[:, None] * terms[CASH_RATE] - np.outer(held, forgone)
    return fills, np.outer(moves, positions) + interest


def _flattens(bars: np.ndarray) -> np.ndarray:
    return (bars[:, CLOSING] > 0) & (bars[:, TRADED] > 0)


def _ends_flat(bars: np.ndarray, fills: np.ndarray) -> np.ndarray:
    closed = np.append(0, _flattens(bars).cumsum())
    return np.diff(closed[np.append(fills, len(bars))]) > 0


def _cost(bars: np.ndarray, terms: np.ndarray, capital: float) -> float:
    """Of a change of position by 1, on the average bar."""
    prices, rate = np.abs(bars[:, OPEN]), terms[COST_RATE]
    if terms[IMPACT]:
        traded = bars[:, VOLUME] > 0
        order = 1.0 if terms[MULTIPLIER] else capital / prices[traded]
        rate += terms[IMPACT] * np.sqrt(order / bars[traded, VOLUME]).mean()
    if not terms[MULTIPLIER]:
        return float(rate)
    return float(rate * prices.mean() * terms[MULTIPLIER] + terms[COMMISSION]) / capital
