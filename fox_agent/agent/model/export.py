"""The greedy policy as one module of tensors, for `torch.export` and ONNX."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fox_agent.agent.model.policy import Policy, scores


class GreedyPolicy(nn.Module):
    """Maps a batch of raw observations, in the structure of their space, to the env's actions."""

    padding: Tensor
    starts: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.layout, self.cvar = policy.layout, policy.cvar
        self.inputs = copy.deepcopy(policy.inputs)
        self.network = copy.deepcopy(policy.network)
        self.register_buffer("padding", policy.padding.clone())
        # The head's units lead to the rest of the agent, and choosing an action needs none.
        self.head = copy.deepcopy(policy.head, {id(policy.normalizer): None})
        self.register_buffer("starts", torch.tensor(policy.layout.actions.starts))
        self.requires_grad_(False).eval().cpu()

    def forward(self, obs: Any) -> Tensor:
        outputs = self.network(self.inputs(self.layout.observations.unnest(obs)))
        ranked = scores(self.head, outputs, self.cvar)
        choices = ranked.masked_fill(self.padding, -torch.inf).argmax(-1)
        return (choices + self.starts).reshape(-1, *self.layout.actions.shape)


def export(policy: Policy) -> torch.export.ExportedProgram:
    observations, batch = policy.layout.observations, torch.export.Dim("batch")
    example = observations.nest(observations.zeros())
    shapes = observations.nest({name: {0: batch} for name in observations.leaves})
    return torch.export.export(GreedyPolicy(policy), (example,), dynamic_shapes=(shapes,))
