"""Observation and action spaces as plain data, so that a saved agent needs no env.

A nested observation is flattened to `Fields`, with one named array for each leaf of its space.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.agent.spaces.masks import MASK, checked_masks, read_masks
from fox_agent.errors import InvalidInputError

THRESHOLD = "threshold"
"""The field, (batch, 1), that an agent needs for the CVaR of whole episodes."""

MEMORY = "memory"
"""The field, (batch, width), of an agent that remembers its episode."""

UNSTACKED = frozenset({MASK, THRESHOLD, MEMORY})
"""The fields that `history` does not stack."""

Fields = dict[str, NDArray[Any]]
"""A batch of observations: one array for each leaf of the observation space."""

_FLOAT32_MAX = np.finfo(np.float32).max
_TENSOR_TYPES = {"float32": torch.float32, "int64": torch.int64}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of an observation. A discrete leaf's entries take `sizes` values from `starts`."""

    kind: Literal["vector", "image", "discrete"]
    shape: tuple[int, ...]
    dtype: str = "float32"
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    peak: float = 1.0  # the bound on an image's absolute values


@dataclasses.dataclass(frozen=True)
class ObservationLayout:
    """An observation space. `tree` nests dicts and tuples as it does, down to names of `leaves`."""

    leaves: dict[str, Leaf]
    tree: Any

    def flatten(self, batch: Any) -> Fields:
        """Validate a batch of observations, and return a copy as fields."""
        if isinstance(self.tree, str) and _is_valid_float_batch(self.leaves[self.tree], batch):
            return {self.tree: batch.copy()}  # the usual case, on every env step
        fields, single = self.flatten_maybe_single(batch)
        if single:
            raise InvalidInputError("Expected a batch of observations, but got a single one.")
        return fields

    def flatten_maybe_single(self, observation: Any) -> tuple[Fields, bool]:
        """Like `flatten`, for one observation or a batch. Also return whether it was one."""
        fields, counts = {}, set()
        for name, where, value in _walk(self.tree, observation, "observation"):
            leaf = self.leaves[name]
            array = _checked(leaf, where, value)
            counts.add(array.shape[: array.ndim - len(leaf.shape)])
            fields[name] = array.reshape(-1, *leaf.shape)
        if len(counts) > 1:
            raise InvalidInputError("The parts of the observation have different batch sizes.")
        if counts != {()} and not _uses_tuples(self.tree, observation):
            raise InvalidInputError(
                "A batch of Tuple observations must be a tuple with an array for each part, as a "
                "vector env gives it, and not a list of observations."
            )
        return fields, counts == {()}

    def check_single(self, observation: Any, *, size_only: bool = False) -> None:
        """Check the shapes of one env's observation, or with `size_only`, just their sizes."""
        for name, where, value in _walk(self.tree, observation, "observation"):
            shape, wanted = tuple(np.shape(value)), self.leaves[name].shape
            if shape != wanted and not (size_only and math.prod(shape) == math.prod(wanted)):
                raise InvalidInputError(
                    f"{where} has shape {shape}, but the observation space says {wanted}."
                )

    def nest(self, fields: Mapping[str, Any]) -> Any:
        """Put fields back into the structure of the space."""
        return _nest(self.tree, fields)

    def unnest(self, observation: Any) -> dict[str, Any]:
        """The inverse of `nest`. It checks and copies nothing."""
        return {name: value for name, _, value in _walk(self.tree, observation, "observation")}

    def tensors(self, observation: Any, device: torch.device) -> dict[str, torch.Tensor]:
        """Return a batch on `device`. Tensors keep their gradients, and only shapes are checked."""
        parts = list(_walk(self.tree, observation, "observation"))
        if not all(isinstance(value, torch.Tensor) for *_, value in parts):
            fields = self.flatten_maybe_single(observation)[0]
            return {name: torch.from_numpy(array).to(device) for name, array in fields.items()}
        tensors = {}
        for name, where, value in parts:
            leaf = self.leaves[name]
            _check_shape(leaf, where, tuple(value.shape))
            batch = value.unsqueeze(0) if value.dim() == len(leaf.shape) else value
            # An image may come as floats, after an augmentation.
            tensors[name] = batch.to(device, _TENSOR_TYPES.get(leaf.dtype))
        return tensors

    def zeros(self) -> dict[str, torch.Tensor]:
        """Return a batch of two valid observations, for probing a network's output size."""
        return {
            name: torch.from_numpy(
                np.zeros((2, *leaf.shape), leaf.dtype)
                + (np.reshape(leaf.starts, leaf.shape) if leaf.starts else 0)
            )
            for name, leaf in self.leaves.items()
        }


@dataclasses.dataclass(frozen=True)
class ActionLayout:
    """Branches that each take one of `sizes` values from `starts`. `shape` is () for Discrete."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...] = (0,)
    shape: tuple[int, ...] = ()

    def to_env(self, choices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Turn (batch, branches) choices, counted from 0, into a batch of the env's actions."""
        actions = choices + self.starts if any(self.starts) else choices.copy()
        return actions.reshape(len(choices), *self.shape)

    def as_given(self, choices: NDArray[np.int64], single: bool) -> Any:
        """Like `to_env`, but return one action if the user gave a `single` observation."""
        actions = self.to_env(choices)
        if not single:
            return actions
        return actions[0] if self.shape else int(actions[0])


@dataclasses.dataclass(frozen=True)
class Layout:
    """The spaces of an agent.

    Attributes:
        history: If above 1, each leaf is a stack of this many observations, oldest first.
        masked: Whether observations come with action masks.
    """

    observations: ObservationLayout
    actions: ActionLayout
    history: int = 1
    masked: bool = False

    def with_history_and_mask(self, history: int, masked: bool) -> "Layout":
        """Return an env's layout as an agent with these settings sees it."""
        leaves = {
            name: dataclasses.replace(
                leaf,
                shape=(history, *leaf.shape) if history > 1 else leaf.shape,
                sizes=leaf.sizes * history,
                starts=leaf.starts * history,
            )
            for name, leaf in self.observations.leaves.items()
        }
        observations = ObservationLayout(leaves, self.observations.tree)
        return Layout(observations, self.actions, history, masked)

    def unstacked_observations(self) -> ObservationLayout:
        """Return the env's own observation layout, without the history dimension."""
        leaves = {
            name: dataclasses.replace(
                leaf,
                shape=leaf.shape[self.history > 1 :],
                sizes=leaf.sizes[: len(leaf.sizes) // self.history],
                starts=leaf.starts[: len(leaf.starts) // self.history],
            )
            for name, leaf in self.observations.leaves.items()
        }
        return ObservationLayout(leaves, self.observations.tree)

    def unstacked(self) -> "Layout":
        """Return this layout with the env's own observations."""
        return Layout(self.unstacked_observations(), self.actions, masked=self.masked)

    def fields_to_act_on(self, obs: Any, action_mask: Any) -> tuple[Fields, bool]:
        """Like `fields`, but require the mask if the agent was trained with masks."""
        if action_mask is None and self.masked:
            raise InvalidInputError(
                "This agent has not learned the Q-values of illegal actions, so it needs to know "
                "which are legal: pass action_mask=info['action_mask']."
            )
        return self.fields(obs, action_mask)

    def fields(self, obs: Any, action_mask: Any = None) -> tuple[Fields, bool]:
        """Validate a user's observations and masks. Return the fields, and whether it was one."""
        try:
            fields, single = self.observations.flatten_maybe_single(obs)
        except InvalidInputError as error:
            if self.history == 1:
                raise
            raise InvalidInputError(
                f"{error} With history={self.history}, it takes the last {self.history} "
                "observations, oldest first, as Gymnasium's FrameStackObservation gives them."
            ) from None
        if action_mask is not None:
            masks = checked_masks(read_masks(action_mask, self.actions.sizes), self.actions.sizes)
            if len(masks) != (rows := len(next(iter(fields.values())))):
                raise InvalidInputError(f"There are {rows} observations and {len(masks)} masks.")
            fields[MASK] = masks
        return fields, single

    def to_plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Layout":
        observations = plain["observations"]
        leaves = {name: Leaf(**leaf) for name, leaf in observations["leaves"].items()}
        actions = ActionLayout(**plain["actions"])
        view = plain.get("history", 1), plain.get("masked", False)
        return cls(ObservationLayout(leaves, observations["tree"]), actions, *view)

    def __str__(self) -> str:
        leaves = {
            name: f"{leaf.kind} {leaf.sizes or leaf.shape}"
            + (f" from {leaf.starts}" if any(leaf.starts) else "")
            for name, leaf in self.observations.leaves.items()
        }
        first = f" from {self.actions.starts}" if any(self.actions.starts) else ""
        actions = f"{'masked ' * self.masked}actions {self.actions.sizes}{first}"
        return f"observations {self.observations.nest(leaves)}, {actions}"


def concatenate_fields(batches: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Concatenate batches of arrays, or of tensors on one device, into one batch of tensors."""
    return {
        name: torch.cat([each[name] for each in batches])
        if isinstance(first, torch.Tensor)
        else torch.from_numpy(np.concatenate([each[name] for each in batches]))
        for name, first in batches[0].items()
    }


def _walk(tree: Any, value: Any, where: str) -> Iterator[tuple[str, str, Any]]:
    if isinstance(tree, str):
        yield tree, where, value
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            if not isinstance(value, Mapping) or key not in value:
                raise InvalidInputError(f"{where} must be a dict with the keys {list(tree)}.")
            yield from _walk(branch, value[key], f"{where}[{key!r}]")
    else:
        if not isinstance(value, Sequence | np.ndarray) or len(value) != len(tree):
            raise InvalidInputError(f"{where} must be a tuple of {len(tree)} parts.")
        for index, branch in enumerate(tree):
            yield from _walk(branch, value[index], f"{where}[{index}]")


def _uses_tuples(tree: Any, value: Any) -> bool:
    if isinstance(tree, dict):
        return all(_uses_tuples(branch, value[key]) for key, branch in tree.items())
    return isinstance(tree, str) or (
        isinstance(value, tuple) and all(map(_uses_tuples, tree, value))
    )


def _nest(tree: Any, fields: Mapping[str, Any]) -> Any:
    if isinstance(tree, str):
        return fields[tree]
    if isinstance(tree, dict):
        return {key: _nest(branch, fields) for key, branch in tree.items()}
    return tuple(_nest(branch, fields) for branch in tree)


def _is_valid_float_batch(leaf: Leaf, value: Any) -> bool:
    return (
        type(value) is np.ndarray
        and value.dtype == np.float32 == np.dtype(leaf.dtype)
        and value.shape[1:] == leaf.shape != value.shape
        and bool(np.isfinite(value).all())
    )


def _check_shape(leaf: Leaf, where: str, shape: tuple[int, ...]) -> None:
    if leaf.shape not in (shape, shape[1:]):
        raise InvalidInputError(
            f"{where} has shape {shape}, but the agent expects {leaf.shape}, "
            "with or without a leading batch dimension."
        )


def _checked(leaf: Leaf, where: str, value: Any) -> NDArray[Any]:
    array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InvalidInputError(f"{where} must hold numbers, not {array.dtype} values.")
    _check_shape(leaf, where, array.shape)
    if array.dtype.kind == "f":
        fits = np.abs(array) <= _FLOAT32_MAX
        if not fits.all():
            index = tuple(np.argwhere(~fits)[0].tolist())
            kind = "NaN" if np.isnan(array[index]) else "an infinite or too large value"
            raise InvalidInputError(
                f"{where} holds {kind} at index {index}. Observations must be finite: "
                "fix the env, or the data that it reads."
            )
    if leaf.kind == "discrete":
        offsets = array.reshape(-1, len(leaf.sizes)) - np.array(leaf.starts)
        if ((offsets < 0) | (offsets >= leaf.sizes) | (offsets % 1 != 0)).any():
            raise InvalidInputError(
                f"{where} is outside its discrete space ({leaf.sizes} values from {leaf.starts})."
            )
    as_bytes = leaf.dtype == "uint8" and array.dtype not in (np.uint8, np.bool_)
    if as_bytes and ((array < 0) | (array > 255) | (array % 1 != 0)).any():
        raise InvalidInputError(
            f"{where} must hold whole numbers from 0 to 255, as its space does."
        )
    return np.array(array, dtype=leaf.dtype, order="C")


def init_stacks(fields: Fields, length: int) -> Fields:
    """Start history stacks by repeating each observation `length` times."""
    return {
        name: part if name == MASK else np.repeat(part[:, None], length, 1)
        for name, part in fields.items()
    }


def push_stacks(
    stacks: Fields, fields: Fields, is_first: NDArray[np.bool_] | None = None
) -> Fields:
    """Return the stacks with `fields` appended and the oldest dropped, restarted if `is_first`."""
    result = dict(fields)
    for name in fields.keys() - UNSTACKED:
        latest = fields[name][:, None]
        result[name] = np.concatenate([stacks[name][:, 1:], latest], 1)
        if is_first is not None:
            result[name][is_first] = latest[is_first]
    return result
