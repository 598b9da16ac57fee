"""Trains an `ExitForecaster`, on what every action would have done to each replayed state."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fox_agent.agent.counterfactual.cross_validation import network_shrinkage, out_of_fold
from fox_agent.agent.counterfactual.exit_model import (
    GAIN_COMPONENTS,
    KNOTS,
    Context,
    ExitForecaster,
)
from fox_agent.agent.counterfactual.initial_fit import winsorize
from fox_agent.agent.counterfactual.learner import BACKTEST_ROWS, CounterfactualLearner
from fox_agent.agent.counterfactual.model import RegressionOutputs
from fox_agent.agent.counterfactual.regression import build_candidates, fit_terms
from fox_agent.agent.counterfactual.table import CounterfactualTable
from fox_kernels import project

_STRIDE = 2_654_435_761  # a prime, which scatters consecutive items over the states
_MAX_GAIN = 20.0  # in units of `gain_scale`, which bounds each row's leverage
_SHAPE_STRIDE = 8  # the actions' distributions learn from every eighth row of a batch
_CHUNK, _LANES = 4_096, 256


class Outcomes(NamedTuple):
    """What every action did at some rows, in normalised units.

    Attributes:
        gains: (rows, actions) the reward of each, less its holding's.
        expected: The part of `gains` that the costs and the forecast explain.
        exits: Whether each exited.
        next_states: (rows, holdings, state entries) after an action that did not.
    """

    gains: Tensor
    expected: Tensor
    exits: Tensor
    next_states: Tensor


class ExitLearner(CounterfactualLearner):
    """A replay item is a row of the table, paired with one of the table's sample of states."""

    updates_per_batch = 3.0
    _CACHED = (*CounterfactualLearner._CACHED, "_states")

    @property
    def network(self) -> ExitForecaster:
        assert isinstance(self.policy.network, ExitForecaster)
        return self.policy.network

    def replay_items(self, rows: int) -> int:
        return rows * max(self.settings.buffer_size // rows, 1)

    @torch.no_grad()
    def fit_table(self, table: CounterfactualTable) -> None:
        super().fit_table(table)
        network, normalizer = self.network, self.policy.normalizer
        self._table, self._states = table, torch.from_numpy(table.states).to(self.device)
        network.holds.copy_(torch.from_numpy(table.holds))
        deviations = winsorize(torch.from_numpy(table.rewards)).std(0)
        network.deviations.copy_(deviations / float(normalizer.scale))
        network.idle.copy_(-normalizer.shift / normalizer.scale)
        nearest, quantiles = network.nearest_holdings(self._states), torch.linspace(0, 1, KNOTS)
        for holding in nearest.unique().tolist():
            path = self._states[nearest == holding, network.levels.shape[1] :].cpu()
            network.knots[holding] = path.quantile(quantiles, dim=0).T if path.numel() else 0.0

    @torch.no_grad()
    def warm_start(self) -> None:
        super().warm_start()
        self._fit_gain_regression()

    @torch.no_grad()
    def update_shrinkage(self) -> None:
        super().update_shrinkage()
        predicted, outcomes = [], []
        for rows in self._calibration_rows.split(_CHUNK):
            # The offset pairs each row with another state than it has in replay.
            context, states = self._context(rows), self._states_of(rows + len(self._folds) // 2)
            gains = self.network.exit_gain(self.network.features(context, states))
            predicted.append(out_of_fold(gains, self._folds[rows]))
            outcomes.append(self._scaled_gains(context, self._outcomes_at(rows, context, states)))
        self.network.trust_exit.copy_(
            network_shrinkage(torch.cat(predicted), torch.cat(outcomes), self._calibration_times)
        )

    @torch.no_grad()
    def backtest_return(self, table: CounterfactualTable, *, held_out: bool) -> float:
        """The rows are cut into lanes that run side by side, each from levels of 0."""
        network, first = self.network, max(len(table) - BACKTEST_ROWS, 0)
        length = max((len(table) - first) // _LANES, min(len(table), 64))
        starts = np.arange(first, len(table), length)
        states, total = np.zeros((len(starts), self._states.shape[1]), np.float32), 0.0
        for step in range(length):
            rows = starts[starts + step < len(table)] + step
            lanes, states = np.arange(len(rows)), states[: len(rows)]
            on_device = torch.from_numpy(rows).to(self.device)
            context = self._context(on_device, held_out=held_out)
            held = torch.from_numpy(states).to(self.device)
            values = network.order_values(
                context, held, self._folds[on_device] if held_out else None
            )
            if self.policy.cvar is not None:
                outputs = network.order_outputs(context, held, values)
                values = self.policy.head.cvar(outputs, self.policy.cvar)[:, 0]
            actions = values.argmax(1).cpu().numpy()
            gains, missed, following = table.run_exits(rows, states)
            holds = table.holds[actions]
            costs = np.abs(table.levels[holds] - states[:, : len(table.costs)]) @ table.costs
            total += float((table.rewards[rows, holds] + gains[lanes, actions] - costs).sum())
            goes_on = (missed[lanes, actions] == 0) & ~table.ends[rows]
            states = following[lanes, holds] * goes_on[:, None]
        return total

    def _action_losses(
        self, items: Tensor, rows: Tensor, regressed: RegressionOutputs, reward: Tensor
    ) -> tuple[Tensor, Tensor]:
        network, states = self.network, self._states_of(items)
        with torch.no_grad():
            context = network.context(regressed, reward)
            outcomes = self._outcomes_at(rows, context, states)
            later = self._holding_advantages(rows, outcomes.next_states)[:, network.holds]
            scale = network.continuation_scale
            targets = torch.where(
                scale > 0, (outcomes.expected + later * ~outcomes.exits) / scale, 0
            )
            features, gains = (
                network.features(context, states),
                self._scaled_gains(context, outcomes),
            )
            few = slice(None, None, _SHAPE_STRIDE)
            projected = self._projected_order_noise(rows, regressed, outcomes.gains, few)

        errors = (network.scaled_continuation(context, features) - targets).square().mean(1)
        members = torch.arange(len(features), device=self.device).unsqueeze(1)
        gain_errors = (network.exit_gain(features) - gains).square().mean(-1)
        losses = (gain_errors / 2 * (self._folds[rows] != members)).sum(0)
        log_probs = network.order_logits(network.logits, features[:, few]).log_softmax(-1)
        shape_losses = torch.zeros_like(losses)
        shape_losses[few] = -(projected * log_probs).sum(-1).mean(1)
        return errors, losses + _SHAPE_STRIDE * shape_losses

    def _fit_gain_regression(self) -> None:
        """Find which entries of the exogenous state foretell the exit gains of a new trade."""
        network, rows = self.network, self._calibration_rows
        network.gain_regression.coefficients.zero_()
        parts = []
        for each in rows.split(_CHUNK):
            context, states = self._context(each), self._states.new_zeros(1, self._states.shape[1])
            outcomes = self._outcomes_at(each, context, states.expand(len(each), -1))
            parts.append(self._scaled_gains(context, outcomes).cpu())
        gains = torch.cat(parts)
        directions = torch.linalg.svd(gains, full_matrices=False).Vh[:GAIN_COMPONENTS]
        scores = gains @ directions.T
        scores /= scores.std(0).clamp(min=1e-3)
        inputs, folds = self._inputs[rows].cpu(), self._folds[rows].cpu()
        network.cpu()
        try:
            candidates, ones = build_candidates(inputs), torch.ones(len(rows))
            fit_terms(network.gain_regression, candidates, inputs, scores, ones, folds)
        finally:
            network.to(self.device)

    def _states_of(self, items: Tensor) -> Tensor:
        return self._states[items * _STRIDE % 2**31 * len(self._states) >> 31]

    def _context(self, rows: Tensor, *, held_out: bool = False) -> Context:
        regressed = self._regressed_at(rows)
        return self.network.context(regressed, self._expected_rewards(rows, regressed, held_out))

    def _outcomes_at(self, rows: Tensor, context: Context, states: Tensor) -> Outcomes:
        network = self.network
        found = self._table.run_exits(rows.cpu().numpy(), states.cpu().numpy())
        gains, missed, next_states = (torch.from_numpy(each).to(self.device) for each in found)
        forgone = (context.reward - network.idle)[:, network.holds]
        expected = -(missed * forgone + (missed > 0) * network.exit_costs)
        return Outcomes(gains / self.policy.normalizer.scale, expected, missed > 0, next_states)

    def _scaled_gains(self, context: Context, outcomes: Outcomes) -> Tensor:
        scale = self.network.gain_scale(context.regressed.noise)
        unexplained = torch.where(scale > 0, (outcomes.gains - outcomes.expected) / scale, 0.0)
        return unexplained.clamp(-_MAX_GAIN, _MAX_GAIN)

    def _holding_advantages(self, rows: Tensor, next_states: Tensor) -> Tensor:
        """Return (rows, holdings) the discounted value of each next state over levels of 0."""
        network, continues = self.network, self._continues[rows]
        regressed, reward, summary = self._context(rows + continues)
        if (level := self.policy.cvar) is not None:  # each action takes on its holding's risk
            reward = self.policy.head.cvar(network.outputs(regressed, reward), level)[:, 0]
        states = F.pad(next_states, (0, 0, 0, 1))
        each = torch.arange(len(rows), device=self.device).repeat_interleave(states.shape[1])
        repeated = regressed._replace(inputs=regressed.inputs[each], noise=regressed.noise[each])
        context = Context(repeated, reward[each], summary[:, each])
        values = network.order_values(context, states.flatten(0, 1)).amax(1).view(len(rows), -1)
        return network.gamma * (values[:, :-1] - values[:, -1:]) * continues.unsqueeze(1)

    def _projected_order_noise(
        self, rows: Tensor, regressed: RegressionOutputs, gains: Tensor, few: slice
    ) -> Tensor:
        """Return each action's standardised reward on the atoms: (rows, actions, atoms)."""
        network = self.network
        units = (regressed.noise * network.scales.where(network.scales != 0, 1e-6))[
            :, network.holds
        ]
        held = self._standardized_noise(rows, regressed).expand(-1, len(network.levels))
        noise = held[:, network.holds] + gains / units
        points = noise[few].reshape(-1, 1, 1)
        probs = project(self.policy.head.support.atoms, points, torch.ones_like(points))
        return probs.view(-1, len(network.holds), probs.shape[-1])
