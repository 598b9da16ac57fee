"""On a GPU, the cases that `tests/agent/rollout/test_gpu.py` runs on the emulator."""

import pytest

pytest.importorskip("gymnasium", reason="a whole fit needs Gymnasium")

from tests.gpu.overlap import Overlap

pytestmark = pytest.mark.gpu


class TestOverlap(Overlap):
    pass
