"""The fused kernels as nodes of autograd's graph, for a loss, head or `forward` of one's own.

A call that the kernels cannot serve goes to plain torch, and so does a second derivative.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.dqn.fused_encoder import AutogradEncoder, SharedBuffer
from fox_agent.agent.dqn.fused_network import FusedOutputLayer, FusedTrunk
from fox_agent.agent.dqn.fused_passes import FusedPasses
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.heads import Loss
from fox_agent.agent.model.network import QNetwork, eval_mode
from fox_agent.agent.model.policy import Policy
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels.nn.simd import Array
from fox_kernels.tensors import has_memory


class _Computed(NamedTuple):
    """A result of the kernels.

    Attributes:
        backward: Maps its gradient to new tensors of the inputs' gradients.
        plain: Computes it again in torch.
    """

    value: Tensor
    backward: Callable[[Array], Sequence[Tensor | None]]
    plain: Callable[[], Tensor]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computed: _Computed, *inputs: Tensor) -> Tensor:
        ctx.kernels, ctx.plain = computed.backward, computed.plain
        ctx.save_for_backward(*inputs)
        return computed.value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # raises if one has been changed in place
        create_graph = torch.is_grad_enabled()
        if has_memory(grad) and not create_graph:
            return None, *ctx.kernels(np.ascontiguousarray(grad.resolve_neg().numpy()))
        with torch.enable_grad():
            wanted = [each for each in inputs if each.requires_grad]
            found = iter(torch.autograd.grad(ctx.plain(), wanted, grad, create_graph=create_graph))
        return None, *(next(found) if each.requires_grad else None for each in inputs)


class _Bindings:
    """Some modules' parameters, of which the kernels hold views."""

    def __init__(self, *roots: nn.Module) -> None:
        self._bound = [
            (module._parameters, name, each, each.data_ptr())
            for root in roots
            for module in root.modules()
            for name, each in module.named_parameters(recurse=False)
        ]
        self.parameters: list[Tensor] = [each for _, _, each, _ in self._bound]

    def still_hold(self) -> bool:
        """False while `torch.func.functional_call`, or an assignment to `data`, has swapped one."""
        return all(
            owner[name] is each and each.data_ptr() == address
            for owner, name, each, address in self._bound
        )


class FusedLayers:
    """The `fast_outputs` of a learner: each network's layers after its encoder are one node."""

    def __init__(self, learner: Learner) -> None:
        self._inputs = learner.policy.inputs
        self._online, self._target = (
            _Layers(learner.policy, each) for each in (learner.policy.network, learner.target)
        )

    def begin(self, rows: int) -> None:
        """Serve batches of this size, and reuse the activations of earlier passes."""
        for each in (self._online, self._target):
            each.rows, each.used = rows, 0

    def __call__(self, fields: Mapping[str, Tensor], target: bool) -> Tensor:
        if not target:
            return self._online(self._online.encoder(self._inputs(fields)))
        with eval_mode(self._target.encoder):
            return self._target(self._target.encoder(self._inputs(fields)))


class _Layers:
    """Maps an encoder's features to a network's outputs."""

    def __init__(self, policy: Policy, network: QNetwork) -> None:
        self.encoder, self.rows, self.used = network.encoder, 0, 0
        self._network, self._input = network, AutogradEncoder(policy, network)
        self._bindings = _Bindings(network.hidden, network.last)
        self._gradients = {each: torch.zeros_like(each) for each in self._bindings.parameters}
        # Folding the dueling sum gives a padded action zeros, where a custom loss may read it.
        self._folds = len(set(policy.sizes)) == 1
        self._last = FusedOutputLayer(network, self._folds)
        self._last.bind_gradients(self._gradients)
        self._trunks: dict[int, FusedTrunk] = {}  # by rows, for passes without gradients
        self._saved: dict[tuple[int, int, bool], tuple[FusedTrunk, Any]] = {}

    def __call__(self, features: Tensor) -> Tensor:
        if not self._can_fuse(features):
            return self._network.combine(self._raw(features))
        parameters = self._bindings.parameters
        if torch.is_grad_enabled() and (features.requires_grad or parameters[0].requires_grad):
            trunk, backward = self._next_saved_pass(features.requires_grad)
            plain = partial(self._plain, features)
            computed = _Computed(self._forward(trunk, features), backward, plain)
            outputs = _Node.apply(computed, features, *parameters)
        else:
            if self.rows not in self._trunks:
                self._trunks[self.rows] = self._new_trunk(for_backward=False)
            outputs = self._forward(self._trunks[self.rows], features)
        return outputs if self._folds else self._network.combine(outputs)

    def _forward(self, trunk: FusedTrunk, features: Tensor) -> Tensor:
        self._input.copy_features(features, trunk.source)
        self._last.fold()
        return torch.from_numpy(self._last.outputs(trunk()))

    def _next_saved_pass(self, needs_input_grad: bool) -> tuple[FusedTrunk, Any]:
        """Return a trunk whose activations are free, and the backward pass from them."""
        key, self.used = (self.rows, self.used, needs_input_grad), self.used + 1
        if key not in self._saved:
            trunk = self._new_trunk(for_backward=True)
            scratch = [SharedBuffer.zeros(*each.array.shape) for each in trunk.scratch]
            top, ops, d_input = trunk.backward_ops(scratch, needs_input_grad, self._gradients)

            def backward(grad: Array) -> list[Tensor | None]:
                self._last.backward(trunk.features, grad, top.array)
                for op in ops:
                    op()
                first = d_input.tensor.clone() if d_input and needs_input_grad else None
                return [first, *_copies(self._gradients)]

            self._saved[key] = trunk, backward
        return self._saved[key]

    def _plain(self, features: Tensor) -> Tensor:
        raw = self._raw(features)
        return self._network.combine(raw) if self._folds else raw.view(-1, *self._network.shape)

    def _raw(self, features: Tensor) -> Tensor:
        return self._network.last(self._network.hidden(features))

    def _new_trunk(self, for_backward: bool) -> FusedTrunk:
        return FusedTrunk(self._network, self._input.new_input(self.rows), None, for_backward)

    def _can_fuse(self, features: Tensor) -> bool:
        return (
            has_memory(features)
            and features.dim() == 2
            and len(features) == self.rows
            and features.dtype == torch.float32
            and not (features.requires_grad and self._network.has_discrete_inputs)
            and not torch.is_autocast_enabled("cpu")
            and self._bindings.still_hold()
        )


class FusedLoss:
    """The `fast_loss` of a learner: the default loss of the batch that was drawn, as one node."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.passes = learner, FusedPasses(learner, autograd_encoder=False)
        self._bindings = _Bindings(learner.policy.network, learner.target)
        self._drawn: TransitionBatch | None = None

    def begin(self, drawn: TransitionBatch) -> None:
        self._drawn, self._versions = drawn, (drawn.action._version, drawn.discount._version)

    def __call__(self, batch: TransitionBatch) -> Loss | None:
        """Return the loss, or None for a second call, or if more than the rewards was changed."""
        drawn, learner, passes = self._drawn, self._learner, self.passes
        if drawn is None or not self._can_fuse(batch, drawn):
            return None
        self._drawn, mask = None, learner.next_action_mask
        prepared = drawn._replace(reward=batch.reward)
        passes.forward(prepared, None if mask is None else mask.contiguous().numpy(), 0.0, 1.0)

        def backward(grad: Array) -> list[Tensor]:
            passes.backward(grad * np.float32(len(grad)))
            return _copies(passes.gradients)

        def plain() -> Tensor:
            return learner.compute_loss(batch, learner.outputs).losses

        loss = passes.head.loss()
        computed = _Computed(loss.losses, backward, plain)
        return loss._replace(losses=_Node.apply(computed, *passes.gradients))

    def _can_fuse(self, batch: TransitionBatch, drawn: TransitionBatch) -> bool:
        policy = self._learner.policy
        for given, own in ((batch.obs, drawn.obs), (batch.next_obs, drawn.next_obs)):
            fields = given if policy.is_augmented else policy.layout.observations.unnest(given)
            if any(
                each is not own.get(name) or each.requires_grad for name, each in fields.items()
            ):
                return False
        reward = batch.reward
        return (
            batch.action is drawn.action
            and batch.discount is drawn.discount
            # The kernels check neither's range.
            and (batch.action._version, batch.discount._version) == self._versions
            and has_memory(reward)
            and (reward.shape, reward.dtype) == (drawn.reward.shape, torch.float32)
            and reward.is_contiguous()
            and not (reward.requires_grad or reward.is_neg() or batch.discount.requires_grad)
            and not torch.is_autocast_enabled("cpu")
            and self._bindings.still_hold()
        )


def _copies(gradients: Mapping[Tensor, Tensor]) -> list[Tensor]:
    return [each.clone() for each in gradients.values()]
