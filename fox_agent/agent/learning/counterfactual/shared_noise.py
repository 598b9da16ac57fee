"""Noise that the rows of one time have in common, as stocks have the market's move.

Twenty such rows say little more than one does about what they share, and more than twenty
independent ones about how they differ. Generalised least squares allows for both.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_MOST_SHARED = 0.95


class SharedNoise(NamedTuple):
    """
    Attributes:
        moments: (rows,) each row's time, numbered from 0.
        share: The correlation of two rows' noise at one time.
    """

    moments: Tensor
    share: float

    @classmethod
    def of(cls, moments: Tensor, errors: Tensor) -> "SharedNoise":
        """`errors` is (rows, outputs)."""
        counts, errors = moments.bincount(), errors.double() - errors.mean(0)
        pairs, squares = float((counts * (counts - 1)).sum()), float(errors.square().sum())
        if not pairs or not squares:
            return cls(moments, 0.0)
        products = float(totals(errors, moments).square().sum()) - squares
        return cls(moments, min(max(products / pairs * len(errors) / squares, 0.0), _MOST_SHARED))

    def removed(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The `values` of `rows`, mixed so that their noise is independent and as large."""
        if not self.share:
            return values
        _, moments, counts = self.moments[rows].unique(return_inverse=True, return_counts=True)
        kept = ((1 - self.share) / (1 + (counts - 1) * self.share)).sqrt()
        common = totals(values, moments) * ((1 - kept) / counts).unsqueeze(1)
        return (values - common[moments]) / (1 - self.share) ** 0.5

    def split(self, rows: Tensor, size: int) -> tuple[Tensor, ...]:
        """Into parts of about `size`, none of which divides a time."""
        if not self.share:
            return rows.split(size)
        moments, order = self.moments[rows].sort(stable=True)
        firsts = torch.searchsorted(moments, moments[::size].contiguous())
        return rows[order].tensor_split(firsts.unique()[1:])


def totals(values: Tensor, moments: Tensor) -> Tensor:
    """(rows, columns) added up over each time."""
    return values.new_zeros(int(moments.max()) + 1, values.shape[1]).index_add_(0, moments, values)
