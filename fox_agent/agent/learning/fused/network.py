"""A `QNetwork`'s forward and backward pass on a fixed number of rows, in its own buffers.

These objects hold views of the network's parameters, so they follow changes made in place, and
are void once the network moves to another device.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.learning.fused import layers
from fox_agent.agent.learning.fused.grids import Cells, Grid
from fox_agent.agent.learning.fused.products import product
from fox_agent.agent.model.inputs import CLIP, Picture, Standardizer
from fox_agent.agent.model.lookup import LookupLinear
from fox_agent.agent.model.network import QNetwork
from fox_agent.agent.model.policy import Policy

Step = Callable[[], object]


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


class InputWriter:
    """Does what `Inputs` and a network's `DefaultEncoder` do."""

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self._numbers = self._codes = columns = 0
        self._vectors, self._discrete = [], []
        # Each with its first place among the numbers, and among the first layer's columns.
        self.grids: list[tuple[str, Grid, int, int]] = []
        for index, (name, part) in enumerate(policy.inputs.parts.items()):
            if isinstance(part, Picture):
                convolution = cast(nn.Conv2d, network.get_submodule(f"encoder.cnns.{index}.0"))
                grid = Grid(part, policy.layout.observations.leaves[name].shape, convolution)
                self.grids.append((name, grid, self._numbers, self._numbers + columns))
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

    def source(self, rows: int) -> Source:
        return Source(rows, self._numbers, self._codes)

    def write(self, fields: Mapping[str, NDArray[Any]], out: Source) -> None:
        rows = len(out.array)
        for name, offsets, entries in self._discrete:
            np.add(fields[name].reshape(rows, -1), offsets, out=out.codes[:, entries])
        for name, flat, mean, gain, clip, at in self._vectors:
            layers.standardize(flat(fields[name]), mean, gain, clip, out.array, at)
        if self.grids:
            out.cells = [
                grid.write(fields[name], out.array, at) for name, grid, at, _ in self.grids
            ]


def _forward_steps(linear: nn.Linear, source: Buffer, weight: Tensor, out: Tensor) -> list[Step]:
    """Set `out` to the inputs times `weight`, which is shaped like that of `linear`."""
    if not isinstance(linear, LookupLinear):
        return [product(source.tensor, weight.t(), out)]
    steps: list[Step] = [partial(out.numpy().fill, 0)]
    if len(columns := linear.number_columns):
        part = weight.new_zeros(len(weight), len(columns))
        steps = [
            partial(torch.index_select, weight, 1, columns, out=part),
            product(source.tensor, part.t(), out),
        ]
    codes = cast(Source, source).codes
    return [*steps, partial(layers.add_columns, weight.numpy(), codes, out.numpy())]


def _gradient_steps(linear: nn.Linear, source: Buffer, above: Tensor, out: Tensor) -> list[Step]:
    """Set `out` to the gradient of that weight, from the gradient of the result."""
    if not isinstance(linear, LookupLinear):
        return [product(above.t(), source.tensor, out)]
    codes = cast(Source, source).codes
    steps: list[Step] = [partial(layers.column_gradients, above.numpy(), codes, out.numpy())]
    if len(columns := linear.number_columns):
        part = out.new_zeros(len(out), len(columns))
        steps += [
            product(above.t(), source.tensor, part),
            partial(out.index_copy_, 1, columns, part),
        ]
    return steps


class Hidden:
    """A linear layer, an optional layer norm and a ReLU."""

    def __init__(
        self, linear: nn.Linear, norm: nn.LayerNorm | None, source: Buffer, for_backward: bool
    ) -> None:
        rows = len(source.array)
        self.linear, self.source = linear, source
        self.normed = norm is not None
        self.parameters = [linear.weight, linear.bias, *(norm.parameters() if norm else ())]
        self.weight = linear.weight.detach()
        vectors = self.parameters[1:] if norm else [linear.bias] * 3
        self.vectors = [vector.detach().numpy() for vector in vectors]
        self.z = Buffer.zeros(rows, linear.out_features)
        self.inverse = np.zeros(rows, np.float32)
        kept = for_backward and self.normed
        self.out = Buffer.zeros(rows, linear.out_features) if kept else self.z
        self.steps: list[Step] = [
            *_forward_steps(linear, source, self.weight, self.z.tensor),
            partial(layers.normalize, self.z.array, self.vectors[0], self.normed, self.inverse),
        ]
        if kept:
            self.steps.append(partial(np.copyto, self.out.array, self.z.array))
        self.steps.append(partial(layers.activate, self.out.array, *self.vectors[1:], self.normed))


class Forward:
    """Computes `logits`, (rows, branches, actions, atoms), from what is now in `source`."""

    def __init__(
        self, network: QNetwork, sizes: layers.Integers, source: Source, for_backward: bool = False
    ) -> None:
        self.network = network
        self.sizes = sizes
        self.source = source
        linears = [layer for layer in network.hidden if isinstance(layer, nn.Linear)]
        norms = [layer for layer in network.hidden if isinstance(layer, nn.LayerNorm)]
        self.hidden = []
        self.features: Buffer = source
        for index, linear in enumerate(linears):
            norm = norms[index] if norms else None
            self.hidden.append(Hidden(linear, norm, self.features, for_backward))
            self.features = self.hidden[-1].out
        self._steps = [step for layer in self.hidden for step in layer.steps]
        shape = (len(sizes), int(sizes.max()), network.shape[2])
        self.logits = Buffer.zeros(len(source.array), *shape)
        flat = self.logits.tensor.flatten(1)

        self.weight, self.bias = network.last.weight.detach(), network.last.bias.detach()
        if network.dueling:
            stored = self.weight, self.bias
            self.bias = torch.zeros_like(flat[0])
            self.weight = self.bias.new_zeros(len(self.bias), network.last.in_features)
            for rows, out in self.fold_pairs(stored, (self.weight, self.bias)):
                self._steps.append(partial(layers.fold_dueling, rows, sizes, out))
        self._steps += [
            *_forward_steps(network.last, self.features, self.weight, flat),
            partial(layers.add_to_rows, flat.numpy(), self.bias.numpy()),
        ]

    def fold_pairs(
        self, stored: tuple[Tensor, ...], folded: tuple[Tensor, ...]
    ) -> list[tuple[layers.Array, layers.Array]]:
        """Tensors shaped like the last layer's parameters, viewed as the dueling kernels want."""
        branches, rows, _ = self.network.shape
        return [
            (one.view(branches, rows, -1).numpy(), other.view(branches, rows - 1, -1).numpy())
            for one, other in zip(stored, folded, strict=True)
        ]

    def __call__(self) -> layers.Array:
        for step in self._steps:
            step()
        return self.logits.array


class Backward:
    """Fills `gradients`, all views of `flat`, once a pass's logits hold their own gradient."""

    def __init__(self, forward: Forward, inputs: InputWriter) -> None:
        parameters = list(forward.network.parameters())
        self.flat = torch.zeros(sum(map(Tensor.numel, parameters)), dtype=torch.float32)
        parts = self.flat.split([parameter.numel() for parameter in parameters])
        self.gradients: dict[Tensor, Tensor] = {
            parameter: part.view_as(parameter)
            for parameter, part in zip(parameters, parts, strict=True)
        }
        stored = folded = tuple(self.gradients[p] for p in forward.network.last.parameters())
        folds = []
        if forward.network.dueling:
            folded = torch.zeros_like(forward.weight), torch.zeros_like(forward.bias)
            folds = forward.fold_pairs(stored, folded)
        above, weight_above = forward.logits.tensor.flatten(1), forward.weight
        self._steps: list[Step] = [
            *_gradient_steps(forward.network.last, forward.features, above, folded[0]),
            partial(layers.sum_rows, above.numpy(), folded[1].numpy()),
            *(partial(layers.unfold_dueling, grad, forward.sizes, out) for out, grad in folds),
        ]
        for layer in reversed(forward.hidden):
            weight, bias, *norm = (self.gradients[parameter] for parameter in layer.parameters)
            grad = Buffer.zeros(*layer.z.array.shape)
            self._steps += [
                product(above, weight_above, grad.tensor),
                partial(layers.relu_backward, grad.array, layer.out.array),
            ]
            if norm:
                saved = layer.z.array, layer.vectors[1], layer.inverse
                sums = (vector.numpy() for vector in norm)
                self._steps.append(partial(layers.norm_backward, grad.array, *saved, *sums))
            self._steps += [
                partial(layers.sum_rows, grad.array, bias.numpy()),
                *_gradient_steps(layer.linear, layer.source, grad.tensor, weight),
            ]
            above, weight_above = grad.tensor, layer.weight
        if inputs.grids:
            grad = Buffer.zeros(len(above), weight_above.shape[1])
            self._steps += [
                product(above, weight_above, grad.tensor),
                partial(self._through_grids, inputs, forward.source, grad.array),
            ]

    def _through_grids(self, inputs: InputWriter, source: Source, grad: layers.Array) -> None:
        for (_, grid, at, column), cells in zip(inputs.grids, source.cells, strict=True):
            own = (self.gradients[each].numpy() for each in grid.convolution.parameters())
            grid.backward(cells, source.array, at, grad, column, *own)

    def __call__(self) -> None:
        for step in self._steps:
            step()
