"""Action masks. A mask is stored with its observation, as one more field."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.errors import InvalidInputError

MASK = "action_mask"
"""The key in an env's info, and the field: (batch, branches, actions) booleans."""

Mask = NDArray[np.bool_]


def read_masks(given: Any, sizes: tuple[int, ...]) -> Mask:
    """Convert one mask or a batch to (batch, branches, actions).

    `given` is the branches' masks concatenated, or a tuple with an array for each branch.
    """
    try:
        is_split = isinstance(given, tuple) and len(given) == len(sizes) and np.ndim(given[0])
        flat = np.concatenate(given, -1) if is_split else np.asarray(given)
        is_binary = flat.dtype.kind == "b" or bool(((flat == 0) | (flat == 1)).all())
    except (TypeError, ValueError, RuntimeError):
        flat, is_binary = np.zeros(0), False
    if not is_binary or flat.ndim not in (1, 2) or flat.shape[-1] != sum(sizes):
        raise InvalidInputError(
            f"An action_mask must hold a 1 or True for each legal action and a 0 or False for "
            f"each other one, {sum(sizes)} in all. It was {given!r}."
        )
    rows = flat.reshape(-1, sum(sizes))
    masks = np.zeros((len(rows), len(sizes), max(sizes)), np.bool_)
    masks[:, valid_actions(sizes)] = rows
    return masks


def valid_actions(sizes: tuple[int, ...]) -> Mask:
    """Return (branches, actions), false for the padding of branches with fewer actions."""
    return np.arange(max(sizes)) < np.array(sizes)[:, None]


def checked_masks(masks: Mask, sizes: tuple[int, ...], is_over: Mask | None = None) -> Mask:
    """Refuse a mask that allows no action, unless its episode `is_over`: then allow all."""
    empty: Any = ~masks.any(-1)
    if empty.any():
        if is_over is None or (empty.any(1) & ~is_over).any():
            raise InvalidInputError(
                "An action_mask allows no action, though the episode continues. End the episode "
                "there, or allow an action that does nothing."
            )
        return masks | (empty[..., None] & valid_actions(sizes))
    return masks


def masks_from_info(info: Any, wanted: Mask, sizes: tuple[int, ...], is_over: Mask) -> Mask:
    """Read the masks of the `wanted` envs from a vector env's info. The others allow all."""
    masks = np.repeat(valid_actions(sizes)[None], len(wanted), 0)
    given: Any
    if isinstance(info, list):
        given = [each.get(MASK) if isinstance(each, dict) else None for each in info]
        present = np.array([each is not None for each in given])
    else:
        given = info.get(MASK)
        present = np.asarray(info.get(f"_{MASK}", np.full(len(wanted), given is not None)), bool)
    if (wanted & ~present & ~is_over).any():
        raise InvalidInputError(
            "action_mask=True needs info['action_mask'] from the env's reset and from each step. "
            "If the env reports its legal actions in another way, copy them there with a wrapper."
        )
    rows = np.flatnonzero(wanted & present)
    if isinstance(given, np.ndarray) and given.dtype != object:
        masks[rows] = read_masks(given[rows], sizes)
    else:
        for row in rows:
            is_batched = isinstance(given, tuple)  # by branch, as a native vector env gives it
            own = tuple(each[row] for each in given) if is_batched else given[row]
            masks[row] = read_masks(own, sizes)[0]
    return checked_masks(masks, sizes, is_over)


def are_legal(masks: Mask, choices: NDArray[np.int64]) -> Mask:
    """Return whether the masks allow each of the (batch, branches) choices."""
    return np.take_along_axis(masks, choices[..., None], -1)[..., 0]
