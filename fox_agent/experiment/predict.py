"""The position to take at the next bar's open."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.files import read_json
from fox_agent.evaluation.market import Market
from fox_agent.experiment.config import merge, resolve
from fox_agent.experiment.dataset import Dataset
from fox_agent.experiment.folder import Job, RunFolder
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.sources import Source
from fox_agent.experiment.values import convert
from fox_envs import Note

# The tail that is shown when the policy acts on the mean.
_SHOWN_CVAR = 0.05
# Two feeds of one instrument differ by less than this share of the price.
_OTHER_PRICES = 0.1


def predict(
    run: RunFolder,
    source: Source,
    settings: dict[str, Any],
    position: float,
    trade_return: float | None,
    seed: int | None,
) -> dict[str, Any]:
    config = resolve(merge(run.config.values(), settings | source.settings))
    position = convert("position", float, position)
    trade_return = convert("trade_return", float | None, trade_return)
    job = run.choose(seed)

    own = Dataset.load(run)
    latest = own.with_source(config, source)
    market = latest.market
    ((name, bars),) = market.series.items()
    doubts = [Note((doubt,)) for doubt in _doubts(name, bars["close"], own.market)]
    latest = dataclasses.replace(latest, cautions=latest.cautions + doubts)
    latest.warn()
    trade_return = _checked_state(market, position, trade_return)
    observation = market.observe(name, latest.features[job.fold], position, trade_return)

    from fox_agent.experiment.agents import load_agent
    from fox_agent.experiment.isolation import isolated

    level = config.agent.cvar or _SHOWN_CVAR
    with isolated(config.run.threads):
        agents = {each: load_agent(run, Job(job.fold, each), config) for each in config.seeds}
        orders = {each: _order(market, agents[each].predict(observation)) for each in agents}
        actions = _action_values(market, agents[job.seed], observation, level)
    metrics = run.path / "metrics.json"
    verdict = read_json(metrics)["verdict"] if metrics.exists() else {}
    return {
        "time": bars.index[-1].isoformat(),
        "close": float(bars["close"].iloc[-1]),
        "current_position": position,
        **orders[job.seed],
        "seed": job.seed,
        "acts_on": "cvar" if config.agent.cvar else "mean",
        "cvar_level": level,
        "gamma": config.agent.gamma,
        "actions": actions,
        "seeds": [{"seed": each, **order} for each, order in orders.items()],
        "edge": verdict.get("edge"),
        "verdict": verdict.get("headline"),
        "warnings": latest.data_warnings,
    }


def _doubts(name: str, close: pd.Series, own: Market) -> list[str]:
    """Signs that the file is not the latest bars of something that the run was trained on."""
    doubts, known = [], [bars["close"] for bars in own.series.values()]
    if close.index[-1] < (end := min(each.index[-1] for each in known)):
        doubts.append(f"{name} is stale: it ends at {close.index[-1]}, and the run's bars at {end}")
    gaps = [(close / each.reindex(close.index) - 1).abs().dropna() for each in known]
    if all(len(gap) and gap.median() > _OTHER_PRICES for gap in gaps):
        doubts.append(f"{name} may be another instrument: its prices differ from the run's")
    return doubts


def _checked_state(market: Market, position: float, trade_return: float | None) -> float:
    """Refuse an account that the agent has never seen, and give the open trade's return."""
    menu = market.menu.get("positions") or [
        side * size for side in (-1, 1) for size in market.menu["sizes"]
    ]
    held = sorted({0.0, *menu})
    if not any(math.isclose(position, each, abs_tol=1e-6) for each in held):
        known = ", ".join(f"{each:g}" for each in held)
        raise InvalidInputError(
            Message(option("position"), f" must be one that the agent can hold: {known}")
        )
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


def _order(market: Market, action: Any) -> dict[str, float]:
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
    return [
        {
            "branch": branch,
            "value": float(value),
            "expected_return": float(means[number][index]),
            "cvar": None if tails is None else float(tails[number][index]),
            "chosen": bool(chosen[number] == index),
        }
        for number, (branch, values) in enumerate(market.branches.items())
        for index, value in enumerate(values)
    ]
