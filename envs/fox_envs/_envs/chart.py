"""The `rgb_array` rendering of a trading env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


def draw(infos: Sequence[dict[str, Any]]) -> np.ndarray:
    """Price, shaded green where long and red where short, above equity. Shape (400, 640, 3)."""
    price, position, equity = (
        np.array([info[key] for info in infos]) for key in ("price", "position", "equity")
    )
    ago = np.arange(1 - len(infos), 1)
    figure = Figure(figsize=(6.4, 4.0), dpi=100)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    figure.subplots_adjust(left=0.14, right=0.97, top=0.92, bottom=0.12)
    for held, colour in ((position > 0, "tab:green"), (position < 0, "tab:red")):
        spans = [(bar - 1, 1) for bar in ago[held]]
        top.broken_barh(
            spans, (0, 1), transform=top.get_xaxis_transform(), facecolor=colour, alpha=0.2
        )
    top.plot(ago, price, color="black", linewidth=1)
    top.set_ylabel("price")
    top.set_title(f"{infos[-1]['time']}    position {position[-1]:g}    equity {equity[-1]:,.2f}")
    bottom.plot(ago, equity, linewidth=1)
    bottom.set(ylabel="equity", xlabel="bars from now")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
