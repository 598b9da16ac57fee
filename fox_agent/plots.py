"""The reports' plots, each as a Matplotlib figure. They change no global plotting state."""

from __future__ import annotations

from typing import Any, Literal

from matplotlib.figure import Figure

from fox_agent.errors import InvalidInputError, SettingError, SettingTypeError
from fox_agent.evaluation.calibration import calibrate_returns
from fox_agent.evaluation.report import comparison, desks, episodes

__all__ = [
    "atoms",
    "calibration",
    "improvement",
    "learning_curves",
    "policy",
    "profits",
    "return_distribution",
    "scores",
]

_COMPARISON, _RUN = "what compare returns", "a run on an env"
_DESK = "a run on FoxHedging-v0, FoxMarketMaking-v0 or FoxExecution-v0"


def learning_curves(result: Any, by: Literal["steps", "seconds"] = "steps") -> Figure:
    """A comparison's IQM with its band, in a panel for each env. Or a run's returns by seed."""
    if by not in ("steps", "seconds"):
        raise SettingError("by", by, "'steps' or 'seconds'")
    if hasattr(type(result), "trainings") and by == "steps":
        return episodes.learning(result.trainings)
    return comparison.learning_curves(_metrics(result, "pairs", _COMPARISON), by)


def scores(result: Any) -> Figure:
    """A comparison's final scores: each agent's IQM with its interval, and a dot for each run."""
    return comparison.scores(_metrics(result, "pairs", _COMPARISON))


def improvement(result: Any) -> Figure:
    """The probability that a run of each agent beats one of a comparison's first agent."""
    return comparison.improvement(_metrics(result, "pairs", _COMPARISON))


def atoms(run: Any) -> Figure:
    """The atoms of a run on an env, at each epoch's end."""
    _metrics(run, "env", _RUN)
    if (figure := episodes.atoms(run.trainings)) is None:
        raise InvalidInputError(
            "this run recorded no atoms: it has the scalar head, or is of 0.1.0"
        )
    return figure


def return_distribution(source: Any) -> Figure:
    """Predicted against realised returns, of a run on an env or of a `C51`, which then plays."""
    return episodes.return_distribution(_calibration(source))


def calibration(source: Any) -> Figure:
    """Where the realised returns fell in their predicted distributions. Flat is calibrated."""
    return episodes.calibration(_calibration(source))


def profits(run: Any) -> Figure:
    """The distribution of an episode's profit at a desk, for the agent and for each rule."""
    return desks.profits(_metrics(run, "desk", _DESK)["desk"])


def policy(run: Any) -> Figure:
    """What the agent and each rule do at a desk, against the observation that matters most."""
    return desks.policy(_metrics(run, "desk", _DESK)["desk"])


def _metrics(result: Any, key: str, wanted: str) -> Any:
    if key not in (metrics := getattr(result, "metrics", {})):
        raise SettingTypeError("the argument", type(result).__name__, wanted)
    return metrics


def _calibration(source: Any) -> dict[str, Any]:
    if hasattr(source, "predicted_returns"):
        fit = calibrate_returns([source.predicted_returns()])
    else:
        fit = _metrics(source, "env", f"{_RUN}, or a C51").get("calibration")
    if fit is None:
        raise InvalidInputError(
            "there is no calibration. It needs a return distribution, and episodes that end or "
            "outlast the discount's horizon. A run of 0.1.0 gets one from evaluate()"
        )
    return fit
