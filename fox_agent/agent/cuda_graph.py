"""Replays a function as a CUDA graph: one launch in place of dozens."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

# Ordinary calls before the capture, in which cuBLAS and an optimiser allocate their state.
_WARMUP = 3


class Graphed(Generic[T]):
    """Call it in place of `work`. What it returns is overwritten by the next call.

    The graph holds addresses, so all that `work` reads must change in place.

    Args:
        name: Of the work, for a warning.
        before_capture: Called just before `work` is recorded.
        before_replay: Called before each replay, for what `work` does on the host.
    """

    def __init__(
        self,
        work: Callable[[], T],
        device: torch.device,
        name: str,
        before_capture: Callable[[], object] = lambda: None,
        before_replay: Callable[[], object] = lambda: None,
    ) -> None:
        self.is_abandoned = False
        self._work, self._device, self._name = work, device, name
        self._before_capture, self._before_replay = before_capture, before_replay
        self._stream = torch.cuda.Stream(device)
        self._warmups = 0
        self._captured: tuple[torch.cuda.CUDAGraph, T] | None = None
        self._clearings = _WorkspaceClearings.watched()
        self._cleared = self._clearings.count

    def __call__(self) -> T:
        if self._cleared != self._clearings.count:
            self._cleared, self._warmups, self._captured = self._clearings.count, 0, None
        if self._warmups < _WARMUP:
            return self._warm_up()
        if self._captured is None and not self.is_abandoned:
            self._capture()
        if self._captured is None:
            return self._on_own_stream()
        graph, result = self._captured
        self._before_replay()
        graph.replay()
        return result

    def abandon(self, reason: str) -> None:
        self.is_abandoned, self._captured = True, None
        warnings.warn(
            f"{self._name} runs without a CUDA graph, because {reason}. "
            "Pass cuda_graph=False to skip the attempt.",
            stacklevel=2,
        )

    def _warm_up(self) -> T:
        self._warmups += 1
        with warnings.catch_warnings():
            # torch advises against `capturable` at the first step that is not captured.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            return self._on_own_stream()

    def _on_own_stream(self) -> T:
        """Autograd and cuBLAS must have been warmed up on the stream that will be captured."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return self._work()
        finally:
            current.wait_stream(self._stream)

    def _capture(self) -> None:
        """Capturing records the work without running it."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._before_capture()
        try:
            with (
                _collector_paused(),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                _host_reads_refused(),
            ):
                result = self._work()
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # a capture that CUDA broke off does not put it back
            cause = str(error).partition("\n")[0]
            self.abandon(f"its capture failed ({cause}), as when an encoder reads a value back")
        else:
            self._captured = graph, result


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
