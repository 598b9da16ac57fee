"""Parse the CUDA sources in `csrc/`: their text, constants, structs and kernel signatures.

The C++ is the one place where each of these is written down. Python takes them from there, so the
two sides cannot drift apart.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "csrc"

# No fused multiply-add: it rounds once where the CPU back end rounds twice, and draws would differ.
OPTIONS = ("--std=c++17", "--fmad=false")

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_CONSTANT = re.compile(r"^constexpr int (\w+) = (\d+);", re.MULTILINE)
_STRUCT = re.compile(r"^struct (\w+) \{(.*?)\};", re.MULTILINE | re.DOTALL)
_KERNEL = re.compile(
    r'extern "C" __global__ void\s+__launch_bounds__\((\w+)[^)]*\)\s+(\w+)\(([^)]*)\)'
)
_DECLARATION = re.compile(
    r"(?P<optional>OPTIONAL )?(?:const )?(?P<type>\w+)(?P<pointer>\*)? (?:__restrict__ )?"
    r"(?P<name>\w+)(?:\[(?P<length>\w+)\])?"
)


@dataclass(frozen=True)
class Declaration:
    """A kernel's parameter or a struct's member. ``length`` is None unless it is an array."""

    name: str
    type: str
    pointer: bool
    optional: bool
    length: int | None


@dataclass(frozen=True)
class Signature:
    """A kernel's parameters, and the threads per block that it was written for."""

    threads: int
    parameters: tuple[Declaration, ...]


def files() -> list[str]:
    """Return the names of the files that hold kernels."""
    return sorted(path.name for path in FOLDER.glob("*.cu"))


@cache
def text(file: str) -> str:
    """Return a file's text with its includes inlined.

    CuPy's disk cache is keyed on the text it is given. With a real include, an upgrade that changed
    only a header would go on running the old code.
    """
    code = (FOLDER / file).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: text(match[1]), code)


@cache
def constants(file: str) -> dict[str, int]:
    """Return every top-level ``constexpr int`` that is given as a plain number."""
    return {name: int(value) for name, value in _CONSTANT.findall(text(file))}


@cache
def signatures(file: str) -> dict[str, Signature]:
    """Return the signatures of a file's kernels, by name."""
    return {
        name: Signature(constants(file)[threads], _declarations(file, parameters.split(",")))
        for threads, name, parameters in _KERNEL.findall(_without_comments(file))
    }


@cache
def members(file: str, struct: str) -> tuple[Declaration, ...]:
    """Return the members of a plain-data struct, in order."""
    body = dict(_STRUCT.findall(_without_comments(file)))[struct]
    return _declarations(file, body.split(";")[:-1])


def _without_comments(file: str) -> str:
    return re.sub(r"//.*", "", text(file))


def _declarations(file: str, parts: list[str]) -> tuple[Declaration, ...]:
    found = []
    for part in parts:
        match = _DECLARATION.fullmatch(" ".join(part.split()))
        if match is None:
            raise ValueError(f"{file}: cannot read the declaration {part.strip()!r}")
        length = constants(file)[match["length"]] if match["length"] else None
        pointer, optional = bool(match["pointer"]), bool(match["optional"])
        found.append(Declaration(match["name"], match["type"], pointer, optional, length))
    return tuple(found)
