"""The reports' style, and the charts of a test on prices. No global plotting state is changed."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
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
_BENCHMARK = "Buy-and-hold"
_LOG_RATIO = 8
# A ruined account is drawn at this level, since a log axis has no 0.
_LOWEST = 1e-3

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


def styled() -> AbstractContextManager[None]:
    return style.context(["default", _STYLE])


def svg(draw: Callable[..., None], size: tuple[float, float], *arguments: Any) -> str:
    """Call ``draw(axes, *arguments)`` on a new figure, and return it as an SVG element."""
    with styled():
        figure = Figure(size)
        axes = figure.subplots()
        draw(axes, *arguments)
        entries, columns = axes.get_legend_handles_labels()[0], {HALF: 4, NARROW: 2}.get(size, 5)
        _set_margins(axes, size, legend_rows=-(-len(entries) // columns))
        if entries:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.1)
    return to_svg(figure)


def to_svg(figure: Figure) -> str:
    """An SVG element. Matplotlib escapes its text."""
    text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with styled():
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    return "<svg" + text.getvalue().split("<svg", 1)[1]


def equity(
    axes: Axes,
    agent: Sequence[pd.DataFrame],
    benchmark: pd.DataFrame,
    folds: Sequence[pd.Timestamp],
    label: str = _BENCHMARK,
    flat: pd.DataFrame | None = None,
) -> None:
    """Cumulative return, on a log axis if its range is wide."""
    start = benchmark["equity"].iloc[0]

    def growth(values: Any) -> pd.Series:
        return (_downsample(benchmark.index, np.asarray(values)) / start).clip(lower=_LOWEST)

    seeds, baseline = [growth(each["equity"]) for each in agent], growth(benchmark["equity"])
    _plot_agent(axes, seeds, growth(metrics.mean_equity(agent)))
    axes.plot(baseline, c=BASELINE, label=label)
    cash = 0 * baseline + 1 if flat is None else growth(flat["equity"])
    axes.plot(cash, color=INK, lw=0.8, ls=(0, (4, 3)), label="Flat")
    for fold in folds[1:]:
        axes.axvline(fold.tz_localize(None), color=INK, lw=1.0, ls=":")
    _log_if_wide(axes, pd.concat([*seeds, baseline]))
    _percent_axis(axes.yaxis, origin=1)


def drawdown(
    axes: Axes, agent: Sequence[pd.DataFrame], benchmark: pd.DataFrame, label: str = _BENCHMARK
) -> None:
    each = [metrics.drawdown(account) for account in agent]
    mean = _downsample(benchmark.index, np.mean(each, axis=0))
    _plot_agent(axes, [_downsample(benchmark.index, line) for line in each], mean)
    baseline = _downsample(benchmark.index, metrics.drawdown(benchmark))
    axes.plot(baseline, color=BASELINE, lw=1.1, label=label)
    _percent_axis(axes.yaxis)


def positions(axes: Axes, close: pd.Series, exposure: pd.Series) -> None:
    """The price, over a band that is green where the agent was long and red where short."""
    line = _downsample(close.index, close.to_numpy())
    axes.plot(line, color="#1c2330", lw=1.0, label="Close")
    _log_if_wide(axes, line)
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.8g}"))
    size = min(len(exposure) - 1, _POINTS // 2)
    starts = np.arange(size) * (len(exposure) - 1) // size
    values = exposure.to_numpy()[1:]
    mean = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    edges = np.maximum.accumulate(dates.date2num(exposure.index[[*starts, -1]].tz_localize(None)))
    scale = max(float(np.abs(values).max()), 1e-9)
    colours = LinearSegmentedColormap.from_list("side", [SHORT, "white", LONG])
    low, high = axes.get_ylim()
    band = mean[None] / scale
    axes.pcolormesh(
        edges, [low, high], band, cmap=colours, vmin=-2.2, vmax=2.2, zorder=0, rasterized=True
    )
    axes.set_ylim(low, high)
    for colour, label in ((LONG, "Long"), (SHORT, "Short")):
        axes.fill_between([], [], color=colour, alpha=0.45, lw=0, label=label)
    axes.grid(False)
    _date_axis(axes)


def calibration(axes: Axes, bins: Sequence[Mapping[str, float]]) -> None:
    """Mean realised against mean predicted return, for bars grouped by their prediction."""
    predicted, realised = ([each[name] for each in bins] for name in ("predicted", "realised"))
    axes.scatter(predicted, realised, s=30, color=AGENT, zorder=3, label="A tenth of the bars")
    ends = [min(predicted), max(predicted)]
    axes.plot(ends, ends, color=INK, lw=0.8, ls=(0, (4, 3)), label="As predicted")
    axes.set(xlabel="Predicted return", ylabel="Realised return", xmargin=0.04)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    _percent_axis(axes.xaxis)
    _percent_axis(axes.yaxis)


def spread(axes: Axes, folds: Sequence[Mapping[str, Any]], label: str = _BENCHMARK) -> None:
    """Each seed's return in each fold, beside buy-and-hold's."""
    agent = "Each seed" if len(folds[0]["seeds"]) > 1 else "Agent"
    for place, fold in enumerate(folds):
        returns = [row["return"] for row in fold["seeds"]]
        offsets = np.linspace(-0.22, 0.22, len(returns) + 2)[1:-1]
        dots, bar = (agent, label) if place == 0 else ("", "")
        axes.scatter(place + offsets, returns, s=30, color=AGENT, zorder=3, label=dots)
        benchmark = fold["buy_and_hold_return"]
        axes.hlines(benchmark, place - 0.32, place + 0.32, color=BASELINE, lw=2, label=bar)
    axes.axhline(0, color=INK, lw=0.8, ls=(0, (4, 3)), label="Flat")
    shown = range(0, len(folds), -(-len(folds) // 5))
    axes.set_xticks(
        shown, [f"from {folds[place]['test']['first'][:10]}" for place in shown], size=8
    )
    axes.set_xlim(-0.6, len(folds) - 0.4)
    _percent_axis(axes.yaxis)


def learning(axes: Axes, trainings: Sequence[Mapping[str, Any]], key: str) -> None:
    """Each agent's learning curve. On validation, a dot marks the selected checkpoint."""
    alpha = max(0.3, len(trainings) ** -0.5)
    for number, training in enumerate(trainings):
        points = [point for point in training["curve"] if point.get(key) is not None]
        steps, returns = ([point[name] for point in points] for name in ("steps", key))
        label, marker = None if number else "Each agent", "." * (len(steps) < 3)
        axes.plot(steps, returns, color=AGENT, lw=1.1, alpha=alpha, marker=marker, label=label)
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
    """Up to five actions' return CDFs, which unlike histograms need no evenly spaced atoms."""
    colours = LinearSegmentedColormap.from_list("side", [SHORT, "#8a929c", LONG])
    reach = max(map(abs, values))
    cumulative = probabilities.cumsum(axis=1)
    drawn = np.argsort(values)[np.unique(np.linspace(0, len(values) - 1, 5).round().astype(int))]
    for value, row in zip(np.array(values)[drawn], cumulative[drawn], strict=True):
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


def _set_margins(axes: Axes, size: tuple[float, float], legend_rows: int) -> None:
    """Size the margins in inches from the labels. A layout engine would draw everything twice."""
    labels = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    left = 0.15 + 0.08 * max([4, *map(len, labels)]) + 0.2 * bool(axes.get_ylabel())
    top = min(0.1 + 0.2 * legend_rows, size[1] / 2)
    axes.figure.subplots_adjust(
        left / size[0], 0.45 / size[1], 1 - 0.15 / size[0], 1 - top / size[1]
    )


def _plot_agent(axes: Axes, seeds: Sequence[pd.Series], average: pd.Series) -> None:
    """Plot the agent's average line, and a faint line for each seed."""
    several = len(seeds) > 1
    label = f"Agent, average of {len(seeds)} seeds" if several else "Agent"
    axes.plot(average, color=AGENT, lw=1.7, zorder=4, label=label)
    for number, line in enumerate(seeds if several else []):
        axes.plot(line, color=AGENT, lw=0.7, alpha=0.4, label=None if number else "Each seed")
    _date_axis(axes)


def _downsample(index: pd.DatetimeIndex, values: np.ndarray) -> pd.Series:
    """Downsample to the ends and each bucket's minimum and maximum, so that no crash is lost.

    The result is indexed by the bars' local time, since Matplotlib would show UTC.
    """
    length = -(-2 * len(values) // _POINTS)
    starts = np.arange(len(values) // length) * length
    buckets, rest = np.split(values, [len(starts) * length])
    buckets = buckets.reshape(-1, length)
    extremes = [starts + buckets.argmin(axis=1), starts + buckets.argmax(axis=1)]
    if len(rest):
        extremes.append(buckets.size + np.array([rest.argmin(), rest.argmax()]))
    kept = np.unique(np.concatenate([[0, len(values) - 1], *extremes]))
    return pd.Series(values[kept], index[kept].tz_localize(None))


def _log_if_wide(axes: Axes, values: pd.Series) -> None:
    if values.min() > 0 and (ratio := values.max() / values.min()) > _LOG_RATIO:
        axes.set_yscale("log")
        axes.set_ylabel("Log scale")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if ratio < 500 else (1,)))
        axes.yaxis.set_minor_locator(ticker.NullLocator())


def _date_axis(axes: Axes) -> None:
    narrow = axes.figure.bbox.width < WIDE[0] * axes.figure.dpi
    locator = dates.AutoDateLocator(minticks=2 if narrow else 4, maxticks=6 if narrow else 10)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _percent_axis(axis: Any, origin: float = 0) -> None:
    def percent(value: float, _: int) -> str:
        return f"{round((value - origin) * 100, 8) + 0.0:,.9g}%".replace("-", "\N{MINUS SIGN}")

    axis.set_major_formatter(ticker.FuncFormatter(percent))
