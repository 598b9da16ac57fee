"""Finds the user's code inside a model: what a fused update or a CUDA graph would skip.

torch has no public way to list hooks. A test registers each kind, and fails if one has moved.
"""

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ALL_OPTIMIZERS = importlib.import_module("torch.optim.optimizer")  # its package hides the name
_OURS = ("fox_agent.", "fox_callbacks.", "torch.")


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
