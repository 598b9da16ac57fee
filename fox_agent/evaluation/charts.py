"""The report's charts, each returned as an SVG element. No global plotting state is changed."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, style, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from fox_agent.evaluation import metrics

AGENT, BASELINE, INK, GRID = "#d9590b", "#3a6ea5", "#5b6470", "#e6e8eb"
LONG, SHORT = "#1f9d6b", "#d64550"
WIDE, HALF, NARROW = (10.0, 2.9), (4.85, 2.9), (4.0, 2.8)
_POINTS = 1_200

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fox-agent",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.xmargin": 0.01,
    "grid.color": GRID,
    "xtick.color": GRID,
    "xtick.labelcolor": INK,
    "ytick.left": False,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.3,
}


def svg(draw: Callable[..., None], size: tuple[float, float], *arguments: Any) -> str:
    """Call ``draw(axes, *arguments)`` on a new figure."""
    with style.context(["default", _STYLE]):
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        draw(axes, *arguments)
        if axes.get_legend_handles_labels()[0]:
            columns = {HALF: 4, NARROW: 2}.get(size, 5)
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.1)
        text = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=unsigned)
    return "<svg" + text.getvalue().split("<svg", 1)[1]


def equity(
    axes: Axes, agent: Sequence[pd.DataFrame], held: pd.DataFrame, folds: Sequence[pd.Timestamp]
) -> None:
    growth = [each["equity"] / each["equity"].iloc[0] for each in agent]
    average = np.exp(
        pd.concat([np.log(each.clip(lower=1e-6)) for each in growth], axis=1).mean(axis=1)
    )
    _against_baseline(axes, [each - 1 for each in growth], average - 1)
    axes.plot(_thin(held["equity"] / held["equity"].iloc[0] - 1), c=BASELINE, label="Buy-and-hold")
    axes.axhline(0, color=INK, lw=0.8, ls=(0, (4, 3)), label="Flat")
    for start in folds[1:]:
        axes.axvline(start, color=INK, lw=1.0, ls=":")


def drawdown(axes: Axes, agent: Sequence[pd.DataFrame], held: pd.DataFrame) -> None:
    each = [metrics.drawdown(account) for account in agent]
    _against_baseline(axes, each, pd.concat(each, axis=1).mean(axis=1))
    axes.plot(_thin(metrics.drawdown(held)), color=BASELINE, lw=1.1, label="Buy-and-hold")


def positions(axes: Axes, close: pd.Series, exposure: pd.Series) -> None:
    """The price, over a band that is green where the agent was long and red where short."""
    line = _thin(close)
    axes.plot(line, color="#1c2330", lw=1.0, label="Close")
    size = min(len(exposure) - 1, _POINTS // 2)
    starts = np.arange(size) * (len(exposure) - 1) // size
    held = exposure.to_numpy()[1:]
    mean = np.add.reduceat(held, starts) / np.diff(starts, append=len(held))
    edges = dates.date2num(exposure.index[[*starts, -1]])
    scale = max(float(np.abs(held).max()), 1e-9)
    colours = LinearSegmentedColormap.from_list("side", [SHORT, "white", LONG])
    low, high = axes.get_ylim()
    band = mean[None] / scale
    axes.pcolormesh(
        edges, [low, high], band, cmap=colours, vmin=-2.2, vmax=2.2, zorder=0, rasterized=True
    )
    for colour, label in ((LONG, "Long"), (SHORT, "Short")):
        axes.fill_between([], [], color=colour, alpha=0.45, lw=0, label=label)
    axes.grid(False)
    _date_axis(axes)


def spread(axes: Axes, folds: Sequence[Mapping[str, Any]]) -> None:
    """Each seed's return in each fold, beside buy-and-hold's."""
    for place, fold in enumerate(folds):
        returns = [row["return"] for row in fold["seeds"]]
        offsets = np.linspace(-0.22, 0.22, len(returns) + 2)[1:-1]
        dots, bar = ("Each seed", "Buy-and-hold") if place == 0 else ("", "")
        axes.scatter(place + offsets, returns, s=30, color=AGENT, zorder=3, label=dots)
        held = fold["buy_and_hold_return"]
        axes.hlines(held, place - 0.32, place + 0.32, color=BASELINE, lw=2, label=bar)
    axes.axhline(0, color=INK, lw=0.8, ls=(0, (4, 3)), label="Flat")
    shown = range(0, len(folds), -(-len(folds) // 5))
    axes.set_xticks(
        shown, [f"from {folds[place]['test']['first'][:10]}" for place in shown], size=8
    )
    axes.set_xlim(-0.6, len(folds) - 0.4)
    _percent_axis(axes.yaxis)


def learning(axes: Axes, trainings: Sequence[Mapping[str, Any]], key: str) -> None:
    """A curve for each agent. On validation, a dot marks the checkpoint that was chosen."""
    alpha = max(0.3, len(trainings) ** -0.5)
    for training in trainings:
        points = [point for point in training["curve"] if point.get(key) is not None]
        steps, returns = ([point[name] for point in points] for name in ("steps", key))
        axes.plot(steps, returns, color=AGENT, lw=1.1, alpha=alpha, marker="." * (len(steps) < 3))
    if key == "validation_return":
        best = [training["best"] for training in trainings]
        steps, returns = ([point[name] for point in best] for name in ("steps", key))
        axes.scatter(steps, returns, s=24, color="#1c2330", zorder=3, label="Chosen checkpoint")
    axes.axhline(0, color=INK, lw=0.8, ls=(0, (4, 3)))
    axes.set_xlabel("Env steps")
    axes.set_xmargin(0.04)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    _percent_axis(axes.yaxis)


def distribution(
    axes: Axes, branch: str, values: Sequence[float], atoms: np.ndarray, probabilities: np.ndarray
) -> None:
    """Each action's cumulative probability, which unlike a histogram needs no even spacing."""
    colours = LinearSegmentedColormap.from_list("side", [SHORT, "#8a929c", LONG])
    reach = max(map(abs, values))
    cumulative = probabilities.cumsum(axis=1)
    for value, row in zip(values, cumulative, strict=True):
        colour = colours(0.5 + value / reach / 2)
        axes.step(atoms, row, where="post", color=colour, label=f"{branch.capitalize()} {value:g}")
    axes.plot(atoms, np.full(len(atoms), -0.05), "|", color="#1c2330", ms=6, mew=0.7, label="Atoms")
    # The outermost atoms lie far out and hold next to nothing.
    first = max(int((cumulative.max(axis=0) < 0.005).sum()) - 1, 0)
    last = min(int((cumulative.min(axis=0) < 0.995).sum()) + 1, len(atoms) - 1)
    axes.set_xlim(atoms[first], atoms[last])
    axes.set_xlabel("Discounted log return")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6))
    _percent_axis(axes.xaxis)
    _percent_axis(axes.yaxis)


def _against_baseline(axes: Axes, seeds: Sequence[pd.Series], average: pd.Series) -> None:
    several = len(seeds) > 1
    label = f"Agent, average of {len(seeds)} seeds" if several else "Agent"
    axes.plot(_thin(average), color=AGENT, lw=1.7, zorder=4, label=label)
    for number, line in enumerate(seeds if several else []):
        axes.plot(
            _thin(line), color=AGENT, lw=0.7, alpha=0.4, label=None if number else "Each seed"
        )
    _percent_axis(axes.yaxis)
    _date_axis(axes)


def _thin(line: pd.Series) -> pd.Series:
    """The ends, and each stretch's lowest and highest point, so that no crash is smoothed away."""
    if len(line) <= _POINTS:
        return line
    stretches = pd.Series(line.to_numpy()).groupby(
        np.arange(len(line)) * (_POINTS // 2) // len(line)
    )
    return line.iloc[np.unique([0, len(line) - 1, *stretches.idxmin(), *stretches.idxmax()])]


def _date_axis(axes: Axes) -> None:
    narrow = axes.figure.bbox.width < WIDE[0] * axes.figure.dpi
    locator = dates.AutoDateLocator(minticks=2 if narrow else 4, maxticks=6 if narrow else 10)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _percent_axis(axis: Any) -> None:
    def percent(value: float, _: int) -> str:
        return f"{round(value * 100, 8) + 0.0:,.6g}%".replace("-", "\N{MINUS SIGN}")

    axis.set_major_formatter(ticker.FuncFormatter(percent))
