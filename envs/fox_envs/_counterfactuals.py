"""What every position would have earned at every bar. No order moves the price, so one history
tells them all."""

from typing import Any

import numpy as np

from fox_envs._broker import Broker
from fox_envs._ledger import CLOSE, OPEN, RUIN_SHARE, TRADED, YEARS


def counterfactuals_of(broker: Broker) -> dict[str, Any] | None:
    """None with brackets, or a shaped or custom reward, which depend on the path taken.

    A decision earns from its fill to the next one, so an overnight gap counts for the decision
    that held through it. One that cannot be filled earns nothing.
    """
    market = broker.market
    if broker.reward != "log_return" or broker.observations.shape[1] > market.features.shape[1] + 1:
        return None
    positions, (cost_rate, borrow_rate) = broker.orders[:, 0], broker.terms[:2]
    borrowed = np.maximum(-positions, 0) + np.maximum(positions - 1, 0)
    rows, rewards = [], []
    for offset, first, stop in zip(market.offsets, market.firsts, market.offsets[1:], strict=False):
        bars = market.bars[offset + first + 1 : stop]
        fills = np.flatnonzero(bars[:, TRADED])
        prices = np.append(bars[fills, OPEN], bars[-1, CLOSE])
        years = np.diff(np.append(0, bars[:, YEARS].cumsum())[np.append(fills, len(bars))])
        gains = np.outer(prices[1:] / prices[:-1] - 1, positions)
        gains -= np.outer(years * borrow_rate, borrowed)
        rewards.append(np.zeros((len(bars), len(positions))))
        rewards[-1][fills] = np.log1p(gains.clip(RUIN_SHARE - 1))
        rows.append(np.arange(offset + first, stop - 1))
    decisions = np.concatenate(rows)
    return {
        "observations": market.features[decisions],
        "rewards": np.concatenate(rewards),
        "levels": positions[:, None].copy(),
        "costs": np.array([cost_rate]),
        "ends": np.diff(decisions, append=0) != 1,
        "times": market.times[decisions].view(np.int64),
    }
