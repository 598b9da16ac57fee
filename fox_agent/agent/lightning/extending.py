"""The agent's parts, and the methods that a subclass overrides to change how it learns."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor, nn

from fox_agent.agent.counterfactual.learner import CounterfactualLearner
from fox_agent.agent.counterfactual.loop import CounterfactualLoop
from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.dqn.eligibility import can_fuse, has_hooks
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.dqn.loop import TrainingLoop
from fox_agent.agent.model.heads import Head, Loss
from fox_agent.agent.model.network import OwnDraws
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.rollout.exploration import Exploration
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import (
    C51Settings,
)
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.training import BaseLearner, Loop
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import Normalizer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module
else:
    _Module = object


T = TypeVar("T")


class _Part(Generic[T]):
    """A property that gives way to a subclass's own attribute: the names were once free to use."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, agent: Any, owner: type | None = None) -> T:
        if agent is None:
            return self  # type: ignore[return-value]
        own = dict(agent.named_children())
        return own[name] if (name := self._getter.__name__) in own else self._getter(agent)


class Extensible(_Module):
    _envs: AgentEnvs
    _learner: BaseLearner
    _training: Loop

    @property
    def settings(self) -> C51Settings:
        """The settings in use, the drawn seed included."""
        return self._learner.settings

    @settings.setter
    def settings(self, settings: C51Settings) -> None:
        before, self._learner.settings = vars(self.settings), settings
        self.hparams.update({k: value for k, value in vars(settings).items() if value != before[k]})

    @_Part
    def network(self) -> nn.Module:
        """The online network: its `encoder`, its `hidden` layers and its `last` one."""
        return self._policy.network

    @_Part
    def head(self) -> Head:
        return self._policy.head

    @_Part
    def normalizer(self) -> Normalizer:
        """The units of the head's values. `denormalize` turns them into reward units."""
        return self._policy.normalizer

    @_Part
    def replay(self) -> TransitionReplay:
        """This process's replay. A fit may move it, so ask again after one."""
        return self._training.own_replay(self._envs)

    @property
    def next_action_mask(self) -> Tensor | None:
        """In `compute_loss`: (batch, branches, actions) true where legal at `batch.next_obs`.

        An untried action counts as illegal. None if there is neither one nor an `action_mask`.
        """
        return self._learner.next_action_mask

    @property
    def update_path(self) -> str | None:
        """How the latest updates were made: "fused", "cuda_graph", "plain" or "counterfactual".

        Or "fused_head", where autograd runs the first part of the network. None before a fit.
        """
        return self._training.update_path

    def fusable(self, precision: str = "32-true") -> bool:
        """Whether a fit on the CPU would be fused throughout, which a GPU does not beat."""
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
        if not isinstance(self._learner, Learner):
            raise InvalidInputError("compute_loss needs an agent made with counterfactual=False.")
        return self._learner.compute_loss(batch, self._outputs)

    @property
    def _policy(self) -> Policy:
        return self._learner.policy

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "head" and isinstance(value, Head):
            raise InvalidTypeError("A head cannot be assigned: pass head= when you make the agent.")
        super().__setattr__(name, value)

    def _build(
        self,
        layout: Layout,
        settings: C51Settings,
        levels: int | None,
        encoder: nn.Module | None = None,
        head: Head | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        """Build the counterfactual algorithm if `levels` is given, and DQN otherwise."""
        seeded = OwnDraws(derived_seed(settings.seed, "network"))
        if levels is None:
            with seeded:
                policy = Policy(layout, settings, encoder, head)
            self._training = TrainingLoop(Learner(policy, settings), exploration)
        else:
            with seeded:
                forecaster = ForecastPolicy(layout, settings, levels)
            self._training = CounterfactualLoop(CounterfactualLearner(forecaster, settings))
        self._learner = self._training.learner
        self._policy.through = self._outputs

    def _outputs(self, obs: Any, target: bool = False) -> Tensor:
        if self._has_other_forward():
            return self._learner.outputs(obs, target)
        return self(obs, target=True) if target else self(obs)

    def _has_other_forward(self) -> bool:
        """One that takes no `target` is the subclass's own business, and may call `predict`."""
        return not _takes_target(getattr(self.forward, "__func__", self.forward))

    def _overrides(self, name: str) -> bool:
        if name == "forward" and self._has_other_forward():
            return False
        return getattr(getattr(self, name), "__func__", None) is not _STOCK[name]

    def _has_own_code(self) -> bool:
        return any(map(self._overrides, _STOCK))

    def _is_customised(self) -> bool:
        return self._has_own_code() or has_hooks(self)


@functools.lru_cache(8)
def _takes_target(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(each.name == "target" or each.kind is each.VAR_KEYWORD for each in parameters)


_STOCK = {"forward": Extensible.forward, "compute_loss": Extensible.compute_loss}
