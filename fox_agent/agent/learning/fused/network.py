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
from fox_agent.agent.learning.fused.products import product
from fox_agent.agent.model.inputs import CLIP, Inputs, Standardizer
from fox_agent.agent.model.network import QNetwork


class Buffer:
    """One piece of memory, as a tensor for torch and as an array for Numba."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.array = self.tensor.numpy()

    @classmethod
    def zeros(cls, *shape: int) -> "Buffer":
        return cls(torch.zeros(shape, dtype=torch.float32))


class InputWriter:
    """Does what `Inputs` and `DefaultEncoder` do for vectors and discrete values."""

    def __init__(self, inputs: Inputs) -> None:
        self.width = 0
        self._vectors, self._discrete = [], []
        for name, part in inputs.parts.items():
            if isinstance(part, Standardizer):
                clip = CLIP if part.enabled else np.inf
                self._vectors.append((name, part.mean.numpy(), part.gain.numpy(), clip, self.width))
            else:
                self._discrete.append((name, part.get_buffer("offsets").numpy() + self.width))
            self.width += cast(int, part.width)

    def write(self, fields: Mapping[str, NDArray[Any]], out: layers.Array) -> None:
        rows = len(out)
        if self._discrete:
            out.fill(0)
        for name, offsets in self._discrete:
            out[np.arange(rows)[:, None], fields[name].reshape(rows, -1) + offsets] = 1
        for name, mean, gain, clip, at in self._vectors:
            layers.standardize(fields[name].reshape(rows, -1), mean, gain, clip, out, at)


class Hidden:
    """A linear layer, an optional layer norm and a ReLU."""

    def __init__(
        self, linear: nn.Linear, norm: nn.LayerNorm | None, source: Buffer, for_backward: bool
    ) -> None:
        rows = len(source.array)
        self.source = source
        self.normed = norm is not None
        self.parameters = [linear.weight, linear.bias, *(norm.parameters() if norm else ())]
        self.weight = linear.weight.detach()
        vectors = self.parameters[1:] if norm else [linear.bias] * 3
        self.vectors = [vector.detach().numpy() for vector in vectors]
        self.z = Buffer.zeros(rows, linear.out_features)
        self.inverse = np.zeros(rows, np.float32)
        kept = for_backward and self.normed
        self.out = Buffer.zeros(rows, linear.out_features) if kept else self.z
        self.steps: list[Callable[[], object]] = [
            product(source.tensor, self.weight.t(), self.z.tensor),
            partial(layers.normalize, self.z.array, self.vectors[0], self.normed, self.inverse),
        ]
        if kept:
            self.steps.append(partial(np.copyto, self.out.array, self.z.array))
        self.steps.append(partial(layers.activate, self.out.array, *self.vectors[1:], self.normed))


class Forward:
    """Computes `logits`, (rows, branches, actions, atoms), from what is now in `source`."""

    def __init__(
        self, network: QNetwork, sizes: layers.Integers, source: Buffer, for_backward: bool = False
    ) -> None:
        self.network = network
        self.sizes = sizes
        self.source = source
        linears = [layer for layer in network.hidden if isinstance(layer, nn.Linear)]
        norms = [layer for layer in network.hidden if isinstance(layer, nn.LayerNorm)]
        self.hidden = []
        for index, linear in enumerate(linears):
            self.hidden.append(
                Hidden(linear, norms[index] if norms else None, source, for_backward)
            )
            source = self.hidden[-1].out
        self.features = source.tensor
        self._steps = [step for layer in self.hidden for step in layer.steps]
        shape = (len(sizes), int(sizes.max()), network.shape[2])
        self.logits = Buffer.zeros(len(self.features), *shape)
        flat = self.logits.tensor.flatten(1)

        self.weight, self.bias = network.last.weight.detach(), network.last.bias.detach()
        if network.dueling:
            stored = self.weight, self.bias
            self.bias = torch.zeros_like(flat[0])
            self.weight = self.bias.new_zeros(len(self.bias), self.features.shape[1])
            for rows, out in self.fold_pairs(stored, (self.weight, self.bias)):
                self._steps.append(partial(layers.fold_dueling, rows, sizes, out))
        self._steps += [
            product(self.features, self.weight.t(), flat),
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

    def __init__(self, forward: Forward) -> None:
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
        self._steps: list[Callable[[], object]] = [
            product(above.t(), forward.features, folded[0]),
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
                product(grad.tensor.t(), layer.source.tensor, weight),
            ]
            above, weight_above = grad.tensor, layer.weight

    def __call__(self) -> None:
        for step in self._steps:
            step()
