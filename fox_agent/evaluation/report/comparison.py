"""The figures and the report of a comparison, from the content of its comparison.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fox_agent.evaluation import aggregates
from fox_agent.evaluation.report.charts import HALF, INK
from fox_agent.evaluation.report.figures import label, palette, panels, steps_axis
from fox_agent.evaluation.report.templates import render

Metrics = Mapping[str, Any]


def render_comparison(metrics: Metrics) -> str:
    curves = {
        env: [learning_curves(metrics, by, env) for by in ("steps", "seconds")]
        for env in metrics["envs"]
    }
    return render(
        "comparison",
        m=metrics,
        colours=palette(metrics["agents"]),
        curves=curves,
        scores=scores(metrics),
        improvement=improvement(metrics),
        has_bands=len(metrics["seeds"]) >= aggregates.MIN_SEEDS,
        budgets={run["env"]: run["curve"][-1]["steps"] for run in metrics["runs"]},
    )


def learning_curves(metrics: Metrics, by: str, only: str | None = None) -> Figure:
    """A panel for each env, or a bare one for ``only``."""
    envs = [*metrics["envs"]] if only is None else [only]
    with panels(envs if only is None else [""], legend=only is None) as (figure, all_axes):
        for axes, env in zip(all_axes, envs, strict=True):
            for agent, colour in palette(metrics["agents"]).items():
                runs = [
                    run for run in metrics["runs"] if (run["agent"], run["env"]) == (agent, env)
                ]
                x, y = (
                    np.array([[p[key] for p in run["curve"]] for run in runs]).T
                    for key in (by, "score")
                )
                low, high = aggregates.iqm_interval(y[:, None], metrics["confidence"])
                if np.isnan(low).any():
                    low, high = y.min(1), y.max(1)
                x, middle = np.median(x, 1), aggregates.iqm(y[:, None])
                if runs[0]["steps"]:
                    axes.plot(x, middle, color=colour, label=label(agent), marker=".", ms=4)
                    axes.fill_between(x, low, high, color=colour, alpha=0.16, lw=0)
                else:  # A fixed rule takes no steps.
                    axes.axhline(middle[-1], color=colour, label=label(agent), ls=(0, (4, 3)))
                    axes.axhspan(low[-1], high[-1], color=colour, alpha=0.1, lw=0)
            axes.set(xlabel="Seconds of training", ylabel="Score, IQM", xlim=(0, None))
            if by == "steps":
                steps_axis(axes)
    return figure


def scores(metrics: Metrics) -> Figure:
    """Each agent's IQM and its interval, over a dot for each run."""
    rows, colours = metrics["summary"], palette(metrics["agents"])
    is_pooled = len(metrics["envs"]) > 1
    with panels(size=(HALF[0], 0.9 + 0.4 * len(rows))) as (figure, (axes,)):
        _intervals(axes, rows, "iqm", [label(name) for name in colours], [*colours.values()])
        for place, (agent, colour) in enumerate(colours.items()):
            runs = [run for run in metrics["runs"] if run["agent"] == agent]
            values = np.array([run["curve"][-1]["score"] for run in runs])
            if is_pooled:
                values = aggregates.normalised(
                    values, [metrics["envs"][run["env"]] for run in runs]
                )
            offsets = np.linspace(0.2, 0.36, len(values))
            axes.scatter(values, place + offsets, s=7, color=colour, alpha=0.55, lw=0)
        axes.set_xlabel("Normalised score" if is_pooled else "Score")
    return figure


def improvement(metrics: Metrics) -> Figure:
    """The probability that each agent beats the first."""
    first, *others = colours = palette(metrics["agents"])
    rows = [pair for pair in metrics["pairs"] if pair["other"] == first]
    with panels(size=(HALF[0], 1.3 + 0.4 * len(rows))) as (figure, (axes,)):
        _intervals(axes, rows, "probability", [*map(label, others)], [*map(colours.get, others)])
        axes.axvline(0.5, color=INK, lw=0.8, ls=(0, (4, 3)))
        axes.set(xlim=(-0.02, 1.02), xlabel=f"P(better than {label(first)})")
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return figure


def _intervals(
    axes: Axes, rows: Sequence[Metrics], key: str, names: Sequence[str], colours: Sequence[Any]
) -> None:
    for place, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        if row["low"] is not None:
            axes.hlines(place, row["low"], row["high"], color=colour, lw=9, alpha=0.4)
        axes.plot(row[key], place, "|", color=colour, ms=13, mew=2.5)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(max(len(names), 1) - 0.4, -0.5), xmargin=0.04)
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")
