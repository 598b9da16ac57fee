"""Acting on a GPU, with as few host-device synchronisations as possible."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.cuda_graph import GraphedFunction
from fox_agent.agent.model.policy import NotFiniteError, Policy
from fox_agent.agent.rollout.exploration import EpsilonGreedy
from fox_agent.agent.rollout.runner import EnvRunner, Step
from fox_agent.agent.spaces.layout import THRESHOLD, Fields, Layout
from fox_agent.agent.spaces.masks import MASK
from fox_kernels.transfers import Download, PendingUpload, Uploads, upload

Tensors = dict[str, Tensor]


class GpuActor:
    """Computes greedy actions asynchronously, for batches of one size.

    `start` queues the forward pass ahead of the updates, so the host can step the envs while the
    GPU learns. Calling the actor waits for the actions.
    """

    def __init__(self, policy: Policy, *, graphed: bool) -> None:
        self._policy, self._device = policy, policy.padding.device
        self._inputs: dict[str, Tensor] = {}  # a graph reads the same addresses each time
        run = self._greedy_actions
        self._run = GraphedFunction(run, self._device, "Acting") if graphed else run
        self._uploaded: Fields | None = None
        self._pending: tuple[Fields, Download] | None = None

    def uploads_for(self, obs: Fields) -> list[PendingUpload]:
        """Return the uploads of `obs`, for a caller to batch with its own before `start`."""

        def upload_for(name: str) -> PendingUpload:
            def on_arrival(tensor: Tensor) -> None:
                self._set_input(name, tensor)
                self._uploaded = obs

            return obs[name], on_arrival

        return [upload_for(name) for name in obs]

    def start(self, obs: Fields) -> None:
        """Queue the forward pass and the download of its actions, without waiting."""
        if self._uploaded is not obs:
            Uploads(self._device).post(*self.uploads_for(obs))
        self._uploaded, self._pending = None, (obs, Download([self._run()]))

    def __call__(self, obs: Fields) -> NDArray[np.int64]:
        if self._pending is None or self._pending[0] is not obs:
            self.start(obs)
        assert self._pending is not None
        (actions,), self._pending = self._pending[1].wait(), None
        if (actions < 0).any():
            raise NotFiniteError
        return actions

    def on_device(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Return actions on the device, -1 where a value is NaN. The next call overwrites them."""
        for name, tensor in obs.items():
            self._set_input(name, tensor)
        return self._run()

    def _set_input(self, name: str, tensor: Tensor) -> None:
        if name not in self._inputs:
            self._inputs[name] = torch.empty_like(tensor)
        self._inputs[name].copy_(tensor)

    @torch.no_grad()
    def _greedy_actions(self) -> Tensor:
        policy = self._policy
        ranked = policy.rank(policy.stage_outputs(self._inputs), self._inputs.get(THRESHOLD))
        value, action = policy.mask_illegal(ranked, self._inputs.get(MASK)).max(-1)
        return action.masked_fill_(~(value < torch.inf), -1)


class DeviceRollout:
    """One round of steps in envs on the GPU, with no synchronisation until `finish`.

    It reimplements `EpsilonGreedy` in torch, starting from that object's state and writing it back.
    """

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
        self._start_probability = exploration.start_probability(epsilon)
        self._generator = torch.Generator(runner.device).manual_seed(seed)
        state, actions = exploration.state_dict(), layout.actions
        arrays = (
            state["runs"],
            state["paid"],
            exploration.length_cdf,
            actions.sizes,
            actions.starts,
        )
        runs, self._last_rewards, self._length_cdf, self._sizes, self._starts = upload(
            [np.asarray(each) for each in arrays], runner.device
        )
        self._run_actions, self._steps_left = runs.unbind(-1)
        self._obs = {
            name: torch.as_tensor(part).to(runner.device) for name, part in runner.obs.items()
        }
        self._pairs: list[tuple[Tensors, Tensors]] = []
        self._records: list[list[Tensor]] = []

    def step(self, actor: GpuActor) -> None:
        greedy, shape = actor.on_device(self._obs), self._layout.actions.shape
        draws = torch.rand(
            3, *greedy.shape, generator=self._generator, device=greedy.device
        ).double()
        begins = (self._steps_left == 0) & (draws[0] < self._start_probability)
        run_actions = torch.where(begins, (draws[1] * self._sizes).long(), self._run_actions)
        lengths = 1 + torch.searchsorted(self._length_cdf, draws[2], right=True)
        steps_left = torch.where(begins, lengths, self._steps_left)
        random = steps_left > 0
        choices = torch.where(random, run_actions, greedy.clamp(min=0))
        steps_left = steps_left - random.long()

        before = self._obs
        actions = (choices + self._starts).view(len(choices), *shape)
        obs, after, reward, terminated, truncated = self._runner.step_on_device(actions)
        over = terminated | truncated
        if self._exploration.adaptive:
            same = [(before[name] == after[name]).reshape(len(over), -1).all(1) for name in before]
            over = over | torch.stack(same).all(0) | (reward < self._last_rewards)
            self._last_rewards = reward.masked_fill(over | ~(steps_left > 0).any(1), -torch.inf)
        self._run_actions = run_actions
        self._steps_left = steps_left * ~over.unsqueeze(1)
        self._obs = obs
        self._pairs.append((before, after))
        self._records.append([choices, reward, terminated, truncated, random, begins, greedy < 0])

    def finish(self) -> Iterator[tuple[Step, NDArray[np.int64], NDArray[np.bool_]]]:
        """Download and validate the round. Yield each step, its actions, and which were random."""
        if not self._records:
            return
        columns = [torch.stack(column) for column in zip(*self._records, strict=True)]
        seen = [*(each for pair in self._pairs for each in pair), self._obs]
        finite = torch.stack([_is_finite(each) for each in seen])
        state = [torch.stack([self._run_actions, self._steps_left], -1), self._last_rewards, finite]
        *host_columns, not_finite, runs, last_rewards, are_finite = Download(columns + state).wait()
        self._runner.obs = self._obs  # type: ignore[assignment]
        if not are_finite.all():  # `flatten` raises the error that names the bad entry
            self._runner.flatten(self._layout.observations.nest(seen[are_finite.argmin()]))
        if not_finite.any():
            raise NotFiniteError
        self._exploration.load_state_dict({"runs": runs, "paid": last_rewards})
        for pair, *row in zip(self._pairs, *host_columns, strict=True):
            choices, reward, terminated, truncated, random, begins = row
            self._exploration.count_runs(int(begins.sum()), int(random.sum()))
            before: Any = pair[0]
            after: Any = pair[1]
            rewards, flags, any_ended = self._runner.check_step(reward, terminated, truncated)
            terminated, truncated, valid, _ = flags
            step = Step(before, rewards, after, terminated, truncated, valid, any_ended)
            yield step, choices, random.any(1)


def _is_finite(obs: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([part.isfinite().all() for part in obs.values()]).all()
