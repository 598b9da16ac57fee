"""`search`: try settings on the validation period, and test the winner once."""

from __future__ import annotations

import dataclasses
import math
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from fox_agent.agent.settings import idle_with_counterfactuals
from fox_agent.errors import DamagedFileError, InvalidInputError, SettingError
from fox_agent.experiment import search_space
from fox_agent.experiment.config import SETTINGS, Config, merge, resolve
from fox_agent.experiment.folder import RunFolder
from fox_agent.experiment.layout import SEARCH, TRIALS
from fox_agent.experiment.messages import Message, caution, option
from fox_agent.experiment.parallel import Workers, unfinished
from fox_agent.experiment.progress import Callback, Reporter
from fox_agent.experiment.remote import connected
from fox_agent.experiment.run import Run
from fox_agent.experiment.search_space import RANDOM_TRIALS, SEARCHABLE, Space, values_of
from fox_agent.experiment.settings import PRICE_AGENT_DEFAULTS, TABLE_AGENT_DEFAULTS
from fox_agent.experiment.sources import SourceLike
from fox_agent.experiment.training import PathLike, Request, announce, finish, resumed, started
from fox_agent.experiment.values import convert
from fox_agent.io import checksums
from fox_agent.ranges import Range

if TYPE_CHECKING:
    from fox_agent.experiment.dataset import Dataset

_TRIALS, _USUAL_TRIALS = Range(at_least=1, at_most=10_000), 20
# Trials are proposed in rounds of a fixed size, so that the number of workers changes nothing.
_ROUND = 4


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
    asked = None if space is None else search_space.read_space(space)
    if asked and (both := asked.keys() & {name.replace("-", "_") for name in settings}):
        raise InvalidInputError(f"{min(both)} is both set and searched: leave one out")

    def mark(run: RunFolder) -> None:
        checksums.write_signed(run.path / SEARCH, state)

    if request.old:
        state = _state_of(request.old, asked, trials)
        given = {n: value for n, value in request.given.items() if n not in state["space"]}
        request = dataclasses.replace(request, given=given)
        opened = resumed(request, may_grow=False, mark=mark)
    else:
        asked = asked or search_space.default_space(request.given)
        _check_space(request.given, asked)
        state = {"space": asked, "wanted": trials or _USUAL_TRIALS, "trials": [], "winner": None}
        opened = started(request, mark)
    with connected(executor, request.given.get("cluster")) as executor, opened as (run, dataset):
        announce(run, dataset, request.reporter)
        if state["winner"] is None:
            _run_trials(run, dataset, state, request.reporter, executor)
            shutil.rmtree(run.path / TRIALS, ignore_errors=True)  # What a kill left of them.
            run, dataset = _adopt_winner(run, dataset, state, request.reporter)
        return finish(run, dataset, request.reporter, executor)


def _state_of(run: RunFolder, space: Space | None, trials: int | None) -> dict[str, Any]:
    if not (run.path / SEARCH).exists():
        raise InvalidInputError(Message(f"{run.home} is not a search: ", run.how_to_resume))
    state = checksums.read_signed(run.path / SEARCH)
    if not state["space"].keys() <= {*SEARCHABLE}:  # Other settings can name code.
        raise DamagedFileError(run.path / SEARCH)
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
    """Refuse a value that no trial could use. One that only clashes with others costs its trial."""
    configs = [resolve(given)]
    for alone in search_space.extremes(space):
        try:
            configs.append(resolve(merge(given, alone)))
        except InvalidInputError as error:
            if isinstance(error, SettingError) or len(space) == 1:
                raise
    idle = {name for config in configs for name in idle_with_counterfactuals(config.agent)}
    if all(config.counterfactual for config in configs) and (wasted := idle & space.keys()):
        text = f"learning from counterfactuals has no use for {', '.join(sorted(wasted))}"
        caution(UserWarning(f"{text}, so searching there changes nothing"))


def _varied(config: Config, values: dict[str, Any]) -> Config:
    """``config`` with ``values``. If they call for the other price agent, it gets its defaults."""
    usual = {name: SETTINGS[name].default for name in PRICE_AGENT_DEFAULTS}
    usual |= TABLE_AGENT_DEFAULTS if config.counterfactual else PRICE_AGENT_DEFAULTS
    usual = usual if config.trades else {}
    chosen = {n: v for n, v in config.values().items() if n not in usual or v != usual[n]}
    return resolve(merge(chosen, values))


def _run_trials(
    run: RunFolder,
    dataset: Dataset | None,
    state: dict[str, Any],
    reporter: Reporter,
    executor: Executor | None,
) -> None:
    from fox_agent.agent.seeding import derived_seed

    space, trials = state["space"], state["trials"]
    with Workers(run, reporter, executor) as workers:
        while (done := len(trials)) < state["wanted"]:
            first = 0 if done < RANDOM_TRIALS else done - done % _ROUND
            stop = min(first + (_ROUND if first else RANDOM_TRIALS), state["wanted"])
            seeds = [derived_seed(run.config.seeds[0], "trial", n) for n in range(first, stop)]
            points = search_space.propose(space, trials[:first], seeds)[done - first :]
            if not points:
                reporter.note(f"All {done} combinations have been tried")
                break
            folders = [
                _trial(run, dataset, number, values_of(space, point))
                for number, point in enumerate(points, done + 1)
            ]
            workers.train([task for each in folders if each for task in unfinished(each)])
            for point, folder in zip(points, folders, strict=True):
                values, score = values_of(space, point), _score(folder) if folder else None
                trials.append({"point": point, "settings": values, "validation_return": score})
                reporter.note(f"Trial {len(trials)}: {_in_words(trials[-1])}")
            checksums.write_signed(run.path / SEARCH, state)
            shutil.rmtree(run.path / TRIALS, ignore_errors=True)


def _trial(
    run: RunFolder, dataset: Dataset | None, number: int, values: dict[str, Any]
) -> RunFolder | None:
    """A folder whose bars end where the first test period begins, or None if ``values`` clash."""
    blind = {"folds": 1, "learn_validation": False} if dataset else {}
    try:
        config = _varied(run.config, values | blind)
        visible = dataset.refolded(config, dataset.folds[0]) if dataset else None
    except InvalidInputError as error:
        caution(UserWarning(f"trial {number} was left out: {error}"))
        return None
    trial = RunFolder(run.path / TRIALS / f"trial-{number}", config, f"trial {number}, ")
    if visible is not None and not visible.is_saved(trial):
        visible.without_code().save(trial)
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
        caution(UserWarning(text))
    reporter.note(f"Trial {number} wins: {_in_words(best)}")
    config = _varied(run.config, values_of(state["space"], best["point"]))
    winner = dataclasses.replace(run, config=config)
    if config.values() != run.config.values():  # A longer search may unseat a tested winner.
        run.forget_agents()
    winner.write_config()
    if dataset is not None:
        dataset = dataset.refitted(config, dataset.folds)
        dataset.save_features(winner)
    checksums.write_signed(run.path / SEARCH, state | {"winner": number})
    return winner, dataset


def _in_words(trial: dict[str, Any]) -> str:
    settings = ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in trial["settings"].items()
    )
    score = trial["validation_return"]
    return f"{settings}: " + ("no score" if score is None else f"{score:.4g} on validation")
