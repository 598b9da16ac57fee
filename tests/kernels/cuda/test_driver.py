"""The calls into CuPy, as far as they go without a GPU, and the messages when they cannot work."""

import builtins
import importlib
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fox_agent.replay import PrioritizedReplay
from fox_kernels import dispatch
from fox_kernels.cuda import driver, load, selfcheck, source
from fox_kernels.cuda.launch import Struct
from fox_kernels.interface import BackendUnavailableError

GPU = torch.device("cuda", 0)


class Stream:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


@pytest.fixture
def machine(monkeypatch):
    """torch as it answers with two GPUs and CUDA 13. Nothing that it does is cached."""
    now = SimpleNamespace(device=0, stream=0)

    @contextmanager
    def on_device(index):
        with mock.patch.object(now, "device", index):
            yield

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: now.device)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream(now.stream))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: now.stream, raising=False)
    monkeypatch.setattr(driver, "_streams", {})
    monkeypatch.setattr(driver, "_module", driver._module.__wrapped__)
    monkeypatch.setattr(dispatch, "_load", dispatch._load.__wrapped__)
    monkeypatch.setattr(selfcheck, "require_agreement", lambda _: None)
    return now


@pytest.fixture
def cupy():
    if sys.platform != "linux":
        pytest.skip("the dev extra installs CuPy only on Linux")
    return importlib.import_module("cupy")


@pytest.fixture
def fake_cupy(monkeypatch):
    cupy = mock.Mock(__version__="14.2.0")
    cupy.cuda.driver.get_build_version.return_value = 13_000
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy


def reason(device=GPU):
    with pytest.raises(BackendUnavailableError) as caught:
        load(device)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_loading_compiles_every_kernel_on_the_gpu_that_was_asked_for(machine, fake_cupy):
    compiled_on = []
    kernel = fake_cupy.RawModule.return_value.get_function.return_value
    kernel.compile.side_effect = lambda: compiled_on.append(machine.device)
    assert load(torch.device("cuda", 1)).device == torch.device("cuda", 1)
    assert compiled_on == [1] * sum(len(source.signatures(file)) for file in source.files())


def test_a_launch_follows_torchs_current_stream_and_its_tensors_gpu(cupy, machine):
    seen = []

    def record(grid, block, args, *, stream):
        seen.append((grid, block, args, machine.device, stream.ptr))

    with mock.patch.object(cupy, "RawModule") as module:
        module.return_value.get_function.return_value = record
        for device, machine.stream in ((0, 0), (0, 4096), (1, 8192), (0, 0)):
            driver.launch("project.cu", "project", device, 5, 64, [1, 2.0])
    assert [each[3:] for each in seen] == [(0, 0), (0, 4096), (1, 8192), (0, 0)]
    assert seen[0][:3] == ((5,), (64,), (1, 2.0))


def test_the_real_cupy_compiles_with_our_options_and_gives_its_build(cupy):
    code = source.text("gather.cu")
    assert cupy.RawModule(code=code, options=source.OPTIONS).options == source.OPTIONS
    compiler, gpu = cupy.cuda.compiler, ("-arch=sm_90", "cubin")
    with mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", return_value=gpu):
        binary, _ = compiler.compile_using_nvrtc(code, source.OPTIONS)
    assert binary.startswith(b"\x7fELF")
    assert cupy.cuda.driver.get_build_version() // 1000 in (12, 13)


def test_the_real_cupy_takes_every_kind_of_argument_that_the_launcher_makes(cupy):
    """CuPy converts the arguments and then asks the driver, which refuses an empty kernel."""
    function = cupy.cuda.function.Function
    empty, stream = function.__new__(function), cupy.cuda.Stream.from_external(Stream(0))
    scratch = {"drawn": torch.int32, "powered": torch.float64, "kept": torch.int32}
    packed = Struct("sample.cu", "Scratch")(
        **{name: torch.zeros(1, dtype=dtype) for name, dtype in scratch.items()},
        min_prob=torch.zeros(1, dtype=torch.float64),
    )
    with pytest.raises((cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)):
        empty((1,), (1,), (packed.data, 2**47, -1, 0.5), stream=stream)
    with pytest.raises(TypeError):
        empty((1,), (1,), (packed,), stream=stream)


def test_the_real_cupy_gives_the_versions_that_a_self_check_holds_for(cupy):
    assert driver.versions().startswith(f"{cupy.__version__} (({torch.version.cuda[:2]}, ")


def test_torch_still_has_the_calls_that_give_the_raw_stream():
    if torch.version.cuda is None:
        pytest.skip("this torch was built without CUDA")
    assert callable(torch._C._cuda_getCurrentRawStream)
    assert callable(torch.cuda.Stream.__cuda_stream__)


def test_host_memory_is_never_given_to_a_gpu():
    with pytest.raises(ValueError, match="host memory"):
        driver.launch("project.cu", "project", -1, 1, 64, [])


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "cupy-cuda12x"), ("13.0", "cupy-cuda13x")])
def test_without_cupy_replay_says_what_to_install_and_stays_on_the_host(
    machine, monkeypatch, cuda, package
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match=f'stays on the host.*pip install "{package}'):
        replay = PrioritizedReplay(8, device="cuda")
    replay.add(x=[1.0, 2.0])
    assert replay.sample(2).data["x"].device == torch.device("cpu")


def test_a_cupy_for_another_cuda_is_named_with_the_right_one(machine, fake_cupy):
    fake_cupy.cuda.driver.get_build_version.return_value = 12_090
    assert 'pip uninstall cupy-cuda12x, then pip install "cupy-cuda13x' in reason()


def test_an_old_cupy_is_refused(machine, fake_cupy):
    fake_cupy.__version__ = "13.6.0"
    assert "13.6.0 is too old" in reason()


def test_a_cupy_that_does_not_import_is_reported_by_its_root_cause(machine, monkeypatch):
    real_import = builtins.__import__

    def broken(name, *args, **kwargs):
        if name == "cupy":
            raise ImportError("\n=====\nadvice") from ImportError("libcudart.so.11: no such file")
        return real_import(name, *args, **kwargs)

    monkeypatch.setattr(builtins, "__import__", broken)
    assert "libcudart.so.11: no such file" in reason()


def test_a_cupy_that_cannot_compile_is_reported(machine, fake_cupy):
    fake_cupy.RawModule.side_effect = RuntimeError("Failed to find CUDA headers.\nMore.")
    assert "Failed to find CUDA headers." in reason()
    assert "cupy-cuda13x[ctk]" in reason()


def test_a_missing_gpu_or_a_torch_without_cuda_is_named(machine, monkeypatch):
    assert "no GPU cuda:2" in reason(torch.device("cuda", 2))
    monkeypatch.setattr(torch.version, "cuda", "11.8")
    assert "CUDA 12 or 13" in reason()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in reason()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in reason()


def test_a_buffer_too_large_for_the_gpu_is_refused_before_any_allocation(
    machine, fake_cupy, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**31))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch, "zeros", mock.Mock(side_effect=AssertionError("allocated")))
    with pytest.raises(MemoryError, match=r"needs 18\.6 GiB.*1\.0 GiB is available on cuda:0"):
        PrioritizedReplay(10**9, device="cuda")
