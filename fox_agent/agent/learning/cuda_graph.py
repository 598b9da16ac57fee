"""The update as a CUDA graph, and the optimiser's part in that."""

from typing import Any

import torch

from fox_agent.agent.graphs import Graphed
from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.learner import Learner, Update


class GraphedUpdate:
    """Call it to make one update. What it returns is overwritten by the next call.

    All that the update reads (atoms, statistics, the curriculum's fraction, replay) must change in
    place while this object is used. The optimiser must have been through `prepare_optimizer`.
    """

    def __init__(self, learner: Learner, optimization: Optimization, fused: bool = False) -> None:
        assert learner.replay is not None
        self._optimizer = optimization.optimizer
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._options = _fixed_options(self._optimizer)
        self._graphed = Graphed(
            lambda: learner.update(optimization, fused),
            learner.device,
            "The update",
            before_capture=learner.zero_grad,
            before_replay=learner.replay.before_replay,
        )

    def __call__(self) -> Update:
        if not self._graphed.is_abandoned:
            self._follow_optimizer()
        return self._graphed()

    def _follow_optimizer(self) -> None:
        """A graph would silently ignore whatever a callback or a scheduler assigns to a group."""
        if _fixed_options(self._optimizer) != self._options:
            self._graphed.abandon("an option of the optimiser other than its learning rate changes")
            return
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            if group["lr"] is not rate:
                group["lr"] = rate.fill_(group["lr"])


def prepare_optimizer(optimizer: torch.optim.Optimizer, device: torch.device, graph: bool) -> None:
    """Set the optimiser up to be captured, or not, whatever a checkpoint said.

    A graph freezes Python numbers, so the learning rate becomes a tensor on the device.
    """
    for group in optimizer.param_groups:
        rate = float(group["lr"])
        group["lr"] = torch.tensor(rate, dtype=torch.float32, device=device) if graph else rate
        if "capturable" in group:
            group["capturable"] = graph
    if graph:
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].to(device)


def _fixed_options(optimizer: torch.optim.Optimizer) -> list[list[Any]]:
    names = [name for name in optimizer.defaults if name != "lr"]
    return [[group.get(name) for name in names] for group in optimizer.param_groups]
