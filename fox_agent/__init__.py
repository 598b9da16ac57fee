"""A C51 agent for Lightning that needs no value range."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fox_agent.agent.c51 import C51
    from fox_agent.agent.model.heads import CategoricalHead, Head, Loss, ScalarHead
    from fox_agent.agent.rollout.exploration import Decision, EpsilonGreedy, Exploration, Outcome
    from fox_agent.agent.rollout.logs import Logs
    from fox_agent.agent.settings import C51Settings

__all__ = [
    "C51",
    "C51Settings",
    "CategoricalHead",
    "Decision",
    "EpsilonGreedy",
    "Exploration",
    "Head",
    "Logs",
    "Loss",
    "Outcome",
    "ScalarHead",
]
__version__ = "0.1.0"

# Imported on first use, so that replay and the command line's help load no Lightning.
_EXPORTS = {
    "c51": ["C51"],
    "settings": ["C51Settings"],
    "model.heads": ["CategoricalHead", "Head", "Loss", "ScalarHead"],
    "rollout.exploration": ["Decision", "EpsilonGreedy", "Exploration", "Outcome"],
    "rollout.logs": ["Logs"],
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"fox_agent.agent.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
