"""A first layer that looks discrete values up, where a plain one would multiply one-hot rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LookupLinear(nn.Linear):
    """A linear layer on inputs of which some are one-hot, with that layer's very parameters.

    It takes (batch, entries): each entry is a number, or else says which column is the hot one.

    Args:
        columns: For each entry that is a number, its column. -1 for the others.
    """

    numbers: Tensor
    codes: Tensor
    number_columns: Tensor

    def __init__(self, in_features: int, out_features: int, columns: Tensor) -> None:
        super().__init__(in_features, out_features)
        entries = torch.arange(len(columns))
        self.register_buffer("numbers", entries[columns >= 0], persistent=False)
        self.register_buffer("codes", entries[columns < 0], persistent=False)
        self.register_buffer("number_columns", columns[columns >= 0], persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        hot = input.index_select(1, self.codes).long()
        found = self.weight.index_select(1, hot.flatten()).view(self.out_features, -1, hot.shape[1])
        out = found.sum(-1).T + self.bias
        if len(self.numbers) == 0:
            return out
        weight = self.weight.index_select(1, self.number_columns)
        return out + F.linear(input.index_select(1, self.numbers), weight)
