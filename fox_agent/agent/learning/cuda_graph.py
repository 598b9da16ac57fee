"""Replays the update as a CUDA graph: one launch in place of a hundred."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.learner import Learner, Update

# Ordinary updates before the capture, in which cuBLAS and the optimiser allocate their state.
_WARMUP = 3


class GraphedUpdate:
    """Call it to make one update. What it returns is overwritten by the next call.

    The graph holds addresses, so all that the update reads (atoms, statistics, the curriculum's
    fraction, replay) must change in place for as long as this object is used. The optimiser must
    have been through `prepare_optimizer`.
    """

    def __init__(self, learner: Learner, optimization: Optimization) -> None:
        self._learner = learner
        self._optimization = optimization
        self._device = learner.device
        self._stream = torch.cuda.Stream(self._device)
        self._rates = [group["lr"] for group in optimization.optimizer.param_groups]
        self._options = _fixed_options(optimization.optimizer)
        self._warmups = 0
        self._abandoned = False
        self._captured: tuple[torch.cuda.CUDAGraph, Update] | None = None
        self._clearings = _WorkspaceClearings.watched()
        self._cleared = self._clearings.count

    def __call__(self) -> Update:
        if not self._abandoned:
            self._follow_optimizer()
        if self._cleared != self._clearings.count:
            self._cleared, self._warmups, self._captured = self._clearings.count, 0, None
        if self._warmups < _WARMUP:
            return self._warm_up()
        if self._captured is None and not self._abandoned:
            self._capture()
        if self._captured is None:
            return self._update_on_own_stream()
        graph, update = self._captured
        assert self._learner.replay is not None
        self._learner.replay.before_replay()
        graph.replay()
        return update

    def _follow_optimizer(self) -> None:
        """A graph would silently ignore whatever a callback or a scheduler assigns to a group."""
        optimizer = self._optimization.optimizer
        if _fixed_options(optimizer) != self._options:
            self._abandon("an option of the optimiser other than its learning rate changes")
            return
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if group["lr"] is not rate:
                group["lr"] = rate.fill_(group["lr"])

    def _warm_up(self) -> Update:
        self._warmups += 1
        with warnings.catch_warnings():
            # torch advises against `capturable` at the first step that is not captured.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            return self._update_on_own_stream()

    def _update_on_own_stream(self) -> Update:
        """Autograd and cuBLAS must have been warmed up on the stream that will be captured."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return self._learner.update(self._optimization)
        finally:
            current.wait_stream(self._stream)

    def _capture(self) -> None:
        """Capturing records the update without running it."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._learner.zero_grad()
        try:
            with (
                _collector_paused(),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                _host_reads_refused(),
            ):
                update = self._learner.update(self._optimization)
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # a capture that CUDA broke off does not put it back
            cause = str(error).partition("\n")[0]
            self._abandon(f"its capture failed ({cause}), as when an encoder reads a value back")
        else:
            self._captured = graph, update

    def _abandon(self, reason: str) -> None:
        self._abandoned, self._captured = True, None
        warnings.warn(
            f"The update runs without a CUDA graph, because {reason}. "
            "Pass cuda_graph=False to skip the attempt.",
            stacklevel=2,
        )


class _WorkspaceClearings:
    """Counts the times that cuBLAS's workspaces are freed, whose addresses a graph holds.

    Every Trainer on a GPU frees them as it starts and ends, even one inside a callback. Nothing
    announces that, so this stands in front of the private function that Lightning calls.
    """

    _NAME = "_cuda_clearCublasWorkspaces"

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        self._clear()

    @classmethod
    def watched(cls) -> "_WorkspaceClearings":
        clear = getattr(torch._C, cls._NAME, lambda: None)  # a build without CUDA has none
        if not isinstance(clear, cls):
            setattr(torch._C, cls._NAME, cls(clear))
        return getattr(torch._C, cls._NAME)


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


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an older graph, which the garbage collector may do at any time, ends a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _host_reads_refused() -> Iterator[None]:
    """Has torch refuse a read before CUDA sees it, so that the capture can still end in order.

    One that CUDA breaks off leaves torch's random generator and allocator as if it were still
    going on, and the next dropout fails.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
