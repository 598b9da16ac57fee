"""A digest of an agent or an env, which tells whether a stored run is still its own.

A pickle would not do: it holds line numbers, so any edit of a script would repeat every run.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import joblib
import torch

_INSTALLED = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")
_OURS = ("fox_agent", "fox_envs", "fox_callbacks", "fox_kernels")
_COLLECTING = ("append", "add", "extend")


def fingerprint(value: Any) -> str:
    """It follows the user's own code and the values that it reads, but names a library's."""
    return str(joblib.hash(_plain(value, ()), "sha1"))


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:
        return "recursion"
    plain = functools.partial(_plain, parents=(*parents, id(value)))
    match value:
        case None | str() | bytes() | int() | float():
            return value
        case Mapping():
            return sorted(([plain(key), plain(item)] for key, item in value.items()), key=repr)
        case list() | tuple():
            return [*map(plain, value)]
        case set() | frozenset():
            return sorted(map(plain, value), key=repr)
        case ModuleType():
            return value.__name__
        case torch.Tensor():
            return value.detach().cpu().double().numpy()
        case functools.partial():
            return plain([value.func, value.args, value.keywords])
        case MethodType():
            return plain([value.__func__, value.__self__])
        case staticmethod() | classmethod():
            return plain(value.__func__)
        case property():
            return plain(value.fget)
        case CodeType():
            return plain([value.co_code, value.co_consts, value.co_names])
        case FunctionType() if value.__closure__ or not _is_a_librarys(value):
            return plain(
                [value.__code__, value.__defaults__, value.__kwdefaults__, _read_by(value)]
            )
        case type() if not _is_a_librarys(value):
            members = {n: v for n, v in vars(value).items() if n[:1] != "_" or inspect.isroutine(v)}
            return plain([value.__bases__, members])
        case type() | FunctionType():
            return f"{value.__module__.partition('.')[0]}.{value.__qualname__}"
        case torch.nn.Module():
            return plain([type(value), repr(value), value.state_dict()])
    if dataclasses.is_dataclass(value):
        return plain(
            [type(value), {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}]
        )
    if hasattr(value, "__dict__") and not _is_a_librarys(type(value)):
        return plain([type(value), vars(value)])
    if isinstance(value, gym.Space):  # Sampling changes its generator.
        return repr(value)
    try:
        return joblib.hash(value)
    except Exception:  # such as a lock or an open file, which holds no setting
        return type(value).__qualname__


def _is_a_librarys(value: type | FunctionType) -> bool:
    package = (value.__module__ or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package != "__main__" and any(folder in file for folder in _INSTALLED)
    return is_installed or package in _OURS or package in sys.stdlib_module_names


def _read_by(function: FunctionType) -> dict[str, Any]:
    """The function's free and global variables, less those in which it collects its results."""
    codes, names, collectors = [function.__code__], set(function.__code__.co_freevars), set()
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for load, following in itertools.pairwise(dis.get_instructions(code)):
            if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                names.add(load.argval)
                if following.argval in _COLLECTING:
                    collectors.add(load.argval)
    visible = {} if _is_a_librarys(function) else dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            visible[name] = cell.cell_contents
    return {name: visible[name] for name in names - collectors if name in visible}
