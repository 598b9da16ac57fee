"""Reads what a vector env gives, when that is torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fox_agent.agent.spaces.layout import ObservationLayout
from fox_agent.agent.spaces.masks import MASK
from fox_agent.errors import InvalidInputError


def device_of(layout: ObservationLayout, batch: Any) -> torch.device | None:
    """None unless it is observations whose parts are all tensors, on one device."""
    try:
        parts = layout.unnest(batch).values()
    except InvalidInputError:
        return None
    devices = {part.device if isinstance(part, Tensor) else None for part in parts}
    return devices.pop() if len(devices) == 1 else None


def on_host(values: Sequence[Any]) -> list[Any]:
    return [each.numpy(force=True) if isinstance(each, Tensor) else each for each in values]


def masks_on_host(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    names = [name for name in (MASK, f"_{MASK}") if name in info]
    return info | dict(zip(names, on_host([info[name] for name in names]), strict=True))


def copied(layout: ObservationLayout, batch: Any, count: int) -> dict[str, Tensor]:
    """Fields that the env cannot change later. Only their shapes are checked."""
    fields = {}
    for name, part in layout.unnest(batch).items():
        leaf = layout.leaves[name]
        if part.shape != (count, *leaf.shape):
            raise InvalidInputError(
                f"The env gave observations shaped {tuple(part.shape)}, but its space says "
                f"{(count, *leaf.shape)}."
            )
        fields[name] = part.detach().to(getattr(torch, leaf.dtype), copy=True).contiguous()
    return fields


def where(rows: Tensor, first: dict[str, Tensor], second: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: part.where(rows.view(-1, *[1] * (part.dim() - 1)), second[name])
        for name, part in first.items()
    }
