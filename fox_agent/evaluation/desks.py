"""Test policies at a desk: hedging, market making or execution. All play the same episodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fox_agent.evaluation.aggregates import BETTER, UNDECIDED, WORSE
from fox_agent.evaluation.bootstrap import mean_interval

FIGURES = ("mean", "deviation", "cvar", "reward")
DEFAULT_LEVEL = 0.1
# An interval needs this many windows that do not overlap, and one of CVaR this many in its tail.
MIN_WINDOWS, MIN_TAIL = 30, 3
_BATCH, _PICTURED, _TUNING_EPISODES = 8_192, 2_000, 16_384
_BINS, _PICTURE_BINS = 60, 21


class Episodes(NamedTuple):
    """Each episode's total profit and reward, and some steps' points for the policy's picture."""

    profit: np.ndarray
    reward: np.ndarray
    points: np.ndarray


@dataclass(frozen=True)
class Desk:
    """An env and its terms. A policy is a function of observations, or an agent with an `actor`.

    Attributes:
        level: The objective is the CVaR of the total reward at this level. None is its mean.
        has_memory: Whether the agents remember, so that no policy is scored exactly.
    """

    env_id: str
    terms: Mapping[str, Any]
    level: float | None
    has_memory: bool = False

    @functools.cached_property
    def model(self) -> Any:
        return self._envs(1).model

    @property
    def is_solvable(self) -> bool:
        return self.level is None and not self.has_memory and self.model.is_solvable

    def windows(self, episodes: int) -> np.ndarray | None:
        """The windows of real bars to play: all, or evenly spaced ones if there are too many."""
        count = self.model.windows
        return np.arange(0, count, math.ceil(count / episodes)) if count else None

    def play(self, policy: Any, episodes: int, seed: int) -> Episodes:
        windows = self.windows(episodes)
        count, profits, rewards, points = episodes if windows is None else len(windows), [], [], []
        size = min(count, _BATCH, self.model.max_envs)
        envs = self._envs(size)
        for first in range(0, count, size):
            options = {} if windows is None else {"window": np.resize(windows[first:], size)}
            obs, info = envs.reset(seed=seed + first, options=options)
            actor, total = policy.actor() if hasattr(policy, "actor") else None, np.zeros(size)
            actions = actor.reset(obs) if actor else policy(obs)
            for step in range(self.model.steps):
                if not first:
                    points.append(self.model.picture.points(obs[:_PICTURED], actions[:_PICTURED]))
                obs, reward, _, _, info = envs.step(actions)
                total += reward
                if step + 1 < self.model.steps:
                    actions = actor.step(obs, reward) if actor else policy(obs)
            profits.append(info["profit"])
            rewards.append(total)
        profit, reward = (np.concatenate(each)[:count] for each in (profits, rewards))
        return Episodes(profit, reward, np.concatenate(points, axis=1))

    def score(self, policy: Any, seed: int) -> float:
        """The objective: exact where the env can be solved, and otherwise over fixed episodes."""
        if self.is_solvable:
            return float(self.model.solve(getattr(policy, "predict", policy))[0])
        rewards = self.play(policy, _TUNING_EPISODES, seed).reward
        return float(_terms("mean" if self.level is None else "cvar", rewards, self.level).mean())

    def tuned_rules(self, seed: int) -> dict[str, float | None]:
        """The value of each rule's parameter that is best by the objective."""

        def best(rule: Any) -> float | None:
            values = [*rule.candidates, rule.default]
            return max(values, key=lambda value: self.score(rule.policy(value), seed))

        return {name: rule.parameter and best(rule) for name, rule in self.model.rules.items()}

    def _envs(self, count: int) -> Any:
        return gym.make_vec(self.env_id, count, **{**self.terms, "device": None})


def assess_desk(
    desk: Desk,
    agents: Sequence[Any],
    rules: Mapping[str, float | None],
    episodes: int,
    seed: int,
    confidence: float,
    trials: int = 1,
) -> dict[str, Any]:
    """The agents' figures beside each rule's, with paired intervals and a verdict.

    Args:
        agents: One for each seed. Their figures are averaged.
        rules: The value of each rule's parameter, which was chosen elsewhere.
        trials: The recipes that have been tested on these bars, for which the intervals allow.
    """
    model, level = desk.model, desk.level or DEFAULT_LEVEL
    policies = {name: model.rules[name].policy(value) for name, value in rules.items()}
    own = [desk.play(agent, episodes, seed) for agent in agents]
    played = {name: desk.play(policy, episodes, seed) for name, policy in policies.items()}
    windows, count = desk.windows(episodes), len(own[0].profit)
    overlap = 1.0 if windows is None else max(model.steps * count / model.windows, 1.0)
    adjusted = 1 - (1 - confidence) / trials

    def terms(result: Episodes, figure: str) -> np.ndarray:
        if figure == "reward":
            return _terms("mean" if desk.level is None else "cvar", result.reward, level)
        return _terms(figure, result.profit, level)

    def figures(results: Sequence[Episodes]) -> dict[str, float]:
        return {name: float(np.mean([terms(each, name) for each in results])) for name in FIGURES}

    def difference(rule: Episodes, figure: str) -> dict[str, float | None]:
        paired = np.array([terms(each, figure) - terms(rule, figure) for each in own])
        is_tail = figure == "cvar" or (figure == "reward" and desk.level is not None)
        if count / overlap < max(MIN_WINDOWS, is_tail * MIN_TAIL / level):
            return {"estimate": float(paired.mean()), "low": None, "high": None}
        return mean_interval(paired, adjusted, overlap)._asdict()

    rows: dict[str, dict[str, Any]] = {
        name: figures([result])
        | {"parameter": model.rules[name].parameter, "value": rules[name]}
        | {"difference": {figure: difference(result, figure) for figure in FIGURES}}
        for name, result in played.items()
    }
    for row in rows.values():
        low, high = (row["difference"]["reward"][end] for end in ("low", "high"))
        row["verdict"] = (
            UNDECIDED if low is None or low <= 0 <= high else BETTER if low > 0 else WORSE
        )
    best = max(rows, key=lambda name: rows[name]["reward"])
    metrics = {
        "unit": model.unit,
        "level": level,
        "objective": "mean" if desk.level is None else "cvar",
        "has_penalty": not all(
            np.allclose(each.profit, each.reward) for each in (*own, *played.values())
        ),
        "episodes": count,
        "independent_episodes": round(count / overlap),
        "confidence": adjusted,
        "trials": trials,
        "agent": figures(own) | {"seeds": [figures([each]) for each in own]},
        "rules": rows,
        "exact": _exact(desk, agents, policies) if desk.is_solvable else None,
        "histogram": _histogram(own, played, best),
        "picture": _picture(model.picture, own, played),
    }
    return {"headline": _headline(metrics, best)} | metrics


def _terms(figure: str, values: np.ndarray, level: Any) -> np.ndarray:
    """One term for each episode, whose mean is the figure, and which varies as its influence.

    So the difference of two policies' figures is the mean of a paired series.
    """
    if figure == "cvar":
        quantile = np.quantile(values, level, method="inverted_cdf")
        return quantile + np.minimum(values - quantile, 0) / level
    if figure == "deviation" and (deviation := values.std()) > 0:
        return deviation / 2 + (values - values.mean()) ** 2 / (2 * deviation)
    return values if figure == "mean" else np.zeros_like(values)


def _exact(
    desk: Desk, agents: Sequence[Any], rules: Mapping[str, Callable[..., Any]]
) -> dict[str, Any]:
    """Expected rewards, and each seed's share of the way from the plain rule to the optimum."""
    values = {name: desk.score(policy, 0) for name, policy in rules.items()}
    seeds, optimum = [desk.score(agent, 0) for agent in agents], desk.model.solve(None)[0]
    plain = next(iter(values.values()))
    has_room = optimum - plain > 1e-9 * abs(optimum)
    shares = [(each - plain) / (optimum - plain) for each in seeds] if has_room else None
    return {"agent": float(np.mean(seeds)), "optimum": optimum, "rules": values, "shares": shares}


def _headline(metrics: Mapping[str, Any], best: str) -> str:
    if (exact := metrics["exact"]) and exact["shares"]:
        share, plain = np.mean(exact["shares"]), next(iter(exact["rules"]))
        return f"{share:.0%} of the way from {plain} to the optimum"
    objective = "CVaR" if metrics["objective"] == "cvar" else "mean reward"
    verdicts = {name: row["verdict"] for name, row in metrics["rules"].items()}
    if set(verdicts.values()) == {BETTER}:
        return f"Better than every rule in {objective}"
    for verdict, words in ((WORSE, "Worse than"), (UNDECIDED, "Not distinguishable from")):
        if names := [name for name in (best, *verdicts) if verdicts[name] == verdict]:
            return f"{words} {names[0]} in {objective}"
    raise AssertionError(verdicts)


def _histogram(own: Sequence[Episodes], rules: Mapping[str, Episodes], best: str) -> dict[str, Any]:
    """Shares of the episodes by profit, over the range of the agent and the best rule."""
    profits = {"agent": np.concatenate([each.profit for each in own])}
    profits |= {name: each.profit for name, each in rules.items()}
    ends = np.quantile(np.r_[profits["agent"], profits[best]], [0.002, 0.998])
    edges = np.histogram_bin_edges(ends, min(_BINS, math.isqrt(len(profits[best]))))
    shares = {name: (np.histogram(x, edges)[0] / len(x)).tolist() for name, x in profits.items()}
    return {"edges": edges.tolist(), "shares": shares}


def _picture(
    picture: Any, own: Sequence[Episodes], rules: Mapping[str, Episodes]
) -> dict[str, Any]:
    """For each policy, rows of x, and of y's first decile, mean and last decile near that x."""
    points = {"agent": np.concatenate([each.points for each in own], axis=1)}
    points |= {name: each.points for name, each in rules.items()}
    shown = points["agent"][0]
    low, high = np.quantile(shown, [0.005, 0.995]) if len(shown) else (0.0, 1.0)
    lines = {}
    for name, (x, y) in points.items():
        bins = np.rint((x - low) / max(high - low, 1e-12) * (_PICTURE_BINS - 1))
        groups = (rows for n in range(_PICTURE_BINS) if (rows := bins == n).sum() >= 10)
        lines[name] = [
            [
                float(each)
                for each in (
                    x[g].mean(),
                    np.quantile(y[g], 0.1),
                    y[g].mean(),
                    np.quantile(y[g], 0.9),
                )
            ]
            for g in groups
        ]
    return {"x": picture.x, "y": picture.y, "lines": lines}
