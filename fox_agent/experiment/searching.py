"""`search`: tune hyperparameters on the validation period with Optuna, and test the winner once."""

from __future__ import annotations

import dataclasses
import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, get_origin

import yaml

from fox_agent.agent.settings import changed_dqn_only_settings
from fox_agent.errors import DamagedFileError, InvalidInputError, SettingError, SettingTypeError
from fox_agent.evaluation import formatting
from fox_agent.experiment.config.resolution import Config, merge, resolve
from fox_agent.experiment.config.schema import (
    SETTINGS,
    convert,
    parse_settings,
    read_yaml,
    required_type,
)
from fox_agent.experiment.config.settings import COUNTERFACTUAL_DEFAULTS, EXPLORING_DEFAULTS
from fox_agent.experiment.data.sources import PathLike, SourceLike
from fox_agent.experiment.execution.parallel import JobRunner, unfinished
from fox_agent.experiment.execution.pipeline import (
    Request,
    announce,
    new_run,
    resumed_run,
    train_and_test,
)
from fox_agent.experiment.execution.progress import Callback, Reporter
from fox_agent.experiment.execution.remote import connected
from fox_agent.experiment.isolation import filtered_warnings
from fox_agent.experiment.messages import Message, option, public_call, warn
from fox_agent.experiment.run import Run
from fox_agent.experiment.store import staging
from fox_agent.experiment.store.folder import RunFolder
from fox_agent.experiment.store.layout import SEARCH, TRIALS, bars_file
from fox_agent.io import checksums
from fox_agent.io.checksums import as_stored
from fox_agent.ranges import Range

if TYPE_CHECKING:
    from fox_agent.experiment.data.dataset import Dataset

_TRIALS, _DEFAULT_TRIALS = Range(at_least=1, at_most=10_000), 20
# Trials are proposed in rounds of a fixed size, so that the number of workers changes nothing.
_ROUND_SIZE = 4

# By setting: {"choices": [...]}, or {"low": ..., "high": ..., "log": ...}.
Space: TypeAlias = dict[str, dict[str, Any]]

# The costs, the bars and the split define the test, and searching seeds would select noise.
SEARCHABLE = (
    *("steps", "gradient_clip_val", "reward", "lookback", "episode_length"),
    *("positions", "sizes", "stop_losses", "take_profits"),
    *(name for name, each in SETTINGS.items() if each.section == "agent" and name != "seed"),
)
# The default search spaces. On prices, each setting matters to both the counterfactual and the
# exploring agent.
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
MAX_VALUES = 10_000
RANDOM_TRIALS = 8
_LOG_SCALE_FROM, _MAX_DRAWS = 10, 300
_FORMS = "a list of values, or a range: (low, high), or low..high on the command line"


@public_call
def search(
    source: SourceLike = None,
    space: Mapping[str, Any] | None = None,
    trials: int | None = None,
    *,
    config: PathLike | Sequence[PathLike] | None = None,
    resume: bool | PathLike | None = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool | Callback | None = True,
    executor: Executor | None = None,
    **settings: Any,
) -> Run:
    """Choose settings by their return on validation, then `train` with the best and test it once.

    Args:
        source: As for `train`, which also describes the other arguments.
        space: The values to try, by setting: a list of them, or a range as ``(low, high)``. None
            tries the horizon, the learning rate and the network's size, and on prices the lookback.
        trials: How many combinations to try. None is 20, or as many as a resumed search had.
    """
    request = Request.of(
        source, config, resume, overwrite, trust, progress, settings, suffix="-search"
    )
    if trials is not None:
        trials = _TRIALS.checked("trials", int, convert("trials", int, trials))
    asked = None if space is None else read_space(space)
    if asked and (both := asked.keys() & {name.replace("-", "_") for name in settings}):
        raise InvalidInputError(f"{min(both)} is both set and searched: leave one out")

    def mark(run: RunFolder) -> None:
        checksums.write_with_checksum(run.path / SEARCH, state)

    if request.old:
        state = _state_of(request.old, asked, trials)
        given = {n: value for n, value in request.given.items() if n not in state["space"]}
        request = dataclasses.replace(request, given=given)
        opened = resumed_run(request, may_grow=False, mark=mark)
    else:
        asked = asked or default_space(request.given)
        _check_space(request.given, asked)
        state = {"space": asked, "wanted": trials or _DEFAULT_TRIALS, "trials": [], "winner": None}
        opened = new_run(request, mark)
    cluster = request.given.get("cluster")
    with filtered_warnings, connected(executor, cluster) as executor, opened as (run, dataset):
        announce(run, dataset, request.reporter)
        if state["winner"] is None:
            _run_trials(run, dataset, state, request.reporter, executor)
            # A killed search may have left some.
            shutil.rmtree(run.path / TRIALS, ignore_errors=True)
            run, dataset = _adopt_winner(run, dataset, state, request.reporter)
        train_and_test(run, dataset, request.reporter, executor)
        return Run(run)


def _state_of(run: RunFolder, space: Space | None, trials: int | None) -> dict[str, Any]:
    """Read the search.json of a search to resume, and check the arguments against it."""
    if not (run.path / SEARCH).exists():
        raise InvalidInputError(Message(f"{run.home} is not a search: ", run.how_to_resume))
    state = checksums.read_with_checksum(run.path / SEARCH)
    if not state["space"].keys() <= {*SEARCHABLE}:  # Other settings can name code.
        raise DamagedFileError(run.path / SEARCH)
    for trial in state["trials"]:
        trial.pop("point", None)  # 0.1.0 also stored each choice by its index.
    if space not in (None, state["space"]):
        raise InvalidInputError(
            Message(f"{run.home} searched other values: leave ", option("space"), " out")
        )
    if trials and trials < len(state["trials"]):
        raise InvalidInputError("a resumed search can take more trials, but not fewer")
    return (
        state if trials in (None, state["wanted"]) else state | {"wanted": trials, "winner": None}
    )


def _check_space(given: dict[str, Any], space: Space) -> None:
    """Refuse a value that no trial could use. One that only clashes with others skips its trial."""
    configs = [resolve(given)]
    for alone in extremes(space):
        try:
            configs.append(resolve(merge(given, alone)))
        except InvalidInputError as error:
            if isinstance(error, SettingError) or len(space) == 1:
                raise
    idle = {name for config in configs for name in changed_dqn_only_settings(config.agent)}
    if all(config.counterfactual for config in configs) and (wasted := idle & space.keys()):
        text = f"learning from counterfactuals has no use for {', '.join(sorted(wasted))}"
        warn(UserWarning(f"{text}, so searching there changes nothing"))


def _with_values(config: Config, values: dict[str, Any]) -> Config:
    """``config`` with ``values``. If they switch the algorithm on prices, its defaults follow."""
    defaults = {name: SETTINGS[name].default for name in EXPLORING_DEFAULTS}
    defaults |= COUNTERFACTUAL_DEFAULTS if config.counterfactual else EXPLORING_DEFAULTS
    defaults = defaults if config.trades else {}
    chosen = {n: v for n, v in config.values().items() if n not in defaults or v != defaults[n]}
    return resolve(merge(chosen, values))


def _run_trials(
    run: RunFolder,
    dataset: Dataset | None,
    state: dict[str, Any],
    reporter: Reporter,
    executor: Executor | None,
) -> None:
    """Train and score rounds of trials, saving ``state`` after each round."""
    from fox_agent.agent.seeding import derived_seed

    space, trials = state["space"], state["trials"]
    with JobRunner.of(run, reporter, executor) as workers:
        while (done := len(trials)) < state["wanted"]:
            first = 0 if done < RANDOM_TRIALS else done - done % _ROUND_SIZE
            stop = min(first + (_ROUND_SIZE if first else RANDOM_TRIALS), state["wanted"])
            seeds = [derived_seed(run.config.seeds[0], "trial", n) for n in range(first, stop)]
            proposed = propose(space, trials[:first], seeds)[done - first :]
            if not proposed:
                reporter.note(f"All {done} combinations have been tried")
                break
            folders = [
                _trial_folder(run, dataset, number, values)
                for number, values in enumerate(proposed, done + 1)
            ]
            workers.train([work for each in folders if each for work in unfinished(each)])
            for values, folder in zip(proposed, folders, strict=True):
                score = _score(folder) if folder else None
                trials.append({"settings": values, "validation_return": score})
                reporter.note(f"Trial {len(trials)}: {_describe_trial(trials[-1])}")
            checksums.write_with_checksum(run.path / SEARCH, state)
            shutil.rmtree(run.path / TRIALS, ignore_errors=True)


def _trial_folder(
    run: RunFolder, dataset: Dataset | None, number: int, values: dict[str, Any]
) -> RunFolder | None:
    """The folder of one trial, with no bar of any test period. None if ``values`` conflict."""
    holdout = {"folds": 1, "learn_validation": False} if dataset else {}
    try:
        config = _with_values(run.config, values | holdout)
        visible = dataset.with_single_fold(config, dataset.folds[0]) if dataset else None
    except InvalidInputError as error:
        warn(UserWarning(f"trial {number} was left out: {error}"))
        return None
    trial = RunFolder(run.path / TRIALS / f"trial-{number}", config, f"trial {number}, ")
    if visible is not None and not visible.is_saved(trial):
        visible.without_code().save(trial)
    if config.desk_bars is not None:
        trial.path.mkdir(parents=True, exist_ok=True)
        staging.link(run.path, trial.path, [bars_file(0)])
    return trial


def _score(trial: RunFolder) -> float | None:
    scores = [trial.training(job)["best"]["validation_return"] for job in trial.jobs]
    return None if None in scores else math.fsum(scores) / len(scores)


def _adopt_winner(
    run: RunFolder, dataset: Dataset | None, state: dict[str, Any], reporter: Reporter
) -> tuple[RunFolder, Dataset | None]:
    """Make the folder that of an ordinary run with the best trial's settings."""
    scores = [trial["validation_return"] for trial in state["trials"]]
    if all(score is None for score in scores):
        raise InvalidInputError(
            "no trial has a return on validation: give values that fit together, and on an env "
            "leave eval_episodes above 0"
        )
    number = scores.index(max(score for score in scores if score is not None)) + 1
    best = state["trials"][number - 1]
    if scores.count(scores[number - 1]) == len(scores) > 1:
        text = (
            "every trial scored the same on validation, so the first is taken: either the agents "
            f"found nothing to act on, or they do not use {', '.join(state['space'])}"
        )
        warn(UserWarning(text))
    reporter.note(f"Trial {number} wins: {_describe_trial(best)}")
    config = _with_values(
        run.config,
        {n: v for n, v in parse_settings(best["settings"]).items() if n in state["space"]},
    )
    winner = dataclasses.replace(run, config=config)
    if config.values() != run.config.values():  # A resumed search may find a new winner.
        run.delete_agents()
    winner.write_config()
    if dataset is not None:
        dataset = dataset.refitted(config, dataset.folds)
        dataset.save_features(winner)
    checksums.write_with_checksum(run.path / SEARCH, state | {"winner": number})
    return winner, dataset


def _describe_trial(trial: dict[str, Any]) -> str:
    settings, score = formatting.settings(trial["settings"]), trial["validation_return"]
    return f"{settings}: " + ("no score" if score is None else f"{score:.4g} on validation")


def default_space(given: Mapping[str, Any]) -> Space:
    """The usual space for the source in ``given``, less the settings that are fixed there."""
    defaults = ENV_SPACE if given.get("env") else PRICE_SPACE
    if not (free := {name: values for name, values in defaults.items() if name not in given}):
        problem = f"{', '.join(defaults)} are all set, which leaves nothing to search: give "
        raise InvalidInputError(Message(problem, option("space")))
    return read_space(free)


def read_space(given: Any) -> Space:
    """Parse and validate the ``space`` argument."""
    if not isinstance(given, Mapping) or not given:
        wanted = 'the values to try by setting, such as {"gamma": [0.7, 0.9]}'
        raise SettingTypeError("space", given, wanted)
    space = {}
    for key, values in given.items():
        name = str(key).replace("-", "_")
        if name not in SEARCHABLE:
            parse_settings({key: None}, SEARCHABLE, "cannot be searched. These can")
        space[name] = _dimension(name, values)
    return as_stored(space)


def extremes(space: Space) -> Iterator[dict[str, Any]]:
    """Each listed value and each end of a range, as a dict of one setting."""
    for name, each in space.items():
        for value in each.get("choices") or (each["low"], each["high"]):
            yield parse_settings({name: value})


def _values_at(space: Space, point: Mapping[str, Any]) -> dict[str, Any]:
    """The settings at ``point``, which gives a choice by its index: Optuna's cannot be lists."""
    listed = {n: each["choices"][point[n]] for n, each in space.items() if "choices" in each}
    return parse_settings({name: listed.get(name, point[name]) for name in space})


def _point_of(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    values = as_stored(values)
    return {
        name: each["choices"].index(values[name]) if "choices" in each else values[name]
        for name, each in space.items()
    }


def propose(
    space: Space, scored: Sequence[Mapping[str, Any]], seeds: Sequence[int]
) -> list[dict[str, Any]]:
    """New settings for each seed, by TPE on the trials ``scored``. Fewer if none is left."""
    import optuna
    from optuna import distributions, samplers

    def distribution(name: str, each: dict[str, Any]) -> Any:
        if "choices" in each:
            return distributions.CategoricalDistribution(range(len(each["choices"])))
        if required_type(SETTINGS[name].hint) is int:
            return distributions.IntDistribution(**each)
        return distributions.FloatDistribution(**each)

    shapes = {name: distribution(name, each) for name, each in space.items()}
    seen = [_point_of(space, trial["settings"]) for trial in scored]
    with _quiet_optuna():
        study = optuna.create_study(direction="maximize")
        for point, trial in zip(seen, scored, strict=True):
            if (score := trial["validation_return"]) is not None:
                done = {"params": point, "distributions": shapes, "value": score}
                study.add_trial(optuna.trial.create_trial(**done))
        for seed in seeds:
            study.sampler = samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True
            )
            at_random = samplers.RandomSampler(seed)
            for _ in range(_MAX_DRAWS):
                if (asked := study.ask(shapes)).params not in seen:
                    seen.append(asked.params)
                    break
                # Training is seeded, so the same point would give the same score again.
                study.tell(asked, state=optuna.trial.TrialState.FAIL)
                study.sampler = at_random
    return [_values_at(space, point) for point in seen[len(scored) :]]


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _dimension(name: str, values: Any) -> dict[str, Any]:
    """Parse one setting's choices or range."""
    kind = required_type(SETTINGS[name].hint)
    if isinstance(values, str):
        values = _from_text(name, values, is_list=get_origin(kind) is tuple)
    if isinstance(values, tuple) and len(values) == 2 and kind in (int, float):
        values = {"low": values[0], "high": values[1]}
    if isinstance(values, Mapping):
        if kind not in (int, float) or values.keys() - {"log"} != {"low", "high"}:
            raise SettingError(f"the space of {name}", values, _FORMS)
        low, high = (parse_settings({name: values[end]})[name] for end in ("low", "high"))
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
            raise SettingError(f"the range of {name}", (low, high), "two rising numbers")
        log = bool(values.get("log", low > 0 and high >= _LOG_SCALE_FROM * low))
        if log and low <= 0:
            raise InvalidInputError(f"the range of {name} must be above 0 for a log scale")
        return {"low": low, "high": high, "log": log}
    if not hasattr(values, "__len__") or not len(values):
        raise SettingError(f"the space of {name}", values, _FORMS)
    if len(values) > MAX_VALUES:
        raise SettingError(f"the number of {name}'s values", len(values), f"at most {MAX_VALUES:,}")
    ordered = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
    return {
        "choices": list(dict.fromkeys(parse_settings({name: value})[name] for value in ordered))
    }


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
