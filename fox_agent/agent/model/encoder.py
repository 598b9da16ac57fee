"""The default encoder: a CNN for each image, and optional relative-position features for grids."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from fox_agent.agent.model.inputs import DiscreteIndexer, ImageScaler, Inputs
from fox_agent.errors import InvalidInputError

GRID_FILTERS = 16
_MIN_SCREEN_SIDE = 16  # An image with a shorter side, in pixels, is treated as a grid.

_FEATURES_PER_CHANNEL = 16
_MAX_WEIGHTS = 25_000_000
_INIT_STD = 0.05


class DefaultEncoder(nn.Module):
    """Passes each image through a small CNN, and concatenates the results with the other inputs.

    Attributes:
        surroundings: Each grid's `RelativePositionFeatures`. The name is a state-dict key.
        width: The number of features, counting each discrete entry as one-hot.
        columns: The `columns` argument of `LookupLinear`, or None if no input is discrete.
    """

    def __init__(self, inputs: Inputs, grid_reach: int = 0) -> None:
        super().__init__()
        self.cnns = nn.ModuleDict(
            {
                str(index): _cnn(part)
                for index, part in enumerate(inputs.parts.values())
                if isinstance(part, ImageScaler)
            }
        )
        self.surroundings = nn.ModuleDict()
        self.width, columns = 0, []
        for index, part in enumerate(inputs.parts.values()):
            if isinstance(part, ImageScaler):
                with torch.no_grad():
                    width = self.cnns[str(index)](
                        torch.zeros(1, part.channels, *part.sides)
                    ).numel()
                if grid_reach and min(part.sides) < _MIN_SCREEN_SIDE:
                    self.surroundings[str(index)] = relative = RelativePositionFeatures(
                        part, grid_reach
                    )
                    width += relative.width
            else:
                width = cast(int, part.width)
            if isinstance(part, DiscreteIndexer):
                part.offsets += self.width  # the widths of the preceding parts are known only here
                columns.append(torch.full_like(part.offsets, -1))
            else:
                columns.append(torch.arange(self.width, self.width + width))
            self.width += width
        self.columns = all_columns if ((all_columns := torch.cat(columns)) < 0).any() else None
        if grid_reach and not self.surroundings:
            raise InvalidInputError(
                f"grid_reach is for images with a side under {_MIN_SCREEN_SIDE} cells, and this "
                "env's observations hold none. Leave it out."
            )

    def forward(self, parts: list[Tensor]) -> Tensor:
        features = []
        for index, part in enumerate(parts):
            features.append(self.cnns[str(index)](part) if part.dim() == 4 else part)
            if str(index) in self.surroundings:
                features.append(self.surroundings[str(index)](part))
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class WithMemory(nn.Module):
    """A user's encoder, whose features are followed by the agent's memory."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.own = encoder

    def forward(self, inputs: tuple[Any, Tensor]) -> Tensor:
        return torch.cat([self.own(inputs[0]), inputs[1]], 1)


def _cnn(image: ImageScaler) -> nn.Module:
    """Build DQN's CNN for a screen, or MinAtar's for a grid, from (channels, kernel, stride)."""
    side = min(image.sides)
    if side >= 36:
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    elif side >= _MIN_SCREEN_SIDE:
        plan = [(16, 4, 2), (32, 3, 1)]
    else:
        plan = [(GRID_FILTERS, min(3, side), 1)]
    layers: list[nn.Module] = []
    width = image.channels
    for channels, kernel, stride in plan:
        layers += [nn.Conv2d(width, channels, kernel, stride), nn.ReLU(inplace=True)]
        width = channels
    return nn.Sequential(*layers, nn.Flatten())


class RelativePositionFeatures(nn.Module):
    """Translation-invariant features of pairs of cells (Liang et al. 2016).

    For each channel, they are a linear function of the cells within `reach` of each of its objects,
    averaged over those objects. A convolution followed by a dense layer has to learn "an enemy is
    to my left" separately at each position. Here it is one weight.

    Attributes:
        weight: (object's channel, other cell's channel, row offset, column offset, feature).
    """

    def __init__(self, image: ImageScaler, reach: int) -> None:
        super().__init__()
        self.reach, side, channels = reach, 2 * reach + 1, image.channels
        shape = torch.Size([channels, channels, side, side, _FEATURES_PER_CHANNEL])
        if shape.numel() > _MAX_WEIGHTS:
            raise InvalidInputError(
                f"grid_reach={reach} on a grid of {channels:,} channels needs {shape.numel():,} "
                f"weights, and the limit is {_MAX_WEIGHTS:,}. Lower it, or use fewer channels."
            )
        self.weight = nn.Parameter(_INIT_STD * torch.randn(shape))
        self.width = channels * _FEATURES_PER_CHANNEL

    def forward(self, planes: Tensor) -> Tensor:
        (height, width), side = planes.shape[2:], 2 * self.reach + 1
        padded, cells = nn.functional.pad(planes, [self.reach] * 4), planes.flatten(2)
        shifted = torch.stack([padded[..., j : j + width] for j in range(side)], 2).flatten(1, 2)
        # A row of offsets at a time, as all at once would take `side` times the memory.
        pairs = [cells @ shifted[:, :, i : i + height].flatten(2).mT for i in range(side)]
        weight = self.weight.transpose(1, 2).flatten(1, 3)
        totals = torch.einsum("bck,ckf->bcf", torch.cat(pairs, 2), weight)
        return (totals / cells.abs().sum(2, keepdim=True).clamp(min=1)).flatten(1)
