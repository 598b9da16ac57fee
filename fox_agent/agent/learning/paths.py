"""Chooses how updates are made: fused, as a CUDA graph, or in plain torch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.cuda_graph import GraphedUpdate, prepare_optimizer
from fox_agent.agent.learning.customisation import has_step_hooks, is_stock
from fox_agent.agent.learning.fused.eligibility import can_fuse, can_fuse_head, has_default_loss
from fox_agent.agent.learning.fused.update import FusedUpdate
from fox_agent.agent.learning.learner import Learner, Update
from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.rollout.card_actor import CardActor

Path = Literal["fused", "fused_head", "cuda_graph", "plain"]


class Updater:
    """Makes updates by the fastest path that gives what `Learner.update` would.

    Args:
        is_customised: Whether the agent has hooks or overrides, which only that one runs.

    Attributes:
        actor: How to act, if replay is on a card.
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
        tensors = [(each.data_ptr(), id(each), each.requires_grad) for each in learner.parameters()]
        on_card = replay_is_on_a_card(learner)
        fused = on_card and path != "plain" and has_default_loss(learner)
        # A graph also holds whether the targets leave out untried actions.
        narrows = path == "cuda_graph" and learner.policy.tried.is_partial
        chosen_for = path, fused, narrows, tensors, id(learner.policy.network.encoder)
        if chosen_for == self._chosen_for:
            return
        self._chosen_for, learner.policy.fast_greedy = chosen_for, None
        learner.follow_network()
        prepare_optimizer(optimization.optimizer, learner.device, path == "cuda_graph")
        self.actor = CardActor(learner.policy, graphed=path == "cuda_graph") if on_card else None
        self._update: Callable[[], Update | None]
        if path == "cuda_graph":
            self._update = GraphedUpdate(learner, optimization, fused)
        elif path == "plain" or on_card:
            self._update = functools.partial(learner.update, optimization, fused)
        else:
            self._update = on_host = FusedUpdate(learner, optimization, path == "fused_head")
            learner.policy.fast_greedy = on_host.greedy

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
        if replay_is_on_a_card(learner):
            is_alone = optimization.group.size == 1
            if (
                learner.settings.cuda_graph
                and is_alone
                and _can_capture(learner, optimization.optimizer)
            ):
                return "cuda_graph"
            return "fused_head" if has_default_loss(learner) else "plain"
        if learner.device.type != "cpu" or optimization.autocast is not None:
            return "plain"
        return "fused" if can_fuse(learner) else "fused_head" if can_fuse_head(learner) else "plain"


def replay_is_on_a_card(learner: Learner) -> bool:
    return learner.replay is not None and learner.replay.device.type == "cuda"


def _can_capture(learner: Learner, optimizer: torch.optim.Optimizer) -> bool:
    """A graph runs Python once, which would freeze any schedule in a user's head."""
    return is_stock(learner.policy.head, CategoricalHead, ScalarHead) and all(
        "capturable" in group for group in optimizer.param_groups
    )
