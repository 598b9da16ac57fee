"""Emulated CUDA graphs on the host, so that code which captures one can run without a GPU.

It keeps what makes a graph treacherous. A capture records operations without running them, and
reading a value in it is an error. A replay runs no Python: it repeats the recorded operations on
the same memory, with every number and branch as it was. Streams do nothing.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fox_kernels.cuda import driver

_aten = torch.ops.aten
# The last is `torch.tensor(data)`, which on a GPU copies from the host and waits.
_WAITS = (_aten._local_scalar_dense, _aten.nonzero, _aten.equal, _aten.lift_fresh)


class BrokenCaptureError(Exception):
    """CUDA would have broken the capture off. No RuntimeError, since torch does not recover."""


class Graph:
    def __init__(self):
        self.operations, self.memory = [], []

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for operation in self.operations:
                operation()


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph, self._record = graph, graph.operations.append

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        run = partial(func, *args, **(kwargs or {}))
        if func.overloadpacket in _WAITS:
            raise BrokenCaptureError(f"{func} is not permitted while the stream is capturing")
        if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
            return run()
        if func._schema.is_mutable:
            self._record(run)
            return run.keywords.get("out", args[0]) if func._schema.returns else None
        outputs = tree_map_only(torch.Tensor, _allocate, _shapes_of(run))
        if "empty" in func.__name__:  # an allocation is no node, but the graph owns its memory
            self._graph.memory.append(outputs)
        else:
            self._record(partial(_run_into, run, outputs))
        return outputs


class _ReadWatcher(TorchDispatchMode):
    def __init__(self, report):
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in _WAITS:
            self._report("called a synchronizing CUDA operation")
        return func(*args, **(kwargs or {}))


def _shapes_of(run):
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (run.args, run.keywords))
    return run.func(*args, **{k: "meta" if k == "device" else v for k, v in kwargs.items()})


def _allocate(meta):
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)


def _run_into(run, outputs):
    for output, value in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
        if output is not None and value.numel():  # a batch norm in eval mode saves nothing
            output.copy_(value)


def _raise(message):
    raise RuntimeError(message)


class _Cuda:
    """The parts of `torch.cuda` that have to do with graphs."""

    def __init__(self):
        self._capturing = False
        self._sync_mode, self._watching = 0, ExitStack()

    @contextmanager
    def graph(self, graph, **_):
        launch = driver.launch

        def record(*args):
            graph.operations.append(partial(launch, *args))

        with (
            mock.patch.object(driver, "launch", record),
            mock.patch.object(self, "_capturing", True),
            _Recorder(graph),
        ):
            yield

    def is_current_stream_capturing(self):
        return self._capturing

    def get_sync_debug_mode(self):
        return self._sync_mode

    def set_sync_debug_mode(self, mode):
        self._sync_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)
        self._watching.close()
        if self._sync_mode:
            report = warnings.warn if self._sync_mode == 1 else _raise
            self._watching.enter_context(_ReadWatcher(report))


@contextmanager
def emulated_graphs():
    cuda, stream = _Cuda(), mock.Mock(spec=["wait_stream", "record_event"])
    with mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Graph,
        graph=cuda.graph,
        is_current_stream_capturing=cuda.is_current_stream_capturing,
        get_sync_debug_mode=cuda.get_sync_debug_mode,
        set_sync_debug_mode=cuda.set_sync_debug_mode,
        Stream=lambda *_: stream,
        current_stream=lambda *_: stream,
        set_stream=lambda _: None,
        stream=lambda _: nullcontext(),
        synchronize=lambda *_: None,
    ):
        yield
