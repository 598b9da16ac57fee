"""Training progress: the `Status` that a callback gets, and the default display."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from fox_agent.errors import SettingTypeError, printable

_LINES_PER_JOB = 5
_REFRESH_SECONDS = 0.25


@dataclass(frozen=True)
class Status:
    """One agent's progress.

    Attributes:
        label: Its name, such as "fold 2, seed 0".
        fold: Its fold, counted from 1.
        seed: Its seed.
        steps: Env steps so far.
        total_steps: Its budget.
        steps_per_second: Since it was started or resumed.
        train_return: The mean return of its latest episodes, once one has ended.
        validation_return: Its latest score on validation, once there is one.
    """

    label: str
    fold: int
    seed: int
    steps: int
    total_steps: int
    steps_per_second: float
    train_return: float | None
    validation_return: float | None

    def __str__(self) -> str:
        return f"{self.label}: {self.steps:,}/{self.total_steps:,} steps  {_summary(self)}"


Callback: TypeAlias = Callable[[Status], object]


def _summary(status: Status) -> str:
    returns = {"return": status.train_return, "validation": status.validation_return}
    figures = [f"{name} {value:.4g}" for name, value in returns.items() if value is not None]
    return "  ".join([f"{status.steps_per_second:,.0f} steps/s", *figures])


class Reporter:
    """Sends progress to stderr or a notebook's cell (True), to a callback, or nowhere."""

    def __init__(self, progress: bool | Callback | None) -> None:
        if not callable(progress) and progress not in (True, False, None):
            raise SettingTypeError("progress", progress, "True, False or a function of a Status")
        self._callback: Callback = progress if callable(progress) else lambda status: None
        self._shown = not callable(progress) and bool(progress)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)

    def note(self, *lines: str) -> None:
        if self._shown and lines:
            self._console.print("\n".join(map(printable, lines)), soft_wrap=True)

    @contextmanager
    def training(self, budgets: Mapping[str, int]) -> Iterator[Callback]:
        """Yield the function to call with the latest status of each agent in ``budgets``."""
        if not self._shown:
            yield self._callback
        elif self._console.is_jupyter:
            with _in_notebook(_ProgressBars(self._console, budgets)) as show:
                yield show
        elif self._console.is_terminal:
            bars = _ProgressBars(self._console, budgets)
            with bars.progress:
                yield bars.show
        else:
            printed = dict.fromkeys(budgets, 0)

            def line(status: Status) -> None:
                part = status.steps * _LINES_PER_JOB // status.total_steps
                if part > printed[status.label]:
                    printed[status.label] = part
                    self.note(str(status))

            yield line


@contextmanager
def _in_notebook(bars: _ProgressBars) -> Iterator[Callback]:
    """Redraws one output of the cell. Rich's own live display would need ipywidgets."""
    from IPython.display import display

    output, drawn = display(bars.table(), display_id=True), time.monotonic()

    def show(status: Status) -> None:
        nonlocal drawn
        bars.show(status)
        if time.monotonic() - drawn > _REFRESH_SECONDS:
            output.update(bars.table())
            drawn = time.monotonic()

    try:
        yield show
    finally:
        output.update(bars.table())


class _ProgressBars:
    """A bar for each agent that is training, under one for them all."""

    def __init__(self, console: Console, budgets: Mapping[str, int]) -> None:
        self.progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.completed:,}/{task.total:,}"),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=console,
            refresh_per_second=1 / _REFRESH_SECONDS,
        )
        labels, self._steps = list(budgets), dict.fromkeys(budgets, 0)
        self._several = len(labels) > 1
        name = f"{len(labels)} agents" if self._several else labels[0]
        self._overall = self.progress.add_task(name, total=sum(budgets.values()), figures="")
        self._tasks: dict[str, TaskID] = {} if self._several else {labels[0]: self._overall}

    def table(self) -> object:
        return self.progress.make_tasks_table(self.progress.tasks)

    def show(self, status: Status) -> None:
        label, total, progress = status.label, status.total_steps, self.progress
        if label not in self._tasks:
            self._tasks[label] = progress.add_task(label, total=total, figures="")
        self._steps[label] = steps = min(status.steps, total)
        visible = steps < total or not self._several
        task = self._tasks[label]
        progress.update(task, completed=steps, figures=_summary(status), visible=visible)
        progress.update(self._overall, completed=sum(self._steps.values()))
