"""An observation as one short vector, for memory and for exploration. Nothing here is learned."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fox_agent.agent.spaces.layout import ObservationLayout

_MAX_COLUMNS = 8_192  # of a part that is projected. Neighbouring ones are averaged beyond that.


class Sketch:
    """Concatenates the parts: discrete ones as one-hot, and images scaled to their bounds.

    A part of more than `widest` columns becomes `projected` random combinations of them, which keep
    distances (Johnson and Lindenstrauss). The same code serves NumPy and torch, as `xp`.
    """

    def __init__(self, layout: ObservationLayout, widest: int, projected: int) -> None:
        self._leaves, self._projections = layout.leaves, {}
        self.widths: list[int] = []  # of each part
        self.unprojected: list[int] = []  # the columns that are the observation's own
        for name, leaf in layout.leaves.items():
            columns = sum(leaf.sizes) or math.prod(leaf.shape)
            if columns > widest:
                # Stored agents depend on these values, and `RandomState` never changes its own.
                rows = columns // math.ceil(columns / _MAX_COLUMNS)
                normal = np.random.RandomState(0).standard_normal((rows, projected))
                self._projections[name] = (normal / projected**0.5).astype(np.float32)
            else:
                self.unprojected += range(sum(self.widths), sum(self.widths) + columns)
            self.widths.append(projected if columns > widest else columns)

    def __call__(self, fields: Mapping[str, Any], xp: Any = np) -> Any:
        parts = []
        for name, leaf in self._leaves.items():
            values = fields[name].reshape(-1, math.prod(leaf.shape))
            if leaf.kind == "discrete":
                values = one_hot(values, leaf.sizes, leaf.starts, xp)
            values = xp.asarray(values, dtype=xp.float32) / leaf.peak
            if (projection := self._projections.get(name)) is not None:
                rows, group = len(projection), values.shape[1] // len(projection)
                if values.shape[1] > rows:
                    values = values[:, : rows * group].reshape(-1, rows, group).mean(2)
                values = values @ xp.asarray(projection)
            parts.append(values)
        return xp.concat(parts, axis=1)


def one_hot(values: Any, sizes: tuple[int, ...], starts: tuple[int, ...], xp: Any = np) -> Any:
    """(batch, entries) integers -> (batch, sum(sizes)) floats."""
    parts = [
        values[:, entry, None] == xp.arange(start, start + size)
        for entry, (size, start) in enumerate(zip(sizes, starts, strict=True))
    ]
    return xp.asarray(xp.concat(parts, axis=1), dtype=xp.float32)
