"""A `QNetwork`'s layers after its encoder, on a fixed number of rows, in buffers of their own.

These objects hold views of the network's parameters, so they follow changes made in place, and
are void once the network moves to another device.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.dqn.fused_encoder import Buffer, Source
from fox_agent.agent.model.network import LookupLinear, QNetwork
from fox_agent.agent.model.policy import NotFiniteError
from fox_kernels.nn import dense, head
from fox_kernels.nn.matmul import BLOCK
from fox_kernels.nn.simd import LANES, Array, Integers

Step = Callable[[], object]

_LARGEST_OWN_PRODUCT = 1 << 16  # weights. torch is as fast beyond, and may have several threads.
_NO_ROWS, _NO_VECTOR = np.zeros((0, 0), np.float32), np.zeros(0, np.float32)
_NO_MASK = np.zeros((0, 0, 0), np.bool_)


def _forward_steps(linear: nn.Linear, source: Buffer, weight: Tensor, out: Tensor) -> list[Step]:
    """Set `out` to the inputs times `weight`, which is shaped like that of `linear`."""
    if not isinstance(linear, LookupLinear):
        return [partial(torch.mm, source.tensor, weight.t(), out=out)]
    steps: list[Step] = [partial(out.numpy().fill, 0)]
    if len(columns := linear.number_columns):
        part = weight.new_zeros(len(weight), len(columns))
        steps = [
            partial(torch.index_select, weight, 1, columns, out=part),
            partial(torch.mm, source.tensor, part.t(), out=out),
        ]
    codes = cast(Source, source).codes
    return [*steps, partial(dense.add_columns, weight.numpy(), codes, out.numpy())]


def _gradient_steps(linear: nn.Linear, source: Buffer, above: Tensor, out: Tensor) -> list[Step]:
    """Set `out` to the gradient of that weight, from the gradient of the result."""
    if not isinstance(linear, LookupLinear):
        return [partial(torch.mm, above.t(), source.tensor, out=out)]
    codes = cast(Source, source).codes
    steps: list[Step] = [partial(dense.column_gradients, above.numpy(), codes, out.numpy())]
    if len(columns := linear.number_columns):
        part = out.new_zeros(len(out), len(columns))
        steps += [
            partial(torch.mm, above.t(), source.tensor, out=part),
            partial(out.index_copy_, 1, columns, part),
        ]
    return steps


class Hidden:
    """A linear layer, an optional layer norm and a ReLU."""

    def __init__(
        self, linear: nn.Linear, norm: nn.LayerNorm | None, source: Buffer, z: Buffer, out: Buffer
    ) -> None:
        self._linear, self._source, self._z, self._out = linear, source, z, out
        self._parameters = [linear.weight, linear.bias, *(norm.parameters() if norm else ())]
        self._weight, bias, self._gain, offset = _arrays(self._parameters)
        self._inverse = np.zeros(len(z.array), np.float32)
        self._is_own = type(linear) is nn.Linear and self._weight.size <= _LARGEST_OWN_PRODUCT
        self._x = source.array if self._is_own else _NO_ROWS
        weight = linear.weight.detach()
        self.steps = [] if self._is_own else _forward_steps(linear, source, weight, z.tensor)
        arrays = self._x, self._weight, bias, self._gain, offset, z.array, self._inverse, out.array
        self.steps.append(partial(dense.forward, *arrays))

    def backward_steps(
        self, grad: Buffer, below: Buffer | None, gradients: Mapping[Tensor, Tensor]
    ) -> list[Step]:
        """From the gradient of the output to the parameters', and to the inputs' if `below`."""
        own = [gradients[each] for each in self._parameters]
        saved = self._x, self._weight, self._gain, self._z.array, self._inverse, self._out.array
        d_x = _NO_ROWS if below is None else below.array
        steps: list[Step] = [partial(dense.backward, *saved, grad.array, *_arrays(own), d_x)]
        if not self._is_own:
            steps += _gradient_steps(self._linear, self._source, grad.tensor, own[0])
            if below is not None:
                weight = self._linear.weight.detach()
                steps.append(partial(torch.mm, grad.tensor, weight, out=below.tensor))
        return steps


class Trunk:
    """Computes `features` from what is now in `source`.

    Args:
        room: Another's buffers, to be used in turn with it, so that fewer have to stay cached.
    """

    def __init__(
        self,
        network: QNetwork,
        source: Source,
        room: list[Buffer] | None = None,
        for_backward: bool = False,
    ) -> None:
        self.source, rows = source, len(source.array)
        linears = [layer for layer in network.hidden if isinstance(layer, nn.Linear)]
        norms = [layer for layer in network.hidden if isinstance(layer, nn.LayerNorm)]
        self.room = room or [Buffer.zeros(rows, each.out_features) for each in linears]
        self._widths = [each.in_features for each in (*linears, network.last)]
        self._layers = []
        features: Buffer = source
        for index, (linear, z) in enumerate(zip(linears, self.room, strict=True)):
            out = Buffer.zeros(*z.array.shape) if for_backward and norms else z
            self._layers.append(Hidden(linear, norms[index] if norms else None, features, z, out))
            features = out
        self.features = features.array
        self._steps = [step for layer in self._layers for step in layer.steps]

    def __call__(self) -> Array:
        for step in self._steps:
            step()
        return self.features

    def backward_steps(
        self, room: list[Buffer], to_source: bool, gradients: Mapping[Tensor, Tensor]
    ) -> tuple[Buffer, list[Step], Buffer | None]:
        """Where to put the gradient of the features, the steps, and where the source's then is."""
        wanted = to_source or not self._layers
        first = Buffer.zeros(len(self.features), self._widths[0]) if wanted else None
        grads = [first, *room]
        steps = [
            step
            for index in reversed(range(len(room)))
            for step in self._layers[index].backward_steps(room[index], grads[index], gradients)
        ]
        return cast(Buffer, grads[-1]), steps, first


class Last:
    """The last layer. `fold` must be called between a change of its weights and any use."""

    def __init__(self, network: QNetwork, sizes: Integers, atoms: Array, rows: int) -> None:
        self._network, self._sizes, self._atoms = network, sizes, atoms
        self._folded, self._folds = self._as_folded(list(network.last.parameters()))
        outputs, features = self._folded[0].shape
        self._rows = Buffer.zeros(min(rows, BLOCK), features).array
        self._logits = Buffer.zeros(min(rows, BLOCK), -(-outputs // LANES) * LANES).array

    def fold(self) -> None:
        for stored, folded in self._folds:
            head.fold_dueling(stored, self._sizes, folded)

    def best(
        self, features: Array, legal: NDArray[np.bool_] | None, cvar: float | None
    ) -> Integers:
        actions = np.empty((len(features), len(self._sizes)), np.int64)
        choice = self._sizes, _NO_MASK if legal is None else legal, cvar or 1.0, actions
        if not head.best_actions(features, *self._folded, self._logits, self._atoms, *choice):
            raise NotFiniteError
        return actions

    def probabilities(self, features: Array, actions: Integers, out: Array) -> None:
        room = self._rows, self._logits
        head.probabilities(features, *self._folded, *room, self._sizes, actions, out)

    def backward(
        self, features: Array, d_features: Array, gradients: Mapping[Tensor, Tensor]
    ) -> Callable[..., None]:
        """A function of the actions, their probabilities, the targets and the rows' weights."""
        folded, folds = self._as_folded([gradients[p] for p in self._network.last.parameters()])
        fixed = features, self._folded[0], self._rows, self._logits, self._sizes

        def run(*batch: Array) -> None:
            head.backward(*fixed, *batch, *folded, d_features)
            for stored, grad in folds:
                head.unfold_dueling(grad, self._sizes, stored)

        return run

    def _as_folded(self, stored: list[Tensor]) -> tuple[list[Array], list[tuple[Array, Array]]]:
        """A weight and a bias without the value's rows, and each paired with its stored form."""
        arrays = [each.detach().numpy() for each in stored]
        if not self._network.dueling:
            return arrays, []
        branches, rows, atoms = self._network.shape
        outputs = branches * (rows - 1) * atoms
        folded = [Buffer.zeros(outputs, *each.shape[1:]).array for each in arrays]
        return folded, [
            (one.reshape(branches, rows, -1), other.reshape(branches, rows - 1, -1))
            for one, other in zip(arrays, folded, strict=True)
        ]


def _arrays(tensors: list[Tensor]) -> list[Array]:
    """A layer's weight, bias, gain and offset. The last two are empty without a layer norm."""
    return [*(each.detach().numpy() for each in tensors), _NO_VECTOR, _NO_VECTOR][:4]
