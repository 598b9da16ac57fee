"""The values that a search may try, and Optuna's choice among them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, get_origin

import yaml

from fox_agent.errors import InvalidInputError, SettingError, SettingTypeError
from fox_agent.experiment.config import SETTINGS, checked
from fox_agent.experiment.messages import Message, option
from fox_agent.experiment.values import read_yaml, required_type
from fox_agent.io.checksums import as_stored

# By setting: {"choices": [...]}, or {"low": ..., "high": ..., "log": ...}.
Space: TypeAlias = dict[str, dict[str, Any]]

# The costs, the bars and the split are the terms of the test, and a seed is luck.
SEARCHABLE = (
    *("steps", "gradient_clip_val", "reward", "lookback", "episode_length"),
    *("positions", "sizes", "stop_losses", "take_profits"),
    *(name for name, each in SETTINGS.items() if each.section == "agent" and name != "seed"),
)
# What is searched when no space is given. On prices, each of these matters both to the agent that
# learns from counterfactuals and to the one that explores.
PRICE_SPACE = {
    "lookback": [16, 32, 64, 128],
    "gamma": [0.5, 0.7, 0.9, 0.97],
    "learning_rate": (1e-4, 3e-3),
    "hidden_sizes": [[16], [32, 32], [64, 64]],
}
ENV_SPACE = {
    "gamma": [0.95, 0.99, 0.997],
    "learning_rate": (1e-4, 3e-3),
    "n_steps": [1, 3, 5],
    "hidden_sizes": [[64, 64], [128, 128], [256, 256]],
}
MOST_VALUES = 10_000
RANDOM_TRIALS = 8
_LOG_SCALE_FROM, _DRAWS = 10, 300
_FORMS = "a list of values, or a range: (low, high), or low..high on the command line"


def default_space(given: Mapping[str, Any]) -> Space:
    """The usual space for the source in ``given``, less the settings that are fixed there."""
    usual = ENV_SPACE if given.get("env") else PRICE_SPACE
    if not (free := {name: values for name, values in usual.items() if name not in given}):
        problem = f"{', '.join(usual)} are all set, which leaves nothing to search: give "
        raise InvalidInputError(Message(problem, option("space")))
    return read_space(free)


def read_space(given: Any) -> Space:
    if not isinstance(given, Mapping) or not given:
        wanted = 'the values to try by setting, such as {"gamma": [0.7, 0.9]}'
        raise SettingTypeError("space", given, wanted)
    space = {}
    for key, values in given.items():
        name = str(key).replace("-", "_")
        if name not in SEARCHABLE:
            checked({key: None}, SEARCHABLE, "cannot be searched. These can")
        space[name] = _dimension(name, values)
    return as_stored(space)


def extremes(space: Space) -> Iterator[dict[str, Any]]:
    """Each listed value and each end of a range, by itself."""
    for name, each in space.items():
        for value in each.get("choices") or (each["low"], each["high"]):
            yield checked({name: value})


def values_of(space: Space, point: Mapping[str, Any]) -> dict[str, Any]:
    """A point gives a listed value by its place, since Optuna cannot hold a list of numbers."""
    listed = {n: each["choices"][point[n]] for n, each in space.items() if "choices" in each}
    return checked({name: listed.get(name, point[name]) for name in space})


def propose(
    space: Space, scored: Sequence[Mapping[str, Any]], seeds: Sequence[int]
) -> list[dict[str, Any]]:
    """A new point for each seed, by TPE on the trials ``scored``. Fewer if none is left."""
    import optuna
    from optuna import distributions, samplers

    def distribution(name: str, each: dict[str, Any]) -> Any:
        if "choices" in each:
            return distributions.CategoricalDistribution(range(len(each["choices"])))
        if required_type(SETTINGS[name].hint) is int:
            return distributions.IntDistribution(**each)
        return distributions.FloatDistribution(**each)

    shapes = {name: distribution(name, each) for name, each in space.items()}
    seen = [trial["point"] for trial in scored]
    with _quiet():
        study = optuna.create_study(direction="maximize")
        for trial in scored:
            if (score := trial["validation_return"]) is not None:
                done = {"params": trial["point"], "distributions": shapes, "value": score}
                study.add_trial(optuna.trial.create_trial(**done))
        for seed in seeds:
            study.sampler = samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True
            )
            at_random = samplers.RandomSampler(seed)
            for _ in range(_DRAWS):
                if (asked := study.ask(shapes)).params not in seen:
                    seen.append(asked.params)
                    break
                # Training is seeded, so the same point would give the same score again.
                study.tell(asked, state=optuna.trial.TrialState.FAIL)
                study.sampler = at_random
    return seen[len(scored) :]


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _dimension(name: str, values: Any) -> dict[str, Any]:
    kind = required_type(SETTINGS[name].hint)
    if isinstance(values, str):
        values = _from_text(name, values, is_list=get_origin(kind) is tuple)
    if isinstance(values, tuple) and len(values) == 2 and kind in (int, float):
        values = {"low": values[0], "high": values[1]}
    if isinstance(values, Mapping):
        if kind not in (int, float) or values.keys() - {"log"} != {"low", "high"}:
            raise SettingError(f"the space of {name}", values, _FORMS)
        low, high = (checked({name: values[end]})[name] for end in ("low", "high"))
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
            raise SettingError(f"the range of {name}", (low, high), "two rising numbers")
        log = bool(values.get("log", low > 0 and high >= _LOG_SCALE_FROM * low))
        if log and low <= 0:
            raise InvalidInputError(f"the range of {name} must be above 0 for a log scale")
        return {"low": low, "high": high, "log": log}
    if not hasattr(values, "__len__") or not len(values):
        raise SettingError(f"the space of {name}", values, _FORMS)
    if len(values) > MOST_VALUES:
        raise SettingError(
            f"the number of {name}'s values", len(values), f"at most {MOST_VALUES:,}"
        )
    ordered = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
    return {"choices": list(dict.fromkeys(checked({name: value})[name] for value in ordered))}


def _from_text(name: str, text: str, is_list: bool) -> Any:
    if ".." in text:
        low, _, high = text.partition("..")
        return {"low": low, "high": high}
    try:
        values = read_yaml(f"[{text}]")
    except yaml.YAMLError:
        raise SettingError(f"the space of {name}", text, _FORMS) from None
    if len(values) == 1 and isinstance(inner := values[0], list):
        return inner if not is_list or any(isinstance(each, list) for each in inner) else values
    return values
