"""Learns a `Forecaster` from a table of every action's rewards."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import folds_of, network_trust, out_of_fold
from fox_agent.agent.counterfactual.initial_fit import first_fit, trimmed
from fox_agent.agent.counterfactual.model import Forecaster, World
from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.counterfactual.table import Counterfactuals
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.training import BaseLearner, Optimization
from fox_agent.replay.buffer import PrioritizedReplay
from fox_kernels import project

_ROWS_JUDGED = 16_384
# The L1 penalty, over the square root of the rows: the size of a gradient that is only noise.
_PENALTY = 1.0

_ROWS = 16_384


class CounterfactualLearner(BaseLearner):
    """Regressions give each reward's mean and noise. Updates from replay then teach the networks
    what those missed, the shape of the noise, and by Q-learning, the worth of being placed.

    There is no target network, since what is bootstrapped is bounded by the costs.
    """

    policy: ForecastPolicy
    rate_factor = 5.0  # it makes few updates, and its networks only correct what is there

    @property
    def network(self) -> Forecaster:
        return self.policy.network

    @torch.no_grad()
    def take(self, table: Counterfactuals) -> None:
        """Fit the regressions to `table`, and keep what the updates need of it."""
        network, units, device = self.network, self.policy.normalizer, self.device
        shift, scale = float(units.shift), float(units.scale)
        rewards = torch.from_numpy((table.rewards - shift) / scale).float()
        seed = derived_seed(self.settings.seed, "folds")
        moments = torch.from_numpy(np.unique(table.times, return_inverse=True)[1])
        folds = folds_of(moments, self.settings.members, seed)
        network.cpu()
        try:
            network.levels.copy_(torch.from_numpy(table.levels))
            network.costs.copy_(torch.from_numpy(table.costs / scale))
            observations = torch.from_numpy(table.observations)
            world, outcomes = first_fit(
                network, observations, rewards, -shift / scale, folds, moments
            )
        finally:
            network.to(device)
        self.policy.head.usual.copy_(rewards.std(0).max())
        self._world = World(*(part.to(device) for part in world))
        self._outcomes, self._folds = outcomes.to(device), folds.to(device)
        # Freak rewards stay in the distribution. Raw, since the units may move.
        self._rewards = torch.from_numpy(table.rewards - table.rewards.mean(0)).float().to(device)
        self._means = torch.from_numpy(table.rewards.mean(0))
        self.follow_units()
        self._goes_on = torch.from_numpy(~table.ends).to(device)
        generator = torch.Generator().manual_seed(seed)
        self._judged = torch.randperm(len(table), generator=generator)[:_ROWS_JUDGED].to(device)
        self._judged_moments = moments[self._judged.cpu()]
        self._shape_judged = self._judged[self._folds[self._judged] == 0]

    def follow_units(self) -> None:
        """Read the units once for a round, so that no update has to."""
        units = self.policy.normalizer
        means = (self._means - float(units.shift)) / float(units.scale)
        self._normal_means = means.to(self.network.base)

    @torch.no_grad()
    def feed_support(self) -> None:
        """Give `AtomWarmStart` the rewards' noise at its usual size."""
        support, rows = self.policy.head.support, self._judged
        noise = trimmed(self._noise_of(rows, self._rows(rows)).cpu())[
            :, self.network.spreads.cpu() > 0
        ]
        support.forget()
        support.observe(self.policy.normalizer.denormalize(noise.flatten().to(self.device)))

    @torch.no_grad()
    def count_atoms(self) -> None:
        """Set the logits that hold over the whole table, on the atoms as they now are."""
        counts = self._on_atoms(self._judged, self._rows(self._judged)).sum(0)
        self.network.logits.copy_((counts + 0.01).log())

    def update(self, replay: PrioritizedReplay, optimization: Optimization) -> Tensor:
        batch = replay.sample(self.settings.batch_size)
        rows, weights, top = (
            each.to(self.device) for each in (batch.data["row"], batch.weights, batch.top)
        )
        network, world, folds = self.network, self._rows(rows), self._folds[rows]
        with torch.no_grad():
            reward, placed = network.reward(world), self._placings(rows)
            on_atoms, missed = self._on_atoms(rows, world), self._missed(rows, world)

        members = torch.arange(len(missed), device=self.device).unsqueeze(1)
        guesses = network.residual(world.inputs)[..., : missed.shape[-1]]
        mean_losses = ((guesses - missed).square().sum(-1) / 2 * (folds != members)).sum(0)
        log_probs = (network.logits + network.reshaping(world)).log_softmax(-1)
        shape_losses = -((on_atoms * log_probs).sum(-1) * network.spreads).sum(1) * (folds != 0)
        errors = (network.placing(world, reward) - placed).square().sum(1) * self._goes_on[rows]
        # The curriculum and priorities go by this error alone: by the others' they would lean
        # away from large rewards or towards them, and bend the distribution.
        td_errors = errors.detach().sqrt()
        losses = mean_losses + shape_losses + errors * self.weighter(td_errors, top)
        loss = (losses * weights).mean()
        penalty = (
            network.residual.penalty() + network.shape.penalty() / self.settings.num_atoms**0.5
        )

        parameters: list[Tensor] = list(network.parameters())
        for parameter in parameters:
            parameter.grad = None
        (loss + _PENALTY * penalty / len(self._folds) ** 0.5).backward()
        with torch.no_grad():
            optimization.step(parameters)
        if self.settings.use_per:
            replay.update_priorities(batch.indices, 1 + td_errors.to(replay.device))
        replay.step()
        return loss.detach()

    @torch.no_grad()
    def judge(self) -> None:
        """Trust each network as far as the rows that it held out bear it out."""
        network, rows = self.network, self._judged
        world, folds = self._rows(rows), self._folds[rows]
        missed = out_of_fold(self._missed(rows, world), folds)
        guesses = out_of_fold(network.residual(world.inputs), folds)[:, : missed.shape[1]]
        network.trust_residual.copy_(network_trust(guesses, missed, self._judged_moments))

        world = self._rows(rows := self._shape_judged)
        on_atoms, change = self._on_atoms(rows, world), network.reshaping(world)
        weighted = on_atoms * network.spreads.unsqueeze(1)
        shares = torch.linspace(0, 1, 5, device=self.device)
        fits = [((network.logits + s * change).log_softmax(-1) * weighted).sum() for s in shares]
        network.trust_shape.copy_(shares[torch.stack(fits).argmax()])

    def worth(self, rows: Tensor, *, held_out: bool = False) -> Tensor:
        """What actions are ranked by at some rows: (rows, states, actions).

        The states are each action's levels, and last, levels of 0.
        """
        network, world, cvar = self.network, self._rows(rows), self.policy.cvar
        signals = network.signals(world)
        signal = out_of_fold(signals, self._folds[rows]) if held_out else signals.mean(0)
        reward = network.base + signal @ network.loadings
        worth = reward + network.ahead(world, reward)
        if cvar is not None:
            worth = self.policy.head.cvar(network.outputs(world, worth), cvar)[:, 0]
        return worth.unsqueeze(1) - network.cost(F.pad(network.levels, (0, 0, 0, 1)))

    def _rows(self, rows: Tensor) -> World:
        inputs, noise, signal = self._world
        unused = len(self.network.loadings) - signal.shape[-1]
        return World(inputs[rows], noise[rows], F.pad(signal[:, rows], (0, unused)))

    def _missed(self, rows: Tensor, world: World) -> Tensor:
        """What each member's regression leaves, over the noise: (members, rows, components)."""
        outcomes = self._outcomes[rows]
        explained = self.network.trust_regression * world.signal[..., : outcomes.shape[1]]
        return (outcomes - explained) / world.noise

    def _noise_of(self, rows: Tensor, world: World) -> Tensor:
        """Each reward less its regression, brought to the usual size: (rows, actions)."""
        network, units = self.network, self.policy.normalizer
        signal = network.trust_regression * world.signal.mean(0) @ network.loadings
        noise = self._rewards[rows] / units.scale + (self._normal_means - network.base) - signal
        return noise / (world.noise * network.spreads.clamp(min=1e-6))

    def _on_atoms(self, rows: Tensor, world: World) -> Tensor:
        points = self._noise_of(rows, world).reshape(-1, 1, 1)
        probs = project(self.policy.head.support.atoms, points, torch.ones_like(points))
        return probs.view(len(rows), *self.network.logits.shape)

    def _placings(self, rows: Tensor) -> Tensor:
        """The Bellman equation's targets for `Forecaster.placing`."""
        values, reach = self.worth(rows + self._goes_on[rows]).amax(-1), self.network.reach
        ahead = self.network.gamma * (values[:, :-1] - values[:, -1:])
        return torch.where(reach > 0, ahead / reach, 0.0)


@torch.no_grad()
def replayed_return(
    learner: CounterfactualLearner, table: Counterfactuals, *, held_out: bool
) -> float:
    """Its total reward after costs over the table's last rows, starting from levels of 0.

    With `held_out`, each row's rewards are forecast by the one member that did not learn from it.
    """
    first = max(len(table) - _ROWS, 0)
    rows = torch.arange(first, len(table), device=learner.device)
    choices = learner.worth(rows, held_out=held_out).argmax(-1).tolist()
    state, actions, before = -1, [], []
    for chosen, end in zip(choices, table.ends[first:].tolist(), strict=True):
        before.append(state)
        actions.append(chosen[state])
        state = -1 if end else actions[-1]
    levels = np.vstack([table.levels, np.zeros_like(table.levels[:1])])
    costs = np.abs(levels[actions] - levels[before]) @ table.costs
    return float((table.rewards[np.arange(first, len(table)), actions] - costs).sum())
