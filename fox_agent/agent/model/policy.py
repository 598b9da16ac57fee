"""Everything needed to act: preprocessing, the online network, its head and its normaliser."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.model.encoder import DefaultEncoder
from fox_agent.agent.model.heads import CategoricalHead, Head, ScalarHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.network import QNetwork, eval_mode
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK, Mask, valid_actions
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_callbacks import Normalizer, Support
from fox_callbacks.pool import DEFAULT_CAPACITY

# The most rewards of an epoch that are sorted. A longer epoch is subsampled.
_MAX_REWARD_WINDOW = 2**22


class Policy(nn.Module):
    """Maps observations to outputs, Q-values and greedy actions.

    Attributes:
        agent_forward: The agent's `forward`, which `outputs` calls so that an override applies.
        fast_greedy: The fused version of `greedy`, set during training.
        tried: The actions that have data. Only exploration and acting in training take others.
        levels: For a counterfactual policy, the entries of an observation that the action sets.
        padding: (branches, actions), true for the actions that a shorter branch lacks.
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
        self.agent_forward: Callable[[Any], Tensor] | None = None
        self.fast_greedy: Callable[[Fields], NDArray[np.int64]] | None = None
        self.inputs = Inputs(
            layout.observations,
            history=layout.history,
            normalize=settings.normalize_observations,
            for_custom_encoder=encoder is not None,
        )
        self.network, self.normalizer, self.head = self._build_model(
            self.inputs, settings, encoder, head
        )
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
        """Return each branch's best legal and tried action, counted from 0: (batch, branches)."""
        mask = self.tried.restrict(mask, len(outputs))
        return self.mask_illegal(scores(self.head, outputs, cvar or self.cvar), mask).argmax(-1)

    def mask_illegal(self, values: Tensor, mask: Any = None) -> Tensor:
        """Return `values` with -inf for padding, and for the actions that `mask` forbids."""
        if mask is not None:
            return values.masked_fill(~torch.as_tensor(mask, device=values.device), -torch.inf)
        return values.masked_fill(self.padding, -torch.inf) if self._padded else values

    @torch.no_grad()
    def outputs(self, fields: Mapping[str, Any]) -> Tensor:
        """Return the network's outputs for arrays or tensors, in eval mode, without gradients."""
        device = self.padding.device
        tensors = {name: torch.as_tensor(part).to(device) for name, part in fields.items()}
        with eval_mode(self.network):
            if self.agent_forward is None:
                return self(tensors)
            return self.agent_forward(self.layout.observations.nest(tensors))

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

    def with_tried_mask(self, fields: Fields) -> Fields:
        """Return the fields with an action mask that also forbids the untried actions."""
        mask = self.tried.restrict_array(fields.get(MASK), len(next(iter(fields.values()))))
        return fields if mask is None else fields | {MASK: mask}

    def greedy(self, fields: Fields, cvar: float | None = None) -> NDArray[np.int64]:
        ranked = scores(self.head, self.outputs(fields), cvar or self.cvar)
        return check_finite(
            self.mask_illegal(ranked, fields.get(MASK)).cpu().double().numpy()
        ).argmax(-1)

    def act(self, fields: Fields) -> NDArray[np.int64]:
        """Like `greedy`, but by the fused path if there is one. For rollouts."""
        return (self.fast_greedy or self.greedy)(fields)

    def state_values(self, fields: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return the Q-value of each branch's best action, in reward units: (batch, branches)."""
        outputs = self.outputs(fields)
        best = self.best(outputs, mask=fields.get(MASK))
        values = self.head.values(outputs).gather(2, best.unsqueeze(-1))
        return self.to_raw(values.squeeze(-1))

    def to_raw(self, values: Tensor) -> NDArray[np.float64]:
        """Convert normalised values to reward units, in float64 as the shift can be large."""
        scale, shift = float(self.normalizer.scale), float(self.normalizer.shift)
        return values.detach().cpu().double().numpy() * scale + shift

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Migrate files before version 3, which record no tried actions: mark all as tried."""
        state, prefix, *_ = args
        if prefix + "normalizer.scale" in state:  # a full policy, and not a partial state dict
            state.setdefault(prefix + "tried.mask", ~self.padding)
        super()._load_from_state_dict(*args, **kwargs)

    def _build_model(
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
        window = steps if DEFAULT_CAPACITY < steps <= _MAX_REWARD_WINDOW else None
        return network, Normalizer(gamma=settings.gamma, window=window), head

    @torch.no_grad()
    def _count_features(self, encoder: nn.Module) -> int:
        with eval_mode(encoder):
            features = encoder(self.inputs(self.layout.observations.zeros()))
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
            given = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InvalidInputError(
                "The encoder must map a batch of observations to a (batch, features) tensor, "
                f"but for a batch of 2 it gave {given}."
            )
        return features.shape[1]


def scores(head: Head, outputs: Tensor, cvar: float | None) -> Tensor:
    """Return what actions are ranked by: their Q-values, or their CVaR at level `cvar`."""
    return head.values(outputs) if cvar is None else head.cvar(outputs, cvar)


def check_finite(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `values`, or raise on NaN or +inf. A masked action's -inf is allowed."""
    if not (values < np.inf).all():
        raise NotFiniteError
    return values


class NotFiniteError(InvalidInputError):
    def __init__(self) -> None:
        super().__init__(
            "The agent's values are NaN or infinite, so it cannot act. If training diverged, "
            "lower learning_rate, or keep popart and normalize_observations on. Or else check the "
            "weights, the size of the observation, and any encoder or head of your own."
        )


def _named_head(settings: C51Settings) -> Head:
    if settings.head == "categorical":
        return CategoricalHead(settings.num_atoms)
    return ScalarHead(settings.scalar_loss == "huber")


class TriedActions(nn.Module):
    """Tracks which actions have been taken, in any state, in logs or by an env.

    Attributes:
        mask: (branches, actions), true where tried.
        is_complete: Whether every action has been tried.
        is_partial: Whether some have and some have not. Only then does `restrict` change a mask.
    """

    mask: Tensor
    valid: Tensor  # false for the actions that a shorter branch lacks

    def __init__(self, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("valid", torch.from_numpy(valid_actions(sizes)), persistent=False)
        self.register_buffer("mask", torch.zeros_like(self.valid))
        self.is_complete = self.is_partial = False

    def add(self, actions: NDArray[Any]) -> None:
        """Mark (rows, branches) actions, counted from 0, as tried."""
        taken = np.zeros(self.mask.shape, np.bool_)
        taken[np.arange(len(taken)), actions.astype(np.int64)] = True
        self.merge(taken)

    def merge(self, mask: Mask | Tensor) -> None:
        self.mask.logical_or_(torch.as_tensor(mask, device=self.mask.device))
        self._cache_flags()

    def restrict(self, legal: Any, rows: int) -> Any:
        """Return the (rows, branches, actions) mask of legal, tried actions. None allows all.

        A branch with no such action keeps its legal ones, since one of them must be taken.
        """
        if not self.is_partial:
            return legal
        legal = self.valid if legal is None else torch.as_tensor(legal, device=self.valid.device)
        both = legal & self.mask
        return (both | (legal & ~both.any(-1, keepdim=True))).expand(rows, -1, -1).contiguous()

    def restrict_array(self, legal: Mask | None, rows: int) -> Mask | None:
        """Like `restrict`, for NumPy arrays."""
        return self.restrict(legal, rows).cpu().numpy() if self.is_partial else legal

    def _cache_flags(self) -> None:
        """Keep the flags on the host, so that reading them never synchronises with a GPU."""
        self.is_complete = torch.equal(self.mask, self.valid)
        self.is_partial = not self.is_complete and bool(self.mask.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._cache_flags()
