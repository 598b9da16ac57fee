"""Let a policy trade a period, and turn its actions into accounts and fills."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation.market import Market
from fox_agent.evaluation.metrics import combine, log_returns
from fox_agent.evaluation.splits import Period
from fox_envs import Features, run_actions

_BATCH = 4_096


@dataclass(frozen=True)
class Segment:
    """A period, and the one policy that trades it. ``policy`` maps observations to actions."""

    period: Period
    features: Features
    policy: Callable[[np.ndarray], Any]


def span(segments: Sequence[Segment]) -> Period:
    return Period(segments[0].period.first, segments[-1].period.last)


def decide(market: Market, name: str, segments: Sequence[Segment]) -> list[Any]:
    """The action for each bar of consecutive segments, each inheriting the last one's position."""
    choose = _step_by_step if market.observes_trade else _from_table
    actions: list[Any] = []
    for count in range(1, len(segments) + 1):
        actions += choose(market, name, segments[:count], actions)
    return actions


def _step_by_step(
    market: Market, name: str, segments: Sequence[Segment], earlier: list[Any]
) -> list[Any]:
    segment = segments[-1]
    env = market.env(name, span(segments), segment.features)
    observation, _ = env.reset()
    actions: list[Any] = []
    ended = False
    while not ended:
        replaying = len(actions) < len(earlier)
        actions.append(earlier[len(actions)] if replaying else segment.policy(observation))
        observation, _, ruined, finished, _ = env.step(actions[-1])
        ended = ruined or finished
    return actions[len(earlier) :]


def _from_table(
    market: Market, name: str, segments: Sequence[Segment], earlier: list[Any]
) -> list[Any]:
    """`_step_by_step` for observations that are only a bar's features and the position held.

    The policy is asked about every bar and position in batches, and the answers are chained.
    """
    segment, positions = segments[-1], market.menu["positions"]
    bars, start = market.window(name, segment.period, segment.features)
    rows = segment.features.transform(bars)[start:-1]
    held = positions[earlier[-1]] if earlier else 0.0
    table = {}
    for position in {held, *positions}:
        observations = np.column_stack([rows, np.full(len(rows), position, np.float32)])
        batches = np.split(observations, range(_BATCH, len(rows), _BATCH))
        table[position] = np.concatenate([segment.policy(batch) for batch in batches]).tolist()
    actions = []
    for row in range(len(rows)):
        actions.append(table[held][row])
        held = positions[actions[-1]]
    return actions


def settle(market: Market, name: str, period: Period, actions: Sequence[Any]) -> pd.DataFrame:
    """The env's record of ``actions``, with one row for the opening balance and one per bar.

    If the actions end early, in ruin, the account is frozen from there on.
    """
    features = Features()
    bars, start = market.window(name, period, features)
    steps = run_actions(market.env(name, period, features), actions)
    steps = steps.set_axis(bars.index[start + 1 : start + 1 + len(steps)])
    record = steps.reindex(bars.index[start:])
    record["equity"] = record["equity"].ffill().fillna(market.capital / len(market.series))
    return record.fillna(0.0)


def settle_all(
    market: Market, period: Period, actions: Mapping[str, Sequence[Any]]
) -> dict[str, pd.DataFrame]:
    return {name: settle(market, name, period, taken) for name, taken in actions.items()}


def total_account(records: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return combine([account_of(record) for record in records.values()])


def log_return_of(market: Market, segment: Segment) -> float:
    """One agent's net log return over its period, on all series: its score on validation."""
    actions = {name: decide(market, name, [segment]) for name in market.series}
    return float(log_returns(total_account(settle_all(market, segment.period, actions))).sum())


def account_of(record: pd.DataFrame) -> pd.DataFrame:
    """The account, as `metrics` defines it, of a `settle` record."""
    opened, closed = _filled_units(record)
    held = record["units"] * record["price"]
    # A trade that is stopped out within the bar was exposed in it, though it is gone by the close.
    stopped = -closed * record["exit_price"]
    equity = record["equity"]
    return pd.DataFrame(
        {
            "equity": equity,
            "exposure": ((held + stopped) / equity.where(equity > 0)).fillna(0.0),
            "traded": opened.abs() * record["fill_price"] + stopped.abs(),
            "costs": record["cost"],
            "trades": (opened != 0).astype(float) + (closed != 0),
        }
    )


def fills_of(record: pd.DataFrame, cost_rate: float) -> pd.DataFrame:
    """One row per order filled in a `settle` record, in the order in which they happened."""
    opened, closed = _filled_units(record)
    at_level = record["exit_price"] > 0
    gapped = at_level & (closed == 0)
    parts = [
        (opened, record["fill_price"], np.where(gapped, "gap through level", "signal")),
        (closed, record["exit_price"], "stop or target"),
    ]
    fills = pd.concat(
        pd.DataFrame(
            {
                "side": np.where(units > 0, "buy", "sell"),
                "units": units.abs(),
                "price": price,
                "value": units.abs() * price,
                "cost": units.abs() * price * cost_rate,
                "reason": reason,
                "position_at_close": record["position"],
                "equity_at_close": record["equity"],
            }
        )[units != 0]
        for units, price, reason in parts
    )
    return fills.sort_index(kind="stable")


def _filled_units(record: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Signed units traded at each bar's open, and at a stop or target later in the bar."""
    after_open = record["units"].shift(fill_value=0.0) + record["filled"]
    return record["filled"], -after_open.where(record["exit_price"] > 0, 0.0)
