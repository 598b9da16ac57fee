"""Replays the update as a CUDA graph: one launch in place of a hundred."""

import warnings

import torch

from fox_agent.agent.learner import Learner, Stepping, Update

# Ordinary updates before the capture, in which kernels compile and Adam allocates its state.
_WARMUP = 3


class GraphedUpdate:
    """Call it to make one update. What it returns is overwritten by the next call.

    The graph holds addresses, so all that the update reads (atoms, statistics, the curriculum's
    fraction, the learning rate, replay) must change in place for as long as this object is used.
    """

    def __init__(self, learner: Learner, stepping: Stepping) -> None:
        self._learner = learner
        self._stepping = stepping
        self._device = learner.weighter.fraction.device
        self._stream = torch.cuda.Stream(self._device)
        self._warmups = 0
        self._failed = False
        self._captured: tuple[torch.cuda.CUDAGraph, Update] | None = None

    def __call__(self) -> Update:
        if self._captured is None and self._warmups >= _WARMUP and not self._failed:
            self._capture()
        if self._captured is None:
            return self._update_on_side_stream()
        graph, update = self._captured
        assert self._learner.replay is not None
        self._learner.replay.before_replay()
        graph.replay()
        return update

    def _update_on_side_stream(self) -> Update:
        """Autograd and cuBLAS must have been warmed up on the stream that will be captured."""
        self._warmups += 1
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            update = self._learner.update(self._stepping)
        current.wait_stream(self._stream)
        return update

    def _capture(self) -> None:
        """Capturing records the update without running it."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._learner.zero_grad()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                update = self._learner.update(self._stepping)
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # a failed capture does not put the stream back
            self._failed = True
            warnings.warn(
                f"The update could not be captured as a CUDA graph ({error}), so it runs without. "
                "An encoder that reads values back to the host has this effect. "
                "Pass cuda_graph=False to skip the attempt.",
                stacklevel=2,
            )
        else:
            self._captured = graph, update


def prepare_optimizer(optimizer: torch.optim.Optimizer, device: torch.device, graph: bool) -> bool:
    """Set the optimiser up to be captured, or not, whatever a checkpoint said. True if it can be.

    A graph freezes Python numbers, so the learning rate becomes a tensor on the device.
    """
    graph = graph and all("capturable" in group for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group["lr"] = (
            torch.tensor(float(group["lr"]), device=device) if graph else float(group["lr"])
        )
        if "capturable" in group:
            group["capturable"] = graph
    if graph:
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].to(device)
    return graph
