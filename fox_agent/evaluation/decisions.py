"""Roll a policy out over a period, with batched inference.

Each action depends on the position that the previous one left, so a plain loop would call the
policy once per bar. Three methods give exactly that loop's actions from a few large calls:

    _ActionTable          the account's state is just the last action
    _by_speculation       the state depends on the whole path
    _with_shared_limits   a portfolio's assets constrain each other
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
# Shorter chunks start from a wrong guess so often that evaluating every state is as fast.
_SHORTEST_CHUNK, _GUESSES = 8, 3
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


def decide_all(market: Market, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    """`decide` for each series."""
    if market.has_exposure_limits:
        return _with_shared_limits(market, segments)
    return {name: decide(market, name, segments) for name in market.series}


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


def _with_shared_limits(market: Market, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
    """Each asset's actions in a portfolio with a gross or net limit.

    The policy is evaluated for every bar, asset and position, and the ledger then steps through the
    bars. Each asset observes the target nearest to its actual weight, as it does in `predict`.
    """
    period, choices = span(segments), np.array(market.choices["positions"], float)
    ledger, timeline = market.portfolio_ledger(period), market.timeline(period)
    states, assets = np.union1d(choices, 0.0), np.arange(len(market.series))
    rows = [opens[1:] - timeline.first for opens in timeline.opens]

    def outputs_for(name: str, state: float) -> np.ndarray:
        parts = [(each, market.feature_rows(name, each.period, each.features)) for each in segments]
        # A shared account has no trades of its own, so any trade return is shown as 0.
        account = market.account_columns(np.array([state]), np.zeros(1))
        return np.concatenate(
            [
                _predict(s.policy, np.hstack([x, account.repeat(len(x), 0)]))
                for s, x in parts
                if len(x)
            ]
        )

    outputs = np.zeros((len(ledger.timeline), len(assets), len(states)), np.int16)
    for asset, name in enumerate(market.series):
        outputs[rows[asset], asset] = np.column_stack([outputs_for(name, each) for each in states])
    actions = outputs[:, :, states.searchsorted(0.0)].astype(np.int64)

    def targets(row: int, weights: np.ndarray) -> np.ndarray:
        observed = states.searchsorted(market.nearest_positions(weights * market.position_scale))
        actions[row] = outputs[row, assets, observed]
        return choices[actions[row]] / market.position_scale

    ledger.run_policy(market.capital, targets, **market.portfolio_ledger_keywords)
    return {name: actions[rows[asset], asset] for asset, name in enumerate(market.series)}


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
        self._outputs = np.full((len(rows), len(self._states)), -1, np.int32)
        self._actions = np.zeros(len(rows), np.int64)

    def roll_out(self, held: float) -> tuple[np.ndarray, float]:
        """The actions when starting from the position ``held``, and the final position."""
        chunks, opening = np.arange(len(self._firsts)), self._states.index(held)
        ends = np.full((len(chunks), len(self._states)), -1)
        starts, tried = np.full(len(chunks), opening), np.full(len(chunks), -1)
        guesses = _GUESSES if len(self._rows) > BATCH else 0
        while (wrong := chunks[starts != tried]).size:
            if guesses == 0:  # Try every starting state, then roll out the right ones.
                unknown = np.nonzero(ends < 0)
                ends[unknown] = self._roll_out_chunks(*unknown)
                starts, wrong = _starting_states(ends, opening), chunks
            ends[wrong, starts[wrong]] = self._roll_out_chunks(wrong, starts[wrong])
            tried, starts, guesses = starts, _starting_states(ends, opening), guesses - 1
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


def _starting_states(ends: np.ndarray, state: int) -> np.ndarray:
    """Each chunk's starting state, given ``ends`` (chunks, starting states), with -1 if unknown.

    An unknown end is guessed from a known one of the same chunk. If that kept its position, so does
    the guess. Otherwise the guess is the same end state.
    """
    other = ends.argmax(axis=1)
    known = ends.max(axis=1)
    guessed = np.where((known == other)[:, None], np.arange(ends.shape[1]), known[:, None])
    starts = []
    for row in np.where(ends < 0, guessed, ends).tolist():
        starts.append(state)
        state = row[state]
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
