"""Captures a function as a CUDA graph, and replays it: one launch in place of dozens."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

# Eager calls before the capture, in which cuBLAS and the optimiser allocate their state.
_WARMUP = 3


class GraphedFunction(Generic[T]):
    """A callable that replays `function` as a CUDA graph. The next call overwrites its result.

    The graph holds addresses, so every tensor that `function` reads must be updated in place.

    Args:
        name: Names the function in a warning.
        before_capture: Called just before the capture.
        before_replay: Called before each replay, to do the function's host-side work.
    """

    def __init__(
        self,
        function: Callable[[], T],
        device: torch.device,
        name: str,
        before_capture: Callable[[], object] = lambda: None,
        before_replay: Callable[[], object] = lambda: None,
    ) -> None:
        self.is_disabled = False
        self._function, self._device, self._name = function, device, name
        self._before_capture, self._before_replay = before_capture, before_replay
        self._stream = torch.cuda.Stream(device)
        self._warmups = 0
        self._captured: tuple[torch.cuda.CUDAGraph, T] | None = None
        self._clears = _WorkspaceClearCounter.install()
        self._clears_seen = self._clears.count

    def __call__(self) -> T:
        if self._clears_seen != self._clears.count:
            self._clears_seen, self._warmups, self._captured = self._clears.count, 0, None
        if self._warmups < _WARMUP:
            return self._warm_up()
        if self._captured is None and not self.is_disabled:
            self._capture()
        if self._captured is None:
            return self._run_on_side_stream()
        graph, result = self._captured
        self._before_replay()
        graph.replay()
        return result

    def disable_graph(self, reason: str) -> None:
        """Run eagerly from now on, and warn with `reason`."""
        self.is_disabled, self._captured = True, None
        warnings.warn(
            f"{self._name} runs without a CUDA graph, because {reason}. "
            "Pass cuda_graph=False to skip the attempt.",
            stacklevel=2,
        )

    def _warm_up(self) -> T:
        self._warmups += 1
        with warnings.catch_warnings():
            # torch warns about `capturable=True` at the first step that is not captured.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            return self._run_on_side_stream()

    def _run_on_side_stream(self) -> T:
        """Run eagerly on the capture stream, where autograd and cuBLAS must be warmed up."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return self._function()
        finally:
            current.wait_stream(self._stream)

    def _capture(self) -> None:
        """Record the function without running it. If that fails, fall back to eager calls."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._before_capture()
        try:
            with (
                _gc_disabled(),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                _syncs_forbidden(),
            ):
                result = self._function()
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # an aborted capture does not restore the stream
            cause = str(error).partition("\n")[0]
            self.disable_graph(
                f"its capture failed ({cause}), as when an encoder calls .item() or .cpu()"
            )
        else:
            self._captured = graph, result


class _WorkspaceClearCounter:
    """Counts how often cuBLAS's workspaces are freed, which invalidates a captured graph.

    Every Trainer on a GPU frees them as it starts and ends, even one inside a callback. There is no
    hook for that, so this wraps the private torch function that Lightning calls.
    """

    _NAME = "_cuda_clearCublasWorkspaces"

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        self._clear()

    @classmethod
    def install(cls) -> "_WorkspaceClearCounter":
        clear = getattr(torch._C, cls._NAME, lambda: None)  # a build without CUDA has none
        if not isinstance(clear, cls):
            setattr(torch._C, cls._NAME, cls(clear))
        return getattr(torch._C, cls._NAME)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause the garbage collector: if it freed an older graph, that would abort the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _syncs_forbidden() -> Iterator[None]:
    """Make torch raise on a host-device synchronisation before CUDA sees it.

    The capture then ends cleanly. If CUDA aborts it instead, torch's random generator and allocator
    stay in capture mode, and the next dropout fails.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
