"""A `QNetwork`'s forward and backward pass on a fixed number of rows, in its own buffers.

These objects hold views of the network's parameters, so they follow changes made in place, and
are void once the network moves to another device.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.fused import layers
from fox_agent.agent.inputs import CLIP, Inputs, Standardizer
from fox_agent.agent.network import QNetwork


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
            self.width += part.width  # type: ignore[operator]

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

    def __init__(self, linear: nn.Linear, norm: nn.LayerNorm | None, source: Tensor) -> None:
        self.source = source
        self.normed = norm is not None
        self.parameters = [linear.weight, linear.bias, *(norm.parameters() if norm else ())]
        self.weight = linear.weight.detach()
        self._transposed = self.weight.t()
        vectors = self.parameters[1:] if norm else [linear.bias] * 3
        self.vectors = tuple(vector.detach().numpy() for vector in vectors)
        self.z = Buffer.zeros(len(source), linear.out_features)
        self.out = Buffer.zeros(len(source), linear.out_features)
        self.inverse = np.zeros(len(source), np.float32)

    def forward(self) -> None:
        torch.mm(self.source, self._transposed, out=self.z.tensor)
        layers.activate(self.z.array, self.vectors, self.normed, self.inverse, self.out.array)


class Forward:
    """Computes `logits`, (rows, branches, actions, atoms), from what is now in `source`."""

    def __init__(self, network: QNetwork, sizes: layers.Integers, source: Tensor) -> None:
        self.network = network
        self.sizes = sizes
        linears = [layer for layer in network.hidden if isinstance(layer, nn.Linear)]
        norms = [layer for layer in network.hidden if isinstance(layer, nn.LayerNorm)]
        self.hidden = []
        for index, linear in enumerate(linears):
            self.hidden.append(Hidden(linear, norms[index] if norms else None, source))
            source = self.hidden[-1].out.tensor
        self.features = source
        shape = (len(sizes), int(sizes.max()), network.shape[2])
        self.logits = Buffer.zeros(len(source), *shape)
        self._flat = self.logits.tensor.flatten(1)

        self.weight, self.bias = network.last.weight.detach(), network.last.bias.detach()
        self._folds = []
        if network.dueling:
            stored = self.weight, self.bias
            self.bias = torch.zeros_like(self._flat[0])
            self.weight = self.bias.new_zeros(len(self.bias), source.shape[1])
            self._folds = self.fold_pairs(stored, (self.weight, self.bias))
        self._transposed = self.weight.t()

    def fold_pairs(
        self, stored: tuple[Tensor, ...], folded: tuple[Tensor, ...]
    ) -> list[tuple[layers.Array, layers.Array]]:
        """Tensors shaped like the last layer's parameters, viewed as the dueling kernels want."""
        branches, rows, _ = self.network.shape
        return [
            (one.view(branches, rows, -1).numpy(), other.view(branches, rows - 1, -1).numpy())
            for one, other in zip(stored, folded, strict=True)
        ]

    def __call__(self) -> None:
        for layer in self.hidden:
            layer.forward()
        for stored, folded in self._folds:
            layers.fold_dueling(stored, self.sizes, folded)
        torch.addmm(self.bias, self.features, self._transposed, out=self._flat)


class Backward:
    """From `logits`, the gradient for a forward pass's first `rows` rows, fills `gradients`."""

    def __init__(self, forward: Forward, rows: int) -> None:
        self._forward = forward
        self._rows = rows
        self.logits = Buffer.zeros(rows, *forward.logits.array.shape[1:])
        self._flat = self.logits.tensor.flatten(1)
        self._features = forward.features[:rows]
        last = forward.network.last
        stored = torch.zeros_like(last.weight), torch.zeros_like(last.bias)
        self.gradients: dict[Tensor, Tensor] = dict(zip(last.parameters(), stored, strict=True))
        self._last, self._folds = stored, []
        if forward.network.dueling:
            self._last = torch.zeros_like(forward.weight), torch.zeros_like(forward.bias)
            self._folds = forward.fold_pairs(stored, self._last)
        self._hidden = []
        for layer in reversed(forward.hidden):
            width = len(layer.weight)
            weight, sums = torch.zeros_like(layer.weight), Buffer.zeros(3, width)
            self.gradients.update(zip(layer.parameters, [weight, *sums.tensor], strict=False))
            grad = Buffer.zeros(rows, width)
            self._hidden.append((layer, layer.source[:rows], grad, weight, sums.array))

    def __call__(self) -> None:
        above, weight_above = self._flat, self._forward.weight
        torch.mm(above.t(), self._features, out=self._last[0])
        torch.sum(above, 0, out=self._last[1])
        for stored, folded in self._folds:
            layers.unfold_dueling(folded, self._forward.sizes, stored)
        for layer, source, grad, weight, sums in self._hidden:
            torch.mm(above, weight_above, out=grad.tensor)
            z, out, gain = layer.z.array, layer.out.array, layer.vectors[1]
            layers.activate_backward(grad.array, z, out, gain, layer.normed, layer.inverse, sums)
            above, weight_above = grad.tensor, layer.weight
            torch.mm(above.t(), source, out=weight)
