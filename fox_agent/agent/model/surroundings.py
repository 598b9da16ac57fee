"""Features of a grid that say how its objects stand to each other, wherever they are."""

import torch
from torch import Tensor, nn

from fox_agent.agent.model.inputs import Picture
from fox_agent.errors import InvalidInputError

FEATURES = 16  # for each channel
_MOST_WEIGHTS = 25_000_000
_FIRST_DEVIATION = 0.05


class Surroundings(nn.Module):
    """For each channel, a linear view of the cells around its objects, averaged over them.

    A convolution followed by a dense layer has to learn "an enemy is to my left" at each place
    anew. Here it is one weight. The pairs are those of Liang et al. (2016).

    Attributes:
        weight: By the object's channel, the other cell's channel, its offset, and the feature.
    """

    def __init__(self, picture: Picture, reach: int) -> None:
        super().__init__()
        self.reach, side, channels = reach, 2 * reach + 1, picture.channels
        shape = torch.Size([channels, channels, side, side, FEATURES])
        if shape.numel() > _MOST_WEIGHTS:
            raise InvalidInputError(
                f"grid_reach={reach} on a grid of {channels:,} channels needs {shape.numel():,} "
                f"weights, and the limit is {_MOST_WEIGHTS:,}. Lower it, or use fewer channels."
            )
        self.weight = nn.Parameter(_FIRST_DEVIATION * torch.randn(shape))
        self.width = channels * FEATURES

    def forward(self, planes: Tensor) -> Tensor:
        (height, width), side = planes.shape[2:], 2 * self.reach + 1
        padded, cells = nn.functional.pad(planes, [self.reach] * 4), planes.flatten(2)
        shifted = torch.stack([padded[..., j : j + width] for j in range(side)], 2).flatten(1, 2)
        # A row of offsets at a time, as all at once would take `side` times the memory.
        pairs = [cells @ shifted[:, :, i : i + height].flatten(2).mT for i in range(side)]
        weight = self.weight.transpose(1, 2).flatten(1, 3)
        totals = torch.einsum("bck,ckf->bcf", torch.cat(pairs, 2), weight)
        return (totals / cells.abs().sum(2, keepdim=True).clamp(min=1)).flatten(1)
