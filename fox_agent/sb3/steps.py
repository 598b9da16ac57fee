"""One-step rows in Stable-Baselines3's order: the id of env e's step t is `t * n_envs + e`.

N-step returns are summed when a batch is read, as SB3 does, because VecNormalize scales and clips
each reward with the statistics of that moment.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.replay.base import BaseReplay
from fox_agent.replay.frames import FramePlan, Stacking, find_stacking, stackings
from fox_agent.replay.memory import require_room
from fox_agent.replay.options import Options
from fox_agent.replay.storage import Layout, Storage, carrier
from fox_agent.replay.values import as_ids
from fox_agent.sb3 import host
from fox_kernels.interface import Backend
from fox_kernels.state import Counter

Arrays = dict[str, NDArray[Any]]
Rescale = Callable[[Tensor], Tensor] | None

_PIECE = 256  # stacks that are put together at a time
_SCALARS = ("terminal", "reward", "timeout")


class Steps(NamedTuple):
    """Rows as SB3 shapes them. The observations are lists, in the order of their keys."""

    obs: list[Tensor]
    action: Tensor
    next_obs: list[Tensor]
    terminal: Tensor
    reward: Tensor
    discount: Tensor | None


class StepReplay(BaseReplay):
    """The storage behind `PrioritizedReplayBuffer`.

    If `compact`, a row's next observation is the observation of the row one step on, and the newest
    row holds only that. Where an episode was cut short and the next row starts another, the true
    next observation is kept aside, on the host.

    Where observations are stacks, all of that is done with the numbers of their frames.
    """

    _FORMAT = "PrioritizedReplayBuffer"
    _READS = 2

    def __init__(
        self,
        capacity: int,
        *,
        n_envs: int,
        observation: Layout,
        action: tuple[tuple[int, ...], torch.dtype],
        compact: bool,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        backend: Backend | None = None,
        **options: Any,
    ) -> None:
        super().__init__(capacity, Options.from_keywords(options), device, seed, backend)
        self._shape = {"n_envs": n_envs, "observation": observation, "action": action}
        self._envs, self._compact = n_envs, compact
        self._most = capacity - compact * n_envs  # that can be drawn
        self._obs_names = [f"obs/{key}" for key in observation]
        self._next_names = self._obs_names if compact else [f"next/{key}" for key in observation]
        self._finals: dict[int, list[Tensor]] = {}
        self._expected: list[NDArray[Any]] = []  # the newest rows' observations, if compact
        self._ended = np.zeros((n_envs, 1), bool)  # which envs terminated on the newest step
        self._beta_steps = 0

        self._kinds = dict(zip(self._obs_names, observation.values(), strict=True))
        self._action = action
        self._ways = {
            name: ways
            for name, kind in self._kinds.items()
            if (ways := stackings(*kind, n_envs, capacity))
        }
        # Until a step shows what they are, only a buffer that could not fit in any way is refused.
        least = {name: max(ways, key=lambda way: way.depth) for name, ways in self._ways.items()}
        self._attach(self._new_storage(least))
        self._laid_out = False

    @property
    def steps(self) -> int:
        """How many times `add` has been called."""
        self._catch_up()
        return max(0, self._head // self._envs - self._compact)

    def add(self, values: Arrays, ended: NDArray[np.bool_]) -> None:
        """Store one step: the action, the scalars, and "obs/" and "next/" before each key.

        Each array has the envs first, and then the shape and dtype of its field. `ended` is
        "terminal" as flags.
        """
        with self._lock:
            self._prepare()
            storage = self._rows
            if not (self._head or self._laid_out):
                storage = self._storage_for(values, ended)
            plans = {}
            for name, frames in storage.frames.items():
                after = _next_of(name)
                plan = frames.plan(self._head, values[name], values[after], range(self._envs))
                plans[name], values = plan, values | {name: plan.obs, after: plan.next_obs}
            finals = self._new_finals(values) if self._compact else None
            self._surely(self._store, storage, plans, self._head, values, ended, finals)

    def lay_out(self, values: Arrays, ended: NDArray[np.bool_]) -> None:
        """Have this step, in place of the first one added, show an empty buffer its stacks."""
        self._attach(self._storage_for(values, ended))
        self._laid_out = True

    def cut(self) -> None:
        """End the running episodes as a time limit would, so that no n-step return passes them."""
        with self._lock:
            self._prepare()
            if self._size:
                newest = (self.steps - 1) * self._envs
                self._mark_timeouts(newest + np.flatnonzero(~self._ended))

    def draw(self, batch_size: int, anneal: bool) -> tuple[Tensor, Tensor]:
        """Ids and weights. With `anneal`, beta then moves one step."""
        with self._lock:
            if not anneal:
                return self._draw(batch_size)[:2]
            plan = self._plan(batch_size)
            return self._surely(self._draw_and_anneal, plan, self._beta_steps + 1)[:2]

    def ids_of(self, slots: NDArray[np.int64]) -> Tensor:
        return as_ids(self._head - 1 - (self._head - 1 - slots) % self._capacity, self._device)

    def read(self, ids: Tensor, n_steps: int, gamma: float, rescale: Rescale) -> Steps:
        """The transitions that start at `ids`, with `rescale` applied to each one-step reward."""
        count = len(self._obs_names)
        with self._lock:
            self._settle()
            if n_steps == 1 and not self._compact:
                action, terminal, reward, *both = self._read_whole(ids)
                reward = rescale(reward) if rescale else reward
                obs, next_obs = self._stacked(both[:count]), self._stacked(both[count:])
                return Steps(obs, action, next_obs, terminal, reward, None)

            action, *obs = self._read_start(ids)
            newest = (self.steps - 1) * self._envs
            if rescale or self._on_gpu:
                returns = self._returns(ids, newest, n_steps, gamma, rescale)
            else:
                fields = [self._rows.on_host(name) for name in _SCALARS]
                returns = host.n_step_returns(ids, fields, self._envs, newest, n_steps, gamma)
            last, terminal, reward, discount = returns
            obs, next_obs = self._stacked(obs), self._stacked(self._next_obs(last))
        return Steps(obs, action, next_obs, terminal, reward, discount if n_steps > 1 else None)

    def field(self, name: str) -> NDArray[Any]:
        """One field of all rows, as (steps, envs, ...): a view on the host, or else a copy."""
        self._catch_up()
        stack = self._rows.stacks.get(_obs_of(name))
        values = self._rows.on_host(name) if stack is None else self._whole_stacks(name, stack)
        return values.reshape(-1, self._envs, *values.shape[1:])

    def set_progress(self, fraction: float) -> None:
        """Put beta that share of the way to `beta_max`, unless it has got further."""
        steps = round(min(max(fraction, 0), 1) * self._options.beta_annealing_steps)
        with self._lock:
            self._prepare()
            self._surely(self._anneal, steps)

    def moved(self, device: torch.device) -> StepReplay:
        state = self._borrowed_state()
        twin = StepReplay(self._capacity, **self._arguments(), **state["options"], device=device)
        twin.load_state_dict(state)
        return twin

    def _storage_for(self, values: Arrays, ended: NDArray[np.bool_]) -> Storage:
        """A terminal step's next observation is judged only for want of another."""
        envs, stacks = ~ended[:, 0] | ended.all(), {}
        for name, ways in self._ways.items():
            if way := find_stacking(ways, values[name][envs], values[_next_of(name)][envs]):
                stacks[name] = way
        return self._rows if stacks == self._rows.stacks else self._new_storage(stacks)

    def _new_storage(self, stacks: Mapping[str, Stacking]) -> Storage:
        kinds = self._kinds | {name: way.links for name, way in stacks.items()}
        layout = {"action": self._action} | dict.fromkeys(_SCALARS, ((1,), torch.float32))
        for names in (self._obs_names, self._next_names):
            layout |= dict(zip(names, kinds.values(), strict=True))
        return Storage(self._capacity, layout, self._device, stacks)

    def _whole_stacks(self, name: str, stack: Stacking) -> NDArray[Any]:
        size, advice = stack.depth * stack.frame_bytes, "Use sample, which reads only its rows."
        require_room("A copy of every stack", self._capacity * size, torch.device("cpu"), advice)
        values = np.zeros((self._capacity, *stack.shape), carrier(stack.dtype))
        with self._lock:
            read = self._backend.reader(self._rows.rows, [self._rows.columns[name]])
            for first in range(0, self._used, _PIECE):
                slots = torch.arange(first, min(first + _PIECE, self._used), device=self._device)
                stacks = self._rows.frames[_obs_of(name)].read(self._backend, *read(slots))
                values[first : first + len(slots)] = stacks.cpu().numpy()
        return values

    def _stacked(self, parts: list[Tensor]) -> list[Tensor]:
        """Observations as the rows hold them, with each stack put together."""
        for name, frames in self._rows.frames.items():
            index = self._obs_names.index(name)
            parts[index] = frames.read(self._backend, parts[index])
        return parts

    def _returns(
        self, ids: Tensor, newest: int, n_steps: int, gamma: float, rescale: Rescale
    ) -> list[Tensor]:
        """What `host.n_step_returns` gives, on any device."""
        chain = ids[:, None] + self._envs * torch.arange(n_steps, device=self._device)
        columns = self._read_scalars(chain.view(-1))
        terminal, reward, timeout = (column.view_as(chain) for column in columns)
        stops = (terminal + timeout > 0) | (chain >= newest)
        inside = stops.cumsum(1) == stops  # no stop before this step
        end = inside.sum(1, keepdim=True) - 1
        powers = gamma ** torch.arange(n_steps + 1, dtype=torch.float32, device=self._device)
        reward = (rescale(reward) if rescale else reward) * powers[:-1]
        reward = torch.where(inside, reward, 0).sum(1, keepdim=True)
        return [chain.gather(1, end).view(-1), terminal.gather(1, end), reward, powers[end + 1]]

    def _draw_and_anneal(self, again: bool, plan: tuple[Any, ...], steps: int) -> Any:
        drawn = self._draw_planned(again, *plan)
        self._anneal(again, steps)
        return drawn

    def _anneal(self, again: bool, steps: int) -> None:
        if steps > self._beta_steps:
            self._sampler.step(steps - self._beta_steps)
            self._beta_steps = steps

    def _recount(self) -> None:
        super()._recount()
        self._beta_steps = int(self._state.counters[Counter.STEPS])

    def _empty(self, again: bool, window: Tensor) -> None:
        """Also start again from the first row, since SB3 reads `pos` rows as the filled ones."""
        super()._empty(again, window)
        self._state.counters[Counter.HEAD] = self._head = 0
        self._finals, self._expected = {}, []

    def _store(
        self,
        again: bool,
        storage: Storage,
        plans: dict[str, FramePlan],
        first: int,
        values: Arrays,
        ended: Any,
        finals: dict[int, list[Tensor]] | None,
    ) -> None:
        if storage is not self._storage:
            self._attach(storage)
        for name, plan in plans.items():
            storage.frames[name].write(plan)
        if finals is not None:
            self._store_compact(again, first, values, ended, finals)
            return
        if self._head == first:
            self._rows.write(first, self._envs, values)
            self._sampler.add(self._envs)
            self._head += self._envs
        self._ended = ended
        if self._size < self._most:
            self._size += self._envs

    def _store_compact(
        self, again: bool, head: int, values: Arrays, ended: Any, finals: dict[int, list[Tensor]]
    ) -> None:
        """Complete the newest rows, which hold only observations, and start the next ones."""
        envs = self._envs
        next_obs = {name: values[_next_of(name)] for name in self._obs_names}
        if not self._head:
            self._sampler.add(envs, None, True)
            self._head += envs
        head = head or envs
        if self._head == head:
            if finals:
                self._finals |= finals
                self._mark_timeouts(np.array(list(finals)))
            self._rows.write(head - envs, envs, {name: values[name] for name in self._rows.layout})
            if not (again and self._state.priority[(head - envs) % self._capacity] > 0):
                self._sampler.release(torch.arange(head - envs, head, device=self._device))
            self._rows.write(head, envs, next_obs)
            self._sampler.add(envs, None, True)
            self._head += envs
        self._expected, self._ended = [*map(np.array, next_obs.values())], ended
        while self._finals and next(iter(self._finals)) < self._head - self._capacity:
            del self._finals[next(iter(self._finals))]
        if self._size < self._most:
            self._size += envs

    def _new_finals(self, values: Arrays) -> dict[int, list[Tensor]]:
        """The next observations that a reset is about to overwrite, by their step's id."""
        reset = np.zeros(self._envs, bool)
        for expected, name in zip(self._expected, self._obs_names, strict=False):
            if np.count_nonzero(differs := expected != values[name]):
                reset |= differs.reshape(self._envs, -1).any(axis=1)
        if not np.count_nonzero(reset):
            return {}
        newest = self._head - 2 * self._envs
        return {
            newest + env: [torch.tensor(part[env]) for part in self._expected]
            for env in np.flatnonzero(reset & ~self._ended[:, 0]).tolist()
        }

    def _mark_timeouts(self, ids: NDArray[np.int64]) -> None:
        if len(ids):
            self._rows.scatter("timeout", ids % self._capacity, np.ones((len(ids), 1), np.float32))

    def _next_obs(self, ids: Tensor) -> list[Tensor]:
        if not self._compact:
            return self._read_next(ids)
        parts = self._read_next(ids + self._envs)
        for row, item in enumerate(ids.tolist() if self._finals else []):
            for part, final in zip(parts, self._finals.get(item, ()), strict=False):
                part[row] = final
        return parts

    def _attach(self, storage: Storage | None) -> None:
        assert storage is not None
        self._rows = storage

        def reader(*names: str) -> Callable[[Tensor], list[Tensor]]:
            return self._backend.reader(storage.rows, [storage.columns[name] for name in names])

        self._read_start = reader("action", *self._obs_names)
        self._read_scalars = reader(*_SCALARS)
        self._read_next = reader(*self._next_names)
        self._read_whole = reader(
            "action", "terminal", "reward", *self._obs_names, *self._next_names
        )
        self._storage = storage

    def _arguments(self) -> dict[str, Any]:
        """Without the device, which `moved` supplies."""
        return self._shape | {"compact": self._compact}

    def _extra_state(self) -> dict[str, Any]:
        return {
            "finals": dict(self._finals),
            "expected": [torch.tensor(part) for part in self._expected],
            "ended": torch.tensor(self._ended),
        }

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        extra = state["extra"]
        expected = [part.numpy() for part in extra["expected"]]
        return dict(extra["finals"]), expected, extra["ended"].numpy().reshape(self._envs, 1)

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        super()._adopt(storage, extra)
        self._finals, self._expected, self._ended = extra


def _next_of(name: str) -> str:
    return "next/" + name.removeprefix("obs/")


def _obs_of(name: str) -> str:
    return "obs/" + name.removeprefix("next/") if name.startswith("next/") else name
