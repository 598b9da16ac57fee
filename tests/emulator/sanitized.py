"""What runs under a sanitizer: `python -m tests.emulator.sanitized [fault]`."""

import sys

from fox_kernels.cuda import source
from fox_kernels.cuda.crosscheck import CHECKS, Lockstep, check_loss
from fox_kernels.state import SamplerSettings
from tests.emulator.gpu import emulated_gpu, planted

# Each is a file, a piece of it, what replaces that, and the check that then runs.
FAULTS = {
    "global overrun": ("gather.cu", "item >= size", "item > size", "row gather"),
    "shared overrun": (
        "project.cu",
        "lower_atom[THREADS]",
        "lower_atom[THREADS - 1]",
        "projection",
    ),
    "missing barrier": ("sort.cu", "= w[r];\n        __syncthreads();", "= w[r];", "sort"),
    "fence of one block": (
        "priorities.cu",
        "stages == BOTH ? BLOCK : GRID",
        "BLOCK",
        "replay, proportional",
    ),
}


def every_kernel(gpu):
    for check in CHECKS.values():
        check(gpu.backend)
    check_loss(gpu.backend, 3, (2,), 5)  # fewer atoms than lanes
    # Trees of one to three levels that end inside a node, drawn from until nothing is left.
    for capacity, size in ((1, 1), (3, 600), (33, 16), (1025, 1025)):
        both = Lockstep(gpu.backend, SamplerSettings(capacity))
        both.call("add", capacity)
        both.call("rank", capacity)
        for _ in range(3):
            ids, weights, _ = both.call("sample", size, size // 3)
            both.call("update", ids, weights * ids.float() ** 3)
    kernels = {name for file in source.files() for name in source.signatures(file)}
    assert {name for name, _ in gpu.launches} == kernels


if __name__ == "__main__":
    with emulated_gpu() as gpu:
        if len(sys.argv) == 1:
            every_kernel(gpu)
        else:
            *fault, check = FAULTS[sys.argv[1]]
            with planted(*fault):
                CHECKS[check](gpu.backend)
