"""The Q-network: an encoder, hidden layers, and an output for each branch, action and atom."""

from typing import cast

import torch
from torch import Tensor, nn

from fox_agent.agent.model.inputs import Codes, Inputs, Picture
from fox_agent.errors import InvalidInputError

GRID_FILTERS = 16
_SMALLEST_SCREEN = 16  # cells a side. An image with a shorter side is a grid.

FEATURES = 16  # for each channel
_MOST_WEIGHTS = 25_000_000
_FIRST_DEVIATION = 0.05


class DefaultEncoder(nn.Module):
    """Passes each image through a small CNN, and joins the results with the other inputs.

    Attributes:
        width: Of the features, if each discrete entry were one-hot.
        columns: As `LookupLinear` takes them, or None if no input is discrete.
    """

    def __init__(self, inputs: Inputs, grid_reach: int = 0) -> None:
        super().__init__()
        self.cnns = nn.ModuleDict(
            {
                str(index): _cnn(part)
                for index, part in enumerate(inputs.parts.values())
                if isinstance(part, Picture)
            }
        )
        self.surroundings = nn.ModuleDict()
        self.width, columns = 0, []
        for index, part in enumerate(inputs.parts.values()):
            if isinstance(part, Picture):
                with torch.no_grad():
                    width = self.cnns[str(index)](
                        torch.zeros(1, part.channels, *part.sides)
                    ).numel()
                if grid_reach and min(part.sides) < _SMALLEST_SCREEN:
                    self.surroundings[str(index)] = around = Surroundings(part, grid_reach)
                    width += around.width
            else:
                width = cast(int, part.width)
            if isinstance(part, Codes):
                part.offsets += self.width  # only here are the widths before it known
                columns.append(torch.full_like(part.offsets, -1))
            else:
                columns.append(torch.arange(self.width, self.width + width))
            self.width += width
        self.columns = joined if ((joined := torch.cat(columns)) < 0).any() else None
        if grid_reach and not self.surroundings:
            raise InvalidInputError(
                f"grid_reach is for images with a side under {_SMALLEST_SCREEN} cells, and this "
                "env's observations hold none. Leave it out."
            )

    def forward(self, parts: list[Tensor]) -> Tensor:
        features = []
        for index, part in enumerate(parts):
            features.append(self.cnns[str(index)](part) if part.dim() == 4 else part)
            if str(index) in self.surroundings:
                features.append(self.surroundings[str(index)](part))
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def _cnn(picture: Picture) -> nn.Module:
    """Layers are (channels, kernel, stride): DQN's for screens, MinAtar's for small grids."""
    side = min(picture.sides)
    if side >= 36:
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    elif side >= _SMALLEST_SCREEN:
        plan = [(16, 4, 2), (32, 3, 1)]
    else:
        plan = [(GRID_FILTERS, min(3, side), 1)]
    layers: list[nn.Module] = []
    width = picture.channels
    for channels, kernel, stride in plan:
        layers += [nn.Conv2d(width, channels, kernel, stride), nn.ReLU(inplace=True)]
        width = channels
    return nn.Sequential(*layers, nn.Flatten())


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
