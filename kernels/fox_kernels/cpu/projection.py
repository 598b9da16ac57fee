"""The categorical projection (Bellemare et al. 2017), onto a support that may be uneven."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fox_kernels.cpu.jit import kernel

_Floats = NDArray[np.float32]


@kernel
def project(atoms: _Floats, targets: _Floats, probs: _Floats, out: _Floats) -> None:
    """Add to `out`. The search walks on from the last target's atom, since targets mostly rise."""
    last = atoms.shape[1] - 1
    for row in range(targets.shape[0]):
        for branch in range(targets.shape[1]):
            low = 0
            for i in range(targets.shape[2]):
                target = np.float64(targets[row, branch, i])
                while low + 1 < last and target >= atoms[branch, low + 1]:
                    low += 1
                while low > 0 and target < atoms[branch, low]:
                    low -= 1
                left = np.float64(atoms[branch, low])
                share = float((target - left) / (np.float64(atoms[branch, low + 1]) - left))
                share = 0.0 if share < 0 else 1.0 if share > 1 else share  # a NaN stays one
                out[row, branch, low] += probs[row, branch, i] * (1.0 - share)
                out[row, branch, low + 1] += probs[row, branch, i] * share
