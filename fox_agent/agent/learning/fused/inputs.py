"""From observations to the first layer's inputs, and back to the encoder's gradients."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.learning.fused import layers
from fox_agent.agent.learning.fused.grids import Cells, Grid
from fox_agent.agent.model.inputs import CLIP, Picture, Standardizer
from fox_agent.agent.model.lookup import LookupLinear
from fox_agent.agent.model.network import DefaultEncoder, QNetwork, evaluating
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import Fields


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
            layers.standardize(flat(fields[name]), mean, gain, clip, out.array, at)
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
