"""The fused forward and backward passes of a `QNetwork` after its encoder.

Each pass is a list of `Op`s on preallocated buffers, for a fixed batch size. They hold views of the
network's parameters, so they see in-place changes, and are invalid once the network moves device.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.dqn.fused_encoder import LayerInput, SharedBuffer
from fox_agent.agent.model.network import LookupLinear, QNetwork
from fox_kernels.nn import dense, head
from fox_kernels.nn.simd import Array

Op = Callable[[], object]

# For larger layers `torch.mm` is as fast, and may use several threads.
_MAX_KERNEL_WEIGHTS = 1 << 16
_NO_ROWS, _NO_VECTOR = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)


def _forward_ops(linear: nn.Linear, source: SharedBuffer, weight: Tensor, out: Tensor) -> list[Op]:
    """Return ops that set `out = source @ weight.T`, with a lookup for a `LookupLinear`."""
    if not isinstance(linear, LookupLinear):
        return [partial(torch.mm, source.tensor, weight.t(), out=out)]
    ops: list[Op] = [partial(out.numpy().fill, 0)]
    if len(columns := linear.dense_columns):
        part = weight.new_zeros(len(weight), len(columns))
        ops = [
            partial(torch.index_select, weight, 1, columns, out=part),
            partial(torch.mm, source.tensor, part.t(), out=out),
        ]
    indices = cast(LayerInput, source).indices
    return [*ops, partial(dense.add_columns, weight.numpy(), indices, out.numpy())]


def _weight_gradient_ops(
    linear: nn.Linear, source: SharedBuffer, upstream: Tensor, out: Tensor
) -> list[Op]:
    """Return ops that set `out` to the weight's gradient, from the output's gradient."""
    if not isinstance(linear, LookupLinear):
        return [partial(torch.mm, upstream.t(), source.tensor, out=out)]
    indices = cast(LayerInput, source).indices
    ops: list[Op] = [partial(dense.column_gradients, upstream.numpy(), indices, out.numpy())]
    if len(columns := linear.dense_columns):
        part = out.new_zeros(len(out), len(columns))
        ops += [
            partial(torch.mm, upstream.t(), source.tensor, out=part),
            partial(out.index_copy_, 1, columns, part),
        ]
    return ops


class FusedHiddenLayer:
    """A linear layer, an optional layer norm and a ReLU."""

    def __init__(
        self,
        linear: nn.Linear,
        norm: nn.LayerNorm | None,
        source: SharedBuffer,
        z: SharedBuffer,
        out: SharedBuffer,
    ) -> None:
        self._linear, self._source, self._z, self._out = linear, source, z, out
        self._parameters = [linear.weight, linear.bias, *(norm.parameters() if norm else ())]
        self._weight, bias, self._gain, offset = _arrays(self._parameters)
        self._inv_std = np.zeros(len(z.array), np.float32)
        self._kernel_matmul = type(linear) is nn.Linear and self._weight.size <= _MAX_KERNEL_WEIGHTS
        self._x = source.array if self._kernel_matmul else _NO_ROWS
        weight = linear.weight.detach()
        self.ops = [] if self._kernel_matmul else _forward_ops(linear, source, weight, z.tensor)
        arrays = self._x, self._weight, bias, self._gain, offset, z.array, self._inv_std, out.array
        self.ops.append(partial(dense.forward, *arrays))

    def backward_ops(
        self, grad: SharedBuffer, d_input: SharedBuffer | None, gradients: Mapping[Tensor, Tensor]
    ) -> list[Op]:
        """Return ops that backpropagate `grad` to the parameters, and to `d_input` if given."""
        grads = [gradients[each] for each in self._parameters]
        saved = self._x, self._weight, self._gain, self._z.array, self._inv_std, self._out.array
        d_x = _NO_ROWS if d_input is None else d_input.array
        ops: list[Op] = [partial(dense.backward, *saved, grad.array, *_arrays(grads), d_x)]
        if not self._kernel_matmul:
            ops += _weight_gradient_ops(self._linear, self._source, grad.tensor, grads[0])
            if d_input is not None:
                weight = self._linear.weight.detach()
                ops.append(partial(torch.mm, grad.tensor, weight, out=d_input.tensor))
        return ops


class FusedTrunk:
    """The hidden layers. Calling it computes `features` from the contents of `source`.

    Args:
        scratch: Another trunk's buffers to reuse, which keeps the working set in cache.
        for_backward: Keep the activations that the backward pass needs.
    """

    def __init__(
        self,
        network: QNetwork,
        source: LayerInput,
        scratch: list[SharedBuffer] | None = None,
        for_backward: bool = False,
    ) -> None:
        self.source, rows = source, len(source.array)
        linears = [layer for layer in network.hidden if isinstance(layer, nn.Linear)]
        norms = [layer for layer in network.hidden if isinstance(layer, nn.LayerNorm)]
        self.scratch = scratch or [SharedBuffer.zeros(rows, each.out_features) for each in linears]
        self._widths = [each.in_features for each in (*linears, network.last)]
        self._layers = []
        features: SharedBuffer = source
        for index, (linear, z) in enumerate(zip(linears, self.scratch, strict=True)):
            out = SharedBuffer.zeros(*z.array.shape) if for_backward and norms else z
            self._layers.append(
                FusedHiddenLayer(linear, norms[index] if norms else None, features, z, out)
            )
            features = out
        self.features = features.array
        self._ops = [op for layer in self._layers for op in layer.ops]

    def __call__(self) -> Array:
        for op in self._ops:
            op()
        return self.features

    def backward_ops(
        self,
        scratch: list[SharedBuffer],
        needs_input_grad: bool,
        gradients: Mapping[Tensor, Tensor],
    ) -> tuple[SharedBuffer, list[Op], SharedBuffer | None]:
        """Return the buffer for the features' gradient, the ops, and the input's gradient."""
        wanted = needs_input_grad or not self._layers
        first = SharedBuffer.zeros(len(self.features), self._widths[0]) if wanted else None
        grads = [first, *scratch]
        ops = [
            op
            for index in reversed(range(len(scratch)))
            for op in self._layers[index].backward_ops(scratch[index], grads[index], gradients)
        ]
        return cast(SharedBuffer, grads[-1]), ops, first


class FusedOutputLayer:
    """The last layer. Call `fold` after each change of its weights, before any other method.

    Args:
        fold_dueling: Fold any dueling combination into the layer. Otherwise its outputs are raw.

    Attributes:
        shape: Of one row's outputs.
        folded: The weight and the bias that give them.
        folded_gradients: Theirs, once `bind_gradients` has been called.
    """

    def __init__(self, network: QNetwork, fold_dueling: bool = True) -> None:
        self._network, self.sizes = network, network.sizes.numpy()
        self._is_folded, (branches, rows, outputs) = fold_dueling and network.dueling, network.shape
        self.shape = branches, rows - self._is_folded, outputs
        self.folded, self._folds = self._as_folded(list(network.last.parameters()))

    def fold(self) -> None:
        for stored, folded in self._folds:
            head.fold_dueling(stored, self.sizes, folded)

    def outputs(self, features: Array) -> Array:
        out = np.empty((len(features), len(self.folded[1])), np.float32)
        dense.linear(features, *self.folded, out)
        return out.reshape(-1, *self.shape)

    def bind_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        own = [gradients[each] for each in self._network.last.parameters()]
        self.folded_gradients, self._unfolds = self._as_folded(own)

    def unfold_gradients(self) -> None:
        for stored, folded in self._unfolds:
            head.unfold_dueling(folded, self.sizes, stored)

    def backward(self, features: Array, grad: Array, d_features: Array) -> None:
        """Backpropagate the gradient of `outputs`."""
        flat = grad.reshape(len(grad), -1)
        dense.linear_backward(features, self.folded[0], flat, *self.folded_gradients, d_features)
        self.unfold_gradients()

    def _as_folded(self, stored: list[Tensor]) -> tuple[list[Array], list[tuple[Array, Array]]]:
        """Allocate the folded weight and bias. Return them, and the (stored, folded) view pairs."""
        arrays = [each.detach().numpy() for each in stored]
        if not self._is_folded:
            return arrays, []
        branches, actions, outputs = self.shape
        rows = branches * actions * outputs
        folded = [SharedBuffer.zeros(rows, *each.shape[1:]).array for each in arrays]
        return folded, [
            (one.reshape(branches, actions + 1, -1), other.reshape(branches, actions, -1))
            for one, other in zip(arrays, folded, strict=True)
        ]


def _arrays(tensors: list[Tensor]) -> list[Array]:
    """Return a layer's weight, bias, gain and shift. Without layer norm the last two are empty."""
    return [*(each.detach().numpy() for each in tensors), _NO_VECTOR, _NO_VECTOR][:4]
