from types import SimpleNamespace

import pytest
import torch

from fox_agent.cli import doctor, main
from fox_kernels.cuda import driver
from fox_kernels.cuda.crosscheck import CHECKS
from fox_kernels.interface import BackendUnavailableError
from tests.emulator.gpu import planted


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    def plug_in(load):
        gpu = SimpleNamespace(name="Test GPU", uuid="0", major=9, minor=0, total_memory=80 * 2**30)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(doctor, "compiled_backend", lambda _: load())
        monkeypatch.setattr(driver, "versions", str)
        monkeypatch.setenv("HOME", str(tmp_path))

    return plug_in


def test_without_a_gpu_it_prints_the_versions_and_says_what_it_did_not_check(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in report
    assert "back end: numba" in report
    assert "were not checked" in report


def test_with_a_gpu_it_checks_each_kernel(plug_in, backend, capsys):
    plug_in(lambda: backend)
    assert doctor.run() == 0
    report = capsys.readouterr().out
    assert "Test GPU, sm_90, 80 GiB" in report
    assert report.count("agrees with the CPU") == len(CHECKS)


def test_a_wrong_kernel_is_named_and_the_others_are_still_checked(plug_in, backend, capsys):
    plug_in(lambda: backend)
    with planted("project.cu", "prob * way", "prob * way * 0.999"):
        assert doctor.run() == 1
    report = capsys.readouterr().out
    assert "FAILED  projection" in report
    assert report.count("agrees with the CPU") == len(CHECKS) - 1


def test_a_gpu_without_a_back_end_gets_the_advice(plug_in, capsys):
    def load():
        raise BackendUnavailableError("Install CuPy.")

    plug_in(load)
    assert doctor.run() == 1
    assert "replay stays on the host. Install CuPy." in capsys.readouterr().out
