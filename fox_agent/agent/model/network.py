"""The Q-network: an encoder, hidden layers, and an output for each branch, action and atom."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from fox_agent.agent.model.inputs import Codes, Inputs, Picture
from fox_agent.agent.model.lookup import LookupLinear
from fox_agent.agent.model.sizes import checked_size
from fox_agent.agent.model.surroundings import Surroundings
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError

GRID_FILTERS = 16
_SMALLEST_SCREEN = 16  # cells a side. An image with a shorter side is a grid.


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


class QNetwork(nn.Module):
    """Gives (batch, branches, actions, outputs). A branch with fewer actions is padded."""

    shares: Tensor
    sizes: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        sizes: Sequence[int],
        outputs: int,
        settings: C51Settings,
    ) -> None:
        super().__init__()
        # With dueling, row 0 of each branch is the state's value and the rest are advantages.
        self.dueling = settings.dueling
        self.shape = (len(sizes), max(sizes) + self.dueling, outputs)
        self.size = checked_size(settings, features, self.shape)
        self.encoder = encoder
        columns = encoder.columns if isinstance(encoder, DefaultEncoder) else None
        self.looks_up = columns is not None
        layers: list[nn.Module] = []

        def linear(width: int) -> nn.Linear:
            if layers or columns is None:
                return nn.Linear(features, width)
            return LookupLinear(features, width, columns)

        for width in settings.hidden_sizes:
            layers.append(linear(width))
            if settings.layer_norm:
                layers.append(nn.LayerNorm(width))
            layers.append(nn.ReLU(inplace=True))
            features = width
        self.hidden = nn.Sequential(*layers)

        self.last = linear(len(sizes) * self.shape[1] * outputs)
        with torch.no_grad():  # all actions start nearly alike
            self.last.weight.mul_(0.1)
            self.last.bias.zero_()

        # Weighting the rows by these gives the value less the mean of the real advantages.
        counts = torch.tensor(sizes).unsqueeze(1)
        advantages = (torch.arange(max(sizes)) < counts) / -counts
        shares = torch.cat([torch.ones(len(sizes), 1), advantages], 1).unsqueeze(-1)
        self.register_buffer("shares", shares, persistent=False)
        self.register_buffer("sizes", torch.tensor(sizes), persistent=False)

    def forward(self, inputs: Any) -> Tensor:
        return self.combine(self.lines(inputs))

    def lines(self, inputs: Any) -> Tensor:
        """What the last layer gives: (batch, *shape)."""
        return self.last(self.hidden(self.encoder(inputs))).float().reshape(-1, *self.shape)

    def combine(self, last: Tensor) -> Tensor:
        """The outputs, from what the last layer gave."""
        rows = last.float().reshape(-1, *self.shape)
        if not self.dueling:
            return rows
        return rows[:, :, 1:] + (rows * self.shares).sum(2, keepdim=True)

    @torch.no_grad()
    def rescale(self, gain: float, offset: float) -> None:
        """Turn each output x into gain * x + offset. An offset on advantages cancels out."""
        self.last.weight.mul_(gain)
        self.last.bias.mul_(gain).add_(offset)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Turn off dropout and the like for a while. What was in eval mode stays there."""
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
