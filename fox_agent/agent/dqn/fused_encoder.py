"""From observations to the first layer's inputs, and back to the encoder's gradients."""

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.encoder import DefaultEncoder
from fox_agent.agent.model.inputs import CLIP, Picture, Standardizer
from fox_agent.agent.model.network import LookupLinear, QNetwork, evaluating
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import Fields
from fox_kernels.nn import dense
from fox_kernels.nn.grid import (
    CONV_FILTERS,
    conv_backward,
    conv_forward,
    relative_position_backward,
    relative_position_forward,
)
from fox_kernels.nn.simd import Array, Integers

Cells = tuple[Integers, Array]
"""Where a batch is not 0, counted through its rows, and what it holds there."""


class Buffer:
    """One piece of memory, as a tensor for torch and as an array for Numba."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.array = self.tensor.numpy()

    @classmethod
    def zeros(cls, *shape: int) -> "Buffer":
        return cls(torch.zeros(shape, dtype=torch.float32))


class Source(Buffer):
    """A layer's inputs: its numbers, and for a `LookupLinear` the `codes` of its hot columns."""

    def __init__(self, rows: int, numbers: int, codes: int) -> None:
        super().__init__(torch.zeros(rows, numbers, dtype=torch.float32))
        self.codes = np.zeros((rows, codes), np.int64)
        self.cells: list[Cells] = []  # of each grid, for its gradient
        self.encoded: Tensor | None = None  # what an encoder gave, for its gradient


class InputWriter:
    """Does what `Inputs` and a network's `DefaultEncoder` do.

    Attributes:
        learns: Whether it has weights, so that each network has features of its own.
    """

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self._numbers = self._codes = columns = 0
        self._vectors, self._discrete = [], []
        # Each with its first place among the numbers, and among the first layer's columns.
        self._grids: list[tuple[str, Grid, int, int]] = []
        for index, (name, part) in enumerate(policy.inputs.parts.items()):
            if isinstance(part, Picture):
                shape = policy.layout.observations.leaves[name].shape
                grid = Grid(part, shape, cast(DefaultEncoder, network.encoder), str(index))
                self._grids.append((name, grid, self._numbers, self._numbers + columns))
                self._numbers += grid.width
            elif isinstance(part, Standardizer):
                clip = CLIP if part.enabled else np.inf
                self._vectors.append(
                    (name, part.rows, part.mean.numpy(), part.gain.numpy(), clip, self._numbers)
                )
                self._numbers += part.width
            else:
                offsets = part.get_buffer("offsets").numpy()
                self._discrete.append(
                    (name, offsets, slice(self._codes, self._codes + len(offsets)))
                )
                self._codes += len(offsets)
                columns += cast(int, part.width)
        self.learns = bool(self._grids)

    def source(self, rows: int) -> Source:
        return Source(rows, self._numbers, self._codes)

    def write(self, fields: Fields, out: Source, for_backward: bool = False) -> None:
        rows = len(out.array)
        for name, offsets, entries in self._discrete:
            np.add(fields[name].reshape(rows, -1), offsets, out=out.codes[:, entries])
        for name, flat, mean, gain, clip, at in self._vectors:
            dense.standardize(flat(fields[name]), mean, gain, clip, out.array, at)
        if self._grids:
            out.cells = [
                grid.write(fields[name], out.array, at) for name, grid, at, _ in self._grids
            ]

    def backward(self, source: Source, grad: Buffer, gradients: Mapping[Tensor, Tensor]) -> None:
        """`grad` has the first layer's columns."""
        for (_, grid, at, column), cells in zip(self._grids, source.cells, strict=True):
            own = [gradients[each].numpy() for each in grid.parameters]
            grid.backward(cells, source.array, at, grad.array, column, own)


class Encoded:
    """An `InputWriter` for any encoder: torch runs it, and autograd gives its gradients.

    Attributes:
        reached: The encoder's parameters that the latest `backward` gave a gradient.
    """

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self._inputs, self._encoder = policy.inputs, network.encoder
        self._first = cast(nn.Linear, network.hidden[0] if network.hidden else network.last)
        self._parameters: list[Tensor] = [
            each for each in self._encoder.parameters() if each.requires_grad
        ]
        self.learns = bool(self._parameters)
        self.reached: set[Tensor] = set()

    def source(self, rows: int) -> Source:
        if isinstance(self._first, LookupLinear):
            return Source(rows, len(self._first.numbers), len(self._first.codes))
        return Source(rows, self._first.in_features, 0)

    def write(self, fields: Fields, out: Source, for_backward: bool = False) -> None:
        inputs = self._inputs({name: torch.from_numpy(array) for name, array in fields.items()})
        if for_backward:
            features = self._encoder(inputs)
        else:
            with torch.no_grad(), evaluating(self._encoder):
                features = self._encoder(inputs)
        if isinstance(self._first, LookupLinear):
            out.codes[:] = features.detach()[:, self._first.codes].numpy()
            features = features[:, self._first.numbers]
        out.tensor.copy_(features.detach().reshape(out.tensor.shape))  # or it might broadcast
        out.encoded = features if features.requires_grad else None

    def backward(self, source: Source, grad: Buffer, gradients: Mapping[Tensor, Tensor]) -> None:
        encoded, source.encoded, above = source.encoded, None, grad.tensor
        if isinstance(self._first, LookupLinear):
            above = above[:, self._first.number_columns]
        for parameter in self._parameters:
            parameter.grad = None
        if encoded is not None:
            encoded.backward(above)
        self.reached = {each for each in self._parameters if each.grad is not None}
        for parameter in self.reached:
            gradients[parameter].copy_(cast(Tensor, parameter.grad))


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
        self._room = np.zeros((height, width, CONV_FILTERS), np.float32)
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
        conv_forward(*cells, self._places, weight, self._bias, self._room, out, at)
        for each in self._around:
            relative_position_forward(*cells, self._places, each, out, at + self._room.size)
        return cells

    def backward(
        self, cells: Cells, out: Array, at: int, grad: Array, column: int, own: list[Array]
    ) -> None:
        """Set `own` to the gradients of `parameters`. That of the features starts at `column`."""
        weight, bias, *around = own
        total = np.zeros((*weight.shape[1:], CONV_FILTERS), np.float32)
        conv_backward(*cells, self._places, out, at, grad, column, self._room, total, bias)
        weight[:] = total.transpose(3, 0, 1, 2)
        for each in around:
            relative_position_backward(*cells, self._places, grad, column + self._room.size, each)
