"""The class to give Stable-Baselines3 as `replay_buffer_class`."""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from fox_agent.errors import InvalidInputError, InvalidTypeError, Refusal
from fox_agent.io.archive import crc32, dumps_within, loads_within
from fox_agent.io.atomic import replacing
from fox_agent.replay.fields import as_array, cast_array
from fox_agent.replay.options import (
    MAX_ENVS,
    MAX_N_STEPS,
    SamplingOptions,
    checked_float,
    checked_int,
)
from fox_agent.replay.persistence import check_header, reporting_damage
from fox_agent.sb3.step_replay import StepReplay
from fox_kernels import replay_device

if TYPE_CHECKING:
    from fox_agent.sb3.hooks import GradientHooks

_FORMAT = "PrioritizedReplayBuffer"
_VERSION = 4  # 3 added the checksum, and 4 frames
_ARGUMENTS = ["observation_space", "action_space", "n_envs", "n_steps", "gamma"]
_ARGUMENTS += ["optimize_memory_usage", "handle_timeout_termination"]
_STOCK = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
_STACK_SEARCH_STEPS = 1_000  # how far `from_stock` looks for a step that shows the frame stacks
_WINDOW_SHARE = 0.25  # or else a fixed 50 batches of 256 would sweep SAC's first 12,800 steps


class PrioritizedReplayBuffer(ReplayBuffer):
    """Prioritized replay for SB3's off-policy algorithms, used with `PrioritizedReplayCallback`.

    SB3 supplies the arguments up to `optimize_memory_usage`. Give the others in the model's
    `replay_buffer_kwargs`.

    Args:
        handle_timeout_termination: Bootstrap at a time limit. Unlike in SB3's own buffer, this
            works together with `optimize_memory_usage`.
        n_steps: Length of the returns. By default the callback takes the model's.
        gamma: Discount of n-step returns. By default the callback takes the model's.
        seed: Seeds the draws. By default it follows from the model's seed.
        **options: The sampling options of `fox_agent.replay.PrioritizedReplay`. Here
            `window_share` is 0.25 by default, and beta follows the run's progress unless
            `beta_annealing_steps` gives a number of gradient steps.

    Attributes:
        indices: The ids of the latest batch, for an algorithm that updates priorities itself.
        weights: Its (B,) importance weights.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        inherited = set(vars(self))  # what a subclass has set already
        # The base constructor is skipped, because all it adds is its own arrays.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.n_envs = checked_int("n_envs", n_envs, 1, MAX_ENVS)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = handle_timeout_termination
        rows = checked_int("buffer_size", buffer_size, 1) // self.n_envs
        self.buffer_size = max(rows, 1 + self.optimize_memory_usage)
        self.n_steps = 1 if n_steps is None else checked_int("n_steps", n_steps, 1, MAX_N_STEPS)
        self.gamma = 0.99 if gamma is None else checked_float("gamma", gamma, 0, 1)
        self._given = {"n_steps": n_steps is not None, "gamma": gamma is not None}
        self._beta_by_progress = "beta_annealing_steps" not in options
        options.setdefault("window_share", _WINDOW_SHARE)

        shapes: Any = self.obs_shape
        self._keys = list(shapes) if isinstance(observation_space, spaces.Dict) else None
        parts = self._split(observation_space), self._split(shapes)
        if any(isinstance(shape, dict) for shape in parts[1]):
            raise InvalidInputError("Nested Dict observations are not supported, by SB3 either.")
        self._specs = [
            ((self.n_envs, *shape), np.dtype(space.dtype))
            for space, shape in zip(*parts, strict=True)
        ]
        self._action_dtype = np.dtype(self._maybe_cast_dtype(action_space.dtype))
        # The flags of a step on which no episode ends, already in the dtypes that are stored.
        self._none_done, zeros = [False] * self.n_envs, np.zeros((self.n_envs, 1), np.float32)
        self._flags_if_none_done: tuple[NDArray[Any], ...] = (zeros > 0, zeros, zeros)
        self._device = get_device(device)
        self._replay = StepReplay(
            self.buffer_size * self.n_envs,
            n_envs=self.n_envs,
            observation={
                key: (tuple(map(int, shape)), _torch_dtype(space.dtype))
                for key, space, shape in zip(self._keys or [""], *parts, strict=True)
            },
            action=((self.action_dim,), _torch_dtype(self._action_dtype)),
            compact=self.optimize_memory_usage,
            device=replay_device(self._device),
            # The model has just seeded NumPy's global generator, which its own buffers draw from.
            seed=int(np.random.randint(2**31 - 1)) if seed is None else seed,  # noqa: NPY002
            **options,
        )
        self.indices: Tensor | None = None
        self.weights: Tensor | None = None
        self._hooks: GradientHooks | None = None
        self._batches_since_update = 0
        self._warned = False
        self._own = {*vars(self), "_own"} - inherited  # others are a subclass's, and are pickled

    @property
    def device(self) -> torch.device:
        """Where batches are returned. Assigning it moves the items too, if it has a back end."""
        return self._device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        target = get_device(device)
        if (storage_device := replay_device(target)) != self._replay.device:
            self._replay = self._replay.copy_to(storage_device)
        self._device = target

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self._replay.steps % self.buffer_size

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self._replay.steps >= self.buffer_size

    @property
    def beta(self) -> float:
        return self._replay.beta

    @property
    def nbytes(self) -> int:
        """The bytes allocated for the steps. The first `add` decides whether frames are shared."""
        return self._replay.nbytes

    @classmethod
    def from_stock(cls, buffer: ReplayBuffer, **options: Any) -> Self:
        """Return a buffer with copies of the steps in one of SB3's own, all of one priority.

        `options` are the constructor's, and take the place of the stock buffer's values.
        """
        own = cls(**_stock_arguments(buffer) | options)
        rows = _stock_positions(buffer)
        # With optimized memory, what follows an episode's last step is the next one's first.
        ongoing = [row for row in rows[:_STACK_SEARCH_STEPS] if not buffer.dones[row].any()]
        for step in _stock_steps(buffer, ongoing[:1]):
            own._replay.detect_stacks(*own._parse_step(*step))
        for step in _stock_steps(buffer, rows):
            own.add(*step)
        return own

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every env, with the highest priority now in the buffer."""
        none_done = type(done) is np.ndarray and done.tolist() == self._none_done
        if not (none_done and self._replay.fast_add(obs, next_obs, action, reward)):
            step = obs, next_obs, action, reward
            self._replay.add(*self._parse_step(*step, done, infos))
            if none_done and self._keys is None:
                self._replay.prepare_fast_add(step)

    def _parse_step(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> tuple[dict[str, NDArray[Any]], NDArray[np.bool_]]:
        """Validate the arguments of `add`, and return them as `StepReplay.add` takes them."""
        column = (self.n_envs, 1)
        ended, terminal, timeout = self._flags_if_none_done
        if type(done) is not np.ndarray or done.tolist() != self._none_done:
            ended = terminal = _shaped("done", as_array("done", done).astype(bool), column, _BOOL)
            timeout = np.zeros(column, bool)
            for env, info in enumerate(infos if self.handle_timeout_termination else ()):
                if ended[env] and info.get("TimeLimit.truncated"):
                    timeout[env], ended[env] = True, False
        values = {
            "action": _shaped("action", action, (self.n_envs, self.action_dim), self._action_dtype),
            "reward": _shaped("reward", reward, column, _FLOAT32),
            "terminal": terminal,
            "timeout": timeout,
        }
        if self._keys is None:
            shape, dtype = self._specs[0]
            values["obs/"] = _shaped("obs", obs, shape, dtype)
            values["next/"] = _shaped("next_obs", next_obs, shape, dtype)
        else:
            values |= self._entries("obs", "obs", obs) | self._entries("next", "next_obs", next_obs)
        return values, ended

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw a batch, as the same named tuple that SB3's own buffers return."""
        ids, weights = self._replay.draw(batch_size, anneal=not self._beta_by_progress)
        samples = self._read(ids, env)
        if self._replay.device != self._device:
            weights = weights.to(self._device)
        self.indices, self.weights = ids, weights
        self._batches_since_update += 1
        if self._hooks is not None:
            self._hooks.begin(samples, ids, weights)
        elif self._batches_since_update > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                "The priorities of PrioritizedReplayBuffer are not being updated, and its weights "
                "are not being applied, nor the model's n_steps and gamma. "
                "Pass callback=PrioritizedReplayCallback() to learn().",
                stacklevel=2,
            )
        return samples

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Set priorities from TD errors. The callback does this at every gradient step."""
        self._replay.update_priorities(indices, errors)
        self._batches_since_update = 0

    def priorities(self, indices: Any) -> Tensor:
        """Return the priorities of some items, and 0 for those that are no longer stored."""
        return self._replay.priorities(indices)

    def metrics(self) -> dict[str, float]:
        return self._replay.metrics()

    def reset(self) -> None:
        self._replay.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for the model's `load_replay_buffer`.

        Unlike `save_replay_buffer`, this replaces an earlier file atomically. As there, a name
        without a suffix gets ".pkl".
        """
        with self._replay._lock, replacing(_with_suffix(path)) as file:
            pickle.dump(self, file, protocol=5)

    @staticmethod
    def load(
        path: str | os.PathLike[str], device: torch.device | str = "auto"
    ) -> PrioritizedReplayBuffer:
        """Read a file of `save` or `save_replay_buffer`. It is a pickle, so you must trust it.

        Unlike `load_replay_buffer`, this names the file in its errors.
        """
        target = _with_suffix(path)
        with reporting_damage(target), target.open("rb") as file:
            try:
                buffer = pickle.load(file)
            except MemoryError as error:
                if isinstance(error, Refusal):
                    raise
                raise ValueError("A length in it exceeds the memory.") from error
            if not isinstance(buffer, PrioritizedReplayBuffer) or "_replay" not in vars(buffer):
                raise ValueError("It holds something else.")
        buffer.device = device
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        """Return host data that names no private class, so that any device or release can load it.

        Pickle has no checksum, so this adds one. Everything but the rows and frames is pickled to
        bytes first, so that `__setstate__` can verify it before unpickling it.
        """
        replay = self._replay._shared_state()
        rows = replay["storage"].pop("rows").numpy()  # pickled without a copy
        stacks = replay["storage"]["frames"].values()
        blocks = [block.numpy() for stack in stacks for block in stack.pop("blocks")]
        contents = {
            "arguments": {name: getattr(self, name) for name in _ARGUMENTS},
            "given": self._given,
            "beta_by_progress": self._beta_by_progress,
            "replay": replay,
            "others": {k: v for k, v in vars(self).items() if k not in self._own},
        }
        state = {"contents": dumps_within(contents, self), "rows": rows, "blocks": blocks}
        return {"format": _FORMAT, "version": _VERSION, **state, "checksum": _checksum(state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with reporting_damage():
            check_header(state, _FORMAT, _VERSION)
            if state["version"] < 3:
                self._restore(state, state["replay"]["storage"]["rows"], [])
            elif state["checksum"] != _checksum(state):
                raise InvalidInputError(
                    "The saved replay is damaged: it does not match its checksum. "
                    "Use an earlier copy."
                )
            else:
                contents = loads_within(state["contents"], self)
                self._restore(contents, state["rows"], state.get("blocks", []))

    def _restore(
        self, contents: dict[str, Any], rows: NDArray[np.uint8], blocks: list[Any]
    ) -> None:
        replay = contents["replay"]
        check_header(replay, _FORMAT)
        options = dataclasses.asdict(SamplingOptions.from_saved(replay["options"]))
        keywords = contents["arguments"] | options | {"device": "cpu", "seed": 0}
        PrioritizedReplayBuffer.__init__(self, replay["capacity"], **keywords)
        storage = replay["storage"] | {"rows": torch.from_numpy(rows)}
        tensors = map(torch.from_numpy, blocks)
        for stack in storage.get("frames", {}).values():
            stack["blocks"] = [next(tensors) for _ in stack["kept"]]
        self._replay.load_state_dict(replay | {"storage": storage})
        self._given, self._beta_by_progress = dict(contents["given"]), contents["beta_by_progress"]
        vars(self).update(contents["others"])

    def __getattr__(self, name: str) -> Any:
        """Return SB3's arrays, such as `observations` and `rewards`, for reading."""
        if name in ("observations", "next_observations"):
            prefix = "obs" if name == "observations" else "next"
            if prefix == "obs" or not self.optimize_memory_usage:
                return self._join([self._replay.field(f"{prefix}/{k}") for k in self._keys or [""]])
        elif name == "actions":
            return self._replay.field("action")
        elif name in ("rewards", "timeouts"):
            return self._replay.field(name[:-1])[..., 0]
        elif name == "dones":
            return self._replay.field("terminal")[..., 0] + self.timeouts
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        """Return the rows at these positions, each from a random env, exactly as SB3 does."""
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))  # noqa: NPY002
        return self._read(self._replay.ids_of(np.asarray(batch_inds) * self.n_envs + envs), env)

    def _read(self, ids: Tensor, env: VecNormalize | None) -> Any:
        rescale = None if env is None else functools.partial(_normalized_rewards, env)
        steps = self._replay.read(ids, self.n_steps, self.gamma, rescale)
        obs, next_obs = steps.obs, steps.next_obs
        if env is not None and env.norm_obs:
            obs, next_obs = self._normalized(env, obs), self._normalized(env, next_obs)
        rest = [steps.action, steps.terminal, steps.reward, steps.discount]
        if self._replay.device != self._device or env is not None:
            obs, next_obs = ([t.to(self._device) for t in part] for part in (obs, next_obs))
            rest = [None if tensor is None else tensor.to(self._device) for tensor in rest]
        kind: Any = ReplayBufferSamples if self._keys is None else DictReplayBufferSamples
        return kind(self._join(obs), rest[0], self._join(next_obs), *rest[1:])

    def _normalized(self, env: VecNormalize, parts: list[Tensor]) -> list[Tensor]:
        arrays = env.normalize_obs(self._join([part.cpu().numpy() for part in parts]))
        return [torch.from_numpy(array) for array in self._split(arrays)]

    def _entries(self, prefix: str, name: str, obs: Any) -> dict[str, NDArray[Any]]:
        assert self._keys is not None
        if missing := [key for key in self._keys if key not in obs]:
            raise InvalidInputError(f"{name} lacks the keys {missing} of the observation space.")
        pairs = zip(self._keys, self._specs, strict=True)
        return {f"{prefix}/{k}": _shaped(f"{name}[{k!r}]", obs[k], *kind) for k, kind in pairs}

    def _split(self, obs: Any) -> list[Any]:
        return [obs] if self._keys is None else [obs[key] for key in self._keys]

    def _join(self, parts: list[Any]) -> Any:
        return parts[0] if self._keys is None else dict(zip(self._keys, parts, strict=True))


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    return Path(path) if Path(path).suffix else Path(f"{path}.pkl")


def _shaped(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    """Return the value in that dtype and shape. It may differ by dimensions of length 1."""
    array = value
    if type(array) is not np.ndarray or array.dtype is not dtype:
        array = cast_array(name, as_array(name, value), dtype)
    if array.shape == shape:
        return array
    if (*array.shape, 1) == shape:
        return array[..., None]
    if array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise InvalidInputError(f"{name} has shape {array.shape}, but must have {shape}.")
    return array.reshape(shape)


def _normalized_rewards(env: VecNormalize, rewards: Tensor) -> Tensor:
    normalized = env.normalize_reward(rewards.cpu().numpy()).astype(np.float32)
    return torch.from_numpy(normalized).to(rewards.device)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _checksum(state: dict[str, Any]) -> int:
    arrays = state["rows"], *state.get("blocks", ())
    return crc32([state["contents"], *(array.data for array in arrays)])


def _stock_arguments(buffer: ReplayBuffer) -> dict[str, Any]:
    """Return the constructor's arguments for a buffer like this stock one."""
    if type(buffer) not in _STOCK:  # a subclass, such as HER's, may mean something else by its rows
        raise InvalidTypeError(
            f"Only SB3's {', '.join(kind.__name__ for kind in _STOCK)} can be converted, not a "
            f"{type(buffer).__name__}. Read a saved one with the model's load_replay_buffer first."
        )
    names = ["observation_space", "action_space", "device", "n_envs", "optimize_memory_usage"]
    names += ["handle_timeout_termination", *["n_steps", "gamma"] * hasattr(buffer, "n_steps")]
    size = buffer.buffer_size * buffer.n_envs
    return {"buffer_size": size} | {name: getattr(buffer, name) for name in names}


def _stock_positions(buffer: ReplayBuffer) -> list[int]:
    """Return the filled rows, oldest first. With optimized memory, the one at `pos` is lost."""
    older = range(buffer.pos + buffer.optimize_memory_usage, buffer.buffer_size * buffer.full)
    return [*older, *range(buffer.pos)]


def _stock_steps(buffer: ReplayBuffer, rows: list[int]) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments of `add` for each of those rows."""
    for row in rows:
        if buffer.optimize_memory_usage:
            after = _row(buffer.observations, (row + 1) % buffer.buffer_size)
        else:
            after = _row(buffer.next_observations, row)
        infos = [{"TimeLimit.truncated": bool(flag)} for flag in buffer.timeouts[row]]
        outcome = buffer.actions[row], buffer.rewards[row], buffer.dones[row] > 0
        yield _row(buffer.observations, row), after, *outcome, infos


def _row(values: Any, row: int) -> Any:
    if isinstance(values, dict):
        return {key: part[row] for key, part in values.items()}
    return values[row]
