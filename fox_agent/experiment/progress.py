"""Progress on stderr: live bars on a terminal, and an occasional line in a log."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from fox_agent.experiment.folder import Job, RunFolder

_LINES_PER_JOB = 5


@dataclass(frozen=True)
class Status:
    job: Job
    steps: int
    steps_per_second: float
    train_return: float | None
    validation_return: float | None

    def __str__(self) -> str:
        returns = {"return": self.train_return, "validation": self.validation_return}
        figures = [f"{name} {value:.4g}" for name, value in returns.items() if value is not None]
        return "  ".join([f"{self.steps_per_second:,.0f} steps/s", *figures])


@contextmanager
def progress_display(
    run: RunFolder, jobs: Sequence[Job], quiet: bool
) -> Iterator[Callable[[Status], None]]:
    """Yield the function to call with each job's latest status."""
    console = Console(stderr=True, markup=False, highlight=False)
    total = run.config.epochs * run.config.agent.steps_per_epoch
    if quiet:
        yield lambda status: None
    elif console.is_terminal:
        columns = (
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.completed:,}/{task.total:,}"),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        with Progress(*columns, console=console, refresh_per_second=4) as progress:
            yield _Bars(progress, run, jobs, total).show
    else:
        printed = dict.fromkeys(jobs, 0)

        def line(status: Status) -> None:
            if (part := status.steps * _LINES_PER_JOB // total) > printed[status.job]:
                printed[status.job] = part
                text = f"{run.label(status.job)}: {status.steps:,}/{total:,} steps  {status}"
                console.print(text, soft_wrap=True)

        yield line


class _Bars:
    """A bar for each job that is running, under one for them all."""

    def __init__(self, progress: Progress, run: RunFolder, jobs: Sequence[Job], total: int) -> None:
        self._progress, self._run, self._total = progress, run, total
        self._steps = dict.fromkeys(jobs, 0)
        self._several = len(jobs) > 1
        name = f"{len(jobs)} agents" if self._several else run.label(jobs[0])
        self._overall = progress.add_task(name, total=total * len(jobs), figures="")
        self._tasks: dict[Job, TaskID] = {} if self._several else {jobs[0]: self._overall}

    def show(self, status: Status) -> None:
        job, progress = status.job, self._progress
        if job not in self._tasks:
            self._tasks[job] = progress.add_task(
                self._run.label(job), total=self._total, figures=""
            )
        self._steps[job] = steps = min(status.steps, self._total)
        visible = steps < self._total or not self._several
        progress.update(self._tasks[job], completed=steps, figures=str(status), visible=visible)
        progress.update(self._overall, completed=sum(self._steps.values()))
