"""Steps a vector env in any autoreset mode, and marks the steps that only reset as invalid."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.rollout.serialization import pack, unpack
from fox_agent.agent.rollout.wrappers import observation_error, set_shaping_gamma
from fox_agent.agent.spaces.layout import (
    MEMORY,
    THRESHOLD,
    Fields,
    Layout,
    ObservationLayout,
    init_stacks,
    push_stacks,
)
from fox_agent.agent.spaces.masks import MASK, masks_from_info
from fox_agent.agent.spaces.memory import Memory
from fox_agent.errors import InvalidInputError
from fox_kernels.nn.jit import kernel

_MAX_REWARD = 1e30  # leaves headroom in float32 for discounted sums
_STATELESS_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


class Step(NamedTuple):
    """One step of every env. Where `valid` is False the env only reset, and the reward is 0."""

    obs: Fields
    reward: NDArray[np.float64]
    next_obs: Fields
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    any_ended: bool


class EnvRunner:
    """Steps a vector env, validates its results, and adds history stacks and action masks.

    Args:
        layout: The env's own layout, without history or masks.
        history: How many observations are stacked.
        masked: Whether observations come with the env's action masks.
        gamma: The discount under which rewards will be summed, for an env that shapes them.
        owned: Whether `close` closes the env.
        partial_resets: Whether `reset` may leave out envs, which then idle.

    Attributes:
        obs: The current observations.
        device: The device of the env's actions, if it takes them as tensors.
        can_stay_on_device: Whether `step_on_device` supports this env.
        first_thresholds: If set, it gives (count, 1) thresholds for episodes that start. They are
            then a field of the observations, which falls by each reward.
        memory: If set, its summaries of each episode are a field too.
    """

    def __init__(
        self,
        env: VectorEnv,
        layout: Layout,
        history: int = 1,
        masked: bool = False,
        *,
        gamma: float = 1.0,
        owned: bool = True,
        partial_resets: bool = False,
    ) -> None:
        self.env = env
        self.count = env.num_envs
        self.obs: Fields = {}
        self.device: torch.device | None = None
        self.can_stay_on_device = False
        self.first_thresholds: Callable[[int], NDArray[np.float32]] | None = None
        self.memory: Memory | None = None
        self._restore_gamma = set_shaping_gamma(env, gamma)
        self._layout, self._history, self._masked = layout, history, masked
        self._owned = owned
        self._partial_resets = partial_resets
        self._resetting = np.zeros(self.count, dtype=bool)
        # The attribute comes first: vector envs of one env class can share a metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None)
        self._mode = AutoresetMode(mode or env.metadata.get("autoreset_mode", "NextStep"))

    def reset(self, seed: int, needed: int | None = None) -> None:
        """Start new episodes, in the first `needed` envs at least."""
        options: dict[str, Any] = {}
        wanted = np.ones(self.count, dtype=bool)
        if self._partial_resets and self.obs and needed is not None:
            options["options"] = {"reset_mask": (wanted := np.arange(self.count) < needed)}
        self.obs = self._reset(wanted, seed=seed, **options)
        remembered = {} if self.memory is None else {MEMORY: self.memory.start(self.obs)}
        if self._history > 1:
            self.obs = init_stacks(self.obs, self._history)
        self.obs |= remembered
        if self.first_thresholds is not None:
            self.obs[THRESHOLD] = self.first_thresholds(self.count)
        self._resetting = np.zeros(self.count, dtype=bool)

    def step(self, choices: NDArray[np.int64]) -> Step:
        actions: Any = self._layout.actions.to_env(choices)
        if self.device is not None:
            actions = torch.from_numpy(actions).to(self.device)
        raw, *outcome, info = self._call(self.env.step, actions)
        if self.device is not None:
            outcome, info = _to_numpy(outcome), _masks_to_numpy(info)
        was_resetting = self._resetting
        rewards, flags, any_ended = self.check_step(*outcome)
        terminated, truncated, valid, ended = flags
        before = self.obs
        self.obs = after = self.flatten(raw)
        same_step_reset = any_ended and self._mode is AutoresetMode.SAME_STEP
        if self._masked:
            is_over = ended & (not same_step_reset)
            after[MASK] = masks_from_info(
                info, np.ones_like(ended), self._layout.actions.sizes, is_over
            )
        is_first = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            is_first = was_resetting
        elif same_step_reset:
            after = {name: array.copy() for name, array in after.items()}
            for index in np.flatnonzero(ended):
                for name, final in self._final_observation(info, index).items():
                    after[name][index] = final[0]
            if self._masked:
                after[MASK][ended] = self._final_masks(info, ended)[ended]
        elif any_ended:
            self.obs = self._reset(ended, options={"reset_mask": ended})
            if self._masked:
                self.obs[MASK][~ended] = after[MASK][~ended]
        if self.memory is not None:
            remembered = self.memory.after(before[MEMORY], choices, rewards, after)
            restarted = self.memory.restarted(remembered, self.obs, is_first)
        if self._history > 1:
            stacks = push_stacks(before, self.obs, is_first)
            self.obs, after = stacks, stacks if after is self.obs else push_stacks(before, after)
        if self.memory is not None:
            after, self.obs = after | {MEMORY: remembered}, self.obs | {MEMORY: restarted}
        if self.first_thresholds is not None:
            after = after | {THRESHOLD: before[THRESHOLD] - rewards.astype(np.float32)[:, None]}
            self.obs = self.obs | {THRESHOLD: after[THRESHOLD].copy()}
            if is_first.any():
                self.obs[THRESHOLD][is_first] = self.first_thresholds(int(is_first.sum()))
        return Step(before, rewards, after, terminated, truncated, valid, any_ended)

    def step_on_device(self, actions: Tensor) -> tuple[Any, ...]:
        """Step without synchronising. Pass the reward and flags to `check_step` later.

        Return the observations to act on, the transitions' next observations, the reward,
        `terminated` and `truncated`.
        """
        raw, reward, terminated, truncated, info = self.env.step(actions)
        observations = self._layout.observations
        obs = after = _copy_tensors(observations, raw, self.count)
        reward = reward.to(torch.float64, copy=True).view(self.count)
        flags = [
            each.to(torch.bool, copy=True).view(self.count) for each in (terminated, truncated)
        ]
        if self._mode is AutoresetMode.SAME_STEP:
            final = _copy_tensors(observations, info["final_obs"], self.count)
            after = _select_rows(flags[0] | flags[1], final, obs)
        return obs, after, reward, *flags

    def check_step(self, reward: Any, terminated: Any, truncated: Any) -> tuple[Any, Any, bool]:
        """Validate a step's rewards, and blank the envs that only reset.

        Return the rewards, the flags (terminated, truncated, valid, ended), and whether any ended.
        """
        rewards = np.asarray(reward, np.float64).reshape(self.count).copy()
        flags = np.empty((4, self.count), np.bool_)
        flags[0], flags[1] = terminated, truncated
        any_ended, all_in_range = _complete_flags(rewards, flags, self._resetting)
        if not all_in_range:
            raise _bad_reward(rewards)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = flags[3]
        return rewards, flags, any_ended

    def close(self) -> None:
        if self._owned:
            self.env.close()
        else:
            self._restore_gamma()

    def state_dict(self) -> dict[str, Any] | None:
        """Return the envs' state, or None if they cannot save it."""
        envs = self._stateful_envs()
        if not envs or not self.obs:
            return None
        states = [env.state_dict() for env in envs]
        try:
            states = pack(states)
        except TypeError as error:
            warnings.warn(
                f"The env's state is not saved, since {error}, so a resumed run starts new "
                "episodes. Keep its state_dict to numbers, text, arrays, lists, tuples and dicts.",
                stacklevel=2,
            )
            return None
        return {
            "envs": states,
            "obs": {name: torch.as_tensor(part).cpu().clone() for name, part in self.obs.items()},
            "resetting": self._resetting.tolist(),
        }

    def restore(self, state: dict[str, Any] | None) -> bool:
        """Load a state into envs that were just reset. Return False if it does not match them."""
        envs = self._stateful_envs()
        if state is None or (len(envs), self.count) != (
            len(state["envs"]),
            len(state["resetting"]),
        ):
            return False
        try:
            for env, saved in zip(envs, state["envs"], strict=True):
                env.load_state_dict(unpack(saved))
        except ValueError:  # the env's data or options changed, so start new episodes
            return False
        self.obs = {name: tensor.cpu().numpy() for name, tensor in state["obs"].items()}
        self._resetting = np.array(state["resetting"])
        return True

    def _reset(self, wanted: NDArray[np.bool_], **options: Any) -> Fields:
        obs, info = self._call(self.env.reset, **options)
        fields = self.flatten(obs)
        if self._masked:
            info = _masks_to_numpy(info)
            fields[MASK] = masks_from_info(info, wanted, self._layout.actions.sizes, ~wanted)
        if not self.obs and (device := _device_of(self._layout.observations, obs)):
            self.obs = fields
            self._probe_tensor_actions(device)
            return self._reset(wanted, **options)
        return fields

    def _probe_tensor_actions(self, device: torch.device) -> None:
        """Find out with one step whether an env that returns tensors also takes them."""
        layout, legal = self._layout, self.obs.get(MASK)
        shape = self.count, len(layout.actions.sizes)
        choices = np.zeros(shape, np.int64) if legal is None else legal.argmax(-1)
        actions = torch.from_numpy(layout.actions.to_env(choices)).to(device)
        try:
            _, *outcome, info = self.env.step(actions)
        except Exception:  # it takes arrays, and any other failure recurs at the first real step
            return
        self.device = device
        resets_itself = self._mode is AutoresetMode.NEXT_STEP or (
            self._mode is AutoresetMode.SAME_STEP
            and isinstance(info, dict)
            and _device_of(layout.observations, info.get("final_obs")) == device
        )
        self.can_stay_on_device = (
            resets_itself
            and all(isinstance(each, Tensor) and each.device == device for each in outcome)
            and not (self._masked or self._history > 1)
            and all(leaf.kind != "discrete" for leaf in layout.observations.leaves.values())
        )

    def _final_masks(self, info: Any, ended: NDArray[np.bool_]) -> NDArray[np.bool_]:
        is_list = isinstance(info, list)
        final = [each.get("final_info") for each in info] if is_list else info.get("final_info", {})
        final = list(final) if isinstance(final, np.ndarray) else final
        return masks_from_info(final, ended, self._layout.actions.sizes, ended)

    def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call the env. If it fails to stack a misshapen observation, name that observation."""
        try:
            return method(*args, **options)
        except (ValueError, TypeError, LookupError) as failure:
            # Private, but `SyncVectorEnv` keeps the unstacked observations nowhere else.
            vector: Any = self.env.unwrapped
            for index, obs in enumerate(getattr(vector, "_env_obs", ())):
                try:
                    if obs is not None:
                        self._layout.observations.check_single(obs)
                except InvalidInputError as error:
                    raise observation_error(vector.envs[index], error) from failure
            raise

    def flatten(self, batch: Any) -> Fields:
        try:
            fields = self._layout.observations.flatten(batch)
        except InvalidInputError as error:
            raise observation_error(self.env, error) from None
        if (rows := len(next(iter(fields.values())))) != self.count:
            raise observation_error(self.env, f"it has {rows} rows, for {self.count} envs.")
        return fields

    def _final_observation(self, info: Any, index: Any) -> Fields:
        """Return the final observation of an env that reset in the same step."""
        observations = self._layout.observations
        try:
            if isinstance(info, list):
                final = info[index]["final_obs"]
            elif self.device is not None and _device_of(observations, info["final_obs"]):
                parts = observations.unnest(info["final_obs"])
                final = observations.nest({name: part[index] for name, part in parts.items()})
            else:
                final = info["final_obs"][index]
        except KeyError:
            raise InvalidInputError(
                "The vector env resets in the same step, but its info has no 'final_obs'. Keep "
                "that key, or use another autoreset mode."
            ) from None
        try:
            return observations.flatten_maybe_single(final)[0]
        except InvalidInputError as error:
            raise observation_error(self.env, error) from None

    def _stateful_envs(self) -> list[Any]:
        """Return the objects that together save all the envs' state, or [] if any cannot."""
        envs: list[Any] = [self.env]
        if type(self.env) is SyncVectorEnv and self._mode is not AutoresetMode.NEXT_STEP:
            envs = [_without_stateless_wrappers(env) for env in self.env.envs]
        methods = ("state_dict", "load_state_dict")
        return envs if all(hasattr(env, name) for env in envs for name in methods) else []


def _without_stateless_wrappers(env: gym.Env) -> gym.Env:
    while isinstance(env, _STATELESS_WRAPPERS):
        env = env.env
    return env


@kernel
def _complete_flags(
    rewards: NDArray[np.float64], flags: NDArray[np.bool_], resetting: NDArray[np.bool_]
) -> tuple[bool, bool]:
    """Complete the rows of `flags`: terminated, truncated, valid and ended.

    In place, zero the reward of an autoreset step, and clear `truncated` where `terminated` is set.

    Return whether any episode ended, and whether all rewards are in range.
    """
    any_ended, all_in_range = False, True
    for env in range(len(rewards)):
        valid = not resetting[env]
        terminated, ended = valid and flags[0, env], valid and (flags[0, env] or flags[1, env])
        flags[0, env], flags[1, env] = terminated, ended and not terminated
        flags[2, env], flags[3, env] = valid, ended
        rewards[env] = rewards[env] if valid else 0.0
        any_ended |= ended
        all_in_range &= abs(rewards[env]) <= _MAX_REWARD
    return any_ended, all_in_range


def _bad_reward(rewards: NDArray[np.float64]) -> ValueError:
    index = int(np.argmin(np.abs(rewards) <= _MAX_REWARD))
    value = "NaN" if np.isnan(rewards[index]) else rewards[index]
    return InvalidInputError(
        f"Env {index} returned a reward of {value}. Rewards must be finite, and within 1e30: "
        "fix the env, or the data that it reads."
    )


def _device_of(layout: ObservationLayout, batch: Any) -> torch.device | None:
    """Return the device of a batch whose parts are all tensors on one device, or else None."""
    try:
        parts = layout.unnest(batch).values()
    except InvalidInputError:
        return None
    devices = {part.device if isinstance(part, Tensor) else None for part in parts}
    return devices.pop() if len(devices) == 1 else None


def _to_numpy(values: Sequence[Any]) -> list[Any]:
    return [each.numpy(force=True) if isinstance(each, Tensor) else each for each in values]


def _masks_to_numpy(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    names = [name for name in (MASK, f"_{MASK}") if name in info]
    return info | dict(zip(names, _to_numpy([info[name] for name in names]), strict=True))


def _copy_tensors(layout: ObservationLayout, batch: Any, count: int) -> dict[str, Tensor]:
    """Copy observations, since the env may reuse its tensors. Only their shapes are checked."""
    fields = {}
    for name, part in layout.unnest(batch).items():
        leaf = layout.leaves[name]
        if part.shape != (count, *leaf.shape):
            raise InvalidInputError(
                f"The env gave observations shaped {tuple(part.shape)}, but its space says "
                f"{(count, *leaf.shape)}."
            )
        fields[name] = part.detach().to(getattr(torch, leaf.dtype), copy=True).contiguous()
    return fields


def _select_rows(
    rows: Tensor, first: dict[str, Tensor], second: dict[str, Tensor]
) -> dict[str, Tensor]:
    return {
        name: part.where(rows.view(-1, *[1] * (part.dim() - 1)), second[name])
        for name, part in first.items()
    }
