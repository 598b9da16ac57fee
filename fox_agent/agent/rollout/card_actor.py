"""Greedy actions on a card, queued ahead of the updates so that the envs step while it learns."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.graphs import Graphed
from fox_agent.agent.model.policy import NotFiniteError, Policy, scores
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK
from fox_kernels.transfers import Download, Parcel, Uploads


class CardActor:
    """For batches of one size. An action is -1 where the values are not finite."""

    def __init__(self, policy: Policy, *, graphed: bool) -> None:
        self._policy, self._device = policy, policy.padding.device
        self._inputs: dict[str, Tensor] = {}  # a graph reads the same addresses each time
        self._run = Graphed(self._best, self._device, "Acting") if graphed else self._best
        self._arrived: Fields | None = None
        self._started: tuple[Fields, Download] | None = None

    def parcels(self, obs: Fields) -> list[Parcel]:
        """For a caller that has an upload of its own to make, before it calls `start`."""

        def parcel(name: str) -> Parcel:
            def use(tensor: Tensor) -> None:
                self._take(name, tensor)
                self._arrived = obs

            return obs[name], use

        return [parcel(name) for name in obs]

    def start(self, obs: Fields) -> None:
        if self._arrived is not obs:
            Uploads(self._device).post(*self.parcels(obs))
        self._arrived, self._started = None, (obs, Download([self._run()]))

    def __call__(self, obs: Fields) -> NDArray[np.int64]:
        if self._started is None or self._started[0] is not obs:
            self.start(obs)
        assert self._started is not None
        (actions,), self._started = self._started[1].wait(), None
        if (actions < 0).any():
            raise NotFiniteError
        return actions

    def on_device(self, obs: Mapping[str, Tensor]) -> Tensor:
        """The result is overwritten by the next call."""
        for name, tensor in obs.items():
            self._take(name, tensor)
        return self._run()

    def _take(self, name: str, tensor: Tensor) -> None:
        if name not in self._inputs:
            self._inputs[name] = torch.empty_like(tensor)
        self._inputs[name].copy_(tensor)

    def _best(self) -> Tensor:
        policy = self._policy
        ranked = scores(policy.head, policy.outputs(self._inputs), policy.cvar)
        value, action = policy.only_legal(ranked, self._inputs.get(MASK)).max(-1)
        return action.masked_fill_(~(value < torch.inf), -1)
