"""`Run.predict`: the position to take at the next bar's open."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError
from fox_agent.evaluation.effects import BP, effect_names
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.volatility import VolatilityTarget, side_levels
from fox_agent.experiment.config.resolution import merge, resolve
from fox_agent.experiment.config.schema import convert
from fox_agent.experiment.data.dataset import Dataset, warn_all
from fox_agent.experiment.data.new_bars import (
    SeriesWarning,
    gap_warnings,
    is_sparse,
    relative_difference,
    spacing_of,
    staleness_warnings,
    with_history,
)
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.isolation import isolated
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.store.checkpoints import load_best
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.io import checksums
from fox_envs import Features, Ledger, Note, PortfolioLedger

# The CVaR level that is reported when the policy acts on the mean.
_DEFAULT_CVAR = 0.05
_CONTRIBUTIONS, _NEGLIGIBLE_BP = 5, 0.005
# Two feeds of one instrument differ by less than this share of the price.
_OTHER_INSTRUMENT = 0.1
# A position drifts from its target by less than this factor.
_DRIFT = 2.0
# An asset whose bars end no further behind the others' is taken to be late, not delisted.
_MAX_OUTAGE = pd.Timedelta(days=7)


@dataclasses.dataclass(frozen=True)
class _Query:
    """The latest bars of one account, which has one series or a whole portfolio.

    Attributes:
        states: Maps the names of the loaded series to each one's position and open trade's return.
    """

    source: RunSource
    states: Callable[[Sequence[str]], Sequence[tuple[float, float | None]]]


class _Account(NamedTuple):
    """What was read for a `_Query`.

    Attributes:
        series: Each one's observation, and its fields of the prediction.
    """

    series: list[tuple[np.ndarray, dict[str, Any]]]
    target: VolatilityTarget | None


def predict(
    run: RunFolder,
    bars: Any,
    position: Any,
    trade_return: Any,
    seed: int | None,
    code: dict[str, Any],
    settings: dict[str, Any],
) -> Any:
    """One prediction per series, in a container like ``bars``. ``code`` has `RunSource` fields."""

    def states(keys: Collection[Any]) -> list[tuple[float, float | None]]:
        positions = _broadcast("position", float, position, keys)
        returns = _broadcast("trade_return", float | None, trade_return, keys)
        return [(positions[key], returns[key]) for key in keys]

    def source_of(given: Any) -> RunSource:
        return dataclasses.replace(RunSource.of(given), **code)

    def query_of(given: Any, state: tuple[float, float | None]) -> _Query:
        return _Query(source_of(given), lambda names: [state])

    is_dict, is_list = isinstance(bars, Mapping), isinstance(bars, list | tuple)
    if run.config.trading.portfolio:
        predictions = _predict_all(run, [_Query(source_of(bars), states)], settings, seed)
        return predictions if is_list else {each["series"]: each for each in predictions}
    series = dict(bars) if is_dict else dict(enumerate(bars if is_list else [bars]))
    RunSource.of(series)  # Refuses an empty one.
    queries = [
        query_of({key: each} if is_dict else [each], state)
        for (key, each), state in zip(series.items(), states(series), strict=True)
    ]
    predictions = _predict_all(run, queries, settings, seed)
    if is_dict:
        return dict(zip(series, predictions, strict=True))
    return predictions if is_list else predictions[0]


def _broadcast(name: str, hint: Any, given: Any, keys: Collection[Any]) -> dict[Any, Any]:
    """A value for each of ``keys``, from one for all, or one for each by name or in order."""
    if hasattr(given, "keys"):
        values = {key: given[key] for key in given.keys()}  # noqa: SIM118  A Series iterates values.
    elif isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0:
        values = dict(zip(keys, given, strict=True)) if len(given) == len(keys) else {}
    else:
        values = dict.fromkeys(keys, given)
    if values.keys() != set(keys):
        raise InvalidInputError(
            f"{name} must be one number, or one for each of the {len(keys)} series, not {given!r}"
        )
    return {key: convert(name, hint, value) for key, value in values.items()}


def _predict_all(
    run: RunFolder, queries: Sequence[_Query], settings: dict[str, Any], seed: int | None
) -> list[dict[str, Any]]:
    job, original = run.choose(seed), Dataset.load(run)
    # Every file is read, and may be refused, before the agents are loaded.
    accounts = [_observe(run, original, job, query, settings) for query in queries]
    observed = [each for account in accounts for each in account.series]
    config = resolve(merge(run.config.values(), settings))

    from fox_agent.agent.checkpoint.inference import StoredAgent

    level, market, predictions = config.agent.cvar or _DEFAULT_CVAR, original.market, []
    with isolated(config.run.threads):
        agents = {n: load_best(StoredAgent, run, Job(job.fold, n), config) for n in config.seeds}
        orders = {
            n: [order for each in accounts for order in _orders(market, agent, each)]
            for n, agent in agents.items()
        }
        for index, (observation, fields) in enumerate(observed):
            agent = agents[job.seed]
            predictions.append(
                {
                    **fields,
                    **orders[job.seed][index],
                    "seed": job.seed,
                    "acts_on": "cvar" if config.agent.cvar else "mean",
                    "cvar_level": level,
                    "gamma": config.agent.gamma,
                    "risk_aversion": config.agent.risk_aversion,
                    "target_volatility": market.target_volatility,
                    "actions": _action_values(market, agent, observation, level),
                    **_contributions(agent, observation, original.features[job.fold]),
                    "seeds": [{"seed": n, **each[index]} for n, each in orders.items()],
                    **_verdict(run),
                }
            )
    return predictions


def _observe(
    run: RunFolder, original: Dataset, job: Job, query: _Query, settings: dict[str, Any]
) -> _Account:
    config = resolve(merge(run.config.values(), settings | query.source.settings))
    latest, features = original.with_source(config, query.source), original.features[job.fold]
    market, names = latest.market, list(latest.market.series)
    assets = max(market.position_scale, original.market.position_scale)
    shared = latest.warnings
    if market.portfolio < original.market.portfolio:
        text = f"the run has {assets} assets, and the ranks here are among only {len(names)}"
        shared = [*shared, Note((text,))]
    warn_all(shared)
    warnings = {n: _series_warnings(n, market.series[n], original.market, features) for n in names}
    warn_all(_merged(warnings))
    timeline = market.timeline()
    delisted = {
        name: ends and timeline.times[-1] - market.series[name].index[-1] > _MAX_OUTAGE
        for name, ends in zip(names, timeline.delisted, strict=True)
    }
    account = _Account([], _volatility_target(market, original.market))
    for name, (position, trade_return) in zip(names, query.states(names), strict=True):
        bars = market.series[name]
        held = _observed_position(market, position * assets)
        trade_return = _checked_trade(market, held, trade_return)
        texts = [note.render(flags=True) for note in shared]
        texts += [warning.about(name) for warning in warnings[name]]
        fields = {
            "series": name,
            "time": bars.index[-1].isoformat(),
            "close": float(bars["close"].iloc[-1]),
            "current_position": position,
            "treated_as": position if account.target else held / assets,
            **({"listed": not delisted[name]} if market.portfolio else {}),
            "warnings": texts,
        }
        account.series.append((market.observe(name, features, held, trade_return), fields))
    return account


def _volatility_target(market: Market, original: Market) -> VolatilityTarget | None:
    if not market.target_volatility:
        return None
    if not market.portfolio:  # The series was read alone, with all the capital.
        market = dataclasses.replace(market, capital=original.account_capital)
        original = original.only(_history_of(next(iter(market.series)), original))
    return VolatilityTarget(market, original)


def _history_of(name: str, original: Market) -> str:
    """The run's series of that name, or else its longest."""
    series = original.series
    return name if name in series else max(series, key=lambda each: len(series[each]))


def _merged(warnings: Mapping[str, list[SeriesWarning]]) -> list[Note]:
    """One note for each distinct warning, which names every series that has it."""
    series: dict[SeriesWarning, list[str]] = {}
    for name, found in warnings.items():
        for warning in found:
            series.setdefault(warning, []).append(name)
    return [
        Note((warning.about(first) + (f" (the same for {', '.join(others)})" if others else ""),))
        for warning, (first, *others) in series.items()
    ]


def _series_warnings(
    name: str, bars: pd.DataFrame, original: Market, features: Features
) -> list[SeriesWarning]:
    """Check the latest ``bars`` of one series against the run's ``original`` market."""
    history = original.series[_history_of(name, original)]
    warnings = [
        *_missing_features(name, bars, history, features.columns),
        *_mismatches(bars, original),
        *staleness_warnings(bars.index[-1], history.index),
        *gap_warnings(bars.index[-features.lookback - 1 :], history.index),
    ]
    if len(bars) < features.bars_needed:
        text = (
            f"has {len(bars)} bars, and the features look back over {features.bars_needed}: "
            "their longest horizons are cut short"
        )
        warnings.append(SeriesWarning("", text))
    if session := original.terms.get("session"):
        following = bars.iloc[-1:].shift(freq=spacing_of(history.index))
        if not Ledger(pd.concat([bars, following]).assign(volume=1), session=session).traded[-1]:
            flat = ", and the account should be flat until then" * session.get("flat", False)
            text = f"is closed: ask again before it opens{flat}"
            warnings.append(SeriesWarning("the session of ", text))
    return warnings


def _orders(market: Market, agent: Any, account: _Account) -> list[dict[str, float]]:
    """Each series' order, scaled to any volatility target. A portfolio's are weights, in limits."""
    orders = [_order(market, agent, observation) for observation, _ in account.series]
    if not (market.portfolio or account.target):
        return orders
    listed = [fields.get("listed", True) for _, fields in account.series]
    levels = np.where(listed, [order["target_position"] for order in orders], 0.0)
    if account.target:
        held = np.array([fields["current_position"] for _, fields in account.series])
        weights = account.target.weights(levels, held)
    else:
        limits = {name: market.terms.get(name) for name in ("max_gross", "max_net")}
        levels = levels / max(market.portfolio, len(levels))
        weights = PortfolioLedger.apply_limits(levels, **limits)
    return [{"target_position": weight} for weight in weights.tolist()]


def _contributions(agent: Any, observation: np.ndarray, features: Features) -> dict[str, Any]:
    """The forecast of the asset's return over the next bar, and its largest parts."""
    from fox_agent.agent.counterfactual.effects import effects_at

    if not agent.settings.counterfactual:
        return {}
    effects = effects_at(agent._policy, observation[None, : len(features.names)])
    parts = pd.Series(
        effects.contributions.mean(0)[0] / BP, effect_names(effects.columns, features)
    )
    sizes = parts.abs()[parts.abs() >= _NEGLIGIBLE_BP].nlargest(_CONTRIBUTIONS)
    return {
        "forecast_bp": float(parts.sum()),
        "contributions": [{"feature": name, "bp": float(parts[name])} for name in sizes.index],
    }


def _verdict(run: RunFolder) -> dict[str, Any]:
    if not (path := run.path / "metrics.json").exists():
        return {"edge": None, "verdict": None, "refit": run.is_refit}
    with checksums.reading(path) as metrics:
        verdict = metrics["verdict"]
        return {"edge": verdict["edge"], "verdict": verdict["headline"], "refit": run.is_refit}


def _missing_features(
    name: str, bars: pd.DataFrame, history: pd.DataFrame, columns: Sequence[str]
) -> Iterator[SeriesWarning]:
    """Refuse a feature that the last bar lacks, which the agent would impute with its mean.

    A feature that was often missing in training only gets a warning.
    """
    for column in (each for each in columns if not np.isfinite(bars[each].iloc[-1])):
        problem = f"has no value of {column!r} on its last bar ({bars.index[-1]})"
        if not is_sparse(history[column]):
            raise InvalidInputError(
                f"{name} {problem}, and the agent decides by it: fill it in, or give the history "
                "that it is computed from"
            )
        yield SeriesWarning("", f"{problem}, as many of the run's own bars have none")


def _mismatches(bars: pd.DataFrame, original: Market) -> Iterator[SeriesWarning]:
    """Warn if ``bars`` end before the run's, or seem to be of another instrument."""
    close, known = bars["close"], [each["close"] for each in original.series.values()]
    if (last := close.index[-1]) < (end := min(each.index[-1] for each in known)):
        yield SeriesWarning("", f"is stale: it ends at {last}, and the run's bars at {end}")
    gaps = [relative_difference(close, each.reindex(close.index)) for each in known]
    differs = all(len(gap) and gap.median() > _OTHER_INSTRUMENT for gap in gaps)
    if differs and all(with_history(each, bars) is None for each in original.series.values()):
        yield SeriesWarning("", "may be another instrument: its prices differ from the run's")


def _observed_position(market: Market, position: float) -> float:
    """The target that ``position`` has drifted or been scaled from, which the agent observes."""
    held = float(market.nearest_positions(np.array([position]))[0])
    if market.contract and position % 1:
        raise InvalidInputError(
            Message(option("position"), f" is a whole number of contracts, not {position:g}")
        )
    if market.target_volatility:
        return float(side_levels(market, np.array(position)))
    targets = market.positions
    # In the test, the agent observed the contracts that its margin or cap had left it.
    if market.caps_contracts and targets.min(initial=0) <= position <= targets.max(initial=0):
        return position
    # A limit may have cut a position to any size.
    is_limited = market.contract or market.has_exposure_limits
    if held and (is_limited or 1 / _DRIFT <= position / held <= _DRIFT):
        return held
    if abs(position) <= market.dust:
        return 0.0
    known = ", ".join(f"{each:g}" for each in sorted({0.0, *targets}))
    raise InvalidInputError(
        Message(
            option("position"),
            f" is a share of equity, and {position:g} is not within a factor of {_DRIFT:g} of "
            f"one that the agent can hold: {known}",
        )
    )


def _checked_trade(market: Market, position: float, trade_return: float | None) -> float:
    """Require ``trade_return`` exactly when the agent observes it."""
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
    """The agent's target position, and for a bracket order its stop-loss and take-profit."""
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
    """A row for each choice of each action branch, with its Q-value and CVaR."""

    def per_branch(values: Any) -> list[Any]:
        return values if market.bracket else [values]

    means = per_branch(agent.q_values(observation))
    scalar = agent.settings.head == "scalar"
    tails = None if scalar else per_branch(agent.cvar(observation, level))
    chosen = np.atleast_1d(agent.predict(observation))
    next_bar = _next_bar(agent, observation, level) if agent.settings.counterfactual else None

    def holding(branch: int, index: int) -> int:
        """Where the forecast is of the chosen action, with one branch changed."""
        if not market.bracket:
            return index
        action = np.where(np.arange(len(chosen)) == branch, index, chosen)
        return market.holdings.index(market.single_asset_orders(action[None])[0, 0])

    return [
        {
            "branch": branch,
            "value": float(value),
            "expected_return": float(means[number][index]),
            "cvar": None if tails is None else float(tails[number][index]),
            "chosen": bool(chosen[number] == index),
            **({"next_bar": next_bar[holding(number, index)]} if next_bar else {}),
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
