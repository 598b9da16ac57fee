"""`compare`: train several agents on the same envs and seeds, and say which differ."""

from __future__ import annotations

import dataclasses
import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import cloudpickle

from fox_agent.agent.rollout.env_source import find_spec
from fox_agent.errors import InvalidInputError, SettingError
from fox_agent.experiment.comparison import result
from fox_agent.experiment.comparison.agents import agents_of
from fox_agent.experiment.comparison.entry import Entry
from fox_agent.experiment.comparison.fingerprint import fingerprint
from fox_agent.experiment.comparison.result import Comparison
from fox_agent.experiment.comparison.tasks import Task, tasks_of
from fox_agent.experiment.config.schema import convert
from fox_agent.experiment.config.settings import MAX_AGENTS, ComparisonSettings
from fox_agent.experiment.data.sources import PathLike
from fox_agent.experiment.execution.parallel import JobRunner
from fox_agent.experiment.execution.progress import Callback, Reporter
from fox_agent.experiment.execution.remote import connected
from fox_agent.experiment.isolation import filtered_warnings
from fox_agent.experiment.messages import Message, option, public_call
from fox_agent.experiment.store import owner, staging


@public_call
def compare(
    agents: Mapping[str, Any] | Sequence[str],
    envs: Any,
    seeds: int = ComparisonSettings.seeds,
    steps: int = ComparisonSettings.steps,
    out: PathLike | None = None,
    *,
    seed: int = ComparisonSettings.seed,
    episodes: int = ComparisonSettings.episodes,
    evaluations: int = ComparisonSettings.evaluations,
    confidence: float = ComparisonSettings.confidence,
    jobs: int | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    progress: bool | Callback | None = True,
) -> Comparison:
    """Train every agent on every env and seed, score them alike, and test each pair.

    Args:
        agents: By name: a dict of `C51`'s settings; a function of ``(env, seed)`` that returns an
            untrained `C51` or Stable-Baselines3 model; a rule from observations to actions; or one
            of the command's names, such as "sb3-dqn-per". The headline is against the first.
        envs: An id, a function that makes an env, or a `Task`. Or a list of them, or a dict.
        seeds: Runs of each agent on each env.
        steps: Env steps of each run.
        out: The folder. None makes a new one under runs/. Runs that it holds are not repeated, so
            the same call resumes, and one with more seeds, agents or envs extends it.
        seed: The first seed.
        episodes: Greedy episodes in each evaluation.
        evaluations: Points of each learning curve. The last is the run's score.
        confidence: Of each interval, and of the verdicts taken together.
        jobs: Runs at once, each in a process. None is one per core.
        cluster: The address of a Dask scheduler.
        executor: Makes the runs, in place of this machine's processes.
        progress: Whether to show progress, or a function to call with each `Status` instead.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM. The finished runs are kept.
    """
    settings = ComparisonSettings(seeds, steps, seed, episodes, evaluations, confidence, jobs)
    reporter, out = Reporter(progress), convert("out", str | None, out)
    agents, tasks = agents_of(agents), tasks_of(envs, settings.steps)
    if (count := len(agents) * len(tasks) * settings.seeds) > MAX_AGENTS:
        raise SettingError("agents times envs times seeds", count, f"at most {MAX_AGENTS:,}")
    if executor is not None or cluster or settings.jobs != 1:
        _check_picklable(agents, tasks)
    if out is not None:
        result.check_folder(Path(out))
    with filtered_warnings, connected(executor, cluster) as executor:
        stem = re.sub(r"[^\w-]+", "_", next(iter(tasks)))[:60].strip("-_")
        folder = owner.new_folder(f"{stem}-compare") if out is None else Path(out)
        with staging.locked(folder):
            result.mark_folder(folder)
            entries = _entries(agents, tasks, settings, folder)
            # Seed by seed, so that an agent that cannot run fails early. Twins share their runs.
            in_order = (entries[key] for key in sorted(entries, key=lambda key: key[2]))
            missing = {entry.path: entry for entry in in_order if entry.result() is None}
            reporter.note(f"Folder: {folder}", f"{len(missing):,} of {count:,} runs to make")
            resume = Message(
                f"the same call with out={str(folder)!r}",
                command=f"the same command with --out {shlex.quote(str(folder))}",
            )
            with JobRunner(folder, resume, reporter, executor, settings.jobs) as workers:
                workers.train([*missing.values()])
            runs = [
                dict(zip(("agent", "env", "seed"), key, strict=True)) | (entry.result() or {})
                for key, entry in entries.items()
            ]
            bounds = {name: task.bounds for name, task in tasks.items()}
            played = settings.episodes * any(task.score is None for task in tasks.values())
            metrics = result.summarise(runs, bounds, played, settings.confidence)
            comparison = Comparison(folder, metrics)
            comparison.write()
            return comparison


def _entries(
    agents: Mapping[str, Any], tasks: Mapping[str, Task], settings: ComparisonSettings, folder: Path
) -> dict[tuple[str, str, int], Entry]:
    """Each run by agent, env and seed. Its file is named by all that its result depends on."""
    evaluation = settings.episodes, settings.evaluations
    agent_digests = {name: fingerprint(agent) for name, agent in agents.items()}
    task_digests = {name: fingerprint(_definition(task)) for name, task in tasks.items()}
    entries = {}
    for agent, env in itertools.product(agents, tasks):
        digest = fingerprint([agent_digests[agent], task_digests[env], evaluation])[:20]
        for seed in range(settings.seed, settings.seed + settings.seeds):
            label = f"{agent}, {env}, seed {seed}" if len(tasks) > 1 else f"{agent}, seed {seed}"
            path = (folder / result.RUNS / f"{digest}-{seed}.json").absolute()
            entry = Entry(label, path, agents[agent], tasks[env], seed, *evaluation)
            entries[agent, env, seed] = entry
    return entries


def _definition(task: Task) -> Any:
    """What a task's runs depend on. An id may have been registered again with another env."""
    spec = find_spec(task.env) if isinstance(task.env, str) else None
    registered = spec and (spec.entry_point, spec.kwargs, spec.max_episode_steps)
    return dataclasses.replace(task, bounds=None), registered


def _check_picklable(agents: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
    for name, value in (*agents.items(), *tasks.items()):
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            problem = f"{name} cannot be sent to another process ({error}): make that inside its "
            raise InvalidInputError(
                Message(problem, "function, or use ", option("jobs", 1))
            ) from None
