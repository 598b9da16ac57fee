"""One run of a comparison: an agent, an env and a seed."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fox_agent import __version__
from fox_agent.agent.seeding import derived_seed
from fox_agent.errors import DamagedFileError, InvalidInputError
from fox_agent.experiment.comparison.agents import FromSettings
from fox_agent.experiment.comparison.contestants import Contestant, contestant_of
from fox_agent.experiment.comparison.evaluator import Evaluator
from fox_agent.experiment.comparison.tasks import Task
from fox_agent.experiment.execution.progress import Callback, Status
from fox_agent.experiment.execution.work import Work
from fox_agent.experiment.interrupts import Stopped
from fox_agent.experiment.isolation import isolated
from fox_agent.io import checksums

_STATUS_SECONDS = 0.25
# Stable-Baselines3 draws from the global generators, so threads of one process take turns.
_GLOBAL_GENERATORS = threading.RLock()


class Entry(Work):
    """Trains an agent, scores it ``evaluations`` times, and writes the result to ``path``."""

    def __init__(
        self,
        label: str,
        path: Path,
        agent: Any,
        task: Task,
        seed: int,
        episodes: int,
        evaluations: int,
    ) -> None:
        super().__init__(label, task.steps or 0, [task.env] if isinstance(task.env, str) else [])
        self.path, self._agent, self._task, self._seed = path, agent, task, seed
        self._episodes, self._evaluations = episodes, min(evaluations, self.total_steps)

    def result(self) -> dict[str, Any] | None:
        """The stored result, or None if the run has to be made."""
        try:
            return checksums.read_with_checksum(self.path)
        except (FileNotFoundError, DamagedFileError):
            return None

    def run(self, report: Callback, must_stop: Callable[[], bool]) -> None:
        self.store(self._measure(report, must_stop))

    def run_remotely(self, *inputs: bytes) -> tuple[dict[str, Any], Status]:
        statuses: list[Status] = []
        return self._measure(statuses.append, lambda: False), statuses[-1]

    def store(self, outputs: dict[str, Any]) -> None:
        checksums.write_with_checksum(self.path, outputs)

    def _measure(self, report: Callback, must_stop: Callable[[], bool]) -> dict[str, Any]:
        if must_stop():
            raise Stopped
        with _seeded(self._seed), isolated(1), ExitStack() as stack:
            evaluator = stack.enter_context(
                closing(Evaluator(self._task, self._episodes, self._seed))
            )
            contestant = self._build(self._seed, evaluator, stack)
            own_seed = contestant.seed
            if own_seed not in (None, self._seed):
                with _seeded(self._seed + 1):
                    if self._build(self._seed + 1, evaluator, stack).seed == own_seed:
                        raise InvalidInputError(
                            f"the agent's seed is always {own_seed}, so its runs would be copies "
                            "of one: pass on the seed that its function is given"
                        )
            curve = self._learn(contestant, evaluator, report, must_stop)
        return {"version": __version__, "steps": contestant.steps, "curve": curve}

    def _build(self, seed: int, evaluator: Evaluator, stack: ExitStack) -> Contestant:
        if isinstance(self._agent, FromSettings):
            return contestant_of(self._agent.build(self._task, seed), evaluator.envs)
        env = stack.enter_context(closing(self._task.make()))
        # A function that forgets its seed still repeats exactly.
        env.reset(seed=derived_seed(seed, "env"))
        env.action_space.seed(derived_seed(seed, "actions"))
        return contestant_of(self._agent(env, seed), evaluator.envs)

    def _learn(
        self,
        contestant: Contestant,
        evaluator: Evaluator,
        report: Callback,
        must_stop: Callable[[], bool],
    ) -> list[dict[str, float]]:
        """Score the policy as it stood at each mark. The clock stops for the evaluations."""
        total, count = self.total_steps, self._evaluations
        marks = [total * number // count for number in range(1, count + 1)]
        curve: list[dict[str, float]] = []
        started = reported = time.perf_counter()

        def progress(steps: int) -> None:
            nonlocal started, reported
            now = time.perf_counter()
            seconds, due = now - started, [mark for mark in marks[len(curve) :] if mark < steps]
            if due:
                score = evaluator(contestant.act)
                curve.extend({"steps": mark, "seconds": seconds, "score": score} for mark in due)
                started += time.perf_counter() - now
            if due or now - reported > _STATUS_SECONDS:
                reported, done = now, min(steps, total)
                latest, speed = curve[-1]["score"] if curve else None, done / max(seconds, 1e-3)
                report(Status(self.label, 1, self._seed, done, total, speed, None, latest))
                if len(curve) < count and must_stop():
                    raise Stopped

        contestant.learn(total, progress)
        progress(total + 1)
        return curve


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and restore them afterwards."""
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
