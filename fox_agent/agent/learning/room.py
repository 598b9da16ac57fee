"""Refuses a fit that has too little room, before its envs are made."""

import gc
import math

import torch

from fox_agent.agent.learning.base import BaseLearner
from fox_agent.errors import InvalidInputError
from fox_agent.replay.guard import live_buffers
from fox_agent.replay.memory import NotEnoughMemoryError, available_bytes

# Beside the two networks, a weight has its gradient and Adam's two moments. An activation is held
# for two passes and as a gradient at least.
_BYTES_PER_WEIGHT = _BYTES_PER_ACTIVATION = 12
_WORTH_COLLECTING = 2**20  # bytes. A full collection takes some tenths of a second.


def free_finished_replays(learner: BaseLearner) -> None:
    """An earlier agent and its Trainer are a reference cycle, which keeps its replay alive."""
    own = getattr(learner, "replay", None)
    if sum(each.nbytes for each in live_buffers() if each is not own) > _WORTH_COLLECTING:
        gc.collect()


def check_room(learner: BaseLearner, num_envs: int, processes: int, device: torch.device) -> None:
    settings, policy = learner.settings, learner.policy
    if not settings.counterfactual and math.ceil(settings.buffer_size / processes) < (
        rows := 2 * num_envs * (settings.n_steps + 1)
    ):
        raise InvalidInputError(
            f"buffer_size ({settings.buffer_size:,}) must be at least {rows * processes:,} for "
            f"num_envs={num_envs:,} and n_steps={settings.n_steps:,}. Raise it, or lower those."
        )
    leaves = policy.layout.observations.leaves.values()
    activations = policy.network.size.activations + sum(math.prod(leaf.shape) for leaf in leaves)
    needed = _BYTES_PER_WEIGHT * policy.network.size.weights
    needed += _BYTES_PER_ACTIVATION * settings.batch_size * activations
    if needed > (free := available_bytes(device)):
        raise NotEnoughMemoryError(
            f"An update with batch_size={settings.batch_size:,}, hidden_sizes="
            f"{list(settings.hidden_sizes)} and num_atoms={settings.num_atoms:,} needs at least "
            f"{needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is available on {device}. "
            "Lower one of these."
        )
