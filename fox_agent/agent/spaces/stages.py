"""Chooses a MultiDiscrete action in stages, each conditioned on those before it.

Independent branches each value their actions under the others' exploration, and so miss actions
that pay only together. Here a few branches at a time form one Discrete choice, and the network
sees what earlier stages chose (Metz et al. 2017). Replay holds a row for each stage, so Q-learning
maximises over whole actions.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.spaces.layout import Fields, Leaf
from fox_agent.agent.spaces.masks import MASK

PREFIX = "prefix"  # each earlier branch's choice plus 1, and 0 for those still to be chosen
MAX_WIDTH = 16  # combinations in a stage, unless one branch has more

Integers = NDArray[np.int64]


def stage_spans(sizes: Sequence[int], max_width: float = MAX_WIDTH) -> list[slice]:
    """Group consecutive branches, as many at a time as make at most `max_width` combinations."""
    spans, start = [], 0
    for stop in range(1, len(sizes) + 1):
        if stop == len(sizes) or math.prod(sizes[start : stop + 1]) > max_width:
            spans.append(slice(start, stop))
            start = stop
    return spans


def stage_discount(gamma: float, stages: int) -> float:
    """Return the discount between stages. It is never 0, which would hide the reward."""
    return gamma if stages == 1 else max(gamma, 1e-3) ** (1 / stages)


class Stages(nn.Module):
    """Converts between the env's branches and the network's one branch of `width` actions.

    Attributes:
        combinations: For each stage, (its actions, its branches) choices.
        leaves: What the network sees beside the observation.
    """

    def __init__(self, sizes: tuple[int, ...], max_width: float = MAX_WIDTH) -> None:
        super().__init__()
        self._sizes, self.spans = sizes, stage_spans(sizes, max_width)
        self.combinations = [np.argwhere(np.ones(sizes[span])) for span in self.spans]
        self.width = max(map(len, self.combinations))
        self._is_padded = any(len(each) < self.width for each in self.combinations)
        self._seen = seen = self.spans[-1].start
        prefix = tuple(size + 1 for size in sizes[:seen])
        self.leaves = (
            {PREFIX: Leaf("discrete", (seen,), "int64", prefix, (0,) * seen)} if seen else {}
        )
        for stage, each in enumerate(self.combinations):
            self.register_buffer(
                f"choices_{stage}", torch.from_numpy(each.copy()), persistent=False
            )

    def __len__(self) -> int:
        return len(self.spans)

    def fields(self, obs: Fields, choices: Integers, stage: int) -> Fields:
        """Return the network's fields at a stage, given (batch, branches) choices before it."""
        fields, span, combinations = dict(obs), self.spans[stage], self.combinations[stage]
        if self._seen:
            fields[PREFIX] = (choices[:, : self._seen] + 1) * (np.arange(self._seen) < span.start)
        if MASK in obs or self._is_padded:
            fields[MASK] = np.zeros((len(choices), 1, self.width), np.bool_)
            branches = np.arange(span.start, span.stop)
            legal = obs[MASK][:, branches, combinations].all(-1) if MASK in obs else True
            fields[MASK][:, 0, : len(combinations)] = legal
        return fields

    def discounts(self, gamma: float) -> NDArray[np.float64]:
        """Return (branches, 1) what turns each stage's values into those of the env step."""
        stages = [stage for stage, span in enumerate(self.spans) for _ in self._sizes[span]]
        return stage_discount(gamma, len(self)) ** np.array(stages, float)[:, None]

    def encode(self, choices: Integers, stage: int) -> Integers:
        """Return the network's (batch, 1) actions at a stage."""
        span = self.spans[stage]
        return np.ravel_multi_index(tuple(choices[:, span].T), self._sizes[span])[:, None]

    def greedy(self, obs: Fields, choose: Callable[[Fields], Integers]) -> Integers:
        """Return (batch, branches) choices. `choose` gives the network's greedy actions."""
        choices = np.zeros((len(next(iter(obs.values()))), len(self._sizes)), np.int64)
        for stage, span in enumerate(self.spans):
            actions = choose(self.fields(obs, choices, stage))
            choices[:, span] = self.combinations[stage][actions[:, 0]]
        return choices

    def branch_outputs(
        self,
        obs: Mapping[str, Tensor],
        network: Callable[[Mapping[str, Tensor]], Tensor],
        rank: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return (batch, branches, actions, outputs), as a network with branches would.

        An action gets the outputs of the best legal combination in its stage that includes it,
        after the greedy choices of the earlier stages.
        """
        first = next(iter(obs.values()))
        prefix = first.new_zeros((first.shape[0], 0), dtype=torch.int64)
        actions, parts = torch.arange(max(self._sizes), device=first.device), []
        for stage in range(len(self)):
            combinations = self.get_buffer(f"choices_{stage}")
            fields = self._tensor_fields(obs, prefix, stage)
            outputs = network(fields)[:, :, : len(combinations)]
            illegal = ~fields[MASK][:, :, : len(combinations)]
            allowed = rank(outputs.detach()).masked_fill(illegal, -torch.inf)
            prefix = torch.cat([prefix, combinations[allowed[:, 0].argmax(-1)] + 1], 1)
            includes = combinations.T.unsqueeze(1) == actions.unsqueeze(1)
            # An illegal action has only illegal combinations, which still outrank the others.
            lowest = torch.finfo(allowed.dtype).min
            best = allowed.clamp(min=lowest).unsqueeze(1).masked_fill(~includes, -torch.inf)
            index = best.argmax(-1, keepdim=True).expand(-1, -1, -1, outputs.shape[-1])
            parts.append(outputs.expand(-1, len(includes), -1, -1).gather(2, index))
        return torch.cat(parts, 1)

    def first_fields(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the network's fields at the first stage, whose value is the whole action's."""
        first = next(iter(obs.values()))
        return self._tensor_fields(obs, first.new_zeros((first.shape[0], 0), dtype=torch.int64), 0)

    def _tensor_fields(
        self, obs: Mapping[str, Tensor], prefix: Tensor, stage: int
    ) -> dict[str, Tensor]:
        span, combinations = self.spans[stage], self.get_buffer(f"choices_{stage}")
        legal = prefix.new_ones((prefix.shape[0], len(combinations)), dtype=torch.bool)
        if MASK in obs:
            branches = torch.arange(span.start, span.stop, device=prefix.device)
            legal = obs[MASK][:, branches, combinations].all(-1)
        mask = F.pad(legal, (0, self.width - len(combinations))).unsqueeze(1)
        return {**obs, MASK: mask, PREFIX: F.pad(prefix, (0, self._seen - span.start))}
