"""Reading, writing and validating checkpoints.

A checkpoint is Lightning's, with one more key, `KEY`. That holds the agent's versioned part: its
settings, layout, envs, model description and training state, as plain values and tensors.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any

import torch
from fsspec.core import url_to_fs

from fox_agent.agent.model.heads import CategoricalHead, ScalarHead
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import RELEASED_VALUES, REMOVED_SETTINGS, C51Settings
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import CheckpointError, DamagedCheckpointError, MissingCheckpointError
from fox_agent.io.archive import is_damaged
from fox_agent.io.atomic import replacing

KEY = "fox_agent"
VERSION = 3  # version 3 added the tried actions, which `Policy` migrates
# State-dict keys: of the policy, and of the callbacks' sample pools, which only training needs.
POLICY_PREFIX, POOL_SUFFIX = "_learner.policy.", "._extra_state"
_HEADS: dict[type, str] = {CategoricalHead: "categorical", ScalarHead: "scalar"}

# The settings that determine the shape or meaning of the weights, and so cannot change on load.
_FIXED_SETTINGS = (
    "head",
    "hidden_sizes",
    "layer_norm",
    "dueling",
    "normalize_observations",
    "num_atoms",
    "gamma",
    "counterfactual",
    "members",
    "risk_aversion",
    "action_mask",
    "history",
    "memory",
    "grid_reach",
    "joint_actions",
)
# State-dict keys, after `POLICY_PREFIX`, whose values must be finite.
_ALWAYS_FINITE = (
    *("inputs.", "network.encoder.cnns.", "network.encoder.surroundings."),
    *("network.hidden.", "network.last."),
    *("network.regression.coefficients", "network.log_noise.coefficients", "network.residual."),
    *("network.shape.", "network.placement.", "network.base", "network.loadings"),
    "network.growth.",
    *("normalizer.center", "normalizer.scale", "head.support."),
)
_REQUIRED_KEYS = {"settings", "layout", "envs", "own_encoder", "training"}


def read(source: str | os.PathLike[str] | IO[bytes]) -> dict[str, Any]:
    """Verify a checkpoint's checksums, and load it weights-only onto the CPU."""
    try:
        with _opened(source) as file:
            start = file.tell()
            if is_damaged(file):
                raise DamagedCheckpointError(source)
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                file.seek(start)
                if not (unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file)):
                    raise
                raise CheckpointError(
                    f"holds a {min(unsafe)}, and is read weights-only",
                    "If you trust the file, allow that type with "
                    "torch.serialization.add_safe_globals.",
                    source,
                ) from error
    except FileNotFoundError:
        raise MissingCheckpointError(source) from None
    except (IsADirectoryError, PermissionError, ImportError, MemoryError, CheckpointError):
        raise
    except Exception as error:  # unpickling other bytes can raise anything
        raise DamagedCheckpointError(source) from error


def check_integrity(path: str | os.PathLike[str]) -> None:
    """Verify the checksums of a checkpoint that other code will read, if it is a readable file."""
    damaged = False
    with suppress(OSError, ValueError, ImportError), _opened(path) as file:
        damaged = is_damaged(file)
    if damaged:
        raise DamagedCheckpointError(path)


@contextmanager
def errors_naming(path: Any) -> Iterator[None]:
    """Add `path` to any `CheckpointError` raised in the block that has none."""
    try:
        yield
    except CheckpointError as error:
        if error.path is not None or not isinstance(path, str | os.PathLike):
            raise
        raise type(error)(error.problem, error.advice, path) from error.__cause__


@contextmanager
def translating_load_errors() -> Iterator[None]:
    """Turn `load_state_dict`'s error for missing or misshapen weights into a `CheckpointError`."""
    try:
        yield
    except RuntimeError as error:
        raise CheckpointError("holds weights that do not fit the agent", str(error)) from error


def _opened(source: str | os.PathLike[str] | IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, str | os.PathLike):
        return url_to_fs(os.fspath(source))[0].open(os.fspath(source), "rb")
    return nullcontext(source)


def write(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def agent_part(checkpoint: Any) -> dict[str, Any]:
    """Return the agent's part of a checkpoint, migrated to the current format."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise CheckpointError("was not written by a fox_agent.C51")
    part: dict[str, Any] = checkpoint[KEY]
    if not isinstance(part, dict) or not isinstance(part.get("version"), int):
        raise _incomplete("version")
    if part["version"] > VERSION:
        raise CheckpointError(
            f"has format version {part['version']}, and this fox-agent reads up to version "
            f"{VERSION}",
            "Upgrade fox-agent.",
        )
    if missing := _REQUIRED_KEYS - part.keys() | {"state_dict"} - checkpoint.keys():
        raise _incomplete(min(missing))
    try:
        part = _from_version_1(part) if part["version"] == 1 else part
        saved = RELEASED_VALUES | part["settings"]
        settings = {name: value for name, value in saved.items() if name not in REMOVED_SETTINGS}
        Layout.from_plain(part["layout"])
    except (KeyError, TypeError, AttributeError) as error:
        raise _incomplete("a complete description of its agent") from error
    if missing := {*_FIXED_SETTINGS, "seed"} - settings.keys() | {"model"} - part.keys():
        raise _incomplete(min(missing))
    return part | {"settings": settings}


def _incomplete(what: str) -> CheckpointError:
    return CheckpointError(f"is damaged: it lacks {what}", "Use an earlier checkpoint.")


def check_weights(state: dict[str, Any]) -> None:
    """Refuse NaN or infinity in the built-in layers and statistics. Custom modules are exempt."""
    for key, value in state.items():
        is_own = key.startswith(POLICY_PREFIX) and key.removeprefix(POLICY_PREFIX).startswith(
            _ALWAYS_FINITE
        )
        if (
            is_own
            and not key.endswith(POOL_SUFFIX)
            and isinstance(value, torch.Tensor)
            and not value.isfinite().all()
        ):
            raise CheckpointError(
                f"holds NaN or infinite values in {key.removeprefix(POLICY_PREFIX)}",
                "It is damaged, or its training diverged. Use an earlier checkpoint.",
            )


def _from_version_1(part: dict[str, Any]) -> dict[str, Any]:
    """Add what version 1 lacked: the model's description, and the kind of exploration."""

    def process(own: dict[str, Any]) -> dict[str, Any]:
        exploration = {"kind": "EpsilonGreedy", "state": {"runs": own["collector"]["runs"]}}
        return own | {"collector": own["collector"] | {"exploration": exploration}}

    training = part["training"]
    return part | {
        "version": 2,
        "model": {"head": part["settings"]["head"]},
        "training": training and training | {"processes": [*map(process, training["processes"])]},
    }


def describe_model(policy: Policy, overrides_forward: bool) -> dict[str, Any]:
    """Describe the code that interprets the weights, so that a load can detect a mismatch."""
    variant = policy.variant._asdict()
    if policy.variant.levels is not None:
        return variant
    kind = type(policy.head)
    return variant | {
        "head": _HEADS.get(kind, kind.__name__),
        "outputs": policy.head.outputs,
        "layers": [type(layer).__name__ for layer in policy.network.hidden],
        "forward": "overridden" if overrides_forward else "C51's",
    }


def check_model(part: dict[str, Any], model: dict[str, Any]) -> None:
    for name, saved in part["model"].items():
        if saved != model[name]:
            raise CheckpointError(
                f"was trained with {name} {saved}, but the agent has {model[name]}",
                "It holds weights but no code: load it with the class that trained it, and pass "
                "a head of your own again as head=.",
            )


def check_encoder(part: dict[str, Any], has_custom: bool) -> None:
    if part["own_encoder"] and not has_custom:
        raise CheckpointError(
            "is of an agent with its own encoder, and holds weights but no code",
            "Pass one of the same architecture: C51.load_from_checkpoint(path, encoder=...).",
        )


def check_settings(saved: dict[str, Any], settings: C51Settings) -> None:
    for name in _FIXED_SETTINGS:
        if saved[name] != (own := getattr(settings, name)):
            raise CheckpointError(
                f"was trained with {name}={saved[name]!r}, but the agent has {own!r}",
                "That setting cannot change once training has begun.",
            )


def rescale_learning_rate(checkpoint: dict[str, Any], settings: C51Settings) -> None:
    """Scale the saved optimiser state to a changed `learning_rate`, before Lightning loads it."""
    ratio = settings.learning_rate / checkpoint[KEY]["settings"]["learning_rate"]
    for optimizer in checkpoint.get("optimizer_states", ()):
        for group in optimizer["param_groups"]:
            group.update({key: group[key] * ratio for key in ("lr", "initial_lr") if key in group})
    for scheduler in checkpoint.get("lr_schedulers", ()):
        if "base_lrs" in scheduler:
            scheduler["base_lrs"] = [rate * ratio for rate in scheduler["base_lrs"]]
