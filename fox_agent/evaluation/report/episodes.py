"""The figures and the report of a run on an env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from fox_agent.evaluation.report import desks
from fox_agent.evaluation.report.charts import AGENT, BASELINE, INK
from fox_agent.evaluation.report.figures import panels, steps_axis
from fox_agent.evaluation.report.templates import render

Trainings = Sequence[Mapping[str, Any]]


def render_episodes(metrics: Mapping[str, Any], trainings: Trainings, settings: str) -> str:
    fit, desk = metrics["calibration"], metrics.get("desk")
    return render(
        "desk" if desk else "episodes",
        profits=desk and desks.profits(desk),
        policy=desk and desks.policy(desk),
        m=metrics,
        settings=settings,
        learning=learning(trainings),
        atoms=atoms(trainings),
        distribution=fit and return_distribution(fit),
        histogram=fit and calibration(fit),
    )


def learning(trainings: Trainings) -> Figure:
    """Each seed's training and validation returns, and its chosen checkpoint."""
    lines = {"train_return": ("Training", BASELINE), "validation_return": ("Validation", AGENT)}
    with panels() as (figure, (axes,)):
        for number, training in enumerate(trainings):
            for key, (name, colour) in lines.items():
                points = [(p["steps"], p[key]) for p in training["curve"] if p.get(key) is not None]
                style = {
                    "color": colour,
                    "alpha": max(0.3, len(trainings) ** -0.5),
                    "marker": "." * (len(points) < 3),
                }
                axes.plot(*np.reshape(points, (-1, 2)).T, label=None if number else name, **style)
        chosen = [
            [each["best"][key] for each in trainings] for key in ("steps", "validation_return")
        ]
        steps, returns = np.array(chosen, float)
        axes.scatter(steps, returns, s=22, color="#1c2330", zorder=3, label="Checkpoint")
        axes.set(ylabel="Return", xmargin=0.03)
        steps_axis(axes)
    return figure


def atoms(trainings: Trainings) -> Figure | None:
    """The first seed's atoms at each epoch's end. None if it recorded none."""
    if not (points := [point for point in trainings[0]["curve"] if "atoms" in point]):
        return None
    with panels() as (figure, (axes,)):
        steps, values = ([point[key] for point in points] for key in ("steps", "atoms"))
        axes.plot(steps, values, color=AGENT, lw=0.9, marker="." * (len(steps) < 3))
        axes.set_ylabel("Discounted return")
        steps_axis(axes)
    return figure


def return_distribution(fit: Mapping[str, Any]) -> Figure:
    """The mean of the predicted CDFs, and the CDF of the returns that followed."""
    with panels() as (figure, (axes,)):
        axes.plot(fit["returns"], fit["predicted"], color=AGENT, label="Predicted")
        axes.plot(fit["returns"], fit["realised"], color=BASELINE, label="Realised")
        axes.set(xlabel="Discounted return", ylabel="Cumulative probability")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return figure


def calibration(fit: Mapping[str, Any]) -> Figure:
    """The histogram of the probability integral transform."""
    shares = fit["histogram"]
    width = 1 / len(shares)
    with panels() as (figure, (axes,)):
        axes.bar((np.arange(len(shares)) + 0.5) * width, shares, 0.92 * width, color=AGENT)
        axes.axhline(width, color=INK, lw=0.8, ls=(0, (4, 3)), label="Calibrated")
        axes.set(xlabel="Predicted quantile of the realised return", ylabel="Steps")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    return figure
