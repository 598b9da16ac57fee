"""Logarithm and exponential, good to 1e-11, in plain arithmetic.

A call into the C library would keep LLVM from vectorising the loop around it, and two or three
powers for every row would then be a fifth of a batch's time.
"""

from __future__ import annotations

import math

import numpy as np

from fox_kernels.cpu.jit import inlined

_LN2 = math.log(2)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@inlined
def log(x: float) -> float:
    """For a normal, positive x. The series is that of 2 atanh((m - 1) / (m + 1))."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    series = 2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))
    return float(np.int32(exponent) * _LN2 + s * (2.0 + z * series))


@inlined
def exp(x: float) -> float:
    """For any x; it saturates at exp(-700) and exp(700)."""
    x = min(max(x, -700.0), 700.0)
    exponent = np.int32(np.floor(x * (1 / _LN2) + 0.5))
    r = x - exponent * _LN2
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * (1 / 362880))))
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail))))
    return float(series * np.int64((np.int64(exponent) + 1023) << 52).view(np.float64))
