import warnings

import pytest

from tests.emulator.machine import second_device

MACHINES = {
    "CUDA": {"kind": "cuda", "kernels": True},
    "Apple": {"kind": "mps"},
}


@pytest.fixture(params=MACHINES)
def device(request, tmp_path, monkeypatch):
    """The name of a stand-in device, on which the test runs."""
    machine = MACHINES[request.param]
    monkeypatch.chdir(tmp_path)
    with second_device(**machine), warnings.catch_warnings():
        if "kernels" not in machine:
            warnings.filterwarnings("ignore", "Replay stays on the host")
        yield machine["kind"]
