"""Reference sort and projection in plain torch, for devices and dtypes that have no kernel."""

from __future__ import annotations

import torch
from torch import Tensor


def sort(values: Tensor) -> Tensor:
    if values.is_floating_point():
        # The sort below ties the two zeros, so the negative ones go in front first.
        values = values[torch.argsort((~values.signbit()).to(torch.uint8), stable=True)]
    return torch.sort(values, stable=True).values


def sort_by_key(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    ordered, order = torch.sort(keys, stable=True)
    return ordered, values[order]


def project(atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
    support = atoms.expand(len(targets), -1, -1).contiguous()
    high = torch.searchsorted(support, targets).clamp(1, atoms.shape[1] - 1)
    left, right = support.gather(2, high - 1), support.gather(2, high)
    share = ((targets - left) / (right - left)).clamp(0, 1)
    out = torch.zeros_like(support).scatter_add(2, high - 1, probs * (1 - share))
    return out.scatter_add(2, high, probs * share)
