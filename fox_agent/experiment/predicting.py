"""The position to take at the next bar's open."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.market import Market
from fox_agent.experiment.config.resolution import merge, resolve
from fox_agent.experiment.data.dataset import Dataset, warn_of
from fox_agent.experiment.data.new_bars import (
    apart,
    gap_warnings,
    is_sparse,
    joined,
    spacing_of,
    staleness_warnings,
)
from fox_agent.experiment.data.sources import Source
from fox_agent.experiment.isolation import isolated, quiet
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store.checkpoints import load_best
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.io import checksums
from fox_envs import Features, Ledger, Note, PortfolioLedger

# The tail that is shown when the policy acts on the mean.
_SHOWN_CVAR = 0.05
# Two feeds of one instrument differ by less than this share of the price.
_OTHER_PRICES = 0.1
# Prices move a position by less than this factor.
_DRIFT = 2.0
# A file that is no further behind the others is taken to be late, and its asset still listed.
_LONGEST_OUTAGE = pd.Timedelta(days=7)


@dataclasses.dataclass(frozen=True)
class Question:
    """The latest bars of one series, or of a whole portfolio, and the state of the account.

    Attributes:
        states: Gives, for the names of the series read, each one's position and trade's return.
    """

    source: Source
    states: Callable[[Sequence[str]], Sequence[tuple[float, float | None]]]


def predict(
    run: RunFolder, questions: Sequence[Question], settings: dict[str, Any], seed: int | None
) -> list[dict[str, Any]]:
    job, own = run.choose(seed), Dataset.load(run)
    # Every file is read, and may be refused, before the agents are loaded.
    seen = [each for question in questions for each in _observe(run, own, job, question, settings)]
    config = resolve(merge(run.config.values(), settings))

    from fox_agent.agent.checkpoint.inference import StoredAgent

    level, market, answers = config.agent.cvar or _SHOWN_CVAR, own.market, []
    with isolated(config.run.threads):
        agents = {n: load_best(StoredAgent, run, Job(job.fold, n), config) for n in config.seeds}
        orders = {
            n: [_order(market, agent, each) for each, _ in seen] for n, agent in agents.items()
        }
        if market.portfolio:
            listed = np.array([facts["listed"] for _, facts in seen])
            orders = {n: _as_weights(market, each, listed) for n, each in orders.items()}
        for place, (observation, facts) in enumerate(seen):
            answers.append(
                {
                    **facts,
                    **orders[job.seed][place],
                    "seed": job.seed,
                    "acts_on": "cvar" if config.agent.cvar else "mean",
                    "cvar_level": level,
                    "gamma": config.agent.gamma,
                    "actions": _action_values(market, agents[job.seed], observation, level),
                    "seeds": [{"seed": n, **each[place]} for n, each in orders.items()],
                    **_verdict(run),
                }
            )
    return answers


def _observe(
    run: RunFolder, own: Dataset, job: Job, question: Question, settings: dict[str, Any]
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    config = resolve(merge(run.config.values(), settings | question.source.settings))
    latest, features = own.with_source(config, question.source), own.features[job.fold]
    market, names = latest.market, list(latest.market.series)
    assets = max(market.portfolio, own.market.portfolio)
    shared = latest.cautions
    if market.portfolio < own.market.portfolio:
        text = f"the run has {assets} assets, and the standings here are among only {len(names)}"
        shared = [*shared, Note((text,))]
    warn_of(shared)
    doubts = {name: _all_doubts(name, market.series[name], own.market, features) for name in names}
    warn_of(_once_each(doubts))
    timeline = market.timeline()
    delisted = {
        name: ends and timeline.times[-1] - market.series[name].index[-1] > _LONGEST_OUTAGE
        for name, ends in zip(names, timeline.delisted, strict=True)
    }
    for name, (position, trade_return) in zip(names, question.states(names), strict=True):
        bars = market.series[name]
        held = _undrifted(market, position * (assets or 1))
        trade_return = _checked_trade(market, held, trade_return)
        with quiet:
            observation = market.observe(name, features, held, trade_return)
        yield (
            observation,
            {
                "series": name,
                "time": bars.index[-1].isoformat(),
                "close": float(bars["close"].iloc[-1]),
                "current_position": position,
                "treated_as": held / (assets or 1),
                **({"listed": not delisted[name]} if market.portfolio else {}),
                "warnings": [note.render(flags=True) for note in shared] + doubts[name],
            },
        )


def _once_each(doubts: dict[str, list[str]]) -> list[Note]:
    """One note for the doubts that differ only in the name of their series."""
    alike: dict[str, tuple[str, list[str]]] = {}
    for name, own in doubts.items():
        for doubt in own:
            nameless = re.sub(rf"(?<!\S){re.escape(name)}(?!\S)", "", doubt, count=1)
            alike.setdefault(nameless, (doubt, []))[1].append(name)
    return [
        Note((f"{doubt} (the same for {', '.join(others)})" if others else doubt,))
        for doubt, (_, *others) in alike.values()
    ]


def _all_doubts(name: str, bars: pd.DataFrame, own: Market, features: Features) -> list[str]:
    history = own.series[name] if name in own.series else max(own.series.values(), key=len)
    doubts = [
        *_missing(name, bars, history, features.columns),
        *_doubts(name, bars, own),
        *staleness_warnings(name, bars.index[-1], history.index),
        *gap_warnings(name, bars.index[-features.lookback - 1 :], history.index),
    ]
    if len(bars) < features.bars_needed:
        doubts.append(
            f"{name} has {len(bars)} bars, and the features look back over {features.bars_needed}: "
            "their longest horizons are cut short"
        )
    if session := own.terms.get("session"):
        following = bars.iloc[-1:].shift(freq=spacing_of(history.index))
        if not Ledger(pd.concat([bars, following]).assign(volume=1), session=session).traded[-1]:
            flat = ", and the account should be flat until then" * session.get("flat", False)
            doubts.append(f"the session of {name} is closed: ask again before it opens{flat}")
    return doubts


def _as_weights(
    market: Market, orders: list[dict[str, float]], listed: np.ndarray
) -> list[dict[str, float]]:
    """Each asset's position as a share of the one account, within its limits."""
    levels = np.where(listed, [order["target_position"] for order in orders], 0.0)
    limits = {name: market.terms.get(name) for name in ("max_gross", "max_net")}
    weights = PortfolioLedger.limited(levels / max(market.portfolio, len(levels)), **limits)
    return [{"target_position": weight} for weight in weights.tolist()]


def _verdict(run: RunFolder) -> dict[str, Any]:
    if not (path := run.path / "metrics.json").exists():
        return {"edge": None, "verdict": None, "refit": run.is_refit}
    with checksums.reading(path) as metrics:
        verdict = metrics["verdict"]
        return {"edge": verdict["edge"], "verdict": verdict["headline"], "refit": run.is_refit}


def _missing(
    name: str, bars: pd.DataFrame, history: pd.DataFrame, columns: Sequence[str]
) -> list[str]:
    """Refuse a feature that the last bar lacks, which the agent would take to be its average."""
    doubts = []
    for column in (each for each in columns if not np.isfinite(bars[each].iloc[-1])):
        problem = f"{name} has no value of {column!r} on its last bar ({bars.index[-1]})"
        if not is_sparse(history[column]):
            raise InvalidInputError(
                f"{problem}, and the agent decides by it: fill it in, or give the history that it "
                "is computed from"
            )
        doubts.append(f"{problem}, as many of the run's own bars have none")
    return doubts


def _doubts(name: str, bars: pd.DataFrame, own: Market) -> list[str]:
    """Signs that the file is not the latest bars of something that the run was trained on."""
    doubts, close, known = [], bars["close"], [each["close"] for each in own.series.values()]
    if close.index[-1] < (end := min(each.index[-1] for each in known)):
        doubts.append(f"{name} is stale: it ends at {close.index[-1]}, and the run's bars at {end}")
    gaps = [apart(close, each.reindex(close.index)) for each in known]
    differs = all(len(gap) and gap.median() > _OTHER_PRICES for gap in gaps)
    if differs and all(joined(each, bars) is None for each in own.series.values()):
        doubts.append(f"{name} may be another instrument: its prices differ from the run's")
    return doubts


def _undrifted(market: Market, position: float) -> float:
    """The target that ``position`` has drifted from, which is what the agent saw in training."""
    held = float(market.nearest_positions(np.array([position]))[0])
    if market.contract and position % 1:
        raise InvalidInputError(
            Message(option("position"), f" is a whole number of contracts, not {position:g}")
        )
    menu = market.positions
    # The test showed the agent the contracts that its margin or cap had left it.
    if market.cuts_contracts and menu.min(initial=0) <= position <= menu.max(initial=0):
        return position
    # A limit may have cut a position to any size.
    is_limited = market.contract or market.shares_limits
    if held and (is_limited or 1 / _DRIFT <= position / held <= _DRIFT):
        return held
    if abs(position) <= market.dust:
        return 0.0
    known = ", ".join(f"{each:g}" for each in sorted({0.0, *menu}))
    raise InvalidInputError(
        Message(
            option("position"),
            f" is a share of equity, and {position:g} is not within a factor of {_DRIFT:g} of "
            f"one that the agent can hold: {known}",
        )
    )


def _checked_trade(market: Market, position: float, trade_return: float | None) -> float:
    if trade_return and not (market.observes_trade and position):
        raise InvalidInputError(
            Message(
                option("trade_return"),
                " applies to an open position, with bracket orders or the shaped reward",
            )
        )
    if trade_return is None and market.observes_trade and position:
        raise InvalidInputError(
            Message(
                "this agent also looks at how the open trade is doing: give its net log return as ",
                option("trade_return"),
                ", such as 0.01 for a gain of 1% of equity",
            )
        )
    return trade_return or 0.0


def _order(market: Market, agent: Any, observation: np.ndarray) -> dict[str, float]:
    values = agent.q_values(observation)
    if not np.isfinite(np.concatenate(values) if market.bracket else values).all():
        raise InvalidInputError(
            f"the agent of seed {agent.settings.seed} values an action at NaN or infinity, so it "
            "gives no position: its training diverged. Train again with a lower learning_rate"
        )
    action = agent.predict(observation)
    entries = zip(market.branches.items(), np.atleast_1d(action), strict=True)
    chosen = {branch: float(values[index]) for (branch, values), index in entries}
    target = (
        chosen.pop("direction") * chosen.pop("size") if market.bracket else chosen.pop("position")
    )
    return {"target_position": target, **(chosen if target else {})}


def _action_values(
    market: Market, agent: Any, observation: np.ndarray, level: float
) -> list[dict[str, Any]]:
    def per_branch(values: Any) -> list[Any]:
        return values if market.bracket else [values]

    means = per_branch(agent.q_values(observation))
    scalar = agent.settings.head == "scalar"
    tails = None if scalar else per_branch(agent.cvar(observation, level))
    chosen = np.atleast_1d(agent.predict(observation))
    next_bar = _next_bar(agent, observation, level) if agent.settings.counterfactual else None
    return [
        {
            "branch": branch,
            "value": float(value),
            "expected_return": float(means[number][index]),
            "cvar": None if tails is None else float(tails[number][index]),
            "chosen": bool(chosen[number] == index),
            **({"next_bar": next_bar[index]} if next_bar else {}),
        }
        for number, (branch, values) in enumerate(market.branches.items())
        for index, value in enumerate(values)
    ]


def _next_bar(agent: Any, observation: np.ndarray, level: float) -> list[dict[str, float]]:
    """Each position's log return from the next open to the one after, before the cost to trade."""
    atoms, masses = agent.forecast(observation)
    worst = np.diff(masses.cumsum(1).clip(max=level), prepend=0) / level
    pairs = zip((atoms * masses).sum(1).tolist(), (atoms * worst).sum(1).tolist(), strict=True)
    return [{"expected_return": mean, "cvar": tail} for mean, tail in pairs]
