"""Describes the public names, arguments and flags.

To record what a release's docs show, run this file on it, from its root.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

PACKAGES = [
    *("fox_agent", "fox_agent.lightning", "fox_agent.replay", "fox_agent.sb3", "fox_agent.cli"),
    *("fox_agent.experiment", "fox_agent.errors"),
    *("fox_callbacks", "fox_kernels", "fox_envs"),
]
COMMANDS = ["train", "walk-forward", "search", "backtest", "evaluate", "refit", "predict", "doctor"]


def arguments(function):
    """As they are written in a signature: "a", "b=" with a default, "*" before keywords alone."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=" * (each.default is not each.empty))
    return words


def members(kind):
    """Those that this project defines, and not the ones inherited from a framework."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("fox_")]
    names = {name for each in ours for name in vars(each) if not name.startswith("_")}
    fields = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    return sorted(names | fields | {"__init__"})


def describe():
    import gymnasium

    from fox_agent.cli import main

    surface = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            surface[path] = arguments(value)
            for member in members(value) if inspect.isclass(value) else ():
                surface[f"{path}.{member}"] = arguments(getattr(value, member, None))
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        lines = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
        surface[f"fox-agent {command}"] = sorted(set(re.findall(r"--[\w-]+", " ".join(lines))))
    surface["env ids"] = sorted(name for name in gymnasium.registry if name.startswith("Fox"))
    return {name: " ".join(words) for name, words in surface.items()}


def documented(surface, text):
    """The entries whose every name is in `text`, with the optional arguments that are."""
    words, shown = set(re.findall(r"\w+", text + text.replace("-", "_"))), {}
    words |= {"__init__", *re.findall(r"Fox\w+-v\d", text)}
    for name, entry in surface.items():
        if " " in name:
            known = (w for w in entry.split() if w in words or w[2:].replace("-", "_") in words)
            shown[name] = " ".join(known)
        elif set(name.split(".")) <= words:
            positional, star, keywords = entry.partition("* ")
            named = [word for word in keywords.split() if word.strip("*=") in words or "*" in word]
            shown[name] = positional + star + " ".join(named)
    return shown


if __name__ == "__main__":
    pages = [Path("README.md"), *Path("docs").glob("*.md"), *Path("examples").glob("*.*")]
    print(json.dumps(documented(describe(), "\n".join(p.read_text() for p in pages)), indent=0))
