"""Train an agent on prices or an env, test it, predict with it, and compare agents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fox_agent.experiment.backtesting import backtest
    from fox_agent.experiment.comparing import compare
    from fox_agent.experiment.comparison.result import Comparison
    from fox_agent.experiment.comparison.tasks import Task
    from fox_agent.experiment.execution.progress import Status
    from fox_agent.experiment.interrupts import Interrupted
    from fox_agent.experiment.run import Results, Run
    from fox_agent.experiment.searching import search
    from fox_agent.experiment.training import train, walk_forward

__all__ = [
    "Comparison",
    "Interrupted",
    "Results",
    "Run",
    "Status",
    "Task",
    "backtest",
    "compare",
    "search",
    "train",
    "walk_forward",
]

# Imported on first use, so that the command line's help loads only the settings.
_HOMES = {
    "Comparison": "comparison.result",
    "Interrupted": "interrupts",
    "Results": "run",
    "Run": "run",
    "Status": "execution.progress",
    "Task": "comparison.tasks",
    "backtest": "backtesting",
    "compare": "comparing",
    "search": "searching",
    "train": "training",
    "walk_forward": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
