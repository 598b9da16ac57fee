"""The agent's components, and the methods that a subclass overrides to change how it learns."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fox_agent.agent.counterfactual.exit_learner import ExitLearner
from fox_agent.agent.counterfactual.learner import CounterfactualLearner
from fox_agent.agent.counterfactual.loop import CounterfactualLoop
from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.dqn.eligibility import can_fuse, has_hooks
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.dqn.loop import DQNLoop
from fox_agent.agent.model.heads import Head, Loss
from fox_agent.agent.model.network import LocalGenerator
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.rollout.exploration import Exploration
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.training import BaseLearner, BaseLoop, Customised
from fox_agent.agent.variant import Variant
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import Normalizer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module
else:
    _Module = object

_READ_ONLY = ("network", "head", "normalizer", "replay")


class ExtensionMixin(_Module):
    """Builds the learner and its loop, and exposes their parts to subclasses."""

    _envs: AgentEnvs
    _learner: BaseLearner
    _training: BaseLoop
    _components: tuple[nn.Module | None, Head | None, Exploration | None]  # the user's own

    @property
    def settings(self) -> C51Settings:
        """The settings in use, the drawn seed included."""
        return self._learner.settings

    @settings.setter
    def settings(self, settings: C51Settings) -> None:
        before, self._learner.settings = vars(self.settings), settings
        self.hparams.update({k: value for k, value in vars(settings).items() if value != before[k]})

    @property
    def network(self) -> nn.Module:
        """The online network, with the attributes `encoder`, `hidden` and `last`."""
        return self._policy.network

    @property
    def head(self) -> Head:
        return self._policy.head

    @property
    def normalizer(self) -> Normalizer:
        """The PopArt statistics. `denormalize` converts the head's values to reward units."""
        return self._policy.normalizer

    @property
    def replay(self) -> TransitionReplay:
        """This process's replay buffer. A fit may replace it, so do not keep a reference."""
        return self._training.local_replay(self._envs)

    @property
    def next_action_mask(self) -> Tensor | None:
        """Inside `compute_loss`: (batch, branches, actions), true where a next action is allowed.

        Illegal and untried actions are not allowed. None if all are.
        """
        return self._learner.next_action_mask

    @property
    def update_path(self) -> str | None:
        """How the latest updates ran, or None before a fit.

        One of "fused", "fused_head" (autograd runs the encoder), "fused_layers" (it runs the loss
        too), "cuda_graph", "plain" and "counterfactual".
        """
        return self._training.update_path

    def fusable(self, precision: str = "32-true") -> bool:
        """Return whether a fit on the CPU would take the "fused" path, which no GPU beats."""
        return precision == "32-true" and not any(self._customised()) and can_fuse(self._learner)

    def forward(self, obs: Any, target: bool = False) -> Tensor:
        """Return the network's outputs, with gradients: (batch, branches, actions, `head.outputs`).

        Learning, acting and `predict` all call this. `head.values` turns the outputs into Q-values.

        Args:
            obs: One observation or a batch, as tensors or arrays, in the structure of the space.
            target: Use the target network in place of the online one.
        """
        return self._learner.outputs(obs, target)

    def compute_loss(self, batch: TransitionBatch) -> Loss:
        """Return each transition's n-step double-Q loss. The agent then weights and minimises it.

        `batch.reward` is in normalised units, so the target is `reward + discount * value`.
        `batch.action` is (batch, branches), counted from 0.
        """
        return self._dqn("compute_loss").compute_loss(batch, self._outputs)

    def features(self, obs: Any, target: bool = False) -> Tensor:
        """Return the last hidden layer's activations, (batch, width), for `forward`'s input."""
        return self._dqn("features").features(obs, target)

    def prepare_batch(self, batch: TransitionBatch) -> TransitionBatch:
        """Return a batch from `replay` in the form that `compute_loss` gets."""
        learner = self._dqn("prepare_batch")
        return learner.prepared(learner.to_device(batch))

    def _dqn(self, method: str) -> Learner:
        if not isinstance(self._learner, Learner):
            raise InvalidInputError(f"{method} needs an agent made with counterfactual=False.")
        return self._learner

    @property
    def _policy(self) -> Policy:
        return self._learner.policy

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register a module under a property's name, where nothing would use it.
        if name in _READ_ONLY:
            raise InvalidTypeError(
                f"The agent's {name} cannot be assigned. Pass head= or encoder= when you make the "
                "agent, or give your own attribute another name."
            )
        super().__setattr__(name, value)

    def _build(self, layout: Layout, settings: C51Settings, variant: Variant) -> None:
        """Build the counterfactual algorithm if the variant has levels, and DQN otherwise."""
        encoder, head, exploration = self._components
        seeded = LocalGenerator(derived_seed(settings.seed, "network"))
        if variant.levels is None:
            with seeded:
                policy = Policy(layout, settings, variant, encoder, head)
            self._training = DQNLoop(Learner(policy, settings), exploration)
        else:
            with seeded:
                forecaster = ForecastPolicy(layout, settings, variant)
            kind = ExitLearner if variant.holdings else CounterfactualLearner
            self._training = CounterfactualLoop(kind(forecaster, settings))
        self._learner = self._training.learner
        self._policy.agent_forward = self._outputs

    def _outputs(self, obs: Any, target: bool = False) -> Tensor:
        return self(obs, target=True) if target else self(obs)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not _DEFAULT_METHODS[name]

    def _has_overrides(self) -> bool:
        return any(map(self._overrides, _DEFAULT_METHODS))

    def _customised(self) -> Customised:
        return Customised(has_hooks(self), *map(self._overrides, _DEFAULT_METHODS))


_DEFAULT_METHODS = {"forward": ExtensionMixin.forward, "compute_loss": ExtensionMixin.compute_loss}
