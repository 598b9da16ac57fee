"""Groups observations into cells, so that dense or noisy ones can be counted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_kernels.nn.jit import kernel

_CELLS_PER_ROOT = 8  # The cells allowed, over the square root of the observations so far.
_MIN_RADIUS = 0.06  # of the observations' range
_GROWTH, _SHRINKAGE = 1.02, 0.9995
# Entries of a wider part, such as pixels, share a unit, and so share a scale.
_MAX_OWN_SCALES = 16
_MIN_STEP = 0.01  # towards each of its observations, for a centre that has had many


class Cells:
    """Online clustering. An observation beyond a radius of every centre starts a new cell.

    The radius grows while cells appear faster than they are allowed to, and shrinks otherwise. So
    distinct states get their own cells, and a noisy observation's cells grow to cover its noise.

    Attributes:
        count: The cells in use.
    """

    def __init__(self, widths: list[int], capacity: int) -> None:
        """`widths` are those of the observation's parts."""
        self._widths, width = widths, sum(widths)
        self.count, self._observations, self._radius = 0, 0, _MIN_RADIUS
        self._centres = np.zeros((capacity, width), np.float32)
        self._sizes = np.zeros(capacity, np.int64)
        self._low, self._high = np.full((2, width), [[np.inf], [-np.inf]], np.float32)
        self._gain = np.ones(width, np.float32)  # 1 over the squared scale
        self._norms = np.zeros(capacity, np.float32)

    def __call__(self, points: NDArray[np.float32]) -> NDArray[np.int64]:
        """Return the cell of each of (batch, width) points, and learn from them."""
        if (points < self._low).any() or (points > self._high).any():
            self._low, self._high = (
                np.minimum(self._low, points.min(0)),
                np.maximum(self._high, points.max(0)),
            )
            parts = np.split(self._high - self._low, np.cumsum(self._widths)[:-1])
            spans = np.concatenate(
                [x if len(x) <= _MAX_OWN_SCALES else np.full_like(x, x.max()) for x in parts]
            )
            self._gain = np.where(spans > 1e-15, spans, np.float32(1)) ** -2
            self._norms[: self.count] = self._centres[: self.count] ** 2 @ self._gain
        self._observations += len(points)
        allowed = min(_CELLS_PER_ROOT * self._observations**0.5, len(self._sizes))
        known = self.count
        distances = self._norms[:known] - 2 * (points * self._gain) @ self._centres[:known].T
        cells = distances.argmin(1) if known else np.zeros(len(points), np.int64)
        arrays = self._gain, self._centres, self._norms, self._sizes
        self.count, self._radius = _assign(points, cells, known, allowed, self._radius, *arrays)
        return cells

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self)})


@kernel
def _assign(
    points: NDArray[np.float32],
    cells: NDArray[np.int64],
    known: int,
    allowed: float,
    radius: float,
    gain: NDArray[np.float32],
    centres: NDArray[np.float32],
    norms: NDArray[np.float32],
    sizes: NDArray[np.int64],
) -> tuple[int, float]:
    """`cells` holds the nearest of the `known` centres. Correct it. Return the count and radius."""
    count = known
    for row in range(len(points)):
        point, nearest, least = points[row], 0, np.inf
        for candidate in range(known - (known > 0), count):  # that one, and this batch's new ones
            cell = cells[row] if candidate < known else candidate
            distance = (gain * (point - centres[cell]) ** 2).sum()
            if distance < least:
                nearest, least = cell, distance
        if least > radius**2 and count < len(sizes):
            nearest, count = count, count + 1
            if count > allowed:
                radius *= _GROWTH
        elif count < allowed:
            radius = max(radius * _SHRINKAGE, _MIN_RADIUS)
        cells[row] = nearest
        sizes[nearest] += 1
        centres[nearest] += max(1 / sizes[nearest], _MIN_STEP) * (point - centres[nearest])
        norms[nearest] = (gain * centres[nearest] ** 2).sum()
    return count, radius
