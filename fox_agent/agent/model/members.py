"""An ensemble of small networks, run as one."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Members(nn.Module):
    """Each member is a multilayer perceptron beside a linear path, and starts by giving 0."""

    def __init__(self, members: int, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.weights = nn.ParameterList(
            torch.randn(members, before, after) / math.sqrt(before)
            for before, after in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for width in hidden)
        self.last = nn.Parameter(torch.zeros(members, widths[-1], outputs))
        self.linear = nn.Parameter(torch.zeros(members, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, inputs) to (members, rows, outputs)."""
        values = inputs = inputs.expand(len(self.bias), -1, -1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = F.relu(torch.baddbmm(bias, values, weight), inplace=True)
        return self.bias.baddbmm(inputs, self.linear).baddbmm(values, self.last)

    def penalty(self) -> Tensor:
        """The L1 norm of the weights that lead to the outputs, summed over members."""
        return self.last.abs().sum() + self.linear.abs().sum()
