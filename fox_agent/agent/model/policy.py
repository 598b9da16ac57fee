"""Everything needed to act: inputs, the online network, its head and its units."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.network import DefaultEncoder, QNetwork, evaluating
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_callbacks import Normalizer, Support


class Policy(nn.Module):
    padding: Tensor

    def __init__(
        self, layout: Layout, settings: C51Settings, encoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(f"encoder must be an nn.Module, not a {type(encoder).__name__}.")
        sizes = layout.actions.sizes
        self.layout = layout
        self.cvar = settings.cvar
        self.fast_greedy: Callable[[Fields], NDArray[np.int64]] | None = None  # during training
        self.inputs = Inputs(
            layout.observations, normalize=settings.normalize_observations, raw=encoder is not None
        )
        encoder = DefaultEncoder(self.inputs) if encoder is None else encoder
        self.network = QNetwork(encoder, self._count_features(encoder), sizes, settings)
        self.normalizer = Normalizer(gamma=settings.gamma)
        self.head: CategoricalHead | ScalarHead
        if settings.head == "categorical":
            self.head = CategoricalHead(
                Support(settings.num_atoms, len(sizes), normalizer=self.normalizer)
            )
        else:
            self.head = ScalarHead(settings.scalar_loss == "huber")
            self.normalizer.preserve(self.network)
        self._padded = min(sizes) < max(sizes)
        padding = torch.arange(max(sizes)) >= torch.tensor(sizes).unsqueeze(1)
        self.register_buffer("padding", padding, persistent=False)

    @property
    def support(self) -> Support | None:
        return self.head.support if isinstance(self.head, CategoricalHead) else None

    def forward(self, fields: Mapping[str, Tensor]) -> Tensor:
        return self.network(self.inputs(fields))

    def best(self, outputs: Tensor, cvar: float | None = None) -> Tensor:
        """Each branch's best action, counted from 0: (batch, branches)."""
        scores = self.head.values(outputs, cvar or self.cvar)
        return (scores.masked_fill(self.padding, -torch.inf) if self._padded else scores).argmax(-1)

    @torch.no_grad()
    def outputs(self, fields: Fields) -> Tensor:
        """The network's outputs on host arrays, with an encoder's dropout and the like off."""
        device = self.padding.device
        tensors = {name: torch.from_numpy(array).to(device) for name, array in fields.items()}
        with evaluating(self.network.encoder):
            return self(tensors)

    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        return self.best(self.outputs(fields), cvar).cpu().numpy()

    def act(self, fields: Fields) -> NDArray[np.int64]:
        """`greedy`, for a loop that calls it again and again with the same number of rows."""
        return (self.fast_greedy or self.greedy)(fields)

    def state_values(self, fields: Fields) -> NDArray[np.float64]:
        """The raw value of each branch's best action: (batch, branches)."""
        outputs = self.outputs(fields)
        values = self.head.values(outputs).gather(2, self.best(outputs).unsqueeze(-1))
        return self.to_raw(values.squeeze(-1))

    def to_raw(self, values: Tensor) -> NDArray[np.float64]:
        """Normalised values in the env's reward units. In float64, as the shift can be large."""
        scale, shift = float(self.normalizer.scale), float(self.normalizer.shift)
        return values.cpu().double().numpy() * scale + shift

    @torch.no_grad()
    def _count_features(self, encoder: nn.Module) -> int:
        with evaluating(encoder):
            features = encoder(self.inputs(self.layout.observations.zeros()))
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
            given = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise ValueError(
                "The encoder must map a batch of observations to a (batch, features) tensor, "
                f"but for a batch of 2 it gave {given}."
            )
        return features.shape[1]
