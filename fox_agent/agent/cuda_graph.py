"""Captures a function as a CUDA graph, and replays it: one launch in place of dozens."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
Groups = Mapping[str, Sequence[Tensor]]

# Eager calls before the capture, in which cuBLAS and the optimiser allocate their state.
_WARMUP = 3
_SECOND_CHECK, _CHECK_GROWTH = 100, 10  # Replays 1, 100, 1,000 and so on are checked.
_TOLERANCE = 0.05  # of the call's own change, since some of torch's kernels sum in any order

_capture_lock = threading.Lock()  # CUDA allows a process one capture at a time
_aten = torch.ops.aten


class GraphedFunction(Generic[T]):
    """A callable that replays `function` as a CUDA graph. The next call overwrites its result.

    The graph holds addresses, so every tensor that `function` reads must be updated in place. Its
    first replay, and ever rarer ones after that, are checked against an eager call.

    Args:
        name: Names the function in a warning.
        written: Returns the tensors that `function` changes, in groups that change alike.
        rollback: A context that undoes whatever else a replay changes.
        before_capture: Called just before the capture.
        before_replay: Called before each replay, to do the function's host-side work.
    """

    def __init__(
        self,
        function: Callable[[], T],
        device: torch.device,
        name: str,
        *,
        written: Callable[[], Groups] = dict,
        rollback: Callable[[], AbstractContextManager[object]] = nullcontext,
        before_capture: Callable[[], object] = lambda: None,
        before_replay: Callable[[], object] = lambda: None,
    ) -> None:
        self.is_disabled = False
        self._function, self._device, self._name = function, device, name
        self._written, self._rollback = written, rollback
        self._before_capture, self._before_replay = before_capture, before_replay
        self._stream = torch.cuda.Stream(device)
        self._warmups = self._replays = self._next_check = 0
        self._captured: tuple[torch.cuda.CUDAGraph, T] | None = None
        self._clears = _WorkspaceClearCounter.install()
        self._clears_seen = self._clears.count

    def __call__(self) -> T:
        if self._clears_seen != self._clears.count:
            self._clears_seen, self._warmups, self._captured = self._clears.count, 0, None
        if self._warmups < _WARMUP and not self.is_disabled:
            return self._warm_up()
        if self._captured is None and not self.is_disabled:
            self._capture()
        if self._captured is None:
            return self._run_on_side_stream()
        self._replays += 1
        if self._replays < self._next_check:
            return self._replay()
        self._next_check = max(_SECOND_CHECK, _CHECK_GROWTH * self._replays)
        return self._checked_call()

    def disable_graph(self, reason: str) -> None:
        """Run eagerly from now on, and warn with `reason`."""
        self.is_disabled, self._captured = True, None
        warnings.warn(
            f"{self._name} runs without a CUDA graph, because {reason}. "
            "Pass cuda_graph=False to skip the attempt.",
            stacklevel=2,
        )

    def _warm_up(self) -> T:
        """Run eagerly. The last time, look for a wait, which would break the capture off.

        After that torch's random generator and allocator would stay in capture mode.
        """
        self._warmups += 1
        waits = _SyncDetector(self._device)
        with warnings.catch_warnings(), waits if self._warmups == _WARMUP else nullcontext():
            # torch warns about `capturable=True` at the first step that is not captured.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            result = self._run_on_side_stream()
        if waits.first is not None:
            self.disable_graph(
                f"it waits for the GPU in {waits.first}, as when an encoder calls .item() or .cpu()"
            )
        return result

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
                _capture_lock,
                _gc_disabled(),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                result = self._function()
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # an aborted capture does not restore the stream
            cause = str(error).partition("\n")[0]
            self.disable_graph(f"its capture failed ({cause})")
        else:
            self._captured, self._replays, self._next_check = (graph, result), 0, 1

    def _replay(self) -> T:
        assert self._captured is not None
        self._before_replay()
        self._captured[0].replay()
        return self._captured[1]

    def _checked_call(self) -> T:
        """Replay the graph and undo that. Then call eagerly, and drop the graph if they differ."""
        written = self._written()
        before = _on_host(written)
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._rollback(), torch.no_grad():
            found = _on_host({"results": tree_leaves(self._replay()), **written})
            for name, tensors in written.items():
                for tensor, saved, now in zip(tensors, before[name], found[name], strict=True):
                    if not torch.equal(saved, now):
                        tensor.copy_(saved)
        gradients = [(x, x.grad) for group in written.values() for x in group if x.requires_grad]
        result = self._run_on_side_stream()
        expected = _on_host({"results": tree_leaves(result), **self._written()})
        if wrong := [n for n in expected if _differ(found[n], expected[n], before.get(n))]:
            self.disable_graph(
                f"its replay number {self._replays:,} gave other {', '.join(wrong)} than a plain "
                "call, and was discarded. A graph misses any change to a module's Python state"
            )
        else:
            for parameter, gradient in gradients:  # the ones that the graph writes
                parameter.grad = gradient
        return result


def _on_host(groups: Mapping[str, Sequence[Any]]) -> dict[str, list[Tensor]]:
    return {
        name: [each.detach().to("cpu", copy=True) for each in group if each is not None]
        for name, group in groups.items()
    }


def _differ(found: list[Tensor], expected: list[Tensor], before: list[Tensor] | None) -> bool:
    """Return whether a tensor is off by more than a share of the largest change in its group."""

    if [each.shape for each in found] != [each.shape for each in expected]:
        return True
    if before is None:  # A result has no earlier value, so each is its own scale.
        scales = [_rms_distance(each, torch.zeros_like(each)) / 10 for each in expected]
    else:
        scales = [max(map(_rms_distance, before, expected), default=0.0)] * len(expected)
    return any(
        _rms_distance(one, other) > _TOLERANCE * scale * one.is_floating_point()
        for one, other, scale in zip(found, expected, scales, strict=True)
    )


def _rms_distance(one: Tensor, other: Tensor) -> float:
    """Values that are not finite count as huge ones, so that like ones are equal."""
    one, other = (each.double().nan_to_num(1e30, 1e30, -1e30) for each in (one, other))
    return float((one - other).norm()) / max(one.numel(), 1) ** 0.5


class _SyncDetector(TorchDispatchMode):
    """Notes this thread's first operation that makes the host wait for a device.

    `torch.cuda.set_sync_debug_mode` would also catch those of a fit in another thread.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type
        self.first: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kinds = {each.device.type for each in tree_leaves((args, result)) if torch.is_tensor(each)}
        if self.first is None and self._kind in kinds and _synchronises(func, args, len(kinds) > 1):
            self.first = str(func)
        return result


def _synchronises(func: Any, args: Any, involves_host: bool) -> bool:
    operation = func.overloadpacket
    if operation in (_aten.index, _aten.index_put_):
        return involves_host or any(x is not None and x.dtype == torch.bool for x in args[1])
    if operation in (_aten._to_copy, _aten.copy_):
        return involves_host
    depends_on_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # `lift_fresh` follows `torch.tensor(data)`, which copies from the host.
    return operation is _aten.lift_fresh or not depends_on_values.isdisjoint(func.tags)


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
