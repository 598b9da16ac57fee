"""Chooses how updates run: on the fused kernels, as a CUDA graph, or in plain torch."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from fox_agent.agent.cuda_graph import GraphedFunction
from fox_agent.agent.dqn.eligibility import (
    can_fuse_encoder,
    can_fuse_head,
    can_fuse_layers,
    has_default_loss,
    has_step_hooks,
    is_unmodified,
)
from fox_agent.agent.dqn.fused_update import FusedLayersUpdate, FusedUpdate
from fox_agent.agent.dqn.learner import Learner, UpdateResult
from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.rollout.gpu import GpuActor
from fox_agent.agent.training import Customised, Optimization

UpdatePath = Literal["fused", "fused_head", "fused_layers", "cuda_graph", "plain"]


class Updater:
    """Makes updates by the fastest path that is equivalent to `Learner.update`.

    Args:
        customised: Tells what the agent has of its own, which may change between rounds.

    Attributes:
        actor: Computes the greedy actions if replay is on a GPU, and is otherwise None.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, customised: Callable[[], Customised]
    ) -> None:
        self._learner, self.optimization = learner, optimization
        self._customised = customised
        self._cache_key: Any = None
        self._latest: UpdateResult | None = None
        self.choose()

    def choose(self) -> None:
        """Choose the path again, since a callback can add a hook or freeze a layer at any step."""
        learner, optimization = self._learner, self.optimization
        customised = self._customised()
        self.path = path = self._fastest(customised)
        # The fast paths hold addresses, so they are rebuilt when a parameter is replaced.
        tensors = [(each.data_ptr(), id(each), each.requires_grad) for each in learner.parameters()]
        on_gpu = replay_is_on_gpu(learner)
        fused = on_gpu and path != "plain" and _has_loss_kernel(learner)
        has_default_model = (
            path == "fused_layers"
            and not customised.forward
            and has_default_loss(learner)
            and can_fuse_encoder(learner)
        )
        # A graph also fixes whether the targets mask untried actions.
        masks_untried = path == "cuda_graph" and learner.policy.tried.is_partial
        choices = path, fused, masks_untried, has_default_model
        cache_key = *choices, tensors, id(learner.policy.network.encoder)
        if cache_key == self._cache_key:
            return
        self._cache_key, learner.policy.fast_greedy = cache_key, None
        learner.sync_target_structure()
        prepare_optimizer(optimization.optimizer, learner.device, path == "cuda_graph")
        self.actor = GpuActor(learner.policy, graphed=path == "cuda_graph") if on_gpu else None
        self._update: Callable[[], UpdateResult | None]
        if path == "cuda_graph":
            self._update = GraphedUpdate(learner, optimization, fused)
        elif path == "plain" or on_gpu:
            self._update = functools.partial(learner.update, optimization, fused)
        else:
            self._update = (
                FusedLayersUpdate(learner, optimization, has_default_model)
                if path == "fused_layers"
                else FusedUpdate(learner, optimization, path == "fused_head")
            )
            learner.policy.fast_greedy = self._update.greedy

    def __call__(self) -> None:
        self._latest = self._update()

    def latest(self) -> UpdateResult:
        """Return the last update's loss and targets."""
        if isinstance(self._update, FusedUpdate | FusedLayersUpdate):
            return self._update.latest()
        assert self._latest is not None
        return self._latest

    def _fastest(self, customised: Customised) -> UpdatePath:
        learner, optimization = self._learner, self.optimization
        if customised.hooks or has_step_hooks(optimization.optimizer):
            return "plain"
        if replay_is_on_gpu(learner):
            if any(customised):
                return "plain"
            is_single_process = optimization.group.size == 1
            if (
                learner.settings.cuda_graph
                and is_single_process
                and _can_capture(learner, optimization.optimizer)
            ):
                return "cuda_graph"
            return "fused_head" if _has_loss_kernel(learner) else "plain"
        if learner.device.type != "cpu" or optimization.autocast is not None:
            return "plain"
        if not any(customised) and can_fuse_head(learner):
            return "fused" if can_fuse_encoder(learner) else "fused_head"
        return "fused_layers" if can_fuse_layers(learner) else "plain"


def _has_loss_kernel(learner: Learner) -> bool:
    """Return whether the GPU's kernel, which is for the categorical head, computes the loss."""
    return learner.policy.support is not None and has_default_loss(learner)


def replay_is_on_gpu(learner: Learner) -> bool:
    return learner.replay is not None and learner.replay.device.type == "cuda"


def _can_capture(learner: Learner, optimizer: torch.optim.Optimizer) -> bool:
    """Require a built-in head: a graph runs Python once, which would freeze a custom schedule."""
    return is_unmodified(learner.policy.head, CategoricalHead, ScalarHead) and all(
        "capturable" in group for group in optimizer.param_groups
    )


class GraphedUpdate:
    """`Learner.update` as a CUDA graph. The next call overwrites its result.

    Everything that the update reads (atoms, statistics, the curriculum's fraction, replay) must be
    updated in place. The optimiser must have been through `prepare_optimizer`.
    """

    def __init__(self, learner: Learner, optimization: Optimization, fused: bool = False) -> None:
        assert learner.replay is not None
        self._optimizer = optimization.optimizer
        self._rates = [group["lr"] for group in self._optimizer.param_groups]
        self._options = _fixed_options(self._optimizer)
        self._graphed = GraphedFunction(
            lambda: learner.update(optimization, fused),
            learner.device,
            "The update",
            written=functools.partial(_written_by_update, learner, optimization),
            rollback=learner.replay._rollback,
            before_capture=learner.zero_grad,
            before_replay=learner.replay.before_replay,
        )

    def __call__(self) -> UpdateResult:
        if not self._graphed.is_disabled:
            self._sync_optimizer()
        return self._graphed()

    def _sync_optimizer(self) -> None:
        """Apply what a callback or scheduler assigned to a group, which a graph would ignore."""
        if _fixed_options(self._optimizer) != self._options:
            self._graphed.disable_graph(
                "an option of the optimiser other than its learning rate changes"
            )
            return
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            if group["lr"] is not rate:
                group["lr"] = rate.fill_(group["lr"])


def _written_by_update(learner: Learner, optimization: Optimization) -> dict[str, list[Tensor]]:
    assert learner.replay is not None
    groups = {
        "weights": learner.trainable(optimization),
        "target weights": [*learner.target_copies().values()],
        "buffers": [*learner.buffers()],
        "priorities": [learner.replay._sampler.state.priority],
    }
    for state in optimization.optimizer.state.values():
        for name, value in state.items():
            if torch.is_tensor(value):
                groups.setdefault(f"values of the optimiser's {name}", []).append(value)
    return groups


def prepare_optimizer(optimizer: torch.optim.Optimizer, device: torch.device, graph: bool) -> None:
    """Make the optimiser capturable or not, overriding what a checkpoint restored.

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
