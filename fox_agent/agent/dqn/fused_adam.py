"""The fused counterpart of `Learner.apply_gradients`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.training import Optimization
from fox_kernels.nn.adam import GRADIENT, adam_step

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam:
    """Adam and the target network's Polyak update in one kernel, on the optimiser's own state."""

    def __init__(self, learner: Learner, optimization: Optimization) -> None:
        self._learner, self._optimizer = learner, optimization.optimizer
        self._parameters, targets = learner.trainable(optimization), learner.target_copies()
        self._tensors: list[Tensor] = []  # keeps alive what the table holds the addresses of
        rows = []
        for weight in self._parameters:
            state = []
            if weight.requires_grad:
                own = self._optimizer.state[weight]
                state = [own.setdefault(key, torch.zeros_like(weight)) for key in _MOMENTS]
                state.append(own.setdefault("step", torch.zeros((), dtype=torch.float32)))
            self._tensors += [
                each.detach() for each in (weight, targets.get(weight, weight), *state)
            ]
            target = targets[weight].data_ptr() if weight in targets else 0
            moments = [each.data_ptr() for each in state] or [0, 0, 0]
            rows.append([weight.numel(), weight.data_ptr(), target, 0, *moments])
        self._table = np.array(rows, np.int64)

    @staticmethod
    def supports(learner: Learner, optimization: Optimization) -> bool:
        """Return whether the kernel equals this optimiser's `step`."""
        optimizer, trainable = optimization.optimizer, learner.trainable(optimization)
        group, *others = optimizer.param_groups
        held = [*trainable, *learner.target_copies().values()]
        held += [
            state[key] for state in optimizer.state.values() for key in _MOMENTS if key in state
        ]
        return (
            type(optimizer) is torch.optim.Adam
            and optimization.before_step is None
            and "step" not in vars(optimizer)  # a scheduler has wrapped it
            and not any(group[option] for option in ("weight_decay", "amsgrad", "maximize"))
            and not others
            and {id(each) for each in group["params"] if each.requires_grad}
            == {id(each) for each in trainable if each.requires_grad}
            and all(each.is_contiguous() and each.dtype == torch.float32 for each in held)
        )

    def use_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Step these parameters alone from now on, by whatever those tensors then hold."""
        self._gradients = {weight: each.contiguous() for weight, each in gradients.items()}
        self._table[:, GRADIENT] = [
            self._gradients[each].data_ptr() if each in gradients else 0
            for each in self._parameters
        ]

    def __call__(self) -> None:
        (group,) = self._optimizer.param_groups
        (beta1, beta2), tau = group["betas"], self._learner.settings.target_update_rate
        options = float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(tau)
        adam_step(self._table, *options)
