"""The CVaR of whole episodes, by the state augmentation of Bäuerle and Ott (2011).

    CVaR(total) = max over v of  v + E[min(total - v, 0)] / level    (Rockafellar and Uryasev 2000)

For a given v, the best policy minimises the expected shortfall of the rest of the episode below a
*threshold*: v less the rewards so far. The threshold is a field of the observation. The network
still predicts the return, and actions are ranked by its shortfall.
"""

import torch
from torch import Tensor, nn

from fox_agent.agent.model.heads import Head

# Times the CVaR level, the weight of the mean beside the shortfall. It decides where no action
# risks a shortfall, and costs the CVaR almost nothing.
MEAN_WEIGHT = 0.01
CANDIDATES = 96


def utilities(head: Head, outputs: Tensor, thresholds: Tensor, mean_weight: float) -> Tensor:
    """Return `E[min(z - threshold, 0) + mean_weight * z]`: (batch, branches, actions)."""
    points, probs = head.distribution(outputs)
    shortfalls = (points - thresholds.view(-1, 1, 1, 1)).clamp(max=0)
    return (probs * (shortfalls + mean_weight * points)).sum(-1)


class StartThreshold(nn.Module):
    """The expected shortfall of an episode at each candidate v, over the env's starts.

    Attributes:
        candidates, shortfalls: (CANDIDATES,) in reward units. All are 0 until training sets them.
    """

    candidates: Tensor
    shortfalls: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("candidates", torch.zeros(CANDIDATES))
        self.register_buffer("shortfalls", torch.zeros(CANDIDATES))

    @property
    def is_set(self) -> bool:
        return bool(self.candidates[-1] > self.candidates[0])

    def best(self, level: float) -> float:
        """Return the v that maximises the CVaR at `level`: the episode's value at risk."""
        return float(self.candidates[(self.candidates + self.shortfalls / level).argmax()])
