"""One-step rows in Stable-Baselines3's order: the id of env e's step t is `t * n_envs + e`.

N-step returns are summed when a batch is read, as SB3 does, because VecNormalize scales and clips
each reward with the statistics of that moment.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.replay.base import BaseReplay
from fox_agent.replay.fields import as_ids
from fox_agent.replay.frames import FramePlan, Stacking, find_stacking, possible_stackings
from fox_agent.replay.memory import require_memory
from fox_agent.replay.options import SamplingOptions
from fox_agent.replay.sampler import DrawPlan
from fox_agent.replay.storage import Layout, Storage, host_dtype
from fox_agent.sb3.returns import host_returns
from fox_kernels.interface import Backend
from fox_kernels.state import Counter

Arrays = dict[str, NDArray[Any]]
Rescale = Callable[[Tensor], Tensor] | None

_CHUNK = 256  # stacks that are assembled at a time
_SCALARS = ("terminal", "reward", "timeout")


class StepBatch(NamedTuple):
    """A batch in SB3's shapes. The observations are lists, in the order of their keys."""

    obs: list[Tensor]
    action: Tensor
    next_obs: list[Tensor]
    terminal: Tensor
    reward: Tensor
    discount: Tensor | None


class StepReplay(BaseReplay):
    """The storage behind `PrioritizedReplayBuffer`.

    If `compact` (SB3's `optimize_memory_usage`), a row's next observation is the observation of the
    row one step on, and the newest rows hold only that. Where an episode was truncated and the next
    row starts another, the final observation is kept aside, on the host.

    Where observations are frame stacks, all of that is done with their frame numbers.
    """

    _FORMAT = "PrioritizedReplayBuffer"
    _READS_PER_ITEM = 2
    _fast_specs: tuple[Any, ...]  # the shapes and dtypes that `fast_add` takes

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
        super().__init__(capacity, SamplingOptions.from_keywords(options), device, seed, backend)
        self._layout_arguments = {"n_envs": n_envs, "observation": observation, "action": action}
        self._envs, self._compact = n_envs, compact
        self._max_size = capacity - compact * n_envs  # drawable items
        self._obs_names = [f"obs/{key}" for key in observation]
        self._next_names = self._obs_names if compact else [f"next/{key}" for key in observation]
        self._next_keys = {f"obs/{key}": f"next/{key}" for key in observation}
        self._final_obs: dict[int, list[Tensor]] = {}  # of truncated episodes, by id, if compact
        self._newest_obs: list[NDArray[Any]] = []  # the newest rows' observations, if compact
        self._ended = np.zeros((n_envs, 1), bool)  # which envs terminated on the newest step
        self._none_ended = self._ended

        self._specs = dict(zip(self._obs_names, observation.values(), strict=True))
        self._action = action
        self._candidates = {
            name: candidates
            for name, spec in self._specs.items()
            if (candidates := possible_stackings(*spec, n_envs, capacity))
        }
        # Until the first step shows the stacks, assume the smallest frames for the memory check.
        smallest = {
            name: max(candidates, key=lambda stacking: stacking.depth)
            for name, candidates in self._candidates.items()
        }
        self._set_storage(self._new_storage(smallest))
        self._stacks_detected = False

    @property
    def steps(self) -> int:
        """How many times `add` has been called."""
        self._finish_interrupted()
        return max(0, self._sampler.head // self._envs - self._compact)

    def add(self, values: Arrays, ended: NDArray[np.bool_]) -> None:
        """Store one step: the action, the scalars, and "obs/" and "next/" before each key.

        Each array has the envs first, and then the shape and dtype of its field. `ended` is
        "terminal" as flags.
        """
        with self._lock:
            if self._interrupted or self._forked:
                self._before_write()
            storage = self._rows
            if not (self._sampler.head or self._stacks_detected):
                storage = self._storage_for(values, ended)
            plans = {}
            for name, frames in storage.frames.items():
                after = self._next_keys[name]
                plan = frames.plan(
                    self._sampler.head, values[name], values[after], range(self._envs)
                )
                plans[name], values = plan, values | {name: plan.obs, after: plan.next_obs}
            final_obs = self._new_final_obs(values) if self._compact else None
            self._with_retry(
                self._store, storage, plans, self._sampler.head, values, ended, final_obs
            )

    def prepare_fast_add(self, step: Sequence[Any]) -> None:
        """Prepare `fast_add` for steps like this one, which `add` has accepted."""
        if self._fast_specs or self._compact or self._rows.frames or self._on_gpu:
            return
        views = [*map(self.field, (*self._obs_names, *self._next_names, "action", "reward"))]
        pairs = list(zip(views, step, strict=True))
        if all(type(given) is np.ndarray and given.dtype == view.dtype for view, given in pairs):
            self._views = [view.reshape(len(view), *given.shape) for view, given in pairs]
            self._views += [self.field("terminal"), self.field("timeout")]
            self._fast_specs = (*(each.shape for each in step), *(each.dtype for each in step))

    def fast_add(self, obs: Any, after: Any, action: Any, reward: Any) -> bool:
        """The fast path of `add`, for a step on which no episode ends. Return whether it applied.

        It is written out, since it runs at every env step.
        """
        if not type(obs) is type(after) is type(action) is type(reward) is np.ndarray or (
            obs.shape, after.shape, action.shape, reward.shape,
            obs.dtype, after.dtype, action.dtype, reward.dtype,
        ) != self._fast_specs:  # fmt: skip
            return False
        with self._lock:
            if self._interrupted or self._forked:
                return False
            self._with_retry(self._store_fast, self._sampler.head, obs, after, action, reward)
        return True

    def detect_stacks(self, values: Arrays, ended: NDArray[np.bool_]) -> None:
        """Lay out an empty buffer's frame stacks from this step, not from the first one added."""
        self._set_storage(self._storage_for(values, ended))
        self._stacks_detected = True

    def cut(self) -> None:
        """End the running episodes as a time limit would, so that no n-step return passes them."""
        with self._lock:
            self._before_write()
            if self._sampler.size:
                newest = (self.steps - 1) * self._envs
                self._mark_timeouts(newest + np.flatnonzero(~self._ended))

    def draw(self, batch_size: int, anneal: bool) -> tuple[Tensor, Tensor]:
        """Return a batch's ids and weights. With `anneal`, beta then moves one step."""
        with self._lock:
            if not anneal:
                return self._draw(batch_size)[:2]
            plan = self._sampler.plan(self._checked_batch_size(batch_size))
            return self._with_retry(self._draw_and_anneal, plan, self._sampler.beta_steps + 1)[:2]

    def ids_of(self, slots: NDArray[np.int64]) -> Tensor:
        return as_ids(self._sampler.ids_of(slots), self._device)

    def read(self, ids: Tensor, n_steps: int, gamma: float, rescale: Rescale) -> StepBatch:
        """Return the transitions that start at `ids`, with `rescale` applied to each reward."""
        count = len(self._obs_names)
        with self._lock:
            if self._interrupted:
                self._finish_interrupted()
            if n_steps == 1 and not self._compact:
                action, terminal, reward, *both = self._read_one_step(ids)
                reward = rescale(reward) if rescale else reward
                obs = self._assemble_stacks(both[:count])
                next_obs = self._assemble_stacks(both[count:])
                return StepBatch(obs, action, next_obs, terminal, reward, None)

            action, *obs = self._read_start(ids)
            newest = (self.steps - 1) * self._envs
            if rescale or self._on_gpu:
                returns = self._torch_returns(ids, newest, n_steps, gamma, rescale)
            else:
                fields = [self._rows.on_host(name) for name in _SCALARS]
                returns = host_returns(ids, fields, self._envs, newest, n_steps, gamma)
            last, terminal, reward, discount = returns
            obs, next_obs = self._assemble_stacks(obs), self._assemble_stacks(self._next_obs(last))
        return StepBatch(obs, action, next_obs, terminal, reward, discount if n_steps > 1 else None)

    def field(self, name: str) -> NDArray[Any]:
        """Return one field of all rows, as (steps, envs, ...): a view on the host, or a copy."""
        self._finish_interrupted()
        stack = self._rows.stacks.get(_obs_of(name))
        values = self._rows.on_host(name) if stack is None else self._whole_stacks(name, stack)
        return values.reshape(-1, self._envs, *values.shape[1:])

    def set_progress(self, fraction: float) -> None:
        """Anneal beta to that fraction of the way to `beta_max`, unless it is further already."""
        steps = round(min(max(fraction, 0), 1) * self._sampler.options.beta_annealing_steps)
        if steps > self._sampler.beta_steps:
            with self._lock:
                self._before_write()
                self._with_retry(self._sampler.anneal_to, steps)

    def copy_to(self, device: torch.device) -> StepReplay:
        state = self._shared_state()
        copy = StepReplay(self._capacity, **self._arguments(), **state["options"], device=device)
        copy.load_state_dict(state)
        return copy

    def _storage_for(self, values: Arrays, ended: NDArray[np.bool_]) -> Storage:
        """Return storage for this step's stacks. Terminal envs count only if all are terminal."""
        envs, stacks = ~ended[:, 0] | ended.all(), {}
        for name, candidates in self._candidates.items():
            obs, next_obs = values[name][envs], values[self._next_keys[name]][envs]
            if stacking := find_stacking(candidates, obs, next_obs):
                stacks[name] = stacking
        return self._rows if stacks == self._rows.stacks else self._new_storage(stacks)

    def _new_storage(self, stacks: Mapping[str, Stacking]) -> Storage:
        specs = self._specs | {name: stacking.row_field for name, stacking in stacks.items()}
        layout = {"action": self._action} | dict.fromkeys(_SCALARS, ((1,), torch.float32))
        for names in (self._obs_names, self._next_names):
            layout |= dict(zip(names, specs.values(), strict=True))
        return Storage(self._capacity, layout, self._device, stacks)

    def _whole_stacks(self, name: str, stack: Stacking) -> NDArray[Any]:
        size, advice = stack.depth * stack.frame_bytes, "Use sample, which reads only its rows."
        require_memory("A copy of every stack", self._capacity * size, torch.device("cpu"), advice)
        values = np.zeros((self._capacity, *stack.shape), host_dtype(stack.dtype))
        with self._lock:
            read = self._backend.reader(self._rows.rows, [self._rows.columns[name]])
            for first in range(0, self._sampler.used, _CHUNK):
                end = min(first + _CHUNK, self._sampler.used)
                slots = torch.arange(first, end, device=self._device)
                stacks = self._rows.frames[_obs_of(name)].read(self._backend, *read(slots))
                values[first:end] = stacks.cpu().numpy()
        return values

    def _assemble_stacks(self, parts: list[Tensor]) -> list[Tensor]:
        """Replace the frame numbers among an observation's parts by their stacks."""
        for name, frames in self._rows.frames.items():
            index = self._obs_names.index(name)
            parts[index] = frames.read(self._backend, parts[index])
        return parts

    def _torch_returns(
        self, ids: Tensor, newest: int, n_steps: int, gamma: float, rescale: Rescale
    ) -> list[Tensor]:
        """Like `host_returns`, in plain torch: for a GPU, and for rescaled rewards."""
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

    def _draw_and_anneal(self, plan: DrawPlan, steps: int) -> Any:
        drawn = self._sampler.draw(plan)
        self._sampler.anneal_to(steps)
        return drawn

    def _clear(self, window: Tensor) -> None:
        """Also restart from the first row, since SB3 takes the first `pos` rows as filled."""
        super()._clear(window)
        self._sampler.state.counters[Counter.HEAD] = self._sampler.head = 0
        self._final_obs, self._newest_obs = {}, []

    def _store(
        self,
        storage: Storage,
        plans: dict[str, FramePlan],
        first: int,
        values: Arrays,
        ended: Any,
        final_obs: dict[int, list[Tensor]] | None,
    ) -> None:
        if storage is not self._storage:
            self._set_storage(storage)
        for name, plan in plans.items():
            storage.frames[name].write(plan)
        if final_obs is not None:
            self._store_compact(first, values, ended, final_obs)
            return
        if self._sampler.head == first:
            self._rows.write(first, self._envs, values)
            self._sampler.add_until(first + self._envs)
        self._ended = ended
        if self._sampler.size < self._max_size:
            self._sampler.size += self._envs

    def _store_fast(self, first: int, *step: Any) -> None:
        sampler = self._sampler
        if sampler.head == first:
            row = first % self._capacity // self._envs
            obs, after, action, reward, terminal, timeout = self._views
            obs[row], after[row], action[row], reward[row] = step
            terminal[row] = timeout[row] = 0.0
            sampler.add_until(first + self._envs)
        self._ended = self._none_ended
        if sampler.size < self._max_size:
            sampler.size += self._envs

    def _store_compact(
        self, head: int, values: Arrays, ended: Any, final_obs: dict[int, list[Tensor]]
    ) -> None:
        """Complete the newest rows, which hold only observations, and start the next ones."""
        envs = self._envs
        next_obs = {name: values[after] for name, after in self._next_keys.items()}
        if not head:  # the first step has no newest rows yet
            head = envs
            self._sampler.add_until(head, held=True)
        if self._sampler.head == head:
            if final_obs:
                self._final_obs |= final_obs
                self._mark_timeouts(np.array(list(final_obs)))
            self._rows.write(head - envs, envs, {name: values[name] for name in self._rows.layout})
            self._sampler.release(torch.arange(head - envs, head, device=self._device))
            self._rows.write(head, envs, next_obs)
            self._sampler.add_until(head + envs, held=True)
        self._newest_obs, self._ended = [*map(np.array, next_obs.values())], ended
        while self._final_obs and next(iter(self._final_obs)) < self._sampler.head - self._capacity:
            del self._final_obs[next(iter(self._final_obs))]
        if self._sampler.size < self._max_size:
            self._sampler.size += envs

    def _new_final_obs(self, values: Arrays) -> dict[int, list[Tensor]]:
        """Return the next observations that a reset is about to overwrite, by their step's id."""
        reset = np.zeros(self._envs, bool)
        for expected, name in zip(self._newest_obs, self._obs_names, strict=False):
            if np.count_nonzero(differs := expected != values[name]):
                reset |= differs.reshape(self._envs, -1).any(axis=1)
        if not np.count_nonzero(reset):
            return {}
        newest = self._sampler.head - 2 * self._envs
        return {
            newest + env: [torch.tensor(part[env]) for part in self._newest_obs]
            for env in np.flatnonzero(reset & ~self._ended[:, 0]).tolist()
        }

    def _mark_timeouts(self, ids: NDArray[np.int64]) -> None:
        if len(ids):
            self._rows.scatter("timeout", ids % self._capacity, np.ones((len(ids), 1), np.float32))

    def _next_obs(self, ids: Tensor) -> list[Tensor]:
        if not self._compact:
            return self._read_next(ids)
        parts = self._read_next(ids + self._envs)
        for row, item in enumerate(ids.tolist() if self._final_obs else []):
            for part, final in zip(parts, self._final_obs.get(item, ()), strict=False):
                part[row] = final
        return parts

    def _set_storage(self, storage: Storage | None) -> None:
        assert storage is not None
        self._rows = storage
        self._fast_specs = ()

        def reader(*names: str) -> Callable[[Tensor], list[Tensor]]:
            return self._backend.reader(storage.rows, [storage.columns[name] for name in names])

        self._read_start = reader("action", *self._obs_names)
        self._read_scalars = reader(*_SCALARS)
        self._read_next = reader(*self._next_names)
        self._read_one_step = reader(
            "action", "terminal", "reward", *self._obs_names, *self._next_names
        )
        super()._set_storage(storage)

    def _arguments(self) -> dict[str, Any]:
        """Return the constructor's keywords, without the device, which `copy_to` supplies."""
        return self._layout_arguments | {"compact": self._compact}

    def _extra_state(self) -> dict[str, Any]:
        return {
            "finals": dict(self._final_obs),
            "expected": [torch.tensor(part) for part in self._newest_obs],
            "ended": torch.tensor(self._ended),
        }

    def _parse_extra_state(self, state: Mapping[str, Any]) -> Any:
        extra = state["extra"]
        expected = [part.numpy() for part in extra["expected"]]
        return dict(extra["finals"]), expected, extra["ended"].numpy().reshape(self._envs, 1)

    def _install(self, storage: Storage | None, extra: Any) -> None:
        self._set_storage(storage)
        self._final_obs, self._newest_obs, self._ended = extra


def _obs_of(name: str) -> str:
    return "obs/" + name.removeprefix("next/") if name.startswith("next/") else name
