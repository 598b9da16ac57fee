"""Everything needed to act: preprocessing, the online network, its head and its normaliser."""

import functools
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fox_agent.agent.model.cvar import CANDIDATES, MEAN_WEIGHT, StartThreshold, utilities
from fox_agent.agent.model.encoder import DefaultEncoder, WithMemory
from fox_agent.agent.model.heads import CategoricalHead, Head, ScalarHead
from fox_agent.agent.model.inputs import Inputs
from fox_agent.agent.model.network import QNetwork, eval_mode
from fox_agent.agent.model.tried import TriedActions
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import MEMORY, THRESHOLD, Fields, Layout, Leaf
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.spaces.memory import Memory
from fox_agent.agent.spaces.stages import Stages
from fox_agent.agent.variant import Variant
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_callbacks import Normalizer, Support
from fox_callbacks.pool import DEFAULT_CAPACITY

# The most rewards of an epoch that are sorted. A longer epoch is subsampled.
_MAX_REWARD_WINDOW = 2**22
_SEARCH_ROWS = 1_024  # in one pass of the search for a threshold


class Policy(nn.Module):
    """Maps observations to outputs, Q-values and greedy actions.

    `outputs`, `greedy` and `act` speak of the env's action branches. `forward`, `stage_outputs` and
    `best` speak of the network's, which differ if there are `stages`.

    Attributes:
        agent_forward: The agent's `forward`, which `outputs` calls so that an override applies.
        fast_greedy: The fused version of `stage_greedy`, set during training.
        tried: The actions that have data. Only exploration and acting in training take others.
        sizes: The number of actions in each of the network's branches.
        padding: (those branches, actions), true for the actions that a shorter branch lacks.
        is_exploring: Whether it is choosing the actions of training, as `eval_mode` means it.
        memory: Set if the agent remembers its episode.
        start_threshold: Set if the agent maximises the CVaR of whole episodes.
    """

    padding: Tensor
    network: QNetwork

    def __init__(
        self,
        layout: Layout,
        settings: C51Settings,
        variant: Variant,
        encoder: nn.Module | None = None,
        head: Head | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise InvalidTypeError(f"encoder must be an nn.Module, not a {type(encoder).__name__}.")
        self.layout, self.variant = layout, variant
        self.cvar, self.is_exploring = settings.cvar, False
        self.agent_forward: Callable[[Any], Tensor] | None = None
        self.fast_greedy: Callable[[Fields], NDArray[np.int64]] | None = None
        self.stages = stages = self._build_stages()
        self._discounts = 1.0 if stages is None else stages.discounts(settings.gamma)
        self.start_threshold = StartThreshold() if variant.threshold else None
        self.sizes = sizes = layout.actions.sizes if stages is None else (stages.width,)
        extra_leaves = {} if stages is None else dict(stages.leaves)
        if variant.threshold == "input":
            extra_leaves[THRESHOLD] = Leaf("vector", (1,))
        self.memory = Memory(layout) if variant.memory else None
        if self.memory is not None:
            extra_leaves[MEMORY] = self.memory.leaf
        self.inputs = Inputs(
            layout.observations,
            history=layout.history,
            normalize=settings.normalize_observations,
            for_custom_encoder=encoder is not None,
            extra_leaves=extra_leaves,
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
        self.tried = TriedActions(layout.actions.sizes)
        self.to(padding.device)  # the user's encoder or head may be on another

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"fast_greedy": None}

    @property
    def support(self) -> Support | None:
        return self.head.support if isinstance(self.head, CategoricalHead) else None

    @property
    def is_augmented(self) -> bool:
        """Whether the network's inputs or actions are other than the env's."""
        return any((self.stages, self.memory, self.variant.threshold == "input"))

    @property
    def mean_weight(self) -> float:
        return MEAN_WEIGHT * (self.cvar or 1.0)

    def forward(self, fields: Mapping[str, Tensor]) -> Tensor:
        return self.network(self.inputs(fields))

    def on_device(self, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(part).to(self.padding.device) for name, part in fields.items()
        }

    def rank(
        self, outputs: Tensor, thresholds: Tensor | None = None, cvar: float | None = None
    ) -> Tensor:
        """Return what actions are ranked by: their shortfall below raw `thresholds` if there are
        any, and otherwise their CVaR or their Q-values."""
        if thresholds is None:
            return scores(self.head, outputs, cvar or self.cvar)
        return utilities(self.head, outputs, self.normalizer(thresholds), self.mean_weight)

    def best(self, outputs: Tensor, mask: Any = None, thresholds: Tensor | None = None) -> Tensor:
        """Return the best action that a target may bootstrap from: (batch, branches)."""
        mask = self.bootstrap_mask(mask, len(outputs))
        return self.mask_illegal(self.rank(outputs, thresholds), mask).argmax(-1)

    def bootstrap_mask(self, mask: Any, rows: int) -> Any:
        """Return `mask` without the untried actions. Stages are used only where exploration
        tries every action."""
        return self.tried.restrict(mask, rows) if self.stages is None else mask

    def mask_illegal(self, values: Tensor, mask: Any = None) -> Tensor:
        """Return `values` with -inf for padding, and for the actions that `mask` forbids."""
        if mask is not None:
            return values.masked_fill(~torch.as_tensor(mask, device=values.device), -torch.inf)
        return values.masked_fill(self.padding, -torch.inf) if self._padded else values

    def mask_branches(self, values: Tensor, mask: Any = None) -> Tensor:
        """Like `mask_illegal`, for the env's branches."""
        return self.mask_illegal(values, self.tried.valid if mask is None else mask)

    @torch.no_grad()
    def stage_outputs(self, fields: Mapping[str, Any]) -> Tensor:
        """Return the network's outputs for arrays or tensors, in eval mode, without gradients."""
        tensors = self.on_device(fields)
        with eval_mode(self.network, self.is_exploring):
            if self.agent_forward is None:
                return self(tensors)
            return self.agent_forward(self.as_observation(tensors))

    def as_observation(self, fields: Mapping[str, Tensor]) -> Any:
        """Return what the agent's `forward` gets: the space's structure, unless augmented."""
        return fields if self.is_augmented else self.layout.observations.nest(fields)

    @torch.no_grad()
    def stage_greedy(self, fields: Fields) -> NDArray[np.int64]:
        tensors = self.on_device(fields)
        ranked = self.rank(self.stage_outputs(tensors), tensors.get(THRESHOLD))
        return _argmax(self.mask_illegal(ranked, fields.get(MASK)))

    def outputs(
        self,
        fields: Mapping[str, Any],
        cvar: float | None = None,
        network: Callable[[Mapping[str, Tensor]], Tensor] | None = None,
    ) -> Tensor:
        """Return (batch, branches, actions, outputs). `network` replaces `stage_outputs`."""
        tensors = self.with_threshold(self.on_device(fields), cvar)
        network = network or self.stage_outputs
        if self.stages is None:
            return network(tensors)
        rank = functools.partial(self.rank, thresholds=tensors.get(THRESHOLD), cvar=cvar)
        return self.stages.branch_outputs(tensors, network, rank)

    @torch.no_grad()
    def ranked(self, fields: Mapping[str, Any], cvar: float | None = None) -> Tensor:
        """Return `rank` for the env's branches, with -inf for the actions that cannot be taken."""
        tensors = self.with_threshold(self.on_device(fields), cvar)
        ranked = self.rank(self.outputs(tensors, cvar), tensors.get(THRESHOLD), cvar)
        return self.mask_branches(ranked, tensors.get(MASK))

    def with_threshold(self, fields: dict[str, Tensor], cvar: float | None) -> dict[str, Tensor]:
        """If the network lacks its threshold, add the best for an episode that starts here."""
        if self.memory is not None and MEMORY not in fields:
            raise InvalidInputError(
                "This agent remembers its episode, so one observation is not enough. Make actor = "
                "agent.actor(), and call actor.reset(obs) and then actor.step(obs, reward)."
            )
        if self.variant.threshold != "input" or THRESHOLD in fields:
            return fields
        candidates, shortfalls = self.shortfalls(fields)
        best = candidates[(candidates + shortfalls / (cvar or self.cvar or 1.0)).argmax(1)]
        return fields | {THRESHOLD: self.normalizer.denormalize(best).unsqueeze(1)}

    def first_thresholds(self, count: int) -> NDArray[np.float32]:
        """Return (count, 1) the thresholds at which greedy episodes start."""
        assert self.start_threshold is not None
        return np.full((count, 1), self.start_threshold.best(self.cvar or 1.0), np.float32)

    def shortfalls(self, fields: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return (candidates,) thresholds that span the returns, and (batch, candidates) the best
        action's `E[min(z - threshold, 0)]` at each. Both are normalised."""
        if self.stages is not None:  # the first stage has the value of the whole action
            fields = self.stages.first_fields(fields)
        rows, device = next(iter(fields.values())).shape[0], self.padding.device
        if self.support is None:
            points = self.head.distribution(self.stage_outputs(fields))[0]
        else:
            points = self.support.atoms
        candidates = torch.lerp(
            points.min(), points.max(), torch.linspace(0, 1, CANDIDATES).to(device)
        )
        at_once = (
            CANDIDATES if torch.compiler.is_compiling() else max(_SEARCH_ROWS // max(rows, 1), 1)
        )
        found = []
        for some in candidates.split(at_once):
            tiled = {name: part.repeat_interleave(len(some), 0) for name, part in fields.items()}
            thresholds = some.repeat(rows)
            tiled[THRESHOLD] = self.normalizer.denormalize(thresholds).unsqueeze(1)
            ranked = utilities(self.head, self.stage_outputs(tiled), thresholds, 0.0)
            mask = self.bootstrap_mask(tiled.get(MASK), thresholds.shape[0])
            found.append(self.mask_illegal(ranked, mask).amax(2).mean(1).view(-1, len(some)))
        return candidates, torch.cat(found, 1)

    def categorical(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (branches, atoms) atoms that all actions share, and their probabilities."""
        assert self.support is not None
        return self.support.atoms, self.head.distribution(outputs)[1]

    def forecast(self, fields: Fields, actions: list[int] | slice) -> Tensor:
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
        """Return each branch's best action, counted from 0: (batch, branches)."""
        return _argmax(self.ranked(fields, cvar))

    def act(
        self, fields: Fields, choose: Callable[[Fields], NDArray[np.int64]] | None = None
    ) -> NDArray[np.int64]:
        """Like `greedy`, for rollouts. `choose` is a fast version of `stage_greedy`."""
        choose = choose or self.fast_greedy or self.stage_greedy
        return choose(fields) if self.stages is None else self.stages.greedy(fields, choose)

    def state_values(self, fields: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return the best action's Q-value in each of the network's branches, in reward units."""
        tensors = self.on_device(fields)
        if self.stages is not None:
            tensors = self.stages.first_fields(tensors)
        outputs = self.stage_outputs(tensors)
        best = self.best(outputs, tensors.get(MASK), tensors.get(THRESHOLD))
        values = self.head.values(outputs).gather(2, best.unsqueeze(-1))
        return self.to_raw(values.squeeze(-1))

    def to_raw(self, values: Tensor) -> NDArray[np.float64]:
        """Convert normalised values to reward units, in float64 as the shift can be large."""
        scale, shift = float(self.normalizer.scale), float(self.normalizer.shift)
        return values.detach().cpu().double().numpy() * scale + shift

    def branches_to_raw(self, values: Tensor) -> NDArray[np.float64]:
        """Like `to_raw`, for (..., branches, n) values of the env's branches."""
        return self.to_raw(values) * self._discounts

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Migrate files before version 3, which record no tried actions: mark all as tried."""
        state, prefix, *_ = args
        if prefix + "normalizer.scale" in state:  # a full policy, and not a partial state dict
            state.setdefault(prefix + "tried.mask", self.tried.valid.clone())
        super()._load_from_state_dict(*args, **kwargs)

    def _build_stages(self) -> Stages | None:
        return Stages(self.layout.actions.sizes) if self.variant.staged else None

    def _build_model(
        self, inputs: Inputs, settings: C51Settings, encoder: nn.Module | None, head: Head | None
    ) -> tuple[Any, Normalizer, Head]:
        if encoder is None:
            encoder = DefaultEncoder(inputs, settings.grid_reach)
        elif settings.grid_reach:
            raise InvalidInputError(
                "grid_reach is part of the default encoder: give one of the two."
            )
        elif self.memory is not None:
            encoder = WithMemory(encoder)
        head = _named_head(settings) if head is None else head
        features = (
            encoder.width if isinstance(encoder, DefaultEncoder) else self._count_features(encoder)
        )
        network = QNetwork(encoder, features, self.sizes, head.outputs, settings)
        steps = settings.steps_per_epoch
        window = steps if DEFAULT_CAPACITY < steps <= _MAX_REWARD_WINDOW else None
        return network, Normalizer(gamma=settings.gamma, window=window), head

    @torch.no_grad()
    def _count_features(self, encoder: nn.Module) -> int:
        zeros = self.layout.observations.zeros()
        if self.memory is not None:
            zeros[MEMORY] = torch.zeros(2, self.memory.width)
        inputs = self.inputs(zeros)
        if (own := next(chain(encoder.parameters(), encoder.buffers()), None)) is not None:
            inputs = tree_map_only(Tensor, lambda each: each.to(own.device), inputs)
        with eval_mode(encoder):
            features = encoder(inputs)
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


def _argmax(ranked: Tensor) -> NDArray[np.int64]:
    return check_finite(ranked.cpu().double().numpy()).argmax(-1)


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
