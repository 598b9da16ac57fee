import pytest

from tests.emulator.gpu import emulated_gpu


@pytest.fixture
def gpu():
    with emulated_gpu() as gpu:
        yield gpu


@pytest.fixture
def backend(gpu):
    return gpu.backend
