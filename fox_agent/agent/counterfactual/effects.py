"""Splits the forecast of an asset's return into effects, each of one feature or of a pair."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.model.policy import Policy
from fox_agent.errors import InvalidInputError


class Effects(NamedTuple):
    """What adds up to the expected return at some rows, in raw units.

    Attributes:
        columns: Each effect's features. The drift has none, and None is the residual network.
        contributions: (members, rows, effects). The forecast is their sum's mean over members.
        inputs: (rows, features), standardised.
        noise: (rows,) the scale of the return's noise, relative to its typical scale.
    """

    columns: list[tuple[int, ...] | None]
    contributions: NDArray[np.float32]
    inputs: NDArray[np.float32]
    noise: NDArray[np.float32]


@torch.no_grad()
def effects_at(policy: Policy, features: NDArray[np.float32]) -> Effects:
    """Decompose the forecast for (rows, features).

    A model that forecasts each position's reward stands in with its largest position's, per unit.
    """
    if not isinstance(policy, ForecastPolicy):
        raise InvalidInputError(
            "Only the agent that learns from counterfactuals has effects to show. This one "
            "explores: train without counterfactual=False."
        )
    network, normalizer = policy.network, policy.normalizer
    regressed = network.regress(torch.from_numpy(features).to(network.base.device))
    outcome, unit = 0, 1.0
    if network.growth is None:
        outcome = int(network.levels[:, 0].abs().argmax())
        unit = float(network.levels[outcome, 0])
    loadings = network.loadings[:, outcome] * normalizer.scale / unit

    of_terms = network.regression.columns()
    columns = list(dict.fromkeys([(), *of_terms]))
    owners = loadings.new_tensor([[own == each for each in columns] for own in of_terms])
    coefficients = network.trust_regression * network.regression.coefficients @ loadings
    terms = network.regression.terms(regressed.inputs).T * regressed.noise**network.noise_power
    parts = terms @ (coefficients.unsqueeze(2) * owners)
    parts[..., 0] += normalizer.denormalize(network.base[outcome]) / unit
    residual = network.trust_residual * network.residual(regressed.inputs) * regressed.noise
    parts = torch.cat([parts, (residual @ loadings).unsqueeze(2)], 2)
    arrays = (each.cpu().numpy() for each in (parts, regressed.inputs, regressed.noise[:, 0]))
    return Effects([*columns, None], *arrays)
