import importlib.util
import os

import pytest
import torch

from fox_kernels.dispatch import backend_for


@pytest.fixture
def card():
    """The real card. With CuPy installed, a back end that does not load is a failure."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA card, and torch finds none")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy, which is not installed")
    return backend_for("cuda").device


@pytest.fixture
def backend(request):
    if os.environ.get("FOX_REHEARSE"):  # Set by `gpu_check.py --rehearse`.
        from tests.emulator.machine import emulated_machine

        with emulated_machine() as emulated:
            yield emulated
    else:
        yield backend_for(request.getfixturevalue("card"))
        torch.cuda.synchronize()  # A fault then fails the test that caused it.
