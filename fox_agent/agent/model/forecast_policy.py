"""The policy of an agent that learns from every action's reward."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.forecaster import Forecaster
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.policy import Policy, sound
from fox_agent.agent.model.shifted_head import ShiftedHead
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK
from fox_callbacks import Normalizer


class ForecastPolicy(Policy):
    """For observations whose last `levels` entries are set by the last action."""

    network: Forecaster  # type: ignore[assignment]
    head: ShiftedHead
    levels: int

    def __init__(self, layout: Layout, settings: C51Settings, levels: int) -> None:
        self.levels = levels
        super().__init__(layout, dataclasses.replace(settings, normalize_observations=False))
        self.normalizer.preserve(self.head)

    def _model(
        self, inputs: Inputs, settings: C51Settings, encoder: nn.Module | None, head: object
    ) -> tuple[Forecaster, Normalizer, ShiftedHead]:
        (leaf,), (actions,) = self.layout.observations.leaves.values(), self.layout.actions.sizes
        network = Forecaster(leaf.shape[0] - self.levels, self.levels, actions, settings)
        return network, Normalizer(), ShiftedHead(settings.num_atoms, settings.gamma)

    @torch.no_grad()
    def forecast(self, fields: Fields) -> Tensor:
        """As `outputs`, for the step's reward alone."""
        return self.network.forecast(self._parts(fields))

    @torch.no_grad()
    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        if cvar or self.cvar or MASK in fields:
            return super().greedy(fields, cvar)
        _, values = self.network.values(self._parts(fields))  # the logits would cost as much again
        return sound(values.cpu().double().numpy()).argmax(-1)[:, None]

    def _parts(self, fields: Fields) -> list[Tensor]:
        device = self.padding.device
        return self.inputs({name: torch.from_numpy(x).to(device) for name, x in fields.items()})
