"""``fox-agent predict``: the position to take at the next bar's open."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.cli.messages import warn
from fox_agent.cli.output import console, table
from fox_agent.evaluation.files import read_json, to_json
from fox_agent.evaluation.market import Market
from fox_agent.experiment.config import merge, resolve
from fox_agent.experiment.dataset import Dataset
from fox_agent.experiment.folder import Job, RunFolder

# The tail that is shown when the policy acts on the mean.
_SHOWN_CVAR = 0.05
# Two feeds of one instrument differ by less than this share of the price.
_OTHER_PRICES = 0.1


def run(arguments: argparse.Namespace) -> int:
    trained = RunFolder.open(Path(arguments.folder))
    if not trained.config.trades:
        raise ValueError(
            f"predict needs a run on prices, and {trained.path} was trained on "
            f"{trained.config.run.env}. In Python: C51.load_from_checkpoint(path).predict(obs)"
        )
    changes = arguments.settings | {"prices": (arguments.file,)}
    config = resolve(merge(trained.config.values(), changes))
    fold = trained.folds[-1]
    seed = trained.best_seed(fold) if arguments.agent_seed is None else arguments.agent_seed
    if seed not in config.seeds:
        known = ", ".join(map(str, config.seeds))
        raise ValueError(f"{trained.path} has no seed {seed}: it has {known}")

    own = Dataset.load(trained)
    prices = own.with_files(config)
    market, position = prices.market, arguments.position
    ((name, bars),) = market.series.items()
    cautions = prices.cautions + _doubts(name, bars["close"], own.market)
    for caution in cautions:
        warn(caution)
    trade_return = _checked_state(market, position, arguments.trade_return)
    observation = market.observe(name, prices.features[fold], position, trade_return)

    from fox_agent.experiment.agents import load_agent

    agents = {each: load_agent(trained, Job(fold, each), config) for each in config.seeds}
    orders = {each: _order(market, agent.predict(observation)) for each, agent in agents.items()}
    level = config.agent.cvar or _SHOWN_CVAR
    metrics = trained.path / "metrics.json"
    verdict = read_json(metrics)["verdict"] if metrics.exists() else {}
    prediction = {
        "time": bars.index[-1].isoformat(),
        "close": float(bars["close"].iloc[-1]),
        "current_position": position,
        **orders[seed],
        "seed": seed,
        "acts_on": "cvar" if config.agent.cvar else "mean",
        "cvar_level": level,
        "gamma": config.agent.gamma,
        "actions": _action_values(market, agents[seed], observation, level),
        "seeds": [{"seed": each, **order} for each, order in orders.items()],
        "edge": verdict.get("edge"),
        "verdict": verdict.get("headline"),
        "warnings": cautions,
    }
    if arguments.json:
        print(to_json(prediction))
    else:
        _show(prediction)
    return 0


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
        raise ValueError(f"--position must be one that the agent can hold: {known}")
    if trade_return and not (market.observes_trade and position):
        raise ValueError(
            "--trade-return applies to an open position, with bracket orders or the shaped reward"
        )
    if trade_return is None and market.observes_trade and position:
        raise ValueError(
            "this agent also looks at how the open trade is doing: give its net log return as "
            "--trade-return, such as 0.01 for a gain of 1% of equity"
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


def _show(prediction: dict[str, Any]) -> None:
    out, target = console(), prediction["target_position"]
    side = "long" if target > 0 else "short" if target < 0 else "flat"
    out.print(f"Target position for the next bar: {target:g} ({side})", style="bold")
    if "stop_loss" in prediction:
        out.print(
            f"Stop-loss {prediction['stop_loss']:.2%} and take-profit "
            f"{prediction['take_profit']:.2%} from the entry price"
        )
    out.print(
        f"As of the bar of {prediction['time'].replace('T', ' ')}, which closed at "
        f"{prediction['close']:.8g}, holding {prediction['current_position']:g}"
    )
    rows = [
        [
            f"{action['branch'].replace('_', '-')} {action['value']:g}",
            f"{action['expected_return']:+.4%}",
            "n/a" if action["cvar"] is None else f"{action['cvar']:+.4%}",
            "chosen" if action["chosen"] else "",
        ]
        for action in prediction["actions"]
    ]
    tail = f"CVaR (worst {prediction['cvar_level'] * 100:g}%)"
    out.print(table(["Action", "Expected return", tail, ""], rows), soft_wrap=False)
    basis = "CVaR" if prediction["acts_on"] == "cvar" else "the expected return"
    out.print(
        f"Seed {prediction['seed']}'s own estimates of log return after costs, discounted by "
        f"{prediction['gamma']:g} a bar. It acts on {basis}."
    )
    if len(prediction["seeds"]) > 1:
        votes = Counter(order["target_position"] for order in prediction["seeds"])
        tally = ", ".join(f"{count} for {value:g}" for value, count in votes.most_common())
        out.print(f"All seeds: {tally}.")
    if prediction["verdict"]:
        out.print(f"This run's test: {prediction['verdict']}.")
