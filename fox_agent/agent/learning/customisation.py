"""Finds the user's code inside a model: what a fused update or a CUDA graph would skip.

torch has no public way to list hooks. A test registers each kind, and fails if one has moved.
"""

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
    kind = type(part)
    return (
        kind in kinds
        and not any(callable(value) and hasattr(kind, name) for name, value in vars(part).items())
        and all(
            method.__globals__["__name__"].startswith(_OURS)
            for method in vars(kind).values()
            if inspect.isfunction(method)
        )
    )


def has_hooks(model: nn.Module) -> bool:
    """On any of its modules or parameters, or on all modules at once."""
    return (
        any(getattr(all_modules, "_global" + name) for name in _MODULE_HOOKS)
        or any(getattr(each, name) for each in model.modules() for name in _MODULE_HOOKS)
        or any(getattr(each, name) for each in model.parameters() for name in _TENSOR_HOOKS)
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        getattr(optimizer, f"_optimizer_step_{when}_hooks")
        or getattr(_ALL_OPTIMIZERS, f"_global_optimizer_{when}_hooks")
        for when in ("pre", "post")
    )
