"""The encoder of the fused path: observations to the first layer's input, and its gradients."""

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.encoder import DefaultEncoder
from fox_agent.agent.model.inputs import CLIP, ImageScaler, Standardizer
from fox_agent.agent.model.network import LookupLinear, QNetwork, eval_mode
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

SparseCells = tuple[Integers, Array]
"""The flat indices of a batch's nonzero entries, and their scaled values."""


class SharedBuffer:
    """One piece of memory, viewed as a tensor for torch and as an array for Numba."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.array = self.tensor.numpy()

    @classmethod
    def zeros(cls, *shape: int) -> "SharedBuffer":
        return cls(torch.zeros(shape, dtype=torch.float32))


class LayerInput(SharedBuffer):
    """The first layer's input: dense values, and the `indices` of any one-hot columns."""

    def __init__(self, rows: int, num_dense: int, num_indices: int) -> None:
        super().__init__(torch.zeros(rows, num_dense, dtype=torch.float32))
        self.indices = np.zeros((rows, num_indices), np.int64)
        self.cells: list[SparseCells] = []  # of each grid, saved for the backward pass
        self.encoded: Tensor | None = None  # an `AutogradEncoder`'s output, with its graph


class FusedEncoder:
    """Computes `Inputs` and a network's `DefaultEncoder` with Numba kernels.

    Attributes:
        has_parameters: If false, the online and target networks can share its output.
    """

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self._num_dense = self._num_indices = columns = 0
        self._vectors, self._discrete = [], []
        # Each grid's name, encoder, offset in the dense values, and offset in the layer's columns.
        self._grids: list[tuple[str, FusedGridEncoder, int, int]] = []
        for index, (name, part) in enumerate(policy.inputs.parts.items()):
            if isinstance(part, ImageScaler):
                shape = policy.layout.observations.leaves[name].shape
                grid = FusedGridEncoder(
                    part, shape, cast(DefaultEncoder, network.encoder), str(index)
                )
                self._grids.append((name, grid, self._num_dense, self._num_dense + columns))
                self._num_dense += grid.width
            elif isinstance(part, Standardizer):
                clip = CLIP if part.enabled else np.inf
                statistics = part.mean.numpy(), part.gain.numpy(), clip
                self._vectors.append((name, part.differences, statistics, self._num_dense))
                self._num_dense += part.width
            else:
                offsets = part.get_buffer("offsets").numpy()
                self._discrete.append(
                    (name, offsets, slice(self._num_indices, self._num_indices + len(offsets)))
                )
                self._num_indices += len(offsets)
                columns += cast(int, part.width)
        self.has_parameters = bool(self._grids)

    def new_input(self, rows: int) -> LayerInput:
        return LayerInput(rows, self._num_dense, self._num_indices)

    def write(
        self, fields: Fields, out: LayerInput, for_backward: bool = False, exploring: bool = False
    ) -> None:
        rows = len(out.array)
        for name, offsets, entries in self._discrete:
            np.add(fields[name].reshape(rows, -1), offsets, out=out.indices[:, entries])
        for name, flat, statistics, at in self._vectors:
            dense.standardize(flat(fields[name]), *statistics, out.array, at)
        if self._grids:
            out.cells = [
                grid.write(fields[name], out.array, at) for name, grid, at, _ in self._grids
            ]

    def backward(
        self, source: LayerInput, grad: SharedBuffer, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        """Set the encoder's `gradients` from `grad`, which has all the first layer's columns."""
        for (_, grid, at, column), cells in zip(self._grids, source.cells, strict=True):
            grads = [gradients[each].numpy() for each in grid.parameters]
            grid.backward(cells, source.array, at, grad.array, column, grads)


class AutogradEncoder:
    """The interface of `FusedEncoder` for any encoder, which torch runs with autograd.

    Attributes:
        with_grad: The encoder's parameters that got a gradient in the latest `backward`.
    """

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self._inputs, self._encoder = policy.inputs, network.encoder
        self._first = cast(nn.Linear, network.hidden[0] if network.hidden else network.last)
        self._parameters: list[Tensor] = [
            each for each in self._encoder.parameters() if each.requires_grad
        ]
        self.has_parameters = bool(self._parameters)
        self.with_grad: set[Tensor] = set()

    def new_input(self, rows: int) -> LayerInput:
        if isinstance(self._first, LookupLinear):
            return LayerInput(rows, len(self._first.dense_entries), len(self._first.index_entries))
        return LayerInput(rows, self._first.in_features, 0)

    def write(
        self, fields: Fields, out: LayerInput, for_backward: bool = False, exploring: bool = False
    ) -> None:
        inputs = self._inputs({name: torch.from_numpy(array) for name, array in fields.items()})
        if for_backward:
            features = self._encoder(inputs)
        else:
            with torch.no_grad(), eval_mode(self._encoder, exploring):
                features = self._encoder(inputs)
        features = self.copy_features(features, out)
        out.encoded = features if features.requires_grad else None

    def copy_features(self, features: Tensor, out: LayerInput) -> Tensor:
        """Set `out` from the encoder's features, and return the dense ones."""
        if isinstance(self._first, LookupLinear):
            out.indices[:] = features.detach()[:, self._first.index_entries].numpy()
            features = features[:, self._first.dense_entries]
        out.tensor.copy_(features.detach().reshape(out.tensor.shape))  # `copy_` would broadcast
        return features

    def backward(
        self, source: LayerInput, grad: SharedBuffer, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        encoded, source.encoded, upstream = source.encoded, None, grad.tensor
        if isinstance(self._first, LookupLinear):
            upstream = upstream[:, self._first.dense_columns]
        for parameter in self._parameters:
            parameter.grad = None
        if encoded is not None:
            encoded.backward(upstream)
        self.with_grad = {each for each in self._parameters if each.grad is not None}
        for parameter in self.with_grad:
            gradients[parameter].copy_(cast(Tensor, parameter.grad))


class FusedGridEncoder:
    """Computes the features of one grid, whose modules `encoder` keeps under `key`.

    Attributes:
        width: The number of features.
        parameters: The convolution's weight and bias, then any relative-position weight.
    """

    def __init__(
        self, image: ImageScaler, shape: tuple[int, ...], encoder: DefaultEncoder, key: str
    ) -> None:
        self._image = image
        relative = [encoder.surroundings[key]] if key in encoder.surroundings else []
        self.parameters = [
            each for part in (encoder.cnns[key], *relative) for each in part.parameters()
        ]
        self._seen = image.seen.numpy().reshape(-1)
        self._weight, self._bias, *self._relative = (
            each.detach().numpy() for each in self.parameters
        )
        height, width = (side - self._weight.shape[-1] + 1 for side in image.sides)
        self._scratch = np.zeros((height, width, CONV_FILTERS), np.float32)
        self.width = self._scratch.size + sum(len(each) * each.shape[-1] for each in self._relative)
        # The channel, row and column of each entry of an observation.
        entries = image.to_planes(torch.arange(math.prod(shape)).view(1, *shape))[0]
        coords = np.unravel_index(entries.flatten().argsort().numpy(), entries.shape)
        self._coords = np.stack(coords, 1)

    def write(self, values: NDArray[Any], out: Array, at: int) -> SparseCells:
        image, flat = self._image, values.reshape(-1)
        nonzero = np.flatnonzero(flat != 0)  # far faster on booleans than on numbers
        if image.is_uint8:
            peaks = np.where(self._seen > 0, self._seen, np.float32(image.peak))
            scaled = np.minimum(
                flat[nonzero] / peaks[self._coords[nonzero % len(self._coords), 0]], CLIP
            )
        else:
            scaled = flat[nonzero] / np.float32(image.peak)
        cells = nonzero, scaled.astype(np.float32, copy=False)
        weight = np.ascontiguousarray(self._weight.transpose(1, 2, 3, 0))
        conv_forward(*cells, self._coords, weight, self._bias, self._scratch, out, at)
        for each in self._relative:
            relative_position_forward(*cells, self._coords, each, out, at + self._scratch.size)
        return cells

    def backward(
        self, cells: SparseCells, out: Array, at: int, grad: Array, column: int, grads: list[Array]
    ) -> None:
        """Set `grads` to the gradients of `parameters`, from `grad[:, column:]`."""
        weight, bias, *relative = grads
        total = np.zeros((*weight.shape[1:], CONV_FILTERS), np.float32)
        conv_backward(*cells, self._coords, out, at, grad, column, self._scratch, total, bias)
        weight[:] = total.transpose(3, 0, 1, 2)
        for each in relative:
            relative_position_backward(
                *cells, self._coords, grad, column + self._scratch.size, each
            )
