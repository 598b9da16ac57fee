import importlib.util
import os
from contextlib import nullcontext

import pytest
import torch

from fox_kernels.dispatch import backend_for
from tests.emulator.machine import emulated_accelerator, emulated_machine

EMULATED = bool(os.environ.get("FOX_EMULATE"))  # Set by `gpu_check.py --emulate`.


@pytest.fixture
def gpu():
    """The real GPU. With CuPy installed, a back end that does not load is a failure."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch finds none")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy, which is not installed")
    return backend_for("cuda").device


@pytest.fixture
def backend(request):
    if EMULATED:
        with emulated_machine() as emulated:
            yield emulated
    else:
        yield backend_for(request.getfixturevalue("gpu"))
        torch.cuda.synchronize()  # A fault then fails the test that caused it.


@pytest.fixture
def accelerator(backend):
    pytest.importorskip("gymnasium", reason="a whole fit needs Gymnasium")
    with emulated_accelerator() if EMULATED else nullcontext("gpu") as name:
        yield name
