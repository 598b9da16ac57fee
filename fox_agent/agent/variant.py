"""Which model an agent builds. Imports no torch."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Variant(NamedTuple):
    """The choices that follow from the env and the custom parts, which a checkpoint records.

    Attributes:
        levels: For a counterfactual model, the entries of an observation that the action sets.
            None is DQN.
        path_entries: The entries after those, which depend on the path taken.
        holdings: If actions can exit within a step, the columns of the table's rewards. Else 0.
        threshold: If the agent maximises the CVaR of whole episodes, whether the threshold is an
            "input" of the network, or only enters the "ranking" of actions.
        staged: Whether a MultiDiscrete action is chosen in `Stages`.
        memory: The version of the `Memory` that the network sees, or 0 for none.
        risk_aversion: Set if a counterfactual model forecasts one return, and derives each
            position's growth from it. None forecasts the rewards themselves.
        knots: If it interpolates the values of a long list of positions, from how many. Else 0.
    """

    levels: int | None = None
    path_entries: int = 0
    holdings: int = 0
    threshold: Literal["input", "ranking"] | None = None
    staged: bool = False
    memory: int = 0
    risk_aversion: float | None = None
    knots: int = 0

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Variant":
        """Read it from a description of the model. What that lacks has its default."""
        return cls(**{name: plain[name] for name in cls._fields if name in plain})
