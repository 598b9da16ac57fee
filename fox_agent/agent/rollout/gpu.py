"""Greedy actions on a card, queued ahead of the updates so that the envs step while it learns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.cuda_graph import Graphed
from fox_agent.agent.model.policy import NotFiniteError, Policy, scores
from fox_agent.agent.rollout.exploration import EpsilonGreedy
from fox_agent.agent.rollout.runner import EnvRunner, Step
from fox_agent.agent.spaces.layout import Fields, Layout
from fox_agent.agent.spaces.masks import MASK
from fox_kernels.transfers import Download, Parcel, Uploads, upload

Tensors = dict[str, Tensor]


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


class ResidentRound:
    """`EpsilonGreedy` in torch, from that object's state and back into it."""

    def __init__(
        self,
        runner: EnvRunner,
        layout: Layout,
        exploration: EpsilonGreedy,
        epsilon: float,
        seed: int,
    ) -> None:
        assert runner.device is not None
        self._runner, self._layout, self._exploration = runner, layout, exploration
        self._start = exploration._start_chance(epsilon)
        self._generator = torch.Generator(runner.device).manual_seed(seed)
        state, actions = exploration.state_dict(), layout.actions
        arrays = (
            state["runs"],
            state["paid"],
            exploration._thresholds,
            actions.sizes,
            actions.starts,
        )
        runs, self._paid, self._thresholds, self._sizes, self._starts = upload(
            [np.asarray(each) for each in arrays], runner.device
        )
        self._held, self._left = runs.unbind(-1)
        self._obs = {
            name: torch.as_tensor(part).to(runner.device) for name, part in runner.obs.items()
        }
        self._pairs: list[tuple[Tensors, Tensors]] = []
        self._records: list[list[Tensor]] = []

    def step(self, actor: CardActor) -> None:
        greedy, shape = actor.on_device(self._obs), self._layout.actions.shape
        draws = torch.rand(
            3, *greedy.shape, generator=self._generator, device=greedy.device
        ).double()
        begins = (self._left == 0) & (draws[0] < self._start)
        held = torch.where(begins, (draws[1] * self._sizes).long(), self._held)
        lengths = 1 + torch.searchsorted(self._thresholds, draws[2], right=True)
        left = torch.where(begins, lengths, self._left)
        random = left > 0
        choices, left = torch.where(random, held, greedy.clamp(min=0)), left - random.long()

        before = self._obs
        actions = (choices + self._starts).view(len(choices), *shape)
        obs, after, reward, terminated, truncated = self._runner.step_on_device(actions)
        over = terminated | truncated
        if self._exploration._adaptive:
            same = [(before[name] == after[name]).reshape(len(over), -1).all(1) for name in before]
            over = over | torch.stack(same).all(0) | (reward < self._paid)
            self._paid = reward.masked_fill(over | ~(left > 0).any(1), -torch.inf)
        self._held, self._left, self._obs = held, left * ~over.unsqueeze(1), obs
        self._pairs.append((before, after))
        self._records.append([choices, reward, terminated, truncated, random, begins, greedy < 0])

    def finish(self) -> Iterator[tuple[Step, NDArray[np.int64], NDArray[np.bool_]]]:
        """Each step, with its actions and the envs in which one was random."""
        if not self._records:
            return
        columns = [torch.stack(column) for column in zip(*self._records, strict=True)]
        seen = [*(each for pair in self._pairs for each in pair), self._obs]
        finite = torch.stack([_is_finite(each) for each in seen])
        state = [torch.stack([self._held, self._left], -1), self._paid, finite]
        *columns_here, unsound, runs, paid, are_finite = Download(columns + state).wait()
        self._runner.obs = self._obs  # type: ignore[assignment]
        if not are_finite.all():
            self._runner.flatten(self._layout.observations.nest(seen[are_finite.argmin()]))
        if unsound.any():
            raise NotFiniteError
        self._exploration.load_state_dict({"runs": runs, "paid": paid})
        for pair, *row in zip(self._pairs, *columns_here, strict=True):
            choices, reward, terminated, truncated, random, begins = row
            self._exploration._count(int(begins.sum()), int(random.sum()))
            before: Any = pair[0]
            after: Any = pair[1]
            rewards, flags, any_ended = self._runner.settle(reward, terminated, truncated)
            step = Step(before, rewards, after, flags[0], flags[1], flags[2], any_ended)
            yield step, choices, random.any(1)


def _is_finite(obs: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([part.isfinite().all() for part in obs.values()]).all()
