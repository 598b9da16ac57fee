"""Chooses how updates are made: fused, as a CUDA graph, or in plain torch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch

from fox_agent.agent.cuda_graph import Graphed
from fox_agent.agent.dqn.eligibility import (
    can_fuse,
    can_fuse_head,
    has_default_loss,
    has_step_hooks,
    is_stock,
)
from fox_agent.agent.dqn.fused_update import FusedUpdate
from fox_agent.agent.dqn.learner import Learner, Update
from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.rollout.gpu import CardActor
from fox_agent.agent.training import Optimization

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
