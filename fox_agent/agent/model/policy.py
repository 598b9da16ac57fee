"""Everything needed to act: inputs, the online network, its head and its units."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.encoder import DefaultEncoder
from fox_agent.agent.model.heads import CategoricalHead, Head, ScalarHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.network import QNetwork, evaluating
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK, Mask, real_actions
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_callbacks import Normalizer, Support
from fox_callbacks.pool import USUAL_CAPACITY

_MOST_SORTED = 2**22  # of an epoch's rewards. A longer epoch is sampled.


class Policy(nn.Module):
    """
    Attributes:
        through: What `outputs` calls with observations, so that the agent's `forward` is obeyed.
        fast_greedy: The fused form of `greedy`, during training.
        tried: The actions that have data. Only training's own actions may be others.
        levels: How many entries of an observation are set by the last action, if that is known.
    """

    padding: Tensor
    network: QNetwork
    levels: int | None = None

    def __init__(
        self,
        layout: Layout,
        settings: C51Settings,
        encoder: nn.Module | None = None,
        head: Head | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise InvalidTypeError(f"encoder must be an nn.Module, not a {type(encoder).__name__}.")
        sizes = layout.actions.sizes
        self.layout = layout
        self.cvar = settings.cvar
        self.through: Callable[[Any], Tensor] | None = None
        self.fast_greedy: Callable[[Fields], NDArray[np.int64]] | None = None
        self.inputs = Inputs(
            layout.observations,
            history=layout.history,
            normalize=settings.normalize_observations,
            raw=encoder is not None,
        )
        self.network, self.normalizer, self.head = self._model(self.inputs, settings, encoder, head)
        self.head.attach(len(sizes), self.normalizer)
        if self.head.outputs_are_values:
            self.normalizer.preserve(self.network)
        self._padded = min(sizes) < max(sizes)
        padding = torch.arange(max(sizes)) >= torch.tensor(sizes).unsqueeze(1)
        self.register_buffer("padding", padding, persistent=False)
        self.tried = TriedActions(sizes)

    @property
    def support(self) -> Support | None:
        return self.head.support if isinstance(self.head, CategoricalHead) else None

    def forward(self, fields: Mapping[str, Tensor]) -> Tensor:
        return self.network(self.inputs(fields))

    def best(self, outputs: Tensor, cvar: float | None = None, mask: Any = None) -> Tensor:
        """Each branch's best legal and tried action, counted from 0: (batch, branches)."""
        mask = self.tried.narrow(mask, len(outputs))
        return self.only_legal(scores(self.head, outputs, cvar or self.cvar), mask).argmax(-1)

    def only_legal(self, values: Tensor, mask: Any = None) -> Tensor:
        """Values with -inf for the actions that a shorter branch lacks, or that `mask` forbids."""
        if mask is not None:
            return values.masked_fill(~torch.as_tensor(mask, device=values.device), -torch.inf)
        return values.masked_fill(self.padding, -torch.inf) if self._padded else values

    @torch.no_grad()
    def outputs(self, fields: Mapping[str, Any]) -> Tensor:
        """The network's outputs on arrays or tensors, with dropout and the like off."""
        device = self.padding.device
        tensors = {name: torch.as_tensor(part).to(device) for name, part in fields.items()}
        with evaluating(self.network):
            if self.through is None:
                return self(tensors)
            return self.through(self.layout.observations.nest(tensors))

    def categorical(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (branches, atoms) atoms that all actions share, and their probabilities."""
        assert self.support is not None
        return self.support.atoms, self.head.distribution(outputs)[1]

    def forecast(self, fields: Fields) -> Tensor:
        """Return outputs for the one-step reward, which only a counterfactual policy models."""
        raise InvalidInputError(
            "Only an agent that learns from counterfactuals forecasts single rewards. Use "
            "return_distribution."
        )

    def only_tried(self, fields: Fields) -> Fields:
        """The observations, with an action mask that also forbids the untried actions."""
        mask = self.tried.narrow_array(fields.get(MASK), len(next(iter(fields.values()))))
        return fields if mask is None else fields | {MASK: mask}

    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        ranked = scores(self.head, self.outputs(fields), cvar or self.cvar)
        return sound(self.only_legal(ranked, fields.get(MASK)).cpu().double().numpy()).argmax(-1)

    def act(self, fields: Fields) -> NDArray[np.int64]:
        """`greedy`, for a loop that calls it again and again with the same number of rows."""
        return (self.fast_greedy or self.greedy)(fields)

    def state_values(self, fields: Mapping[str, Any]) -> NDArray[np.float64]:
        """The raw value of each branch's best action: (batch, branches)."""
        outputs = self.outputs(fields)
        best = self.best(outputs, mask=fields.get(MASK))
        values = self.head.values(outputs).gather(2, best.unsqueeze(-1))
        return self.to_raw(values.squeeze(-1))

    def to_raw(self, values: Tensor) -> NDArray[np.float64]:
        """Normalised values in the env's reward units. In float64, as the shift can be large."""
        scale, shift = float(self.normalizer.scale), float(self.normalizer.shift)
        return values.detach().cpu().double().numpy() * scale + shift

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A policy from before format version 3 lists no tried actions, and chose among all."""
        state, prefix, *_ = args
        if prefix + "normalizer.scale" in state:  # a whole policy, and not a few of its layers
            state.setdefault(prefix + "tried.mask", ~self.padding)
        super()._load_from_state_dict(*args, **kwargs)

    def _model(
        self, inputs: Inputs, settings: C51Settings, encoder: nn.Module | None, head: Head | None
    ) -> tuple[Any, Normalizer, Head]:
        if encoder is None:
            encoder = DefaultEncoder(inputs, settings.grid_reach)
        elif settings.grid_reach:
            raise InvalidInputError(
                "grid_reach is part of the default encoder: give one of the two."
            )
        head = _named_head(settings) if head is None else head
        features = (
            encoder.width if isinstance(encoder, DefaultEncoder) else self._count_features(encoder)
        )
        network = QNetwork(encoder, features, self.layout.actions.sizes, head.outputs, settings)
        steps = settings.steps_per_epoch
        window = steps if USUAL_CAPACITY < steps <= _MOST_SORTED else None
        return network, Normalizer(gamma=settings.gamma, window=window), head

    @torch.no_grad()
    def _count_features(self, encoder: nn.Module) -> int:
        with evaluating(encoder):
            features = encoder(self.inputs(self.layout.observations.zeros()))
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
            given = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InvalidInputError(
                "The encoder must map a batch of observations to a (batch, features) tensor, "
                f"but for a batch of 2 it gave {given}."
            )
        return features.shape[1]


def scores(head: Head, outputs: Tensor, cvar: float | None) -> Tensor:
    """What actions are ranked by: their values, or the mean of their worst `cvar` share."""
    return head.values(outputs) if cvar is None else head.cvar(outputs, cvar)


def sound(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Refuses values that cannot be ranked. An action may be masked with -inf."""
    if not (values < np.inf).all():
        raise NotFiniteError
    return values


class NotFiniteError(InvalidInputError):
    def __init__(self) -> None:
        super().__init__(
            "The agent's values are NaN or infinite, so it has no answer. If training diverged, "
            "lower learning_rate, or keep popart and normalize_observations on. Or else check the "
            "weights, the size of the observation, and any encoder or head of your own."
        )


def _named_head(settings: C51Settings) -> Head:
    if settings.head == "categorical":
        return CategoricalHead(settings.num_atoms)
    return ScalarHead(settings.scalar_loss == "huber")


class TriedActions(nn.Module):
    """Narrows an action mask to the actions that logs or an env have tried, in any state.

    Attributes:
        mask: (branches, actions) true where tried.
        is_complete: Whether every action is.
        is_partial: Whether some are and some are not, so that `narrow` has work to do.
    """

    mask: Tensor
    real: Tensor  # false for the actions that a shorter branch lacks

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("real", torch.from_numpy(real_actions(sizes)), persistent=False)
        self.register_buffer("mask", torch.zeros_like(self.real))
        self.is_complete = self.is_partial = False

    def add(self, actions: NDArray[Any]) -> None:
        """Take in (rows, branches) actions, counted from 0."""
        taken = np.zeros(self.mask.shape, np.bool_)
        taken[np.arange(len(taken)), actions.astype(np.int64)] = True
        self.merge(taken)

    def merge(self, mask: Mask | Tensor) -> None:
        self.mask.logical_or_(torch.as_tensor(mask, device=self.mask.device))
        self._summarise()

    def narrow(self, legal: Any, rows: int) -> Any:
        """The (rows, branches, actions) that are legal and tried. None stands for all.

        A branch with no such action keeps its legal ones, since one of them must be taken.
        """
        if not self.is_partial:
            return legal
        legal = self.real if legal is None else torch.as_tensor(legal, device=self.real.device)
        both = legal & self.mask
        return (both | (legal & ~both.any(-1, keepdim=True))).expand(rows, -1, -1).contiguous()

    def narrow_array(self, legal: Mask | None, rows: int) -> Mask | None:
        """`narrow`, on the host."""
        return self.narrow(legal, rows).cpu().numpy() if self.is_partial else legal

    def _summarise(self) -> None:
        """Kept on the host, so that an update never waits for a GPU to tell."""
        self.is_complete = torch.equal(self.mask, self.real)
        self.is_partial = not self.is_complete and bool(self.mask.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._summarise()
