"""Trains a `Forecaster` on a table of every action's rewards."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import (
    assign_folds,
    network_shrinkage,
    out_of_fold,
)
from fox_agent.agent.counterfactual.growth import interpolation_weights
from fox_agent.agent.counterfactual.initial_fit import initial_fit, winsorize
from fox_agent.agent.counterfactual.model import (
    Forecaster,
    InterpolatedForecaster,
    RegressionOutputs,
)
from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.counterfactual.table import CounterfactualTable
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.training import BaseLearner, Optimization
from fox_agent.replay.buffer import PrioritizedReplay
from fox_kernels import project

_CALIBRATION_ROWS = 16_384
# Divided by the square root of the rows, which is the size of a gradient that is pure noise.
_L1_PENALTY = 1.0
_NEAR_RUIN = -0.9

BACKTEST_ROWS = 16_384


class CounterfactualLearner(BaseLearner):
    """Fits the regressions in closed form, and then three networks by gradient steps from replay.

    The networks learn the regression's residuals, the shape of the noise, and by Q-learning the
    continuation value. There is no target network, since the costs bound what is bootstrapped.
    """

    policy: ForecastPolicy
    lr_multiplier = 5.0  # it makes few updates, and its networks only learn corrections
    updates_per_batch = 1.0  # by default, for each `batch_size` env steps

    # What `fit_table` caches. As buffers they follow the agent from one device to another.
    _CACHED: tuple[str, ...] = (
        *("_inputs", "_noise", "_signal", "_outcomes", "_folds", "_centered", "_continues"),
        *("_normalized_means", "_calibration_rows", "_shape_calibration_rows"),
    )

    def __init__(self, policy: ForecastPolicy, settings: C51Settings) -> None:
        super().__init__(policy, settings)
        for name in self._CACHED:
            self.register_buffer(name, None, persistent=False)

    @property
    def network(self) -> Forecaster:
        return self.policy.network

    def replay_items(self, rows: int) -> int:
        """Return the size of replay. Item i is of row `i % rows`."""
        return rows

    @torch.no_grad()
    def fit_table(self, table: CounterfactualTable) -> None:
        """Fit the regressions to `table`, and cache the tensors that the updates need."""
        network, normalizer, device = self.network, self.policy.normalizer, self.device
        shift, scale = float(normalizer.shift), float(normalizer.scale)
        raw = table.outcomes
        normalized = torch.from_numpy((raw - shift) / scale).float()
        seed = derived_seed(self.settings.seed, "folds")
        times = torch.from_numpy(np.unique(table.times, return_inverse=True)[1])
        folds = assign_folds(times, self.settings.members, seed)
        network.cpu()
        try:
            network.levels.copy_(torch.from_numpy(table.levels))
            network.costs.copy_(torch.from_numpy(table.costs / scale))
            observations = torch.from_numpy(table.observations)
            regressed, outcomes = initial_fit(
                network, observations, normalized, -shift / scale, folds, times
            )
        finally:
            network.to(device)
        self._fit_positions(table)
        self.policy.head.usual.fill_(table.rewards.std(0).max() / scale)
        self._inputs, self._noise, self._signal = (part.to(device) for part in regressed)
        self._outcomes, self._folds = outcomes.to(device), folds.to(device)
        # Not winsorised, so the distribution keeps its tails. In raw units, as PopArt's may change.
        self._centered = torch.from_numpy(raw - raw.mean(0)).float().to(device)
        self._means = torch.from_numpy(raw.mean(0))
        self.cache_normalized_means()
        self._continues = torch.from_numpy(~table.ends).to(device)
        generator = torch.Generator().manual_seed(seed)
        # The subsample on which the atoms, the base logits and the shrinkage factors are set.
        rows = torch.randperm(len(table), generator=generator)[:_CALIBRATION_ROWS].to(device)
        self._calibration_rows, self._calibration_times = rows, times[rows.cpu()]
        self._shape_calibration_rows = rows[self._folds[rows] == 0]

    def _fit_positions(self, table: CounterfactualTable) -> None:
        """Set what turns the forecast of an asset's return into its positions' values."""
        network, normalizer, levels = self.network, self.policy.normalizer, table.levels
        if network.growth is None:
            return
        gains = table.outcomes * levels[:, 0]
        # Where a position is ruined, its reward is a floor, and tells nothing of the interest.
        interest = np.where(gains > _NEAR_RUIN, np.expm1(table.rewards) - gains, 0.0)
        network.growth.carry.copy_(torch.from_numpy(interest.mean(0)))
        network.growth.scale.copy_(normalizer.scale)
        network.growth.shift.copy_(normalizer.shift)
        self.policy.head.get_buffer("unit").copy_(normalizer.scale)
        if isinstance(network, InterpolatedForecaster):
            assert table.positions is not None
            weights = interpolation_weights(levels[:, 0], table.positions)
            network.positions.copy_(torch.from_numpy(table.positions).unsqueeze(1))
            network.interpolation.copy_(torch.from_numpy(weights))

    def cache_normalized_means(self) -> None:
        """Read the normaliser once per round, so that no update synchronises with the host."""
        normalizer = self.policy.normalizer
        means = (self._means - float(normalizer.shift)) / float(normalizer.scale)
        self._normalized_means = means.to(self.network.base)

    @torch.no_grad()
    def warm_start(self) -> None:
        """Give the support the standardised noise, from which `AtomWarmStart` places the atoms."""
        support, rows = self.policy.head.support, self._calibration_rows
        noise = winsorize(self._standardized_noise(rows, self._regressed_at(rows)).cpu())
        noise = noise[:, self.network.spreads.cpu() > 0]
        support.forget()
        support.observe(self.policy.normalizer.denormalize(noise.flatten().to(self.device)))

    @torch.no_grad()
    def fit_base_logits(self) -> None:
        """Set the unconditional logits to the noise's histogram on the current atoms."""
        rows = self._calibration_rows
        counts = self._projected_noise(rows, self._regressed_at(rows)).sum(0)
        self.network.logits.copy_((counts + 0.01).log())
        if (growth := self.network.growth) is not None:
            growth.atoms.copy_(self.policy.head.support.atoms[0] * self.policy.normalizer.scale)

    def update(self, replay: PrioritizedReplay, optimization: Optimization) -> Tensor:
        """Make one update of all three networks, and return the loss."""
        batch = replay.sample(self.settings.batch_size)
        items, weights, top = (
            each.to(self.device) for each in (batch.data["row"], batch.weights, batch.top)
        )
        rows = items % len(self._folds)
        network, regressed, folds = self.network, self._regressed_at(rows), self._folds[rows]
        with torch.no_grad():
            reward = network.reward(regressed)
            projected = self._projected_noise(rows, regressed)
            residuals = self._residuals(rows, regressed)

        # Each residual network holds out its own fold, and the shape network holds out fold 0.
        members = torch.arange(len(residuals), device=self.device).unsqueeze(1)
        predicted = network.residual(regressed.inputs)[..., : residuals.shape[-1]]
        mean_losses = ((predicted - residuals).square().sum(-1) / 2 * (folds != members)).sum(0)
        log_probs = (network.logits + network.logit_offsets(regressed)).log_softmax(-1)
        shape_losses = -((projected * log_probs).sum(-1) * network.spreads).sum(1) * (folds != 0)
        errors, other_losses = self._action_losses(items, rows, regressed, reward)
        # The curriculum and the priorities use only the TD error. The other errors grow with
        # the reward, so weighting by them would bias the distribution.
        td_errors = errors.detach().sqrt()
        losses = mean_losses + shape_losses + other_losses + errors * self.weighter(td_errors, top)
        loss = (losses * weights).mean()
        penalty = (
            network.residual.penalty() + network.shape.penalty() / self.settings.num_atoms**0.5
        )

        parameters: list[Tensor] = list(network.parameters())
        for parameter in parameters:
            parameter.grad = None
        (loss + _L1_PENALTY * penalty / len(self._folds) ** 0.5).backward()
        with torch.no_grad():
            optimization.step(parameters)
        if self.settings.use_per:
            replay.update_priorities(batch.indices, 1 + td_errors.to(replay.device))
        replay.step()
        return loss.detach()

    @torch.no_grad()
    def update_shrinkage(self) -> None:
        """Set the residual and shape networks' shrinkage factors from their out-of-fold fit."""
        network, rows = self.network, self._calibration_rows
        regressed, folds = self._regressed_at(rows), self._folds[rows]
        residuals = out_of_fold(self._residuals(rows, regressed), folds)
        predicted = out_of_fold(network.residual(regressed.inputs), folds)[:, : residuals.shape[1]]
        network.trust_residual.copy_(
            network_shrinkage(predicted, residuals, self._calibration_times)
        )

        regressed = self._regressed_at(rows := self._shape_calibration_rows)
        projected = self._projected_noise(rows, regressed)
        offsets = network.logit_offsets(regressed)
        weighted = projected * network.spreads.unsqueeze(1)
        factors = torch.linspace(0, 1, 5, device=self.device)
        log_likelihoods = [
            ((network.logits + s * offsets).log_softmax(-1) * weighted).sum() for s in factors
        ]
        network.trust_shape.copy_(factors[torch.stack(log_likelihoods).argmax()])

    def q_values(self, rows: Tensor, *, held_out: bool = False) -> Tensor:
        """Return the Q-values, or the CVaRs if the agent acts on them: (rows, states, actions).

        The states are each action's levels, followed by levels of 0. With `held_out`, each row is
        forecast by the member that held it out.
        """
        network, regressed, cvar = self.network, self._regressed_at(rows), self.policy.cvar
        reward = self._expected_rewards(rows, regressed, held_out)
        q_values = reward + network.continuation(regressed, reward)
        if cvar is not None:
            q_values = self.policy.head.cvar(network.outputs(regressed, q_values), cvar)[:, 0]
        return q_values.unsqueeze(1) - network.cost(
            F.pad(network.levels, (0, 0, 0, 1)), network.levels
        )

    @torch.no_grad()
    def backtest_return(self, table: CounterfactualTable, *, held_out: bool) -> float:
        """Return the greedy policy's total reward after costs on the table's last rows.

        It starts from levels of 0. With `held_out`, the forecasts are out of fold.
        """
        first = max(len(table) - BACKTEST_ROWS, 0)
        rows = torch.arange(first, len(table), device=self.device)
        choices = self.q_values(rows, held_out=held_out).argmax(-1).tolist()
        state, actions, before = -1, [], []
        for chosen, end in zip(choices, table.ends[first:].tolist(), strict=True):
            before.append(state)
            actions.append(chosen[state])
            state = -1 if end else actions[-1]
        levels = np.vstack([table.levels, np.zeros_like(table.levels[:1])])
        costs = np.abs(levels[actions] - levels[before]) @ table.costs
        return float((table.rewards[np.arange(first, len(table)), actions] - costs).sum())

    def _action_losses(
        self, items: Tensor, rows: Tensor, regressed: RegressionOutputs, reward: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """Return each item's squared TD error, and any further loss of the actions' networks."""
        with torch.no_grad():
            targets = self._continuation_targets(rows)
        ratios = self.network.continuation_ratio(regressed, reward)
        return (ratios - targets).square().sum(1) * self._continues[rows], 0.0

    def _expected_rewards(
        self, rows: Tensor, regressed: RegressionOutputs, held_out: bool
    ) -> Tensor:
        if not held_out:
            return self.network.reward(regressed)
        signal = out_of_fold(self.network.signals(regressed), self._folds[rows])
        return self.network.reward(regressed, signal)

    def _regressed_at(self, rows: Tensor) -> RegressionOutputs:
        unused = len(self.network.loadings) - self._signal.shape[-1]
        signal = F.pad(self._signal[:, rows], (0, unused))
        return RegressionOutputs(self._inputs[rows], self._noise[rows], signal)

    def _residuals(self, rows: Tensor, regressed: RegressionOutputs) -> Tensor:
        """Return each member's residuals divided by the noise: (members, rows, components)."""
        outcomes = self._outcomes[rows]
        explained = self.network.trust_regression * regressed.signal[..., : outcomes.shape[1]]
        return (outcomes - explained) / regressed.noise

    def _standardized_noise(self, rows: Tensor, regressed: RegressionOutputs) -> Tensor:
        """Return the outcomes' residuals, rescaled to the typical noise: (rows, outcomes)."""
        network, normalizer = self.network, self.policy.normalizer
        signal = network.trust_regression * regressed.signal.mean(0) @ network.loadings
        offset = self._normalized_means - network.base
        noise = self._centered[rows] / normalizer.scale + offset - signal
        return noise / (regressed.noise * network.spreads.clamp(min=1e-6))

    def _projected_noise(self, rows: Tensor, regressed: RegressionOutputs) -> Tensor:
        """Return the standardised noise projected onto the atoms: (rows, outcomes, atoms)."""
        points = self._standardized_noise(rows, regressed).reshape(-1, 1, 1)
        probs = project(self.policy.head.support.atoms, points, torch.ones_like(points))
        return probs.view(len(rows), *self.network.logits.shape)

    def _continuation_targets(self, rows: Tensor) -> Tensor:
        """Return the Bellman targets for `Forecaster.continuation_ratio`."""
        values = self.q_values(rows + self._continues[rows]).amax(-1)
        continuation_bound = self.network.continuation_bound
        continuation = self.network.gamma * (values[:, :-1] - values[:, -1:])
        return torch.where(continuation_bound > 0, continuation / continuation_bound, 0.0)
