"""The table of every action's outcome that the single-asset envs offer to an agent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fox_envs._arguments import OBSERVATION_LIMIT
from fox_envs._errors import EnvValueError
from fox_envs._ledger import holding, single_asset
from fox_envs._ledger.counterfactuals import ends_flat, flattens, holding_gains, unit_trade_cost
from fox_envs._ledger.terms import MULTIPLIER

if TYPE_CHECKING:
    from fox_envs._envs.trading_simulation import TradingSimulation

_STATES = 4_096
_FLAT_SHARE = 0.25
_TYPICAL_MOVE = 3.0  # of an open trade, in standard deviations of one bar


def counterfactuals_of(simulation: TradingSimulation) -> dict[str, Any] | None:
    """Return every position's log return at every bar, or None under a custom reward.

    The shaped reward has the same table: it differs from the log return by a potential, which is
    the same for every action. Contracts and impact are valued on the initial capital. Margin and
    `max_leverage` are ignored. docs/counterfactuals.md describes the keys.
    """
    if callable(simulation.reward):
        return None
    market, positions = simulation.market, simulation.orders[:, 0]
    if simulation.has_brackets:
        positions, holds = np.unique(positions + 0.0, return_inverse=True)
    cost = unit_trade_cost(market.bars, simulation.terms, simulation.capital)
    rows, returns, rewards = [], [], []
    for offset, first, stop in zip(market.offsets, market.firsts, market.offsets[1:], strict=False):
        bars = market.bars[offset + first + 1 : stop]
        fills, moves, gains = holding_gains(bars, positions, simulation.terms, simulation.capital)
        gains[ends_flat(bars, fills)] -= cost * np.abs(positions)
        returns.append(np.bincount(fills, moves, len(bars)))
        rewards.append(np.zeros((len(bars), len(positions))))
        rewards[-1][fills] = np.log1p(gains.clip(holding.RUIN_SHARE - 1, out=gains), out=gains)
        rows.append(np.arange(offset + first, stop - 1))
    decisions = np.concatenate(rows)
    # With flat sessions, drop the decisions that cannot be filled: a free change of position there
    # would hide that each session starts flat.
    kept = (market.bars[decisions + 1, holding.TRADABLE] > 0) | (
        not market.bars[:, holding.FLATTEN].any()
    )
    ends = (np.diff(decisions, append=0) != 1) | flattens(market.bars)[decisions + 1]
    ended = np.append(0, ends.cumsum())[np.append(np.flatnonzero(kept), len(kept))]
    table = {
        "observations": market.features[decisions[kept]],
        "rewards": np.concatenate(rewards)[kept],
        "returns": np.concatenate(returns)[kept],
        "levels": positions[:, None].copy(),
        "costs": np.array([cost]),
        "ends": np.diff(ended) > 0,
        "times": market.times[decisions[kept]].view(np.int64),
    }
    if simulation.has_brackets or simulation.reward == "shaped":
        table["states"] = _sample_accounts(simulation, positions)
    if simulation.has_brackets:
        table |= {"holds": holds, "exits": Exits(simulation, decisions[kept], positions, holds)}
    return table


def _sample_accounts(simulation: TradingSimulation, positions: np.ndarray) -> np.ndarray:
    """Return (accounts, 2): a position and its trade's return in percent, as they are observed.

    The price's move since entry falls equally often between each two neighbouring bracket levels.
    """
    rng, orders, terms = np.random.default_rng(0), simulation.orders, simulation.terms
    closes = simulation.market.bars[:, holding.CLOSE]
    price = np.median(np.abs(closes))
    typical = _TYPICAL_MOVE * np.median(np.abs(np.diff(closes)) / np.abs(closes[1:]).clip(1e-12))
    typical /= 0.6745  # the median absolute value of a standard normal
    reach = np.where(orders[:, 1:] > 0, orders[:, 1:], 4 * typical)
    knots = np.unique(np.r_[-reach[:, 0], 0, reach[:, 1]])
    knots = np.union1d(knots, np.clip([-typical, typical], knots[0], knots[-1]))
    moves = np.interp(rng.uniform(0, len(knots) - 1, _STATES), np.arange(len(knots)), knots)
    held = rng.choice(positions, _STATES) * (rng.random(_STATES) > _FLAT_SHARE)
    exposure = np.abs(held) * (terms[MULTIPLIER] * price / simulation.capital or 1.0)
    percents = 100 * np.log1p((exposure * moves).clip(-0.5))
    return np.column_stack([held + 0.0, percents.clip(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)])


class Exits:
    """Asks the ledger what each bracket order would do to given accounts at rows of the table."""

    def __init__(
        self,
        simulation: TradingSimulation,
        decisions: np.ndarray,
        positions: np.ndarray,
        holds: np.ndarray,
    ) -> None:
        market = simulation.market
        self._decisions = decisions
        # An outcome runs to the open after next, as the table's rewards do, if the series goes on.
        is_last = np.isin(decisions + 2, market.offsets)
        self._marks = market.bars[
            decisions + 2 - is_last, np.where(is_last, holding.CLOSE, holding.OPEN)
        ]
        self._menu = simulation.orders, holds, positions
        self._ledger = market.bars, simulation.terms, simulation.capital

    def __call__(self, rows: Any, states: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the gains and the shares of the bar missed, each (rows, actions), and the next
        states without an exit, (rows, positions, 2)."""
        states, (orders, _, positions) = np.require(states, float, ["C", "W"]), self._menu
        if states.shape != (len(rows), 2):
            raise EnvValueError(f"states must have the shape ({len(rows)}, 2), got {states.shape}")
        gains, missed = np.zeros((2, len(rows), len(orders)))
        following = np.zeros((len(rows), len(positions), 2))
        where, outputs = (self._decisions[rows], self._marks[rows]), (gains, missed, following)
        arguments: Any = (states, *where, *self._menu, *self._ledger, *outputs)
        single_asset.bracket_outcomes(*arguments)
        return gains, missed, following
