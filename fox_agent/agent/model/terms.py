"""A regression on products of two simple functions of the inputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Factors(NamedTuple):
    """Functions of one input each: `slope * x`, plus `inside` if `low < x <= high` or `outside`.

    That covers a constant, the input itself, a step, a sign and one level of a discrete input.
    Each field is shaped (factors,).
    """

    column: Tensor
    slope: Tensor
    low: Tensor
    high: Tensor
    inside: Tensor
    outside: Tensor

    def of(self, inputs: Tensor) -> Tensor:
        """(inputs, rows) to (factors, rows). Rows go last, where picking a column is a copy."""
        x = inputs.index_select(0, self.column)
        slope, low, high, inside, outside = (each.unsqueeze(1) for each in self[1:])
        return torch.where((x > low) & (x <= high), inside, outside).addcmul(slope, x)

    def at(self, which: Tensor) -> "Factors":
        return Factors(*(each[which] for each in self))


class Terms(nn.Module):
    """`count` products of two factors, with each member's coefficients on them. All start at 0."""

    coefficients: Tensor

    def __init__(self, count: int, members: int, outputs: int) -> None:
        super().__init__()
        for name in Factors._fields:
            dtype = torch.int64 if name == "column" else torch.float32
            self.register_buffer(name, torch.zeros(2 * count, dtype=dtype))
        self.register_buffer("coefficients", torch.zeros(members, count, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, inputs) to (members, rows, outputs)."""
        left, right = self._factors().of(inputs.T.contiguous()).chunk(2)
        return torch.einsum("tr,mto->mro", left * right, self.coefficients)

    def set(self, left: Factors, right: Factors, coefficients: Tensor) -> None:
        """Take coefficients shaped (members, terms, outputs). Further terms and outputs are 0."""
        _, count, outputs = coefficients.shape
        for own, first, second in zip(self._factors(), left, right, strict=True):
            own.view(2, -1)[:, :count] = torch.stack([first, second])
        self.coefficients.zero_()[:, :count, :outputs] = coefficients

    def _factors(self) -> Factors:
        return Factors(*map(self.get_buffer, Factors._fields))
