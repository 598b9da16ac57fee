"""Loss weights that lean towards a batch's easy or hard half."""

import torch
from torch import Tensor, nn

from fox_kernels import sort_by_key


class LossWeighter(nn.Module):
    """Weights a batch's easy half by `2(1 - f)` and its hard half by `2f`. `Curriculum` sets f.

    `fraction` (f) is 0 for the easy half alone, 1 for the hard half alone, and starts at 0.5,
    which weights all alike. The weights average to 1, and no shape depends on the data.

    Attributes:
        earlier_epochs: Epochs trained before the present `fit`. `Curriculum` goes on from there.
    """

    fraction: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fraction", torch.tensor(0.5))
        self.earlier_epochs = 0

    @torch.no_grad()
    def forward(self, errors: Tensor, keep: Tensor | None = None) -> Tensor:
        """A weight for each of `errors`, ranked by size. Rows marked in `keep` get 1."""
        if errors.dim() != 1:
            raise ValueError(
                f"LossWeighter needs one error per sample, shaped (n,), not {tuple(errors.shape)}. "
                'Compute the loss with reduction="none" and flatten it.'
            )
        if keep is None:
            keep = torch.zeros_like(errors, dtype=torch.bool)
        ranks = torch.arange(len(errors), device=errors.device)
        # Kept rows sort last, so the halves are those of the other rows.
        _, order = sort_by_key(errors.float().abs().masked_fill(keep, torch.inf), ranks)
        middle = (len(errors) - 1 - keep.sum()) / 2
        by_rank = 1 + (2 * self.fraction - 1) * (ranks - middle).sign()
        return torch.empty_like(by_rank).scatter_(0, order, by_rank).masked_fill_(keep, 1.0)
