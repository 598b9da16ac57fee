"""The agent's part of a Lightning checkpoint: plain values and tensors, with a version."""

import os
import pickle
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import torch
from fsspec.core import url_to_fs

from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import RELEASED_VALUES, C51Settings
from fox_agent.atomic import replacing
from fox_agent.errors import CheckpointError, DamagedCheckpointError, MissingCheckpointError

KEY = "fox_agent"
VERSION = 2
POLICY, POOL = "_learner.policy.", "._extra_state"  # how keys of the state dict begin and end
_HEADS: dict[type, str] = {CategoricalHead: "categorical", ScalarHead: "scalar"}

# The settings that give the stored weights their shape or their meaning.
_FIXED = (
    "head",
    "hidden_sizes",
    "layer_norm",
    "dueling",
    "normalize_observations",
    "num_atoms",
    "gamma",
)
_DAMAGE = (RuntimeError, EOFError, OSError, LookupError, ValueError, pickle.UnpicklingError)


def read(source: str | os.PathLike[str] | IO[bytes]) -> dict[str, Any]:
    """Load a checkpoint weights-only, onto the host."""
    try:
        with _opened(source) as file:
            start = file.tell()
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                file.seek(start)
                if not (foreign := torch.serialization.get_unsafe_globals_in_checkpoint(file)):
                    raise
                raise CheckpointError(
                    f"holds a {min(foreign)}, and is read weights-only",
                    "If you trust the file, allow that type with "
                    "torch.serialization.add_safe_globals.",
                    source,
                ) from error
    except FileNotFoundError:
        raise MissingCheckpointError(source) from None
    except (IsADirectoryError, PermissionError, CheckpointError):
        raise
    except _DAMAGE as error:
        raise DamagedCheckpointError(source) from error


def _opened(source: str | os.PathLike[str] | IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, str | os.PathLike):
        return url_to_fs(os.fspath(source))[0].open(os.fspath(source), "rb")
    return nullcontext(source)


def write(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def agent_part(checkpoint: Any) -> dict[str, Any]:
    """In today's format, whichever it was written in."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise CheckpointError("was not written by a fox_agent.C51")
    part: dict[str, Any] = checkpoint[KEY]
    if part["version"] > VERSION:
        raise CheckpointError(
            f"has format version {part['version']}, and this fox-agent reads up to version "
            f"{VERSION}",
            "Upgrade fox-agent.",
        )
    part = _from_version_1(part) if part["version"] == 1 else part
    return part | {"settings": RELEASED_VALUES | part["settings"]}


def _from_version_1(part: dict[str, Any]) -> dict[str, Any]:
    """It did not describe the model, and knew one way to explore."""

    def process(own: dict[str, Any]) -> dict[str, Any]:
        exploration = {"kind": "EpsilonGreedy", "state": {"runs": own["collector"]["runs"]}}
        return own | {"collector": own["collector"] | {"exploration": exploration}}

    training = part["training"]
    return part | {
        "version": 2,
        "model": {"head": part["settings"]["head"]},
        "training": training and training | {"processes": [*map(process, training["processes"])]},
    }


def describe_model(policy: Policy, own_forward: bool) -> dict[str, Any]:
    """The code that gives the weights their meaning, which a checkpoint cannot hold."""
    kind = type(policy.head)
    return {
        "head": _HEADS.get(kind, kind.__name__),
        "outputs": policy.head.outputs,
        "layers": [type(layer).__name__ for layer in policy.network.hidden],
        "forward": "overridden" if own_forward else "C51's",
    }


def check_model(part: dict[str, Any], model: dict[str, Any]) -> None:
    for name, saved in part["model"].items():
        if saved != model[name]:
            raise CheckpointError(
                f"was trained with {name} {saved}, but the agent has {model[name]}",
                "It holds weights but no code: load it with the class that trained it, and pass "
                "a head of your own again as head=.",
            )


def check_encoder(part: dict[str, Any], has_own: bool) -> None:
    if part["own_encoder"] and not has_own:
        raise CheckpointError(
            "is of an agent with its own encoder, and holds weights but no code",
            "Pass one of the same build: C51.load_from_checkpoint(path, encoder=...).",
        )


def check_settings(saved: dict[str, Any], settings: C51Settings) -> None:
    for name in _FIXED:
        if saved[name] != (own := getattr(settings, name)):
            raise CheckpointError(
                f"was trained with {name}={saved[name]!r}, but the agent has {own!r}",
                "That setting cannot change once training has begun.",
            )


def follow_learning_rate(checkpoint: dict[str, Any], settings: C51Settings) -> None:
    """Bring the saved optimiser to a `learning_rate` that has changed. Lightning would undo it."""
    ratio = settings.learning_rate / checkpoint[KEY]["settings"]["learning_rate"]
    for optimizer in checkpoint.get("optimizer_states", ()):
        for group in optimizer["param_groups"]:
            group.update({key: group[key] * ratio for key in ("lr", "initial_lr") if key in group})
    for scheduler in checkpoint.get("lr_schedulers", ()):
        if "base_lrs" in scheduler:
            scheduler["base_lrs"] = [rate * ratio for rate in scheduler["base_lrs"]]
