import numpy as np


def damaged(path, times):
    """Changes a file anew at each turn: a bit, a few bytes, or a run of zeros."""
    whole, rng = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for turn in range(times):
        data, at = whole.copy(), rng.integers(len(whole))
        if turn % 3 == 0:
            data[at] ^= 1 << rng.integers(8)
        elif turn % 3 == 1:
            data[rng.integers(len(whole), size=4)] = rng.integers(256, size=4)
        else:
            data[at : at + rng.integers(1, 200)] = 0
        path.write_bytes(data.tobytes())
        yield
