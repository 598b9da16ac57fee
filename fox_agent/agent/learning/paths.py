"""Chooses how updates are made: fused, as a CUDA graph, or in plain torch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.cuda_graph import GraphedUpdate, prepare_optimizer
from fox_agent.agent.learning.customisation import has_step_hooks, is_stock
from fox_agent.agent.learning.fused.eligibility import can_fuse
from fox_agent.agent.learning.fused.update import FusedUpdate
from fox_agent.agent.learning.learner import Learner, Update
from fox_agent.agent.model.heads import CategoricalHead, ScalarHead

Path = Literal["fused", "cuda_graph", "plain"]


class Updater:
    """Makes updates by the fastest path that gives what `Learner.update` would.

    Args:
        is_customised: Whether the agent has hooks or overrides, which only that one runs.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, is_customised: Callable[[], bool]
    ) -> None:
        self._learner, self.optimization = learner, optimization
        self._is_customised = is_customised
        self._chosen_for: Any = None
        self._latest: Update | None = None
        self.choose()

    def choose(self) -> None:
        """Look again, since a callback can add a hook or freeze a layer at any step."""
        learner, optimization = self._learner, self.optimization
        self.path = path = self._fastest()
        # The fast paths hold addresses.
        tensors = [(each.data_ptr(), id(each)) for each in learner.parameters()]
        chosen_for = path, tensors
        if chosen_for == self._chosen_for:
            return
        self._chosen_for, learner.policy.fast_greedy = chosen_for, None
        learner.follow_network()
        prepare_optimizer(optimization.optimizer, learner.device, path == "cuda_graph")
        self._update: Callable[[], Update | None] = functools.partial(learner.update, optimization)
        if path == "cuda_graph":
            self._update = GraphedUpdate(learner, optimization)
        elif path == "fused":
            self._update = fused = FusedUpdate(learner, optimization)
            learner.policy.fast_greedy = fused.greedy

    def __call__(self) -> None:
        self._latest = self._update()

    def latest(self) -> Update:
        """The last update's loss and targets."""
        latest = self._update.latest() if isinstance(self._update, FusedUpdate) else self._latest
        assert latest is not None
        return latest

    def _fastest(self) -> Path:
        learner, optimization = self._learner, self.optimization
        if self._is_customised() or has_step_hooks(optimization.optimizer):
            return "plain"
        if (
            learner.settings.cuda_graph
            and replay_is_on_a_card(learner)
            and optimization.group.size == 1
            and _can_capture(learner, optimization.optimizer)
        ):
            return "cuda_graph"
        fits = learner.device.type == "cpu" and optimization.autocast is None
        return "fused" if fits and can_fuse(learner) else "plain"


def replay_is_on_a_card(learner: Learner) -> bool:
    return learner.replay is not None and learner.replay.device.type == "cuda"


def _can_capture(learner: Learner, optimizer: torch.optim.Optimizer) -> bool:
    """A graph runs Python once, which would freeze any schedule in a user's head."""
    return is_stock(learner.policy.head, CategoricalHead, ScalarHead) and all(
        "capturable" in group for group in optimizer.param_groups
    )
