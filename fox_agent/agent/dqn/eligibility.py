"""Exactly what the fused update computes. Anything else takes the plain path."""

import dataclasses
import functools
import importlib
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.encoder import DefaultEncoder, Surroundings
from fox_agent.agent.model.heads import CategoricalHead
from fox_agent.agent.model.inputs import Codes, Inputs, Picture, Standardizer
from fox_agent.agent.model.network import LookupLinear, QNetwork
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import BaseLearner
from fox_callbacks import LossWeighter, Normalizer, Support
from fox_kernels.nn.grid import CONV_FILTERS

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

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ALL_OPTIMIZERS = importlib.import_module("torch.optim.optimizer")  # its package hides the name
_OURS = ("fox_agent.", "fox_callbacks.", "torch.")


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
    return build == (CONV_FILTERS, (1, 1), (0, 0), (1, 1), 1) and len(set(layer.kernel_size)) == 1


def is_stock(part: Any, *kinds: type) -> bool:
    """Whether `part` is exactly one of `kinds`, with no method replaced on it or on its class."""
    kind: Any = type(part)
    return (
        kind in kinds
        and not vars(part).keys() & _methods(kind)
        and _are_ours(tuple(filter(callable, vars(kind).values())))
    )


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name)))


@functools.lru_cache(64)
def _are_ours(methods: tuple[Any, ...]) -> bool:
    functions = filter(inspect.isfunction, methods)
    return all(function.__globals__.get("__name__", "").startswith(_OURS) for function in functions)


def has_hooks(model: nn.Module) -> bool:
    """On any of its modules or parameters, or on all modules at once."""
    modules = [*model.modules()]
    parameters = [each for module in modules for each in module.parameters(recurse=False)]
    return (
        any(getattr(all_modules, "_global" + name) for name in _MODULE_HOOKS)
        or any(getattr(each, name) for each in modules for name in _MODULE_HOOKS)
        or any(getattr(each, name) for each in parameters for name in _TENSOR_HOOKS)
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        getattr(optimizer, f"_optimizer_step_{when}_hooks")
        or getattr(_ALL_OPTIMIZERS, f"_global_optimizer_{when}_hooks")
        for when in ("pre", "post")
    )
