"""The callback that places a categorical support at the quantiles of its targets."""

from typing import Literal

import numpy as np

from fox_callbacks.base import RefitCallback
from fox_callbacks.quantiles import blended_atoms, ranked_atoms
from fox_callbacks.support import Support


class AtomWarmStart(RefitCallback[Support]):
    """Sorts the values that each `Support` was fed, and puts its atoms at their quantiles.

    It acts as soon as values have been observed, and then before each epoch's first
    batch. So the weights that are validated and saved were trained on the atoms saved with them.

    Args:
        source: "returns" uses what `Support.observe` was fed. "rewards" uses what
            `Support.observe_rewards` was fed, with `atom[i] = sorted[i * N // num_atoms]`.
        grid_share: For "returns", the weight of an even grid that is averaged with the quantiles.
        margin: For "returns", how far that grid reaches past each end, as a share of the range.
    """

    _module_type = Support
    _how_to_add = "`self.support = Support(51)`, and feed it with `self.support.observe(targets)`"

    def __init__(
        self,
        source: Literal["returns", "rewards"] = "returns",
        *,
        grid_share: float = 0.5,
        margin: float = 0.2,
    ) -> None:
        if source not in ("returns", "rewards"):
            raise ValueError(f'source must be "returns" or "rewards", not {source!r}.')
        if not 0 <= grid_share <= 1:
            raise ValueError(f"grid_share must be between 0 and 1, not {grid_share}.")
        if not 0 <= margin < np.inf:
            raise ValueError(f"margin must be at least 0, not {margin}.")
        self.source = source
        self.grid_share = grid_share
        self.margin = margin

    def _is_ready(self, support: Support) -> bool:
        return bool(support.placed)

    def fit(self, support: Support) -> None:
        """Place one support's atoms now. A branch of nothing but zeros has no scale, and stays."""
        from_rewards = self.source == "rewards"
        pool = support.rewards if from_rewards else support.returns
        columns = pool.sorted_columns(support.atoms.device)
        branches = [branch for branch, column in enumerate(columns) if column.any()]
        if not branches:
            return
        count = support.atoms.shape[1]
        rows = [
            ranked_atoms(columns[branch], count)
            if from_rewards
            else blended_atoms(columns[branch], count, self.grid_share, self.margin)
            for branch in branches
        ]
        atoms = np.maximum.accumulate(np.stack(rows), axis=1)
        # The one column of rewards serves every branch.
        support.place(atoms, rewards=from_rewards, branches=None if from_rewards else branches)
