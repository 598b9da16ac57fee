"""Decides whether the fused update computes exactly what the plain one would."""

import dataclasses
import functools
import importlib
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.encoder import DefaultEncoder, RelativePositionFeatures
from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.model.inputs import DiscreteIndexer, ImageScaler, Inputs, Standardizer
from fox_agent.agent.model.network import LookupLinear, QNetwork
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import BaseLearner
from fox_callbacks import LossWeighter, Normalizer, Support
from fox_kernels.nn.grid import CONV_FILTERS

# Every setting is in one of these three: fused only at the listed values, implemented by the fused
# update, or irrelevant to it. A setting that is in none turns the fused update off.
RESTRICTED: dict[str, tuple[Any, ...]] = {
    "fused": (True,),
    "counterfactual": (None, False),
}
IMPLEMENTED = {
    *("hidden_sizes", "layer_norm", "dueling", "normalize_observations", "num_atoms"),
    *("gamma", "double_q", "batch_size", "learning_rate", "target_update_rate", "cvar"),
    *("per_signal", "action_mask", "history", "grid_reach", "joint_actions", "memory"),
    *("head", "scalar_loss"),
}
OUTSIDE_THE_UPDATE = {
    *("seed", "steps_per_epoch", "num_envs", "rollout_length", "async_envs", "updates_per_step"),
    *("learning_starts", "total_steps", "atom_learning_rate", "n_steps"),
    *("final_learning_rate_fraction", "epsilon_start", "epsilon_end", "exploration_fraction"),
    *("exploration_repeat", "buffer_size", "use_per", "per_alpha", "per_beta_start"),
    *("per_beta_max", "per_beta_annealing_steps", "per_topk_fraction", "per_cooldown"),
    *("per_window_share", "atom_warm_start", "popart", "curriculum", "curriculum_warmup_epochs"),
    *("eval_episodes", "eval_max_steps", "cuda_graph", "save_replay"),
    *("cut_returns", "members", "risk_aversion", "exploration"),
    *("eval_epsilon", "eval_time_share", "replay_save_minutes"),
}

# Private attributes, since torch has no public way to list hooks.
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# `torch.optim` deletes this submodule's name.
_ALL_OPTIMIZERS = importlib.import_module("torch.optim.optimizer")
_LIBRARY_MODULES = ("fox_agent.", "fox_callbacks.", "torch.")


def can_fuse(learner: BaseLearner) -> bool:
    """Return whether the whole model is the default for vectors, discrete values or small grids."""
    return isinstance(learner, Learner) and can_fuse_head(learner) and can_fuse_encoder(learner)


def can_fuse_encoder(learner: Learner) -> bool:
    policy = learner.policy
    return (
        is_unmodified(policy.inputs, Inputs)
        and all(
            is_unmodified(part, Standardizer, DiscreteIndexer, ImageScaler)
            for part in policy.inputs.parts.values()
        )
        and all(_has_default_encoder(each) for each in (policy.network, learner.target))
        and _are_trainable_float32(policy.network.encoder)
    )


def can_fuse_head(learner: Learner) -> bool:
    """Return whether everything after the encoder is the default, or has the scalar head."""
    return has_default_loss(learner) and can_fuse_layers(learner)


def can_fuse_layers(learner: Learner) -> bool:
    """Return whether the layers between the encoder and the head are the default."""
    policy, networks = learner.policy, (learner.policy.network, learner.target)
    return (
        _has_default_passes(learner)
        and all(_has_default_layers(each, learner.settings) for each in networks)
        and _are_trainable_float32(policy.network.hidden, policy.network.last)
        and all(each.dtype == torch.float32 for each in policy.network.encoder.parameters())
    )


def has_default_loss(learner: Learner) -> bool:
    """Return whether everything after the last layer is built in."""
    policy = learner.policy
    # The kernels rank by the mean or by the shortfall below a threshold, but not by a step's CVaR.
    return (
        (policy.cvar is None or policy.variant.threshold is not None)
        and _has_default_passes(learner)
        and is_unmodified(policy.head, CategoricalHead, ScalarHead)
        and (policy.support is None or is_unmodified(policy.support, Support))
        and (policy.support is not None or policy.variant.threshold is None)
        and is_unmodified(policy.normalizer, Normalizer)
    )


def _has_default_passes(learner: Learner) -> bool:
    return (
        _supports_settings(learner.settings)
        and is_unmodified(learner, Learner)
        and is_unmodified(learner.weighter, LossWeighter)
        and is_unmodified(learner.policy, Policy)
        and all(is_unmodified(each, QNetwork) for each in (learner.policy.network, learner.target))
    )


def _supports_settings(settings: C51Settings) -> bool:
    names = {field.name for field in dataclasses.fields(settings)}
    return all(
        getattr(settings, name) in RESTRICTED.get(name, ())
        for name in names - IMPLEMENTED - OUTSIDE_THE_UPDATE
    )


def _has_default_layers(network: QNetwork, settings: C51Settings) -> bool:
    block = [nn.Linear, nn.LayerNorm, nn.ReLU] if settings.layer_norm else [nn.Linear, nn.ReLU]
    kinds = [nn.Sequential, *block * len(settings.hidden_sizes), nn.Linear]
    if network.has_discrete_inputs and settings.hidden_sizes:
        kinds[1] = LookupLinear
    # `modules` lists a reused layer once, so the counts below detect it.
    modules = [*network.hidden.modules(), *network.last.modules()]
    weighted = [each for each in modules if isinstance(each, nn.Linear | nn.LayerNorm)]
    # Likewise, `parameters` lists a shared parameter once.
    after_encoder = len([*network.parameters()]) - len([*network.encoder.parameters()])
    return (
        len(modules) == len(kinds) == len(network.hidden) + 2
        and all(map(is_unmodified, modules, kinds))
        and after_encoder == 2 * len(weighted)
        and all(getattr(each, "eps", 1e-5) == 1e-5 for each in weighted)
    )


def _has_default_encoder(network: QNetwork) -> bool:
    encoder = network.encoder
    if not isinstance(encoder, DefaultEncoder):
        return False
    grid = [nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten]
    kinds = [DefaultEncoder, nn.ModuleDict, *grid * len(encoder.cnns), nn.ModuleDict]
    kinds += [RelativePositionFeatures] * len(encoder.surroundings)
    modules = [*encoder.modules()]
    return (
        len(modules) == len(kinds)
        and all(map(is_unmodified, modules, kinds))
        and len([*encoder.parameters()]) == 2 * len(encoder.cnns) + len(encoder.surroundings)
        and all(_is_grid_conv(each) for each in modules if isinstance(each, nn.Conv2d))
    )


def _are_trainable_float32(*modules: nn.Module) -> bool:
    return all(
        each.requires_grad and each.is_contiguous() and each.dtype == torch.float32
        for module in modules
        for each in module.parameters()
    )


def _is_grid_conv(layer: nn.Conv2d) -> bool:
    geometry = layer.out_channels, layer.stride, layer.padding, layer.dilation, layer.groups
    return (
        geometry == (CONV_FILTERS, (1, 1), (0, 0), (1, 1), 1) and len(set(layer.kernel_size)) == 1
    )


def is_unmodified(part: Any, *kinds: type) -> bool:
    """Return whether `part` is exactly one of `kinds`, and neither it nor its class is patched."""
    kind: Any = type(part)
    return (
        kind in kinds
        and not vars(part).keys() & _methods(kind)
        and _are_library_methods(tuple(filter(callable, vars(kind).values())))
    )


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name)))


@functools.lru_cache(64)
def _are_library_methods(methods: tuple[Any, ...]) -> bool:
    functions = filter(inspect.isfunction, methods)
    return all(
        function.__globals__.get("__name__", "").startswith(_LIBRARY_MODULES)
        for function in functions
    )


def has_hooks(model: nn.Module) -> bool:
    """Return whether there is a hook on any of its modules or parameters, or a global one."""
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
