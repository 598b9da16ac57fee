"""On a GPU, the same cases that the emulator runs."""

import pytest

from tests.kernels import contract
from tests.kernels.cuda.across_blocks import AcrossBlocks
from tests.replay.contract import ReplayContract
from tests.replay.transition_contract import TransitionContract

pytestmark = pytest.mark.gpu


class TestSort(contract.SortContract):
    pass


class TestProject(contract.ProjectContract):
    pass


class TestLoss(contract.LossContract):
    pass


class TestReader(contract.ReaderContract):
    pass


class TestSampler(contract.SamplerContract):
    pass


class TestReplay(ReplayContract):
    pass


class TestTransitions(TransitionContract):
    pass


class TestAcrossBlocks(AcrossBlocks):
    pass
