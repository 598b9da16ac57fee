"""The agent's part of a Lightning checkpoint: plain values and tensors, with a version."""

import os
import pickle
import re
from typing import IO, Any

import torch
from fsspec.utils import get_protocol
from lightning_fabric.plugins import TorchCheckpointIO
from lightning_fabric.utilities.cloud_io import get_filesystem

from fox_agent.agent.settings import C51Settings
from fox_agent.atomic import replacing

KEY = "fox_agent"
VERSION = 1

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


def read(source: str | os.PathLike[str] | IO[bytes]) -> dict[str, Any]:
    """Load a checkpoint weights-only, onto the host."""
    try:
        if isinstance(source, str | os.PathLike):
            with get_filesystem(os.fspath(source)).open(os.fspath(source), "rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        return torch.load(source, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint at {source}.") from None
    except (IsADirectoryError, PermissionError):
        raise
    except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError) as error:
        if foreign := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{source} holds a {foreign[1]}, and is read weights-only. If you trust the file, "
                "allow that type with torch.serialization.add_safe_globals."
            ) from error
        raise ValueError(
            f"{source} is cut short, damaged, or not a checkpoint of weights and plain values. "
            "Use an earlier checkpoint."
        ) from error


def write(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


class WholeFiles(TorchCheckpointIO):
    """Lightning writes through the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is None and get_protocol(os.fspath(path)) == "file":
            write(checkpoint, os.fspath(path).removeprefix("file://"))
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if options.get("weights_only") is False:  # the user's own callbacks may have saved objects
            return super().load_checkpoint(path, *args, **options)
        return read(path)


def agent_part(checkpoint: Any) -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError("This checkpoint was not written by a fox_agent.C51.")
    part: dict[str, Any] = checkpoint[KEY]
    if part["version"] > VERSION:
        raise ValueError(
            f"This checkpoint has format version {part['version']}, and this fox-agent reads up "
            f"to version {VERSION}. Upgrade fox-agent."
        )
    return part


def check_settings(saved: dict[str, Any], settings: C51Settings) -> None:
    for name in _FIXED:
        if saved[name] != getattr(settings, name):
            raise ValueError(
                f"This checkpoint was trained with {name}={saved[name]!r}, but the agent has "
                f"{getattr(settings, name)!r}. That setting cannot change once training has begun."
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
