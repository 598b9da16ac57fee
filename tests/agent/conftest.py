"""The emulated GPU, as a back end and as a Lightning accelerator."""

import pytest

from tests.emulator.machine import emulated_accelerator, emulated_machine


@pytest.fixture
def backend():
    with emulated_machine() as backend:
        yield backend


@pytest.fixture
def accelerator(backend):
    with emulated_accelerator() as name:
        yield name
