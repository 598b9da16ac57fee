"""Steps envs whose tensors are on the card, with no step waiting for it.

Observations stay there. Rewards, flags and actions are read once, after a round's last step, and
only then do its transitions enter replay.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.model.policy import NotFiniteError
from fox_agent.agent.rollout.card_actor import CardActor
from fox_agent.agent.rollout.exploration import EpsilonGreedy
from fox_agent.agent.rollout.runner import EnvRunner, Step
from fox_agent.agent.spaces.layout import Layout
from fox_kernels.transfers import Download, upload

Tensors = dict[str, Tensor]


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
