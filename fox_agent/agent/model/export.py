"""Exports the greedy policy with `torch.export`, which ONNX export builds on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fox_agent.agent.model.policy import NotFiniteError, Policy, scores

# An exported graph cannot raise. For invalid input it returns this, which no env accepts.
NO_ACTION = -(2**63)


class GreedyPolicy(nn.Module):
    """Maps a batch of raw observations, in the structure of their space, to the env's actions."""

    padding: Tensor
    starts: Tensor
    mask_columns: Tensor  # (branches, actions): where each action is in the concatenated mask

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.layout, self.cvar = policy.layout, policy.cvar
        self.inputs = copy.deepcopy(policy.inputs)
        self.network = copy.deepcopy(policy.network)
        self.tried = copy.deepcopy(policy.tried)
        self.register_buffer("padding", policy.padding.clone())
        # Do not copy the normaliser: it references the rest of the agent, and an argmax needs none.
        self.head = copy.deepcopy(policy.head, {id(policy.normalizer): None})
        self.register_buffer("starts", torch.tensor(policy.layout.actions.starts))
        self.register_buffer(
            "mask_columns", (~policy.padding).flatten().cumsum(0).view_as(policy.padding) - 1
        )
        self.requires_grad_(False).eval().cpu()

    def forward(self, obs: Any, action_mask: Tensor | None = None) -> Tensor:
        fields = self.layout.observations.unnest(obs)
        ranked = scores(self.head, self.network(self.inputs(fields)), self.cvar)
        ranked = ranked.masked_fill(self.padding, -torch.inf)
        is_valid = (ranked < torch.inf).flatten(1).all(1)
        legal = None
        if action_mask is not None:
            legal = (action_mask[:, self.mask_columns] != 0) & ~self.padding
            is_valid = is_valid & legal.any(-1).all(1)
        if (candidates := self.tried.restrict(legal, ranked.shape[0])) is not None:
            ranked = ranked.masked_fill(~candidates, -torch.inf)
        for values in filter(torch.is_floating_point, fields.values()):
            is_valid = is_valid & (values.abs() < torch.inf).unsqueeze(-1).flatten(1).all(1)
        actions = (ranked.argmax(-1) + self.starts).where(is_valid.unsqueeze(1), NO_ACTION)
        return actions.reshape(-1, *self.layout.actions.shape)


def export(policy: Policy) -> torch.export.ExportedProgram:
    if any(weights.isnan().any() for weights in policy.parameters()):
        raise NotFiniteError
    observations, batch = policy.layout.observations, torch.export.Dim("batch")
    examples = [observations.nest(observations.zeros())]
    shapes = [observations.nest({name: {0: batch} for name in observations.leaves})]
    if policy.layout.masked:
        examples.append(torch.ones(2, sum(policy.layout.actions.sizes), dtype=torch.bool))
        shapes.append({0: batch})
    return torch.export.export(GreedyPolicy(policy), tuple(examples), dynamic_shapes=tuple(shapes))
