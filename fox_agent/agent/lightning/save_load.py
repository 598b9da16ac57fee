"""Saving, loading and exporting the agent."""

import dataclasses
import importlib.util
import inspect
import os
import warnings
from typing import IO, Any, NamedTuple, NoReturn, Self

import pytorch_lightning
import torch

from fox_agent.agent.checkpoint import format as stored
from fox_agent.agent.counterfactual import eligibility
from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.lightning.checkpoint import REPLAY_FILE, AtomicCheckpointIO, omits_replay
from fox_agent.agent.lightning.extending import ExtensionMixin
from fox_agent.agent.model.export import export
from fox_agent.agent.rollout.env_source import EnvLike
from fox_agent.agent.settings import RELEASED_VALUES
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.variant import Variant
from fox_agent.errors import CheckpointError, InvalidInputError, InvalidTypeError
from fox_agent.io.atomic import replacing

_TARGET_PREFIX = "_learner.target."


class SavedEnv(NamedTuple):
    """Passed as `env` when loading: it carries the stored layout, so that no env is made."""

    env: EnvLike | None
    layout: Layout
    variant: Variant


class SaveLoadMixin(ExtensionMixin):
    _has_custom_encoder: bool
    _custom_parts: list[str]  # the default parts that the user replaced
    _explicit_settings: set[str]  # the names of the settings that the user passed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small checkpoint for `load_from_checkpoint`, with only what prediction needs."""
        state = self._learner.policy.state_dict(prefix=stored.POLICY_PREFIX)
        if self._has_overrides():  # the overrides may use the subclass's own modules
            module_state = self.state_dict().items()
            state |= {key: value for key, value in module_state if not key.startswith("_learner.")}
        stored.write(
            {
                "pytorch-lightning_version": pytorch_lightning.__version__,
                "state_dict": {
                    key: state[key] for key in state if not key.endswith(stored.POOL_SUFFIX)
                },
                stored.KEY: self._description() | {"training": None},
            },
            path,
        )

    def export(self) -> torch.export.ExportedProgram:
        """Export the greedy policy, from a batch of raw observations to actions, on the CPU."""
        if self._overrides("forward"):
            raise InvalidInputError(
                "The exported policy would skip this agent's own forward. Move that code into "
                "its encoder or its head."
            )
        return export(self._learner.policy)

    def to_onnx(self, file_path: str | os.PathLike[str]) -> None:  # type: ignore[override]
        """Write the exported policy as one ONNX file, whose output is named `action`."""
        if importlib.util.find_spec("onnxscript") is None:
            raise ModuleNotFoundError("ONNX export needs onnxscript: install fox-agent[onnx].")
        outputs = ["action", "next_state"] if self.settings.memory else ["action"]
        program = torch.onnx.export(self.export(), output_names=outputs, verbose=False)
        assert program is not None
        with replacing(file_path) as file:
            file.write(program.model_proto.SerializeToString())

    def to_torchscript(self, *args: Any, **options: Any) -> NoReturn:
        raise InvalidInputError("C51 cannot be scripted. Use agent.export() or agent.to_onnx().")

    def _description(self) -> dict[str, Any]:
        return {
            "version": stored.VERSION,
            "settings": dataclasses.asdict(self.settings),
            "layout": self._envs.layout.to_plain(),
            "envs": self._envs.recipe(),
            "own_encoder": self._has_custom_encoder,
            "model": stored.describe_model(self._policy, self._overrides("forward")),
        }

    def _change_settings(self, **changes: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **changes)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        replay = "optimizer_states" in checkpoint and self.settings.save_replay
        omit_replay = replay and omits_replay(self.trainer)
        group = ProcessGroup.of(self.trainer)
        training = self._training.state_dict(group, replay=replay and not omit_replay)
        part = {"training": training, "replay_left_out": omit_replay}
        checkpoint[stored.KEY] = self._description() | part

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_running = self._trainer is not None and self.trainer.state.status == "running"
        path = self.trainer.ckpt_path if is_running else None
        if path and not isinstance(self.trainer.strategy.checkpoint_io, AtomicCheckpointIO):
            stored.check_integrity(path)
        with stored.errors_naming(path):
            self._restore_checkpoint(checkpoint)

    def _restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        part = stored.agent_part(checkpoint)
        stored.check_weights(checkpoint["state_dict"])
        layout = Layout.from_plain(part["layout"])
        if layout != self._envs.layout:
            raise CheckpointError(
                f"is for other spaces ({layout}) than the agent's ({self._envs.layout})"
            )
        # A default that has changed since must not change a stored agent.
        saved = part["settings"]
        self._change_settings(
            **{name: saved[name] for name in RELEASED_VALUES.keys() - self._explicit_settings}
        )
        stored.check_settings(saved, self.settings)
        if (variant := Variant.from_plain(part["model"])) != self._policy.variant:
            eligibility.is_wanted(self.settings, self._custom_parts)
            self._build(layout, self.settings, variant)
        stored.check_model(part, stored.describe_model(self._policy, self._overrides("forward")))
        self._learner.sync_target_structure()
        if part["training"] is not None:
            if (
                "seed" not in self._explicit_settings
            ):  # the run keeps its seed, and so its validation episodes
                self._change_settings(seed=saved["seed"])
            is_resuming = self._trainer is not None and self.trainer.state.fn == "fit"
            if is_resuming and part.get("replay_left_out"):
                warnings.warn(
                    "Replay was too large for this checkpoint, and has to fill again. To keep it, "
                    f"resume from the run's {REPLAY_FILE}, if it has one yet.",
                    stacklevel=2,
                )
            stored.rescale_learning_rate(checkpoint, self.settings)
            self._training.load_state_dict(part["training"])
            return
        if self._trainer is not None and self.trainer.state.fn == "fit":
            raise CheckpointError(
                "is for prediction alone, and cannot resume a run",
                "To continue from its weights, fit C51.load_from_checkpoint(path).",
            )
        # A file from `save` lacks the target network, which becomes a copy of the online one, and
        # the training state, which keeps its initial values.
        given = checkpoint["state_dict"]
        online = stored.POLICY_PREFIX + "network."
        target = {key.replace(online, _TARGET_PREFIX): given[key] for key in given if online in key}
        fresh = {
            key: value
            for key, value in self.state_dict().items()
            if key.endswith(stored.POOL_SUFFIX)
            or not key.startswith((stored.POLICY_PREFIX, "_learner.target_head."))
        }
        checkpoint["state_dict"] = fresh | given | (target if variant.levels is None else {})

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: torch.device | str | None = None,
        *,
        strict: bool = True,
        weights_only: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """Load an agent, on the CPU or on `map_location`. It predicts without its env.

        `overrides` are arguments of the constructor. An agent with a custom `encoder` or `head`
        needs one of the same architecture. The file is always read weights-only.
        """
        with stored.errors_naming(checkpoint_path):
            agent = cls._from_checkpoint(stored.read(checkpoint_path), strict, overrides)
        return agent if map_location is None else agent.to(map_location)

    @classmethod
    def _from_checkpoint(
        cls, checkpoint: dict[str, Any], strict: bool, overrides: dict[str, Any]
    ) -> Self:
        part = stored.agent_part(checkpoint)
        arguments = part["settings"] | ({} if "env" in overrides else part["envs"]) | overrides
        # These are the defaults, and a subclass may pass a head or an exploration of its own.
        for name, default in (("head", "categorical"), ("exploration", "epsilon")):
            if arguments[name] == default and name not in overrides:
                del arguments[name]
        saved: Any = SavedEnv(
            arguments.pop("env", None),
            Layout.from_plain(part["layout"]),
            Variant.from_plain(part["model"]),
        )
        if not _takes_any_keyword(cls):
            raise InvalidTypeError(
                f"To be loaded, {cls.__name__}.__init__ must take `env, **settings` and pass them "
                "on. Or load the file as a plain C51, which has the same weights."
            )
        agent = cls(saved, **arguments)
        stored.check_encoder(part, agent._has_custom_encoder)
        agent._explicit_settings |= overrides.keys() - {"seed"}
        agent.on_load_checkpoint(checkpoint)
        with stored.translating_load_errors():
            agent.load_state_dict(checkpoint["state_dict"], strict=strict)
        return agent


def _takes_any_keyword(kind: Any) -> bool:
    """Inspect the code object, since the agent's signature lists its settings in place of `**`."""
    return bool(inspect.unwrap(kind.__init__).__code__.co_flags & inspect.CO_VARKEYWORDS)
