"""Apply importance weights to a stock algorithm's loss, and read its TD errors, through hooks.

A hook recognises the batch by the identity of its tensors. Each loss is a mean over rows, so
scaling a row's gradient at the network's output is the same as weighting that row's loss.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import stable_baselines3
import torch
from torch import Tensor, nn

from fox_agent.errors import Refusal
from fox_agent.sb3.algorithms import SUPPORTED, Algorithm
from fox_kernels.cpu.jit import kernel
from fox_kernels.cpu.memory import f32, i64
from fox_kernels.tensors import has_memory


class UnfamiliarLoopError(Refusal, RuntimeError):
    """An algorithm's training loop is not one that the hooks can weight correctly."""


@dataclass(slots=True)
class _GradientStep:
    """What the hooks have seen of one gradient step."""

    samples: Any
    ids: Tensor
    weights: Tensor
    targets: Tensor | None = None
    next_values: Tensor | None = None  # in place of the targets, on DQN's fast path
    errors: Tensor | None = None  # which that path computes with the weighted gradient
    outputs: tuple[Tensor, ...] = ()
    weighted: int = 0
    gradients: dict[int, Tensor] | None = None  # kept only on the steps that are audited


class GradientHooks:
    """Weights the batches given to `begin` and reports their errors, while it is attached."""

    def __init__(self, algorithm: Algorithm, report: Callable[[Tensor, Tensor], None]) -> None:
        self._algorithm, self._report = algorithm, report
        self._key = -id(self)  # torch's own keys count up from 0
        self._step: _GradientStep | None = None
        self.steps = 0

    def attach(self) -> None:
        # Like register_forward_hook, without its handles, which cost a small DQN 2% of its time.
        self._algorithm.target._forward_hooks[self._key] = self._after_target
        self._algorithm.online._forward_hooks[self._key] = self._after_online

    def detach(self) -> None:
        self._algorithm.target._forward_hooks.pop(self._key, None)
        self._algorithm.online._forward_hooks.pop(self._key, None)
        self._step = None

    def begin(self, samples: Any, ids: Tensor, weights: Tensor) -> None:
        self.forget_unused()
        self.finish()
        self.steps += 1
        # Steps 1, 2, 4, 8... are audited. A loop may behave differently later in a run.
        audited = self.steps & (self.steps - 1) == 0
        self._step = _GradientStep(samples, ids, weights, gradients={} if audited else None)
        self._algorithm.begin()

    def forget_unused(self) -> None:
        """Drop a batch that was not trained on at all, such as one that another callback drew."""
        step = self._step
        if step and step.targets is None and step.next_values is None and not step.outputs:
            self._step = None
            self.steps -= 1

    def finish(self) -> None:
        """Check that the open gradient step went as expected, and report its errors."""
        step, self._step = self._step, None
        if step is None:
            return
        if step.targets is None and step.next_values is None:
            self.refuse("its target network was not called on the sampled batch")
        if not step.outputs:
            self.refuse("its value network was not called on the sampled batch")
        if step.weighted != len(step.outputs):
            self.refuse("its value network's output was not used in exactly one backward pass")
        self._report(step.ids, self._errors(step) if step.errors is None else step.errors)

    def refuse(self, reason: str) -> NoReturn:
        self.detach()
        raise UnfamiliarLoopError(
            f"PrioritizedReplayCallback does not recognise the training loop of "
            f"{type(self._algorithm.model).__name__} in Stable-Baselines3 "
            f"{stable_baselines3.__version__}: {reason}. It knows the stock {SUPPORTED} of "
            "versions 2.7 to 2.9. If you override train(), drop the callback, apply "
            "replay_buffer.weights and call replay_buffer.update_priorities there."
        )

    def _after_target(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        step = self._step
        if step is None or not inputs or inputs[0] is not step.samples.next_observations:
            return
        audited = step.gradients is not None
        if self._algorithm.has_fast_path and not audited:
            step.next_values = output
        else:
            step.targets = self._targets(step.samples, _as_tuple(output), inputs)

    def _targets(self, batch: Any, outputs: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> Tensor:
        discounts = self._algorithm.model.gamma if batch.discounts is None else batch.discounts
        values = self._algorithm.next_values(outputs, inputs).detach()
        return batch.rewards + (1 - batch.dones) * discounts * values

    def _after_online(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        step = self._step
        if step is None or not inputs or inputs[0] is not step.samples.observations:
            return
        # The actor's loss calls the critic too, on its own actions, and stays unweighted.
        if self._algorithm.takes_actions and inputs[-1] is not step.samples.actions:
            return
        outputs = _as_tuple(output)
        if outputs[0].requires_grad:
            step.outputs = outputs
            for i, tensor in enumerate(outputs):
                _register_hook(tensor, self._key, functools.partial(self._weigh, i))

    def _weigh(self, position: int, gradient: Tensor) -> Tensor:
        step = self._step
        if step is None:
            return gradient
        step.weighted += 1
        if step.gradients is not None:
            step.gradients[position] = gradient.clone()
        elif _kernel_can_read(step, gradient):
            weighted, step.errors = _fast_dqn_step(step, gradient, self._algorithm.model.gamma)
            return weighted
        return gradient * step.weights.view(-1, *[1] * (gradient.ndim - 1))

    def _errors(self, step: _GradientStep) -> Tensor:
        if step.next_values is not None:
            step.targets = self._targets(step.samples, (step.next_values,), ())
        assert step.targets is not None
        outputs = tuple(output.detach() for output in step.outputs)
        if step.gradients is not None:
            self._audit(step, outputs)

        predictions = self._algorithm.predictions(outputs, step.samples.actions)
        if predictions.numel() == step.targets.numel() == len(predictions):
            return predictions.view_as(step.targets) - step.targets
        # The TD error of the means, averaged in size over the critics.
        return (predictions.mean(2) - step.targets.mean(1, keepdim=True)).abs().mean(1)

    def _audit(self, step: _GradientStep, outputs: tuple[Tensor, ...]) -> None:
        """Refuse the loop unless the gradient matches that of the stock loss and target."""
        assert step.gradients is not None
        assert step.targets is not None
        leaves = tuple(output.clone().requires_grad_() for output in outputs)
        with torch.enable_grad():
            predictions = self._algorithm.predictions(leaves, step.samples.actions)
            expected = torch.autograd.grad(self._algorithm.loss(predictions, step.targets), leaves)
        for position, gradient in enumerate(expected):
            gap = (step.gradients[position] - gradient).abs().max()
            if gap > 1e-3 * gradient.abs().max() + 1e-12:  # false for NaN, which the buffer reports
                self.refuse("its loss or its target is not the stock one")


def _as_tuple(output: Any) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else tuple(output)


def _register_hook(tensor: Tensor, key: int, hook: Callable[[Tensor], Tensor]) -> None:
    """Like `tensor.register_hook`, without its handle, for the reason given in `attach`."""
    if tensor._backward_hooks is None and type(tensor) is Tensor and tensor.grad_fn is not None:
        tensor._backward_hooks = OrderedDict({key: hook})
        tensor.grad_fn._register_hook_dict(tensor)
    else:
        tensor.register_hook(hook)


def _kernel_can_read(step: _GradientStep, gradient: Tensor) -> bool:
    """Return whether `_fast_dqn_step` can read these tensors' memory."""
    if step.next_values is None or step.samples.actions.dtype is not torch.int64:
        return False
    shape = gradient.shape
    for each in (gradient, step.outputs[0], step.next_values):
        if not (
            each.is_cpu
            and each.dtype is torch.float32
            and each.shape == shape
            and has_memory(each)
            and each.is_contiguous()
            and not each.is_neg()
        ):
            return False
    is_matrix = len(shape) == 2 and shape[0] == step.samples.actions.numel()
    return is_matrix and not gradient.requires_grad


def _fast_dqn_step(step: _GradientStep, gradient: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return DQN's weighted gradient, and its (B,) TD errors.

    This is the fast path for host batches, where each small torch call costs microseconds. The
    tests hold it equal to the formulas in `algorithms.py`.
    """
    assert step.next_values is not None
    batch, (rows, n_actions) = step.samples, gradient.shape
    weighted, errors = np.empty((rows, n_actions), np.float32), np.empty(rows, np.float32)
    _dqn_step(
        step.outputs[0].data_ptr(),
        step.next_values.data_ptr(),
        batch.actions.data_ptr(),
        batch.rewards.data_ptr(),
        batch.dones.data_ptr(),
        0 if batch.discounts is None else batch.discounts.data_ptr(),
        step.weights.data_ptr(),
        gradient.data_ptr(),
        float(gamma),
        weighted,
        errors,
    )
    return torch.from_numpy(weighted), torch.from_numpy(errors)


@kernel
def _dqn_step(
    values: int,
    next_values: int,
    actions: int,
    rewards: int,
    dones: int,
    discounts: int,
    weights: int,
    gradient: int,
    gamma: float,
    weighted: Any,
    errors: Any,
) -> None:
    rows, n_actions = weighted.shape
    for row in range(rows):
        best = -np.inf
        for at in range(row * n_actions, (row + 1) * n_actions):
            weighted[row, at - row * n_actions] = f32(gradient)[at] * f32(weights)[row]
            value = f32(next_values)[at]
            if value > best or value != value:  # a NaN wins, as in torch
                best = value
        discount = f32(discounts)[row] if discounts else gamma
        target = f32(rewards)[row] + (1 - f32(dones)[row]) * discount * best
        action = i64(actions)[row]
        taken = f32(values)[row * n_actions + action] if 0 <= action < n_actions else np.nan
        errors[row] = taken - target
