"""Exports the greedy policy with `torch.export`, which ONNX export builds on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fox_agent.agent.model.policy import NotFiniteError, Policy
from fox_agent.agent.spaces.layout import MEMORY, THRESHOLD
from fox_agent.agent.spaces.masks import MASK
from fox_callbacks import Normalizer

# An exported graph cannot raise. For invalid input it returns this, which no env accepts.
NO_ACTION = -(2**63)


class GreedyPolicy(nn.Module):
    """Maps a batch of raw observations, in the structure of their space, to the env's actions."""

    starts: Tensor
    mask_columns: Tensor  # (branches, actions): where each action is in the concatenated mask

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        # These refer to the rest of the agent, so the copy gets bare statistics and no callables.
        normalizer = Normalizer()
        normalizer.center.copy_(policy.normalizer.shift)
        normalizer.scale.copy_(policy.normalizer.scale)
        replaced = {id(policy.agent_forward): None, id(policy.normalizer): normalizer}
        self.policy = copy.deepcopy(policy, replaced)
        valid = policy.tried.valid
        self.register_buffer("starts", torch.tensor(policy.layout.actions.starts))
        self.register_buffer("mask_columns", valid.flatten().cumsum(0).view_as(valid) - 1)
        self.requires_grad_(False).eval().cpu()

    def forward(self, obs: Any, action_mask: Tensor | None = None) -> Tensor:
        return self._act(self.policy.layout.observations.unnest(obs), action_mask)[0]

    def _act(self, fields: dict[str, Tensor], action_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the env's actions, and the (batch, branches) choices counted from 0."""
        policy = self.policy
        rows, legal = next(iter(fields.values())).shape[0], None
        if action_mask is not None:
            legal = (action_mask[:, self.mask_columns] != 0) & policy.tried.valid
        candidates = policy.tried.restrict(legal, rows)
        ranked = policy.ranked(fields if candidates is None else fields | {MASK: candidates})
        is_valid = (ranked < torch.inf).flatten(1).all(1)
        if legal is not None:
            is_valid = is_valid & legal.any(-1).all(1)
        for values in filter(torch.is_floating_point, fields.values()):
            is_valid = is_valid & (values.abs() < torch.inf).unsqueeze(-1).flatten(1).all(1)
        choices = ranked.argmax(-1)
        actions = (choices + self.starts).where(is_valid.unsqueeze(1), NO_ACTION)
        return actions.reshape(-1, *policy.layout.actions.shape), choices


class RememberingPolicy(GreedyPolicy):
    """`Actor.step` as a pure function, for an agent with memory.

    The state is its memory, then the last choices, then any threshold. Zeros begin an episode.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        has_threshold = policy.start_threshold is not None
        self._first_threshold = policy.first_thresholds(1).item() if has_threshold else None

    def forward(  # type: ignore[override]
        self, obs: Any, reward: Tensor, state: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        layout, memory = self.policy.layout, self.policy.memory
        assert memory is not None
        fields, is_first = layout.observations.unnest(obs), state[:, :1] == 0
        latest = {n: part[:, -1] if layout.history > 1 else part for n, part in fields.items()}
        choices = state[:, memory.width : -1].masked_fill(is_first, -1)
        reward = reward.masked_fill(is_first[:, 0], 0)
        fields[MEMORY] = memory.after(state[:, : memory.width], choices, reward, latest, torch)
        threshold = state[:, -1:]
        if self._first_threshold is not None:
            threshold = (threshold - reward[:, None]).masked_fill(is_first, self._first_threshold)
            fields[THRESHOLD] = threshold
        actions, choices = self._act(fields, action_mask)
        return actions, torch.cat([fields[MEMORY], choices.float(), threshold], 1)


def state_size(policy: Policy) -> int:
    """Return the width of the exported policy's state, or 0 if it has none."""
    return (
        0 if policy.memory is None else policy.memory.width + len(policy.layout.actions.sizes) + 1
    )


def export(policy: Policy) -> torch.export.ExportedProgram:
    if any(weights.isnan().any() for weights in policy.parameters()):
        raise NotFiniteError
    observations, batch = policy.layout.observations, torch.export.Dim("batch")
    examples = [observations.nest(observations.zeros())]
    shapes = [observations.nest({name: {0: batch} for name in observations.leaves})]
    if policy.memory is not None:
        examples += [torch.zeros(2), torch.zeros(2, state_size(policy))]
        shapes += [{0: batch}, {0: batch}]
    if policy.layout.masked:
        examples.append(torch.ones(2, sum(policy.layout.actions.sizes), dtype=torch.bool))
        shapes.append({0: batch})
    kind = GreedyPolicy if policy.memory is None else RememberingPolicy
    return torch.export.export(kind(policy), tuple(examples), dynamic_shapes=tuple(shapes))
