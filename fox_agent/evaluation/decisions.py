"""A policy's action on every bar of a period, asked for in batches.

An action depends on the position that the last one left, so a plain loop would ask about one bar
at a time. Each method here gives exactly that loop's actions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Features, Ledger

Policy = Callable[[np.ndarray], Any]

BATCH = 4_096
# Shorter lanes would start from a wrong guess so often that asking about everything is as quick.
_SHORTEST_LANE, _GUESSES = 8, 3
_SHORTEST_WINDOW, _LONGEST_WINDOW = 32, 16_384
_SEEN = ("position", "trade_return")


@dataclass(frozen=True)
class Segment:
    """A period, and the one policy that trades it. ``policy`` maps observations to actions."""

    period: Period
    features: Features
    policy: Policy


def span(segments: Sequence[Segment]) -> Period:
    return Period(segments[0].period.first, segments[-1].period.last)


def decide_all(market: Market, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    """`decide` for each series."""
    if market.shares_limits:
        return _within_limits(market, segments)
    return {name: decide(market, name, segments) for name in market.series}


def decide(market: Market, name: str, segments: Sequence[Segment]) -> np.ndarray:
    """The action for each bar of consecutive segments, each inheriting the last one's position."""
    ledger, account = market.ledger(name, span(segments)), Ledger.account(market.share)
    first, held, parts = 1, 0.0, []
    for segment in segments:
        rows = market.feature_rows(name, segment.period, segment.features)
        if not len(rows):
            continue
        if market.observes_trade or not market.follows_orders:
            parts.append(_by_revising(market, ledger, account, first, rows, segment.policy))
        else:
            traded = ledger.traded[first : first + len(rows)]
            table = _Table(rows, traded, market.menu["positions"], segment.policy)
            actions, held = table.chained(held)
            parts.append(actions)
        first += len(rows)
    return np.concatenate(parts)


def _ask(policy: Policy, observations: np.ndarray) -> np.ndarray:
    batches = np.split(observations, range(BATCH, len(observations), BATCH))
    return np.concatenate([policy(batch) for batch in batches])


def _within_limits(market: Market, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    """Actions where a limit cuts a portfolio's orders, so that no asset can be decided alone.

    Each sees the position nearest to what the account holds, which is all that `predict` is told.
    """
    period, menu = span(segments), np.array(market.menu["positions"], float)
    ledger, timeline = market.shared_ledger(period), market.timeline(period)
    states, assets = np.union1d(menu, 0.0), np.arange(len(market.series))
    rows = [opens[1:] - timeline.first for opens in timeline.opens]

    def answers_of(name: str, state: float) -> np.ndarray:
        parts = [(each, market.feature_rows(name, each.period, each.features)) for each in segments]
        column = [(0, 0), (0, 1)]
        return np.concatenate(
            [_ask(s.policy, np.pad(x, column, constant_values=state)) for s, x in parts if len(x)]
        )

    answers = np.zeros((len(ledger.timeline), len(assets), len(states)), np.int16)
    for place, name in enumerate(market.series):
        answers[rows[place], place] = np.column_stack([answers_of(name, each) for each in states])
    actions = answers[:, :, states.searchsorted(0.0)].astype(np.int64)

    def targets(row: int, weights: np.ndarray) -> np.ndarray:
        seen = states.searchsorted(market.nearest_positions(weights * market.portfolio))
        actions[row] = answers[row, assets, seen]
        return menu[actions[row]] / market.portfolio

    ledger.follow(market.capital, targets, **market.shared_rates)
    return {name: actions[rows[place], place] for place, name in enumerate(market.series)}


class _Table:
    """A policy's answers by bar and position held, each asked for only when it is needed.

    The bars are cut into lanes that are walked side by side, each from a guess of the position
    that it inherits. A lane whose guess was wrong is walked again, and soon meets its first path.
    """

    def __init__(
        self, rows: np.ndarray, traded: np.ndarray, positions: Sequence[float], policy: Policy
    ) -> None:
        self._rows, self._traded, self._policy = rows, traded, policy
        # Numbered so that action i leads to state i. An account opens flat, whatever the menu.
        self._states = [*positions] if 0 in positions else [*positions, 0.0]
        self._length = max(-(-len(rows) // BATCH), _SHORTEST_LANE)
        self._firsts = np.arange(0, len(rows), self._length)
        self._answers = np.full((len(rows), len(self._states)), -1, np.int32)
        self._actions = np.zeros(len(rows), np.int64)

    def chained(self, held: float) -> tuple[np.ndarray, float]:
        """The actions that follow from holding ``held``, and the position that they leave."""
        lanes, opening = np.arange(len(self._firsts)), self._states.index(held)
        ends = np.full((len(lanes), len(self._states)), -1)
        starts, walked = np.full(len(lanes), opening), np.full(len(lanes), -1)
        guesses = _GUESSES if len(self._rows) > BATCH else 0
        while (wrong := lanes[starts != walked]).size:
            if guesses == 0:  # Every start is tried, and then the right ones are walked.
                unknown = np.nonzero(ends < 0)
                ends[unknown] = self._walk(*unknown)
                starts, wrong = _inherited(ends, opening), lanes
            ends[wrong, starts[wrong]] = self._walk(wrong, starts[wrong])
            walked, starts, guesses = starts, _inherited(ends, opening), guesses - 1
        return self._actions, self._states[ends[-1, starts[-1]]]

    def _walk(self, lanes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The state in which each lane, of a rising list, ends. Notes the actions on the way."""
        states, held = starts.copy(), np.array(self._states, np.float32)
        for step in range(self._length):
            bars = self._firsts[lanes] + step
            bars = bars[bars < len(self._rows)]
            now = states[: len(bars)]
            actions = self._answers[bars, now]
            if (new := np.flatnonzero(actions < 0)).size:
                seen = np.column_stack([self._rows[bars[new]], held[now[new]]])
                actions[new] = self._answers[bars[new], now[new]] = _ask(self._policy, seen)
            self._actions[bars] = actions
            now[:] = np.where(self._traded[bars], actions, now)
        return states


def _inherited(ends: np.ndarray, state: int) -> np.ndarray:
    """The state in which each lane starts, given where lanes end by their starts (-1: unknown).

    A lane not yet walked from its start is taken to end as it did from another, or to keep its
    position if it kept that one.
    """
    other = ends.argmax(axis=1)
    known = ends.max(axis=1)
    guessed = np.where((known == other)[:, None], np.arange(ends.shape[1]), known[:, None])
    starts = []
    for row in np.where(ends < 0, guessed, ends).tolist():
        starts.append(state)
        state = row[state]
    return np.array(starts)


def _by_revising(
    market: Market,
    ledger: Ledger,
    account: np.ndarray,
    first: int,
    rows: np.ndarray,
    policy: Policy,
) -> np.ndarray:
    """Actions where the account's state follows from the path taken, which no table can list.

    A window of guessed actions is settled, and the policy is asked wherever that shows it
    something new. Everything up to its first disagreement is then right, and its later answers
    are the next guess. ``account`` is taken through the bars.
    """
    actions = np.zeros((len(rows), *market.action_shape), np.int64)
    answers = actions.copy()
    asked = np.full((len(rows), 1 + market.observes_trade), np.nan, np.float32)

    def seen_after(books: np.ndarray, start: int, stop: int) -> np.ndarray:
        orders = market.own_orders(actions[start:stop])
        record = ledger.settle(books, orders, first=first + start, keys=_SEEN, **market.rates)
        return market.account_columns(*record.values())

    done = reached = 0
    window, opening = _SHORTEST_WINDOW, Ledger.read(account)
    state = market.account_columns(*(np.array([opening[key]]) for key in _SEEN))
    while done < len(rows):
        stop = min(done + window, len(rows))
        actions[reached:stop] = actions[reached - 1]
        reached = max(reached, stop)
        seen = np.concatenate([state, seen_after(account.copy(), done, stop - 1)])
        if (new := np.flatnonzero((seen != asked[done:stop]).any(axis=1))).size:
            asked[done + new] = seen[new]
            answers[done + new] = _ask(policy, np.hstack([rows[done + new], seen[new]]))
        guess, answer = actions[done:stop], answers[done:stop]
        differs = _differ(guess, answer)
        right = int(differs.argmax()) + 1 if differs.any() else len(guess)
        # An answer that repeats the action before it is taken to follow that action's revision.
        fresh = np.r_[True, _differ(answer[1:], guess[:-1])]
        guess[:] = answer[np.maximum.accumulate(np.arange(len(answer)) * fresh)]
        state = seen_after(account, done, done + right)[-1:]
        done += right
        # Asking about many bars pays only while most answers last.
        wasteful = len(new) > 16 * right + BATCH // 8
        window = (
            max(window // 2, _SHORTEST_WINDOW) if wasteful else min(2 * window, _LONGEST_WINDOW)
        )
    return actions


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first != second if first.ndim == 1 else (first != second).any(axis=1)
