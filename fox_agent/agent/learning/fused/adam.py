"""Adam's step and the target network's, in one pass over the optimiser's own state."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.fused.jit import kernel
from fox_agent.agent.learning.fused.layers import Integers
from fox_agent.agent.learning.fused.vectors import LANES, flushed, load, root, store
from fox_agent.agent.learning.learner import Learner
from fox_kernels.cpu.memory import f32

_MOMENTS = ("exp_avg", "exp_avg_sq")
_TINY = np.float32(1e-30)  # a dead unit's moments would decay into denormals


class FusedAdam:
    """
    Attributes:
        stepped: Which of the network's parameters have a gradient. The target follows all.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        self._learner, self._optimizer = learner, optimization.optimizer
        self._tensors = []  # whose addresses the table holds
        online = list(learner.policy.network.parameters())
        for weight, trailing in zip(online, learner.target.parameters(), strict=True):
            own: list[Tensor] = [weight] * 4
            if weight.requires_grad:
                state = self._optimizer.state[weight]
                steps = state.setdefault("step", torch.zeros((), dtype=torch.float32))
                moments = [state.setdefault(key, torch.zeros_like(weight)) for key in _MOMENTS]
                own = [gradients[weight], *moments, steps]
            self._tensors.append([each.detach() for each in (weight, trailing, *own)])
        rows = [[each[0].numel(), *map(Tensor.data_ptr, each)] for each in self._tensors]
        self._table = np.array(rows, np.int64)
        self.stepped = np.array([each.requires_grad for each in online])

    @staticmethod
    def serves(learner: Learner, optimization: Optimization) -> bool:
        """Or else the optimiser's `step` has to be called."""
        optimizer, online = optimization.optimizer, list(learner.policy.network.parameters())
        group, *others = optimizer.param_groups
        held = [*online, *learner.target.parameters()]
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
            == {id(each) for each in online if each.requires_grad}
            and all(each.is_contiguous() and each.dtype == torch.float32 for each in held)
        )

    def __call__(self) -> None:
        (group,) = self._optimizer.param_groups
        (beta1, beta2), follow = group["betas"], self._learner.settings.target_update_rate
        options = float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(follow)
        _step(self._table, self.stepped, *options)


@kernel
def _step(
    table: Integers,
    stepped: Integers,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    follow: float,
) -> None:
    for row in range(len(table)):
        count, weight, trailing, grad, mean, square, steps = table[row]
        size = unbias = 0.0
        if stepped[row]:
            f32(steps)[0] += 1
            size = rate / (1 - beta1 ** np.float64(f32(steps)[0]))
            unbias = 1 / np.sqrt(1 - beta2 ** np.float64(f32(steps)[0]))
        for i in range(0, count, LANES):
            left = count - i
            value, behind = load(weight, i, left), load(trailing, i, left)
            if stepped[row]:
                g, m, v = load(grad, i, left), load(mean, i, left), load(square, i, left)
                m, v = m + (1 - beta1) * (g - m), v + (1 - beta2) * (g * g - v)
                store(mean, i, left, flushed(m, _TINY))
                store(square, i, left, flushed(v, _TINY))
                value -= size * m / (root(v) * unbias + eps)
                store(weight, i, left, value)
            store(trailing, i, left, behind + follow * (value - behind))
