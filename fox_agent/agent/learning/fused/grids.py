"""The default encoder of a small grid: one convolution and a ReLU, on the cells that are not 0.

A board or a game's grid is nearly empty, and torch's convolution is slow at this size anyway.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.agent.learning.fused import surroundings
from fox_agent.agent.learning.fused.jit import kernel
from fox_agent.agent.learning.fused.layers import ZERO, Array, Integers
from fox_agent.agent.model.inputs import CLIP, Picture
from fox_agent.agent.model.network import GRID_FILTERS, DefaultEncoder

Cells = tuple[Integers, Array]
"""Where a batch is not 0, counted through its rows, and what it holds there."""


class Grid:
    """The part of `encoder` that it keeps under `key`.

    Attributes:
        width: Of its features.
        parameters: The convolution's weight and bias, then the weight of any `Surroundings`.
    """

    def __init__(
        self, picture: Picture, shape: tuple[int, ...], encoder: DefaultEncoder, key: str
    ) -> None:
        self._picture = picture
        around = [encoder.surroundings[key]] if key in encoder.surroundings else []
        self.parameters = [
            each for part in (encoder.cnns[key], *around) for each in part.parameters()
        ]
        self._seen = picture.seen.numpy().reshape(-1)
        self._weight, self._bias, *self._around = (
            each.detach().numpy() for each in self.parameters
        )
        height, width = (side - self._weight.shape[-1] + 1 for side in picture.sides)
        self._room = np.zeros((height, width, GRID_FILTERS), np.float32)
        self.width = self._room.size + sum(len(each) * each.shape[-1] for each in self._around)
        # The channel, row and column of each entry of an observation.
        entries = picture.planes(torch.arange(math.prod(shape)).view(1, *shape))[0]
        places = np.unravel_index(entries.flatten().argsort().numpy(), entries.shape)
        self._places = np.stack(places, 1)

    def write(self, values: NDArray[Any], out: Array, at: int) -> Cells:
        picture, flat = self._picture, values.reshape(-1)
        where = np.flatnonzero(flat != 0)  # far faster on flags than on numbers
        if picture.holds_bytes:
            peaks = np.where(self._seen > 0, self._seen, np.float32(picture.peak))
            held = np.minimum(flat[where] / peaks[self._places[where % len(self._places), 0]], CLIP)
        else:
            held = flat[where] / np.float32(picture.peak)
        cells = where, held.astype(np.float32, copy=False)
        weight = np.ascontiguousarray(self._weight.transpose(1, 2, 3, 0))
        _convolve(*cells, self._places, weight, self._bias, self._room, out, at)
        for each in self._around:
            surroundings.forward(*cells, self._places, each, out, at + self._room.size)
        return cells

    def backward(
        self, cells: Cells, out: Array, at: int, grad: Array, column: int, own: list[Array]
    ) -> None:
        """Set `own` to the gradients of `parameters`. That of the features starts at `column`."""
        weight, bias, *around = own
        total = np.zeros((*weight.shape[1:], GRID_FILTERS), np.float32)
        _gradients(*cells, self._places, out, at, grad, column, self._room, total, bias)
        weight[:] = total.transpose(3, 0, 1, 2)
        for each in around:
            surroundings.backward(*cells, self._places, grad, column + self._room.size, each)


@kernel
def _convolve(
    where: Integers,
    held: Array,
    places: Integers,
    weight: Array,
    bias: Array,
    room: Array,
    out: Array,
    at: int,
) -> None:
    """`weight` and `room` have the filters last, so that a cell adds whole vectors."""
    height, width, side, cell = room.shape[0], room.shape[1], weight.shape[1], 0
    sums = room.reshape(-1, GRID_FILTERS)
    for row in range(len(out)):
        sums[:] = ZERO
        while cell < len(where) and where[cell] < (row + 1) * len(places):
            entry = where[cell] - row * len(places)
            channel, y, x, value = places[entry, 0], places[entry, 1], places[entry, 2], held[cell]
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = weight[channel, i, j], room[y - i, x - j]
                    for f in range(GRID_FILTERS):
                        target[f] += value * source[f]
            cell += 1
        for f in range(GRID_FILTERS):
            plane, offset = out[row, at + f * len(sums) :], bias[f]
            for p in range(len(sums)):
                value = sums[p, f] + offset
                plane[p] = ZERO if value < ZERO else value


@kernel
def _gradients(
    where: Integers,
    held: Array,
    places: Integers,
    out: Array,
    at: int,
    grad: Array,
    column: int,
    room: Array,
    weight: Array,
    bias: Array,
) -> None:
    height, width, side, cell = room.shape[0], room.shape[1], weight.shape[1], 0
    passed = room.reshape(-1, GRID_FILTERS)
    bias[:] = ZERO
    for row in range(len(out)):
        for f in range(GRID_FILTERS):
            first, total = f * len(passed), ZERO
            plane, above = out[row, at + first :], grad[row, column + first :]
            for p in range(len(passed)):
                passed[p, f] = value = above[p] * np.float32(plane[p] > ZERO)
                total += value
            bias[f] += total
        while cell < len(where) and where[cell] < (row + 1) * len(places):
            entry = where[cell] - row * len(places)
            channel, y, x, value = places[entry, 0], places[entry, 1], places[entry, 2], held[cell]
            for i in range(max(0, y - height + 1), min(side, y + 1)):
                for j in range(max(0, x - width + 1), min(side, x + 1)):
                    source, target = room[y - i, x - j], weight[channel, i, j]
                    for f in range(GRID_FILTERS):
                        target[f] += value * source[f]
            cell += 1
