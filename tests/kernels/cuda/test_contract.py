"""The contract that the CPU back end passes, on the shipped CUDA files under the emulator."""

from tests.kernels import contract
from tests.replay.contract import ReplayContract
from tests.replay.transition_contract import TransitionContract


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
