"""Converts Gymnasium's spaces to a `Layout`, and refuses unsupported ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from fox_agent.agent.spaces.layout import ActionLayout, Layout, Leaf, ObservationLayout
from fox_agent.errors import InvalidInputError

# A grid with a shorter side than this is read as a vector.
_MIN_IMAGE_SIDE = 5
# Wider bounds say nothing about the values, and dividing by them would shrink the inputs to 0.
_MAX_PIXEL_BOUND = 255


def read_layout(observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> Layout:
    leaves: dict[str, Leaf] = {}
    actions = _read_actions(action_space)
    tree = _read_tree(observation_space, leaves)
    if not leaves:
        raise InvalidInputError("The observation space is empty: the agent has nothing to see.")
    return Layout(ObservationLayout(leaves, tree), actions)


def text_entries(space: spaces.Space[Any], where: str = "observation") -> Iterator[str]:
    """Yield the names of the text entries in Dict observations, which `read_layout` omits."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            name = f"{where}[{key!r}]"
            yield from [name] if _is_text(part) else text_entries(part, name)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from text_entries(part, f"{where}[{index}]")


def _is_text(space: spaces.Space[Any]) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _read_actions(space: spaces.Space[Any]) -> ActionLayout:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return ActionLayout(*_sizes_and_starts(space), shape=_shape(space))
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return ActionLayout((2,) * count, (0,) * count, _shape(space))
    if isinstance(space, spaces.Box):
        raise InvalidInputError(
            f"C51 needs discrete actions, but this env's are continuous: {space}. Wrap it in "
            "gymnasium.wrappers.DiscretizeAction, or use Stable-Baselines3's SAC or TD3 with "
            "fox_agent.sb3.PrioritizedReplayBuffer."
        )
    raise InvalidInputError(
        f"C51 needs Discrete, MultiDiscrete or MultiBinary actions, not {space}. "
        "Map them to one of these with a gymnasium.ActionWrapper."
    )


def _read_tree(space: spaces.Space[Any], leaves: dict[str, Leaf]) -> Any:
    if isinstance(space, spaces.Dict):
        # In sorted order, because batching a Dict space may reorder its keys.
        keys = (key for key in sorted(space.spaces, key=str) if not _is_text(space[key]))
        return {key: _read_tree(space[key], leaves) for key in keys}
    if isinstance(space, spaces.Tuple):
        return tuple(_read_tree(part, leaves) for part in space.spaces)
    name = f"part{len(leaves)}"
    leaves[name] = _read_leaf(space)
    return name


def _read_leaf(space: spaces.Space[Any]) -> Leaf:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Leaf("discrete", _shape(space), "int64", *_sizes_and_starts(space))
    if isinstance(space, spaces.MultiBinary):
        return Leaf("vector", _shape(space))
    if not isinstance(space, spaces.Box):
        raise InvalidInputError(
            f"C51 cannot read {space} observations. It reads Box, Discrete, MultiDiscrete and "
            "MultiBinary, and Tuple and Dict of these: convert with a gymnasium.ObservationWrapper."
        )
    shape = _shape(space)
    is_grid = 2 <= len(shape) <= 4 and sorted(shape)[-2] >= _MIN_IMAGE_SIDE
    if is_grid and space.dtype in (np.uint8, np.bool_):
        return Leaf("image", shape, "uint8", peak=max(float(space.high.max()), 1.0))
    if is_grid and len(shape) > 2 and space.is_bounded():
        peak = float(max(np.abs(space.low).max(), np.abs(space.high).max()))
        if peak <= _MAX_PIXEL_BOUND:
            return Leaf("image", shape, peak=peak or 1.0)
    return Leaf("vector", shape)


def _sizes_and_starts(
    space: spaces.Discrete | spaces.MultiDiscrete,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(sizes).tolist()), tuple(np.ravel(space.start).tolist())


def _shape(space: spaces.Space[Any]) -> tuple[int, ...]:
    return tuple(int(side) for side in space.shape or ())
