"""Weight a stock algorithm's loss and read its errors, from hooks on its value networks.

A hook knows the batch by the identity of its tensors. Each loss is a mean over rows, so scaling a
row's gradient at the network's output is the same as weighting that row's loss.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import stable_baselines3
import torch
from torch import Tensor, nn

from fox_agent.errors import Refusal
from fox_agent.sb3 import host
from fox_agent.sb3.algorithms import SUPPORTED, Algorithm


class UnfamiliarLoopError(Refusal, RuntimeError):
    """An algorithm trains in a way that the hooks would serve wrongly."""


@dataclass(slots=True)
class _Step:
    """One gradient step, and how far it has got."""

    samples: Any
    ids: Tensor
    weights: Tensor
    targets: Tensor | None = None
    next_values: Tensor | None = None  # in place of the targets, where there is a shortcut
    outputs: tuple[Tensor, ...] = ()
    weighted: int = 0
    gradients: dict[int, Tensor] | None = None  # kept only on the steps that are audited


class GradientHooks:
    """Serves the batches given to `begin`, between `attach` and `detach`."""

    def __init__(self, algorithm: Algorithm, report: Callable[[Tensor, Tensor], None]) -> None:
        self._algorithm, self._report = algorithm, report
        self._key = -id(self)  # torch's own keys count up from 0
        self._step: _Step | None = None
        self.steps = 0

    def attach(self) -> None:
        # What register_forward_hook does, less its handles, which cost a small DQN 2% of its time.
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
        # Steps 1, 2, 4, 8... are audited. A loop may change its ways as the run goes on.
        audited = self.steps & (self.steps - 1) == 0
        self._step = _Step(samples, ids, weights, gradients={} if audited else None)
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
        self._report(step.ids, self._errors(step))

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
        batch = step.samples
        audited = step.gradients is not None
        if self._algorithm.has_shortcut and not audited and host.suits_dqn(output, batch):
            step.next_values = output
            return
        discounts = self._algorithm.model.gamma if batch.discounts is None else batch.discounts
        values = self._algorithm.next_values(_as_tuple(output), inputs).detach()
        step.targets = batch.rewards + (1 - batch.dones) * discounts * values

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
                tensor.register_hook(functools.partial(self._weigh, i))

    def _weigh(self, position: int, gradient: Tensor) -> Tensor:
        step = self._step
        if step is None:
            return gradient
        step.weighted += 1
        if step.gradients is not None:
            step.gradients[position] = gradient.clone()
        return gradient * step.weights.view(-1, *[1] * (gradient.ndim - 1))

    def _errors(self, step: _Step) -> Tensor:
        if step.next_values is not None:
            gamma = self._algorithm.model.gamma
            return host.dqn_errors(step.outputs[0], step.next_values, step.samples, gamma)
        assert step.targets is not None
        outputs = tuple(output.detach() for output in step.outputs)
        if step.gradients is not None:
            self._audit(step, outputs)

        predictions = self._algorithm.predictions(outputs, step.samples.actions)
        if predictions.numel() == step.targets.numel() == len(predictions):
            return predictions.view_as(step.targets) - step.targets
        # The TD error of the means, averaged in size over the critics.
        return (predictions.mean(2) - step.targets.mean(1, keepdim=True)).abs().mean(1)

    def _audit(self, step: _Step, outputs: tuple[Tensor, ...]) -> None:
        """The gradient that arrived must be that of the loss and the target assumed here."""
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
