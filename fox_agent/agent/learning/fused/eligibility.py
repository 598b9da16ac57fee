"""Exactly what the fused update computes. Anything else takes the plain path."""

import dataclasses
from typing import Any

import torch
from torch import nn

from fox_agent.agent.learning.base import BaseLearner
from fox_agent.agent.learning.customisation import is_stock
from fox_agent.agent.learning.learner import Learner
from fox_agent.agent.model.heads import CategoricalHead
from fox_agent.agent.model.inputs import Codes, Inputs, Picture, Standardizer
from fox_agent.agent.model.lookup import LookupLinear
from fox_agent.agent.model.network import GRID_FILTERS, DefaultEncoder, QNetwork
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.model.surroundings import Surroundings
from fox_agent.agent.settings import C51Settings
from fox_callbacks import LossWeighter, Normalizer, Support

# Each setting is in one of these three. One that is in none turns the fused update off.
RESTRICTED: dict[str, tuple[Any, ...]] = {
    "fused": (True,),
    "head": ("categorical",),
    "counterfactual": (None, False),
}
IMPLEMENTED = {
    *("hidden_sizes", "layer_norm", "dueling", "normalize_observations", "num_atoms"),
    *("gamma", "double_q", "batch_size", "learning_rate", "target_update_rate", "cvar"),
    *("per_signal", "action_mask", "history", "grid_reach"),
}
OUTSIDE_THE_UPDATE = {
    *("seed", "steps_per_epoch", "num_envs", "rollout_length", "async_envs", "updates_per_step"),
    *("learning_starts", "total_steps", "scalar_loss", "atom_learning_rate", "n_steps"),
    *("final_learning_rate_fraction", "epsilon_start", "epsilon_end", "exploration_fraction"),
    *("exploration_repeat", "buffer_size", "use_per", "per_alpha", "per_beta_start"),
    *("per_beta_max", "per_beta_annealing_steps", "per_topk_fraction", "per_cooldown"),
    *("per_window_share", "atom_warm_start", "popart", "curriculum", "curriculum_warmup_epochs"),
    *("eval_episodes", "eval_max_steps", "cuda_graph", "save_replay"),
    *("cut_returns", "members"),
    *("eval_epsilon", "eval_time_share", "replay_save_minutes"),
}


def can_fuse(learner: BaseLearner) -> bool:
    """Whether it is the default model for vectors, discrete values and small grids, anywhere."""
    policy = learner.policy
    return (
        isinstance(learner, Learner)
        and can_fuse_head(learner)
        and is_stock(policy.inputs, Inputs)
        and all(
            is_stock(part, Standardizer, Codes, Picture) for part in policy.inputs.parts.values()
        )
        and all(_has_default_encoder(each) for each in (policy.network, learner.target))
        and _are_plain(policy.network.encoder)
    )


def can_fuse_head(learner: BaseLearner) -> bool:
    """Whether all that follows the encoder is the default model's."""
    policy = learner.policy
    return (
        isinstance(learner, Learner)
        and has_default_loss(learner)
        and all(_is_default(each, learner.settings) for each in (policy.network, learner.target))
        and _are_plain(policy.network.hidden, policy.network.last)
        and all(each.dtype == torch.float32 for each in policy.network.encoder.parameters())
    )


def has_default_loss(learner: Learner) -> bool:
    """Whether all that follows the last layer is."""
    policy = learner.policy
    parts: list[tuple[Any, type]] = [
        (learner, Learner),
        (learner.weighter, LossWeighter),
        (policy, Policy),
        (policy.network, QNetwork),
        (learner.target, QNetwork),
        (policy.head, CategoricalHead),
        (policy.support, Support),
        (policy.normalizer, Normalizer),
    ]
    return _knows(learner.settings) and all(is_stock(part, kind) for part, kind in parts)


def _knows(settings: C51Settings) -> bool:
    names = {field.name for field in dataclasses.fields(settings)}
    return all(
        getattr(settings, name) in RESTRICTED.get(name, ())
        for name in names - IMPLEMENTED - OUTSIDE_THE_UPDATE
    )


def _is_default(network: QNetwork, settings: C51Settings) -> bool:
    block = [nn.Linear, nn.LayerNorm, nn.ReLU] if settings.layer_norm else [nn.Linear, nn.ReLU]
    kinds = [nn.Sequential, *block * len(settings.hidden_sizes), nn.Linear]
    if network.looks_up and settings.hidden_sizes:
        kinds[1] = LookupLinear
    # A layer that stands twice is listed once.
    modules = [*network.hidden.modules(), *network.last.modules()]
    weighted = [each for each in modules if isinstance(each, nn.Linear | nn.LayerNorm)]
    # And so is a shared parameter.
    own = len([*network.parameters()]) - len([*network.encoder.parameters()])
    return (
        len(modules) == len(kinds) == len(network.hidden) + 2
        and all(map(is_stock, modules, kinds))
        and own == 2 * len(weighted)
        and all(getattr(each, "eps", 1e-5) == 1e-5 for each in weighted)
    )


def _has_default_encoder(network: QNetwork) -> bool:
    encoder = network.encoder
    if not isinstance(encoder, DefaultEncoder):
        return False
    grid = [nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten]
    kinds = [DefaultEncoder, nn.ModuleDict, *grid * len(encoder.cnns), nn.ModuleDict]
    kinds += [Surroundings] * len(encoder.surroundings)
    modules = [*encoder.modules()]
    return (
        len(modules) == len(kinds)
        and all(map(is_stock, modules, kinds))
        and len([*encoder.parameters()]) == 2 * len(encoder.cnns) + len(encoder.surroundings)
        and all(_is_for_a_grid(each) for each in modules if isinstance(each, nn.Conv2d))
    )


def _are_plain(*modules: nn.Module) -> bool:
    return all(
        each.requires_grad and each.is_contiguous() and each.dtype == torch.float32
        for module in modules
        for each in module.parameters()
    )


def _is_for_a_grid(layer: nn.Conv2d) -> bool:
    build = layer.out_channels, layer.stride, layer.padding, layer.dilation, layer.groups
    return build == (GRID_FILTERS, (1, 1), (0, 0), (1, 1), 1) and len(set(layer.kernel_size)) == 1
