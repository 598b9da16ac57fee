"""Fixed summaries of an episode so far, which an agent with `memory` sees beside the observation.

They depend on no weights, so those in replay never go stale, and an update needs no sequences.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.spaces.layout import Fields, Layout, Leaf
from fox_agent.agent.spaces.sketch import Sketch, one_hot

# A stored agent depends on these, so a change needs another version of `Variant.memory`.
VERSION = 1
_WIDEST, _PROJECTED = 64, 32
_DELAY_COLUMNS, _MIN_DELAYS, _MAX_DELAYS = 128, 3, 32
_RECENT_STEPS = 2
# A network reads a count exactly from its phases, but only roughly from its size.
_PERIODS = (3, 7, 16)
_DECAYS = np.array([[0.8], [0.95], [1.0]], np.float32)


class Memory:
    """An event is an observation's `Sketch`, with the action and the reward that led to it.

    The summaries are, in order: the number of observations and its log; the first observation; the
    latest ones, newest first; the last change in the observation; the latest actions and rewards;
    the events' sums under each decay; and how often each entry has been exactly 1, as a one-hot
    entry is, with that count's phases. All are 0 before an episode.
    """

    def __init__(self, layout: Layout) -> None:
        self._sketch = Sketch(layout.unstacked_observations(), _WIDEST, _PROJECTED)
        self._sizes, seen = layout.actions.sizes, sum(self._sketch.widths)
        done, self._counted = sum(self._sizes) + 1, np.array(self._sketch.unprojected, np.int64)
        delays = min(max(_DELAY_COLUMNS // seen, _MIN_DELAYS), _MAX_DELAYS)
        widths = [2, seen, delays * seen, seen, _RECENT_STEPS * done, len(_DECAYS) * (seen + done)]
        widths += [len(self._counted), 2 * len(_PERIODS) * len(self._counted)]
        ends = [0, *itertools.accumulate(widths)]
        self._parts, self.width = [*map(slice, ends, ends[1:])], ends[-1]
        self.leaf = Leaf("vector", (self.width,))

    def start(self, fields: Fields) -> NDArray[np.float32]:
        """The memory of episodes that begin with these observations."""
        count = len(next(iter(fields.values())))
        none = np.full((count, len(self._sizes)), -1)
        return self.after(np.zeros((count, self.width), np.float32), none, np.zeros(count), fields)

    def after(
        self, memory: Any, choices: Any, rewards: Any, fields: Mapping[str, Any], xp: Any = np
    ) -> Any:
        """The memory once (batch, branches) `choices` have earned `rewards` and led to `fields`."""
        clock, first, delayed, _, recent, sums, ones, _ = (memory[:, part] for part in self._parts)
        seen, count = self._sketch(fields, xp), clock[:, :1] + 1
        actions = one_hot(choices, self._sizes, (0,) * len(self._sizes), xp)
        done = xp.concat([actions, xp.asarray(rewards[:, None], dtype=xp.float32)], axis=1)
        event = xp.concat([seen, done], axis=1)
        sums = sums.reshape(-1, len(_DECAYS), event.shape[1]) * xp.asarray(_DECAYS) + event[:, None]
        ones = ones + (seen[:, xp.asarray(self._counted)] == 1)
        parts = [
            *(count, xp.log(count)),
            xp.where(count == 1, seen, first),
            *(seen, delayed[:, : -seen.shape[1]]),
            (seen - delayed[:, : seen.shape[1]]) * (count > 1),
            *(done, recent[:, : -done.shape[1]]),
            sums.reshape(-1, len(_DECAYS) * event.shape[1]),
            ones,
            *(wave(ones * (math.tau / period)) for period in _PERIODS for wave in (xp.sin, xp.cos)),
        ]
        return xp.concat(parts, axis=1)

    def restarted(
        self, memory: NDArray[np.float32], fields: Fields, is_first: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """`memory`, but for the episodes that begin with `fields`."""
        return np.where(is_first[:, None], self.start(fields), memory) if is_first.any() else memory
