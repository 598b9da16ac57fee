"""The figures of a run at a desk, from the "desk" entry of its metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fox_agent.evaluation.report.charts import AGENT, BASELINE
from fox_agent.evaluation.report.figures import panels


def profits(desk: Mapping[str, Any]) -> Figure:
    """The distribution of an episode's profit, with a dotted line at each policy's CVaR."""
    histogram, rows = desk["histogram"], {"agent": desk["agent"]} | desk["rules"]
    edges = histogram["edges"]
    with panels() as (figure, (axes,)):
        for name, colour in _colours(desk).items():
            style: Any = {"fill": True, "alpha": 0.45} if name == "agent" else {"lw": 1.2}
            axes.stairs(histogram["shares"][name], edges, color=colour, label=name, **style)
            axes.axvline(rows[name]["cvar"], color=colour, lw=1.1, ls=":")
        axes.set(xlabel=f"Profit, in {desk['unit']}", ylabel="Episodes", xlim=(edges[0], edges[-1]))
        axes.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    return figure


def policy(desk: Mapping[str, Any]) -> Figure:
    """Each policy's mean action. The agent's band runs from its first decile to its last."""
    picture = desk["picture"]
    with panels() as (figure, (axes,)):
        for name, colour in _colours(desk).items():
            x, low, mean, high = np.reshape(picture["lines"][name], (-1, 4)).T
            axes.plot(x, mean, color=colour, label=name, lw=2 if name == "agent" else 1.2)
            if name == "agent":
                axes.fill_between(x, low, high, color=colour, alpha=0.18, lw=0)
        axes.set(xlabel=picture["x"], ylabel=picture["y"])
    return figure


def _colours(desk: Mapping[str, Any]) -> dict[str, str]:
    others = zip(reversed(desk["rules"]), (BASELINE, "#009e73", "#9aa3ad"), strict=False)
    return {"agent": AGENT} | dict(others)
