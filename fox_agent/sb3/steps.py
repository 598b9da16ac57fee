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
from fox_agent.replay.options import Options
from fox_agent.replay.storage import Layout, Storage
from fox_agent.sb3 import host
from fox_kernels.interface import Backend
from fox_kernels.state import Counter

Arrays = dict[str, NDArray[Any]]
Rescale = Callable[[Tensor], Tensor] | None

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
    """

    _FORMAT = "PrioritizedReplayBuffer"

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

        scalar = ((1,), torch.float32)
        layout = {"action": action, "terminal": scalar, "reward": scalar, "timeout": scalar}
        for names in (self._obs_names, self._next_names):
            layout |= dict(zip(names, observation.values(), strict=True))
        self._attach(Storage(capacity, layout, self._device))

    @property
    def steps(self) -> int:
        """How many times `add` has been called."""
        return max(0, self._head // self._envs - self._compact)

    def add(self, values: Arrays) -> None:
        """Store one step: the action, the scalars, and "obs/" and "next/" before each key.

        Each array has the envs first, and then the shape of its field.
        """
        with self._lock:
            if self._compact:
                self._add_compact(values)
            else:
                self._rows.write(self._head, self._envs, values)
                self._sampler.add(self._envs)
                self._head += self._envs
            self._ended = values["terminal"]
            if self._size < self._most:
                self._size += self._envs

    def cut(self) -> None:
        """End the running episodes as a time limit would, so that no n-step return passes them."""
        with self._lock:
            if self._size:
                self._mark_timeouts(np.flatnonzero(~self._ended))

    def draw(self, batch_size: int) -> tuple[Tensor, Tensor]:
        with self._lock:
            return self._draw(batch_size)[:2]

    def ids_of(self, slots: NDArray[np.int64]) -> Tensor:
        return self._as_ids(self._head - 1 - (self._head - 1 - slots) % self._capacity)

    def read(self, ids: Tensor, n_steps: int, gamma: float, rescale: Rescale) -> Steps:
        """The transitions that start at `ids`, with `rescale` applied to each one-step reward."""
        count = len(self._obs_names)
        with self._lock:
            if n_steps == 1 and not self._compact:
                action, terminal, reward, *both = self._read_whole(ids)
                reward = rescale(reward) if rescale else reward
                return Steps(both[:count], action, both[count:], terminal, reward, None)

            action, *obs = self._read_start(ids)
            newest = (self.steps - 1) * self._envs
            if rescale or self._on_card:
                returns = self._returns(ids, newest, n_steps, gamma, rescale)
            else:
                fields = [self._rows.on_host(name) for name in _SCALARS]
                returns = host.n_step_returns(ids, fields, self._envs, newest, n_steps, gamma)
            last, terminal, reward, discount = returns
            next_obs = self._next_obs(last)
        return Steps(obs, action, next_obs, terminal, reward, discount if n_steps > 1 else None)

    def field(self, name: str) -> NDArray[Any]:
        """One field of all rows, as (steps, envs, ...): a view on the host, or else a copy."""
        values = self._rows.on_host(name)
        return values.reshape(-1, self._envs, *values.shape[1:])

    def set_progress(self, fraction: float) -> None:
        """Put beta that share of the way to `beta_max`."""
        steps = round(min(max(fraction, 0), 1) * self._options.beta_annealing_steps)
        with self._lock:
            self._sampler.step(steps - self._beta_steps)
            self._beta_steps = steps

    def clear(self) -> None:
        """Also start again from the first row, since SB3 reads `pos` rows as the filled ones."""
        with self._lock:
            super().clear()
            self._state.counters[Counter.HEAD] = self._head = 0
            self._finals, self._expected = {}, []

    def moved(self, device: torch.device) -> StepReplay:
        state = self._borrowed_state()
        twin = StepReplay(self._capacity, **self._arguments(), **state["options"], device=device)
        twin.load_state_dict(state)
        return twin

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

    def _add_compact(self, values: Arrays) -> None:
        envs, obs = self._envs, [values[name] for name in self._obs_names]
        next_obs = [values.pop(name.replace("obs", "next", 1)) for name in self._obs_names]
        if self._expected:
            self._keep_finals(obs)
        else:
            self._sampler.add(envs, None, True)
            self._head += envs
        self._rows.write(self._head - envs, envs, values)
        self._sampler.release(torch.arange(self._head - envs, self._head, device=self._device))
        self._expected = [np.array(part) for part in next_obs]
        self._rows.write(self._head, envs, dict(zip(self._obs_names, next_obs, strict=True)))
        self._sampler.add(envs, None, True)
        self._head += envs
        while self._finals and next(iter(self._finals)) < self._head - self._capacity:
            del self._finals[next(iter(self._finals))]

    def _keep_finals(self, obs: list[NDArray[Any]]) -> None:
        """Set aside the next observations that a reset is about to overwrite."""
        reset = np.zeros(self._envs, bool)
        for expected, part in zip(self._expected, obs, strict=True):
            reset |= (expected != part).reshape(self._envs, -1).any(axis=1)
        cut_short = np.flatnonzero(reset & ~self._ended[:, 0])
        for env in cut_short.tolist():
            final = [torch.tensor(part[env]) for part in self._expected]
            self._finals[(self.steps - 1) * self._envs + env] = final
        self._mark_timeouts(cut_short)

    def _mark_timeouts(self, envs: NDArray[np.int64]) -> None:
        if len(envs):
            slots = ((self.steps - 1) * self._envs + envs) % self._capacity
            self._rows.scatter("timeout", slots, np.ones((len(envs), 1), np.float32))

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
        self._storage = self._rows = storage

        def reader(*names: str) -> Callable[[Tensor], list[Tensor]]:
            return self._backend.reader(storage.rows, [storage.columns[name] for name in names])

        self._read_start = reader("action", *self._obs_names)
        self._read_scalars = reader(*_SCALARS)
        self._read_next = reader(*self._next_names)
        self._read_whole = reader(
            "action", "terminal", "reward", *self._obs_names, *self._next_names
        )

    def _arguments(self) -> dict[str, Any]:
        """Without the device, which `moved` supplies."""
        return self._shape | {"compact": self._compact}

    def _extra_state(self) -> dict[str, Any]:
        return {
            "finals": dict(self._finals),
            "expected": [torch.tensor(part) for part in self._expected],
            "ended": torch.tensor(self._ended),
        }

    def _parse_extra_state(self, extra: Mapping[str, Any]) -> Any:
        expected = [part.numpy() for part in extra["expected"]]
        return dict(extra["finals"]), expected, extra["ended"].numpy().reshape(self._envs, 1)

    def _adopt(self, storage: Storage | None, extra: Any) -> None:
        super()._adopt(storage, extra)
        self._finals, self._expected, self._ended = extra
        self._beta_steps = int(self._state.counters[Counter.STEPS])
