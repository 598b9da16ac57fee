"""The greedy policy as one module of tensors, for `torch.export` and ONNX."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fox_agent.agent.model.policy import NotFiniteError, Policy, scores

# An exported graph cannot raise, so it answers a NaN with what no env takes and no list indexes.
NO_ACTION = -(2**63)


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
        fields = self.layout.observations.unnest(obs)
        ranked = scores(self.head, self.network(self.inputs(fields)), self.cvar)
        ranked = ranked.masked_fill(self.padding, -torch.inf)
        is_sound = (ranked < torch.inf).flatten(1).all(1)
        for values in filter(torch.is_floating_point, fields.values()):
            is_sound = is_sound & (values.abs() < torch.inf).unsqueeze(-1).flatten(1).all(1)
        actions = (ranked.argmax(-1) + self.starts).where(is_sound.unsqueeze(1), NO_ACTION)
        return actions.reshape(-1, *self.layout.actions.shape)


def export(policy: Policy) -> torch.export.ExportedProgram:
    if any(weights.isnan().any() for weights in policy.parameters()):
        raise NotFiniteError
    observations, batch = policy.layout.observations, torch.export.Dim("batch")
    example = observations.nest(observations.zeros())
    shapes = observations.nest({name: {0: batch} for name in observations.leaves})
    return torch.export.export(GreedyPolicy(policy), (example,), dynamic_shapes=(shapes,))
