"""Each position's growth, from one forecast of the distribution of an asset's return."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# The most positions at which values are learned. Those of a longer list are interpolated.
MAX_KNOTS = 17
RUINED = -1 + 1e-4  # the worst return on equity, which keeps its log finite
_MAX_EXPONENT = 60.0


class Growth(nn.Module):
    """The certainty-equivalent log return of each position, under power (CRRA) utility.

    For small returns that is `position * mean - risk_aversion * (position * deviation) ** 2 / 2`.
    A risk aversion of 1 gives the expected log return, which the Kelly position maximises.

    Attributes:
        atoms: (atoms,) the return's noise at its typical scale, in raw units.
        carry: (positions,) the mean return on equity from interest, in raw units.
        scale, shift: A normalised value x is `scale * x + shift` in raw units.
    """

    atoms: Tensor
    carry: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, positions: int, atoms: int, risk_aversion: float) -> None:
        super().__init__()
        self.risk_aversion = risk_aversion
        self.register_buffer("atoms", torch.zeros(atoms))
        self.register_buffer("carry", torch.zeros(positions))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))

    def forward(
        self, positions: Tensor, mean: Tensor, noise: Tensor, probs: Tensor, log: bool = False
    ) -> Tensor:
        """Return (rows, positions), normalised.

        Args:
            positions: (positions,).
            mean: (rows, 1) the expected return, normalised.
            noise: (rows, 1) the scale of its noise, relative to the typical.
            probs: (rows, atoms) the noise's distribution.
            log: Give the expected log return, whatever the risk aversion.
        """
        deviations = self.atoms - (probs * self.atoms).sum(1, keepdim=True)
        returns = (mean * self.scale + self.shift + noise * deviations).unsqueeze(1)
        gains = torch.addcmul(self.carry.unsqueeze(1), positions.unsqueeze(1), returns)
        logs, weights = gains.clamp(min=RUINED).log1p(), probs.unsqueeze(2)
        if power := 0.0 if log else 1 - self.risk_aversion:
            growth = ((power * logs).clamp(max=_MAX_EXPONENT).expm1() @ weights).log1p() / power
        else:
            growth = logs @ weights
        return (growth.squeeze(2) - self.shift) / self.scale

    def rescale(self, gain: float, offset: float) -> None:
        self.scale.div_(gain)
        self.shift.sub_(self.scale * offset)


def choose_knots(positions: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return the indices of up to `MAX_KNOTS` distinct positions, in rising order of position.

    They are densest near 0, since a small position is best where growth is most curved.
    """
    roots = np.sign(positions) * np.sqrt(np.abs(positions))
    chosen = {int(each) for each in (np.abs(roots).argmin(), roots.argmin(), roots.argmax())}
    while len(chosen) < min(MAX_KNOTS, len(np.unique(roots))):
        chosen.add(int(np.abs(roots[:, None] - roots[[*chosen]]).min(1).argmax()))
    return np.array(sorted(chosen, key=roots.__getitem__))


def interpolation_weights(
    knots: NDArray[np.float32], positions: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return the (knots, positions) matrix that extends values at the rising `knots`.

    It interpolates the slope of the chord from the knot nearest 0. That is exact for a parabola,
    and unlike a spline does not overshoot before the cliff where leverage risks ruin.
    """
    identity, anchor = np.eye(len(knots)), np.abs(knots).argmin()
    others = np.arange(len(knots)) != anchor
    slopes = (identity - identity[:, [anchor]])[:, others] / (knots[others] - knots[anchor])
    chords = np.stack([np.interp(positions, knots[others], each) for each in slopes])
    return identity[:, [anchor]] + chords * (positions - knots[anchor])
