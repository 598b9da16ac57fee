"""Rows from all over replay, whatever their priority, for placing atoms and following them."""

from collections.abc import Iterator

import numpy as np

from fox_agent.replay.transitions import TransitionBatch, TransitionReplay

_CHUNK = 256
_GOLDEN = (5**0.5 - 1) / 2


def evenly(count: int) -> np.ndarray:
    """Numbers in [0, 1) that are evenly spread, yet in step with no period, such as the envs'."""
    return (np.arange(count) + 0.5) * _GOLDEN % 1


def spread_batches(
    replay: TransitionReplay, slots: np.ndarray, count: int
) -> Iterator[TransitionBatch]:
    """`count` rows spread evenly over `slots`, in batches small enough for any network."""
    chosen = slots[(evenly(count) * len(slots)).astype(np.int64)]
    return map(replay.peek, np.array_split(chosen, -(-count // _CHUNK)))
