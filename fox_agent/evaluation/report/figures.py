"""Figures of one or more panels, which serve both a report and a notebook."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fox_agent.errors import printable
from fox_agent.evaluation.report import charts

_COLUMNS, _LABEL_LENGTH = 3, 30
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_FIRST_COLOURS = (charts.BASELINE, charts.AGENT, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class NotebookFigure(Figure):
    """A notebook shows it, though pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=110)
        return png.getvalue()


@contextmanager
def panels(
    titles: Sequence[str] = ("",), size: tuple[float, float] = charts.HALF, legend: bool = True
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure with axes of ``size`` for each title. The legend is that of the first."""
    columns = min(len(titles), _COLUMNS)
    rows = math.ceil(len(titles) / columns)
    with charts.styled():
        figure = NotebookFigure((size[0] * columns, size[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, n + 1) for n in range(len(titles))]
        yield figure, axes
        for each, title in zip(axes, titles, strict=True):
            each.set_title(label(title), loc="left", size=10)
        if legend and (entries := axes[0].get_legend_handles_labels())[0]:
            across = max(1, int(size[0] * columns * 11 // (6 + max(map(len, entries[1])))))
            figure.legend(*entries, loc="outside upper left", ncols=across)


def label(name: str) -> str:
    """A user's name, short enough to fit. Matplotlib would hide one that begins with "_"."""
    text = printable(name)
    text = text if len(text) <= _LABEL_LENGTH else f"{text[:10]}…{text[11 - _LABEL_LENGTH :]}"
    return f" {text}" if text.startswith("_") else text


def palette(names: Sequence[Any]) -> dict[Any, str]:
    later = (colors.to_hex(colormaps["tab20b"](n * 7 % 20)) for n in itertools.count())
    return dict(zip(names, itertools.chain(_FIRST_COLOURS, later), strict=False))


def steps_axis(axes: Axes) -> None:
    axes.set_xlabel("Env steps")
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
