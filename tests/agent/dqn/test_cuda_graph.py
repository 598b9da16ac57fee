"""The real agent on the CUDA back end's launch code, without a GPU.

The shared cases run on the emulated kernels and the stand-in for CUDA graphs. The rest put the
learner on torch's meta device, whose tensors have shapes and no values.
"""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fox_kernels import dispatch
from fox_kernels.cuda import driver
from fox_kernels.cuda.backend import CudaBackend
from tests.agent.tiny import assert_same_weights
from tests.emulator.graph import BrokenCaptureError
from tests.gpu.rig import FEATURES, Rig
from tests.gpu.whole_fit import WholeFit, fit
from tests.gpu.whole_update import SMALL, ReadsAValue, WholeUpdate


class TestWholeUpdate(WholeUpdate):
    pass


class TestWholeFit(WholeFit):
    pass


def test_the_graph_is_captured_again_after_another_trainer_has_freed_the_workspaces(
    accelerator, monkeypatch
):
    clear = mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear, raising=False)

    def end_another_trainer(trainer, *_):
        if trainer.global_step == 8:
            CUDAAccelerator().teardown()

    callback = LambdaCallback(on_train_batch_start=end_another_trainer)
    agent, _, calls = fit(accelerator, 11, trainer={"callbacks": [callback]})
    assert (calls, clear.call_count) == (2 * 5, 1)  # Three to warm up, the capture, its check.
    assert_same_weights(agent, fit(accelerator, 11)[0])


def test_the_stand_in_freezes_numbers_and_addresses_as_a_graph_does(backend):
    held = {"scale": 2.0, "rebound": torch.ones(3), "in place": torch.tensor([3.0, 1.0, 2.0])}
    captured, count = torch.cuda.CUDAGraph(), torch.zeros(())
    with torch.cuda.graph(captured):
        result = backend.sort(held["in place"]) * held["scale"] + held["rebound"]
        count += 1
        for wait in (count.item, lambda: torch.tensor([1.0])):
            with pytest.raises(BrokenCaptureError):
                wait()
    assert count == 0
    held["in place"].mul_(10)
    held |= {"scale": 0.0, "rebound": torch.zeros(3)}
    captured.replay()
    assert (result.tolist(), count) == ([21, 41, 61], 1)


class Trace(TorchDispatchMode):
    """Each torch operation with its tensors' shapes, and each kernel with its grid."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        assert all(each.is_meta for each in tensors), f"{func} has a tensor on the host"
        self.steps.append((func.overloadpacket.__name__, [each.shape for each in tensors]))
        return result

    def launch(self, file, name, device, blocks, threads, args):
        self.steps.append((name, blocks))


def trace(work):
    with Trace() as traced, mock.patch.object(driver, "launch", traced.launch):
        work()
    return traced.steps


@pytest.fixture
def no_values(monkeypatch):
    """The CUDA back end on the meta device, for which torch has no autocast or fused Adam."""
    backend = CudaBackend(torch.device("meta"))
    monkeypatch.setattr(dispatch, "_load", lambda _: backend)
    monkeypatch.setattr(driver, "launch", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)
    # Parameters then stay the same objects on the way to meta, as they do on the way to a GPU.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    return backend


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 32},
        {"batch_size": 600, "cvar": 0.25},
        {"batch_size": 32, "head": "scalar", "double_q": False},
    ],
    ids=["small batch", "large batch", "scalar head"],
)
def test_the_update_needs_no_value_and_repeats_the_same_steps_as_replay_fills(no_values, settings):
    rig = Rig(no_values, graph=False, **SMALL | {"stored": 900, "refresh_interval": 9}, **settings)
    rig.update()
    first = trace(rig.update)
    for _ in range(30):  # Replay wraps round.
        rig.step_envs()
    assert trace(rig.update) == first

    names = {name for name, _ in first}
    assert {"gather", "linalg_vector_norm", "_fused_adam_", "update"} <= names
    assert ("pairs_sort" if rig.policy.support is None else "cross_entropy") in names
    assert not names & {"sort", "argsort", "topk", "searchsorted"}
    assert "sort" not in {name for name, _ in trace(rig.replay.refresh)}


def test_a_read_would_be_seen(no_values):
    encoder = torch.nn.Sequential(ReadsAValue(), torch.nn.Linear(FEATURES, 8))
    rig = Rig(no_values, graph=False, **SMALL, batch_size=32, encoder=encoder)
    with pytest.raises(RuntimeError, match="meta tensors"):
        rig.update()
