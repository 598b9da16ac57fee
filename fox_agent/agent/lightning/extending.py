"""The agent's parts, and the methods that a subclass overrides to change how it learns."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fox_agent.agent.learning.customisation import has_hooks
from fox_agent.agent.learning.fused.eligibility import can_fuse
from fox_agent.agent.learning.learner import Learner
from fox_agent.agent.learning.loop import TrainingLoop
from fox_agent.agent.model.heads import Head, Loss
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidTypeError
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import Normalizer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module
else:
    _Module = object


class Extensible(_Module):
    _envs: AgentEnvs
    _learner: Learner
    _training: TrainingLoop

    @property
    def settings(self) -> C51Settings:
        """The settings in use, the drawn seed included."""
        return self._learner.settings

    @settings.setter
    def settings(self, settings: C51Settings) -> None:
        self._learner.settings = settings

    @property
    def network(self) -> nn.Module:
        """The online network: its `encoder`, its `hidden` layers and its `last` one."""
        return self._policy.network

    @property
    def head(self) -> Head:
        return self._policy.head

    @property
    def normalizer(self) -> Normalizer:
        """The units of the head's values. `denormalize` turns them into reward units."""
        return self._policy.normalizer

    @property
    def replay(self) -> TransitionReplay:
        """This process's replay. A fit may move it, so ask again after one."""
        return self._training.own_replay(lambda: self._envs.num_envs)

    @property
    def update_path(self) -> str | None:
        """How the latest updates were made: "fused", "cuda_graph" or "plain". None before a fit."""
        return self._training.update_path

    def fusable(self, precision: str = "32-true") -> bool:
        """Whether a fit on the CPU would take the fused path, which a GPU does not beat."""
        return precision == "32-true" and not self._is_customised() and can_fuse(self._learner)

    def forward(self, obs: Any, target: bool = False) -> Tensor:
        """The network's outputs, with gradients: (batch, branches, actions, `head.outputs`).

        Learning, acting and `predict` all go through here. `head.values` gives their values.

        Args:
            obs: One observation or a batch, as tensors or arrays, in the structure of the space.
            target: Ask the target network in place of the online one.
        """
        return self._learner.outputs(obs, target)

    def compute_loss(self, batch: TransitionBatch) -> Loss:
        """Each transition's n-step, double-Q loss. The agent weights it, and steps the optimiser.

        `batch.reward` is in the head's units, so the target is `reward + discount * value`.
        `batch.action` is (batch, branches), counted from 0.
        """
        return self._learner.compute_loss(batch, self)

    @property
    def _policy(self) -> Policy:
        return self._learner.policy

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would register a module under the name, and the property would then hide it.
        if name in ("head", "network", "normalizer"):
            raise InvalidTypeError(
                f"An agent's {name} cannot be assigned. Pass head= or encoder= when you make it, "
                "or change the layers of agent.network."
            )
        super().__setattr__(name, value)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not _STOCK[name]

    def _is_customised(self) -> bool:
        return any(map(self._overrides, _STOCK)) or has_hooks(self)


_STOCK = {"forward": Extensible.forward, "compute_loss": Extensible.compute_loss}
