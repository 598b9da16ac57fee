"""The fused counterparts of `Policy.greedy` and `Learner.update`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.dqn.fused_encoder import Buffer, Encoded, InputWriter
from fox_agent.agent.dqn.fused_network import Last, Trunk
from fox_agent.agent.dqn.learner import Learner, Update
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK
from fox_agent.agent.training import Optimization
from fox_agent.replay.transitions import TransitionBatch
from fox_kernels.nn import loss
from fox_kernels.nn.adam import adam_step
from fox_kernels.nn.simd import Integers

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedGreedy:
    def __init__(self, policy: Policy, inputs: InputWriter | Encoded, last: Last) -> None:
        self._policy, self._inputs, self._last = policy, inputs, last
        self._trunks: dict[int, Trunk] = {}

    def __call__(self, fields: Fields) -> Integers:
        rows = len(next(iter(fields.values())))
        if rows not in self._trunks:
            self._trunks[rows] = Trunk(self._policy.network, self._inputs.source(rows))
        trunk = self._trunks[rows]
        self._inputs.write(fields, trunk.source)
        self._last.fold()
        return self._last.best(trunk(), fields.get(MASK), self._policy.cvar)


class FusedUpdate:
    """Call it to make one update. `latest` then describes it.

    Args:
        encoded: Leave the encoder to torch.
    """

    def __init__(self, learner: Learner, optimization: Optimization, encoded: bool = False) -> None:
        policy, settings = learner.policy, learner.settings
        assert policy.support is not None
        self._learner, self._optimization = learner, optimization
        self._rows = rows = settings.batch_size
        self._atoms = atoms = Buffer(policy.support.atoms).array
        sizes, networks = np.array(policy.layout.actions.sizes), (policy.network, learner.target)
        writer = Encoded if encoded else InputWriter
        self._inputs, self._target_inputs = (writer(policy, each) for each in networks)
        self._last, self._target_last = (Last(each, sizes, atoms, rows) for each in networks)
        self.greedy = FusedGreedy(policy, self._inputs, self._last)

        source = self._inputs.source
        self._online = Trunk(policy.network, source(rows), for_backward=True)
        self._target = Trunk(learner.target, source(rows))
        self._chooser = None
        if settings.double_q:
            own = source(rows) if encoded or self._inputs.learns else self._target.source
            self._chooser = Trunk(policy.network, own, self._target.room)

        self._trained = [each for each in policy.network.parameters() if each.requires_grad]
        counts = [each.numel() for each in self._trained]
        self._flat = torch.zeros(sum(counts), dtype=torch.float32)
        parts = zip(self._trained, self._flat.split(counts), strict=True)
        self._gradients: dict[Tensor, Tensor] = {each: part.view_as(each) for each, part in parts}
        top, self._backward_steps, self._d_source = self._online.backward_steps(
            self._target.room, self._inputs.learns, self._gradients
        )
        self._last_backward = self._last.backward(self._online.features, top.array, self._gradients)
        self._in_encoder = set(policy.network.encoder.parameters())
        self._adam = None
        if FusedAdam.serves(learner, optimization):
            self._adam = FusedAdam(learner, optimization, self._gradients)
        self._parameters = list(policy.network.parameters())

        # The taken action's probabilities, the next one's, and their projection.
        self._probs, self._following, self._projected = Buffer.zeros(3, rows, *atoms.shape).array
        self._origins, self._discounts, self._weights = np.zeros((3, rows), np.float32)
        self._td_errors, self._surprises = Buffer.zeros(rows), Buffer.zeros(rows)
        self._priorities = self._surprises if settings.per_signal == "surprise" else self._td_errors
        units = policy.normalizer
        scalars = units.center, units.scale, learner.weighter.fraction
        self._scalars = [each.view(1).numpy().data for each in scalars]
        self._horizon = units.horizon

    def __call__(self) -> None:
        learner, replay = self._learner, self._learner.replay
        assert replay is not None
        batch = replay.sample(self._rows)
        self._backward(batch, self._forward(batch))
        self._step()
        learner.report(batch, self._priorities.tensor)

    def latest(self) -> Update:
        """The loss is wanted far less often than its gradient, so it is only computed here."""
        losses = -(self._projected * np.log(self._probs)).sum(-1).mean(-1)
        points = self._origins[:, None, None] + self._discounts[:, None, None] * self._atoms
        parts = np.mean(losses * self._weights), points, self._following
        return Update(*map(torch.as_tensor, parts))

    def _forward(self, batch: TransitionBatch) -> Integers:
        """Set the probabilities and their target. Gives the actions taken."""
        actions, next_obs = (
            batch.action.numpy().astype(np.int64, copy=False),
            _arrays(batch.next_obs),
        )
        policy = self._learner.policy
        choice = policy.tried.narrow_array(next_obs.get(MASK), len(actions)), policy.cvar
        # An encoder's running statistics move before the other passes read them, as in torch's.
        self._inputs.write(_arrays(batch.obs), self._online.source, for_backward=True)
        self._target_inputs.write(next_obs, self._target.source)
        self._last.fold()
        if self._chooser is not None:
            if self._chooser.source is not self._target.source:
                self._inputs.write(next_obs, self._chooser.source)
            best = self._last.best(self._chooser(), *choice)
        self._target_last.fold()
        features = self._target()
        if self._chooser is None:
            best = self._target_last.best(features, *choice)
        self._target_last.probabilities(features, best, self._following)
        self._last.probabilities(self._online(), actions, self._probs)

        center, scale, _ = self._scalars
        self._discounts = batch.discount.numpy()
        outcome = batch.reward.numpy(), self._discounts, center[0] * self._horizon, scale[0]
        loss.project(*outcome, self._atoms, self._following, self._origins, self._projected)
        return actions

    def _backward(self, batch: TransitionBatch, actions: Integers) -> None:
        td_errors, fraction = self._td_errors.array, self._scalars[2][0]
        loss.errors(self._projected, self._probs, self._atoms, td_errors, self._surprises.array)
        self._weights = batch.weights.numpy()
        if fraction != 0.5:
            loss.curriculum(td_errors, batch.top.numpy(), fraction, self._weights)
        self._last_backward(actions, self._probs, self._projected, self._weights)
        for step in self._backward_steps:
            step()
        if self._inputs.learns and self._d_source is not None:
            self._inputs.backward(self._online.source, self._d_source, self._gradients)

    def _step(self) -> None:
        learner, inputs = self._learner, self._inputs
        idle = self._in_encoder - inputs.reached if isinstance(inputs, Encoded) else ()
        if self._adam is None:
            for parameter, gradient in self._gradients.items():
                parameter.grad = None if parameter in idle else gradient
            learner.apply_gradients(self._optimization)
            return
        if isinstance(inputs, Encoded):
            self._adam.stepped[:] = [each not in idle for each in self._parameters]
            learner.copy_buffers()
        self._optimization.group.average(self._flat)
        self._adam()


def _arrays(tensors: Mapping[str, Tensor]) -> Fields:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


class FusedAdam:
    """
    Attributes:
        stepped: Which of the network's parameters have a gradient. The target follows all.
    """

    def __init__(
        self, learner: Learner, optimization: Optimization, gradients: Mapping[Tensor, Tensor]
    ) -> None:
        self._learner, self._optimizer = learner, optimization.optimizer
        self._tensors = []  # whose addresses the table holds
        online = list(learner.policy.network.parameters())
        for weight, trailing in zip(online, learner.target.parameters(), strict=True):
            own: list[Tensor] = [weight] * 4
            if weight.requires_grad:
                state = self._optimizer.state[weight]
                steps = state.setdefault("step", torch.zeros((), dtype=torch.float32))
                moments = [state.setdefault(key, torch.zeros_like(weight)) for key in _MOMENTS]
                own = [gradients[weight], *moments, steps]
            self._tensors.append([each.detach() for each in (weight, trailing, *own)])
        rows = [[each[0].numel(), *map(Tensor.data_ptr, each)] for each in self._tensors]
        self._table = np.array(rows, np.int64)
        self.stepped = np.array([each.requires_grad for each in online])

    @staticmethod
    def serves(learner: Learner, optimization: Optimization) -> bool:
        """Or else the optimiser's `step` has to be called."""
        optimizer, online = optimization.optimizer, list(learner.policy.network.parameters())
        group, *others = optimizer.param_groups
        held = [*online, *learner.target.parameters()]
        held += [
            state[key] for state in optimizer.state.values() for key in _MOMENTS if key in state
        ]
        return (
            type(optimizer) is torch.optim.Adam
            and optimization.before_step is None
            and "step" not in vars(optimizer)  # a scheduler has wrapped it
            and not any(group[option] for option in ("weight_decay", "amsgrad", "maximize"))
            and not others
            and {id(each) for each in group["params"] if each.requires_grad}
            == {id(each) for each in online if each.requires_grad}
            and all(each.is_contiguous() and each.dtype == torch.float32 for each in held)
        )

    def __call__(self) -> None:
        (group,) = self._optimizer.param_groups
        (beta1, beta2), follow = group["betas"], self._learner.settings.target_update_rate
        options = float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(follow)
        adam_step(self._table, self.stepped, *options)
