"""Roll a policy out over a period, with batched inference.

Each action depends on the position that the previous one left, so a plain loop would call the
policy once per bar. Three methods give exactly that loop's actions from a few large calls:

    _ActionTable          the account's state is just the last action
    _by_speculation       the state depends on the whole path
    _bar_by_bar           limits or a volatility target stand between the action and the position
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_agent.evaluation.volatility import VolatilityTarget, side_levels
from fox_envs import Features, Ledger

Policy = Callable[[np.ndarray], Any]

BATCH = 4_096
# Shorter chunks start from a wrong guess so often that evaluating every state is as fast.
_SHORTEST_CHUNK, _GUESSES = 8, 3
_FEW_STATES = 8  # With more, evaluating the policy in every state costs too much.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 32, 16_384
_ACCOUNT_STATE = ("position", "trade_return")


@dataclass(frozen=True)
class Segment:
    """A period and the policy that trades it, which maps a batch of observations to actions."""

    period: Period
    features: Features
    policy: Policy


def span(segments: Sequence[Segment]) -> Period:
    """The period that consecutive segments cover."""
    return Period(segments[0].period.first, segments[-1].period.last)


class Decisions(NamedTuple):
    """The policy's actions, and the orders that they lead to, each by the name of the series."""

    actions: dict[str, np.ndarray]
    orders: dict[str, np.ndarray]


def decide_all(market: Market, segments: Sequence[Segment]) -> Decisions:
    if market.portfolio and (market.has_exposure_limits or market.target_volatility):
        return _bar_by_bar(market, segments)
    if market.target_volatility:
        alone = {name: _bar_by_bar(market.only(name), segments) for name in market.series}
        return Decisions(*({name: alone[name][field][name] for name in alone} for field in (0, 1)))
    actions = {name: decide(market, name, segments) for name in market.series}
    return Decisions(actions, {name: market.orders(each) for name, each in actions.items()})


def decide(market: Market, name: str, segments: Sequence[Segment]) -> np.ndarray:
    """The action on each bar of consecutive segments. Each inherits the previous one's position."""
    ledger, account = market.ledger(name, span(segments)), Ledger.account(market.account_capital)
    first, held, parts = 1, 0.0, []
    for segment in segments:
        rows = market.feature_rows(name, segment.period, segment.features)
        if not len(rows):
            continue
        if market.observes_trade or not market.follows_orders:
            parts.append(_by_speculation(market, ledger, account, first, rows, segment.policy))
        else:
            traded = ledger.traded[first : first + len(rows)]
            table = _ActionTable(rows, traded, market.choices["positions"], segment.policy)
            actions, held = table.roll_out(held)
            parts.append(actions)
        first += len(rows)
    return np.concatenate(parts)


def _predict(policy: Policy, observations: np.ndarray) -> np.ndarray:
    batches = np.split(observations, range(BATCH, len(observations), BATCH))
    return np.concatenate([policy(batch) for batch in batches])


def _bar_by_bar(market: Market, segments: Sequence[Segment]) -> Decisions:
    """Step one account's ledger. Each asset observes its actual position as `predict` shows it."""
    period, choices = span(segments), np.array(market.choices["positions"], float)
    timeline = market.timeline(period)
    times = timeline.times[timeline.first :]
    rows = [opens[1:] - timeline.first for opens in timeline.opens]
    has_bar = np.zeros((len(times), len(rows)), bool)
    for asset, own in enumerate(rows):
        has_bar[own, asset] = True
    target = VolatilityTarget(market) if market.target_volatility else None
    states = np.union1d(side_levels(market, choices) if target else choices, 0.0)
    choose = _chooser(market, segments, times, has_bar, states)
    actions = np.full(has_bar.shape, np.abs(choices).argmin())
    orders = choices[actions] / market.position_scale

    def targets(row: int, held: np.ndarray) -> np.ndarray:
        if target is None:
            actions[row] = choose(row, market.nearest_positions(held * market.position_scale))
            orders[row] = choices[actions[row]] / market.position_scale
        else:
            actions[row] = choose(row, observed := side_levels(market, held))
            levels = np.where(has_bar[row], choices[actions[row]], observed)
            orders[row] = target.weights(levels, held, times[row])
        return orders[row]

    market.run_policy(period, targets)
    return Decisions(
        *(
            {name: each[rows[asset], asset] for asset, name in enumerate(market.series)}
            for each in (actions, orders)
        )
    )


def _chooser(
    market: Market,
    segments: Sequence[Segment],
    times: pd.DatetimeIndex,
    has_bar: np.ndarray,
    states: np.ndarray,
) -> Callable[[int, np.ndarray], np.ndarray]:
    """A function from a row of ``times`` and the observed positions to each asset's action.

    If the ``states`` are few, the policy is evaluated in all of them beforehand, in large batches.
    """
    numbers = pd.DatetimeIndex([each.period.first for each in segments[1:]], dtype=times.dtype)
    segment_of, assets = numbers.searchsorted(times, side="right"), np.arange(has_bar.shape[1])
    features = np.zeros((*has_bar.shape, len(segments[0].features.names)), np.float32)
    for asset, name in enumerate(market.series):
        parts = [market.feature_rows(name, each.period, each.features) for each in segments]
        features[has_bar[:, asset], asset] = np.concatenate(parts)

    def actions_of(number: int, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        # A shared account has no trades of its own, so any trade return is shown as 0.
        account = market.account_columns(positions, np.zeros(len(rows)))
        return _predict(segments[number].policy, np.hstack([rows, account]))

    if len(states) > _FEW_STATES:
        return lambda row, observed: actions_of(segment_of[row], features[row], observed)
    outputs = np.zeros((*has_bar.shape, len(states)), np.int16)
    for number in range(len(segments)):
        rows = features[wanted := has_bar & (segment_of == number)[:, None]]
        for column, state in enumerate(states if len(rows) else ()):
            outputs[wanted, column] = actions_of(number, rows, np.full(len(rows), state))
    return lambda row, observed: outputs[row, assets, states.searchsorted(observed)]


class _ActionTable:
    """A lazily filled table of the policy's action by bar and current position.

    The bars are split into chunks that are rolled out in parallel, each from a guess of its
    starting position. A chunk whose guess was wrong is rolled out again. That soon rejoins its
    first path, whose actions are already in the table.
    """

    def __init__(
        self, rows: np.ndarray, traded: np.ndarray, positions: Sequence[float], policy: Policy
    ) -> None:
        self._rows, self._traded, self._policy = rows, traded, policy
        # Action i leads to state i. An account opens flat, even if no action is flat.
        self._states = [*positions] if 0 in positions else [*positions, 0.0]
        self._length = max(-(-len(rows) // BATCH), _SHORTEST_CHUNK)
        self._firsts = np.arange(0, len(rows), self._length)
        self._outputs = np.full((len(rows), len(self._states)), -1, np.int16)
        self._actions = np.zeros(len(rows), np.int64)

    def roll_out(self, held: float) -> tuple[np.ndarray, float]:
        """The actions when starting from the position ``held``, and the final position."""
        chunks, opening = np.arange(len(self._firsts)), self._states.index(held)
        ends = np.full((len(chunks), len(self._states)), -1)
        starts, tried = np.full(len(chunks), opening), np.full(len(chunks), -1)
        guesses = _GUESSES if len(self._rows) > BATCH else 0
        if len(self._states) > _FEW_STATES:
            guesses = -1
            for extreme in (np.argmin(self._states), np.argmax(self._states)):
                ends[:, extreme] = self._roll_out_chunks(chunks, np.full(len(chunks), extreme))
            starts = self._starting_states(ends, opening)
        while (wrong := chunks[starts != tried]).size:
            if guesses == 0:  # Try every starting state, then roll out the right ones.
                unknown = np.nonzero(ends < 0)
                ends[unknown] = self._roll_out_chunks(*unknown)
                starts, wrong = self._starting_states(ends, opening), chunks
            ends[wrong, starts[wrong]] = self._roll_out_chunks(wrong, starts[wrong])
            tried, starts, guesses = starts, self._starting_states(ends, opening), guesses - 1
        return self._actions, self._states[ends[-1, starts[-1]]]

    def _roll_out_chunks(self, chunks: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Roll out ``chunks``, which are sorted, recording the actions. Returns the end states."""
        states, held = starts.copy(), np.array(self._states, np.float32)
        for step in range(self._length):
            bars = self._firsts[chunks] + step
            bars = bars[bars < len(self._rows)]
            now = states[: len(bars)]
            actions = self._outputs[bars, now]
            if (new := np.flatnonzero(actions < 0)).size:
                observed = np.column_stack([self._rows[bars[new]], held[now[new]]])
                actions[new] = self._outputs[bars[new], now[new]] = _predict(self._policy, observed)
            self._actions[bars] = actions
            now[:] = np.where(self._traded[bars], actions, now)
        return states

    def _starting_states(self, ends: np.ndarray, state: int) -> np.ndarray:
        """Each chunk's starting state, given ``ends`` (chunks, starting states), -1 if unknown.

        An unknown end is guessed as a no-trade band would give it: the position is kept, within the
        ends of any known starts below and above it. If the only one has moved, it joins that.
        """
        levels, is_known = np.array(self._states), ends >= 0
        lowest, highest = (
            np.where(is_known, side * levels, np.inf).argmin(axis=1).tolist() for side in (1, -1)
        )
        starts = []
        for chunk, (low, high) in enumerate(zip(lowest, highest, strict=True)):
            starts.append(state)
            if is_known[chunk, state]:
                state = ends.item(chunk, state)
            elif low != high or ends[chunk, low] != low:
                bounds = ends.item(chunk, low), state, ends.item(chunk, high)
                state = sorted(bounds, key=self._states.__getitem__)[1]
        return np.array(starts)


def _by_speculation(
    market: Market,
    ledger: Ledger,
    account: np.ndarray,
    first: int,
    rows: np.ndarray,
    policy: Policy,
) -> np.ndarray:
    """The actions when the account state is path-dependent, by speculative execution.

    Guess a window of actions, backtest them, and evaluate the policy on each state that changed.
    Its outputs are final for as long as they lead to those same states, and its later ones are
    the next guess. ``account`` is advanced in place.
    """
    actions = np.zeros((len(rows), *market.action_shape), np.int64)
    outputs = actions.copy()
    evaluated_at = np.full((len(rows), 1 + market.observes_trade), np.nan, np.float32)

    def states_after(scratch: np.ndarray, start: int, stop: int) -> np.ndarray:
        orders = market.single_asset_orders(actions[start:stop])
        record = ledger.settle(
            scratch, orders, first=first + start, keys=_ACCOUNT_STATE, **market.ledger_keywords
        )
        return market.account_columns(*record.values())

    done = reached = 0
    window, opening = _SHORTEST_WINDOW, Ledger.read(account)
    state = market.account_columns(*(np.array([opening[key]]) for key in _ACCOUNT_STATE))
    while done < len(rows):
        stop = min(done + window, len(rows))
        actions[reached:stop] = actions[reached - 1]
        reached = max(reached, stop)
        observed = np.concatenate([state, states_after(account.copy(), done, stop - 1)])
        if (new := np.flatnonzero((observed != evaluated_at[done:stop]).any(axis=1))).size:
            evaluated_at[done + new] = observed[new]
            outputs[done + new] = _predict(policy, np.hstack([rows[done + new], observed[new]]))
        guess, output = actions[done:stop], outputs[done:stop]
        targets = _targets(market, output)
        repeats = np.r_[False, targets[1:] == _targets(market, guess[:-1])]
        guess[:] = output
        # An output is final while the outputs before it lead to the state that it was given.
        differs = (states_after(account.copy(), done, stop - 1) != observed[1:]).any(axis=1)
        final = int(differs.argmax()) + 1 if differs.any() else len(guess)
        repeats[:final] = False
        # Where the policy only keeps the previous position, guess that it keeps the revised one.
        leaders = np.maximum.accumulate(np.arange(len(output)) * ~repeats)
        is_revised = targets[leaders] != targets
        guess[is_revised] = output[leaders[is_revised]]
        state = states_after(account, done, done + final)[-1:]
        done += final
        # A long window pays only while most of its actions turn out to be final.
        wasteful = len(new) > 8 * final + BATCH // 32
        window = (
            max(window // 2, _SHORTEST_WINDOW) if wasteful else min(2 * window, _LONGEST_WINDOW)
        )
    return actions


def _targets(market: Market, actions: np.ndarray) -> np.ndarray:
    orders = market.single_asset_orders(actions)
    return orders[:, 0] if market.bracket else orders
