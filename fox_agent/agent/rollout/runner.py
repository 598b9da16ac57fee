"""Steps a vector env in any autoreset mode, and gives back its real transitions."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.rollout.wrappers import bad_observation
from fox_agent.agent.spaces.layout import Fields, Layout, ObservationLayout, begun, pushed
from fox_agent.agent.spaces.masks import MASK, masks_in
from fox_agent.errors import InvalidInputError
from fox_kernels.nn.jit import kernel

_LARGEST_REWARD = 1e30  # leaves float32 room for discounted sums
_STATELESS_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)

_NUMPY = "__numpy__"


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
    """Holds `obs`, the observations on which the envs await an action.

    Args:
        layout: The env's own.
        history: How many observations are stacked.
        masked: Whether observations come with the env's action masks.
        resets_some: Whether envs that are left out of a `reset` stand still.

    Attributes:
        device: Where the env takes its actions, if it takes them as tensors.
        can_stay_on_device: Whether `step_on_device` serves this env.
    """

    def __init__(
        self,
        env: VectorEnv,
        layout: Layout,
        history: int = 1,
        masked: bool = False,
        *,
        owned: bool = True,
        resets_some: bool = False,
    ) -> None:
        self.env = env
        self.count = env.num_envs
        self.obs: Fields = {}
        self.device: torch.device | None = None
        self.can_stay_on_device = False
        self._layout, self._history, self._masked = layout, history, masked
        self._owned = owned
        self._resets_some = resets_some
        self._resetting = np.zeros(self.count, dtype=bool)
        # The attribute comes first: vector envs of one env class can share a metadata dict.
        mode = getattr(env.unwrapped, "autoreset_mode", None)
        self._mode = AutoresetMode(mode or env.metadata.get("autoreset_mode", "NextStep"))

    def reset(self, seed: int, needed: int | None = None) -> None:
        """Start new episodes, in the first `needed` envs at least."""
        options: dict[str, Any] = {}
        wanted = np.ones(self.count, dtype=bool)
        if self._resets_some and self.obs and needed is not None:
            options["options"] = {"reset_mask": (wanted := np.arange(self.count) < needed)}
        self.obs = self._reset(wanted, seed=seed, **options)
        if self._history > 1:
            self.obs = begun(self.obs, self._history)
        self._resetting = np.zeros(self.count, dtype=bool)

    def step(self, choices: NDArray[np.int64]) -> Step:
        actions: Any = self._layout.actions.to_env(choices)
        if self.device is not None:
            actions = torch.from_numpy(actions).to(self.device)
        raw, *outcome, info = self._call(self.env.step, actions)
        if self.device is not None:
            outcome, info = on_host(outcome), masks_on_host(info)
        was_resetting = self._resetting
        rewards, flags, any_ended = self.settle(*outcome)
        terminated, truncated, valid, ended = flags
        before = self.obs
        self.obs = after = self.flatten(raw)
        resets_at_once = any_ended and self._mode is AutoresetMode.SAME_STEP
        if self._masked:
            is_over = ended & (not resets_at_once)
            after[MASK] = masks_in(info, np.ones_like(ended), self._layout.actions.sizes, is_over)
        is_first = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            is_first = was_resetting
        elif resets_at_once:
            after = {name: array.copy() for name, array in after.items()}
            for index in np.flatnonzero(ended):
                for name, final in self._final(info, index).items():
                    after[name][index] = final[0]
            if self._masked:
                after[MASK][ended] = self._final_masks(info, ended)[ended]
        elif any_ended:
            self.obs = self._reset(ended, options={"reset_mask": ended})
            if self._masked:
                self.obs[MASK][~ended] = after[MASK][~ended]
        if self._history > 1:
            stacks = pushed(before, self.obs, is_first)
            self.obs, after = stacks, stacks if after is self.obs else pushed(before, after)
        return Step(before, rewards, after, terminated, truncated, valid, any_ended)

    def step_on_device(self, actions: Tensor) -> tuple[Any, ...]:
        """A step that reads no value. Its reward and flags must later go through `settle`.

        Gives the new observations, those that followed the actions, and the reward and flags.
        """
        raw, reward, terminated, truncated, info = self.env.step(actions)
        observations = self._layout.observations
        obs = after = copied(observations, raw, self.count)
        reward = reward.to(torch.float64, copy=True).view(self.count)
        flags = [
            each.to(torch.bool, copy=True).view(self.count) for each in (terminated, truncated)
        ]
        if self._mode is AutoresetMode.SAME_STEP:
            final = copied(observations, info["final_obs"], self.count)
            after = where(flags[0] | flags[1], final, obs)
        return obs, after, reward, *flags

    def settle(self, reward: Any, terminated: Any, truncated: Any) -> tuple[Any, Any, bool]:
        """The rewards, the flags (terminated, truncated, valid, ended), and whether any ended."""
        rewards = np.asarray(reward, np.float64).reshape(self.count).copy()
        flags = np.empty((4, self.count), np.bool_)
        flags[0], flags[1] = terminated, truncated
        any_ended, all_fit = _settle(rewards, flags, self._resetting)
        if not all_fit:
            raise _bad_reward(rewards)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = flags[3]
        return rewards, flags, any_ended

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def state_dict(self) -> dict[str, Any] | None:
        """None if the envs cannot save their state."""
        envs = self._saveable()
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
        """Put envs that were just reset back where they were, if they are the same envs."""
        envs = self._saveable()
        if state is None or (len(envs), self.count) != (
            len(state["envs"]),
            len(state["resetting"]),
        ):
            return False
        try:
            for env, saved in zip(envs, state["envs"], strict=True):
                env.load_state_dict(unpack(saved))
        except ValueError:  # other data or options: new episodes are the right way to go on
            return False
        self.obs = {name: tensor.cpu().numpy() for name, tensor in state["obs"].items()}
        self._resetting = np.array(state["resetting"])
        return True

    def _reset(self, wanted: NDArray[np.bool_], **options: Any) -> Fields:
        obs, info = self._call(self.env.reset, **options)
        fields = self.flatten(obs)
        if self._masked:
            info = masks_on_host(info)
            fields[MASK] = masks_in(info, wanted, self._layout.actions.sizes, ~wanted)
        if not self.obs and (device := device_of(self._layout.observations, obs)):
            self.obs = fields
            self._try_tensors(device)
            return self._reset(wanted, **options)
        return fields

    def _try_tensors(self, device: torch.device) -> None:
        """Nothing declares what an env that gives tensors takes, so it is asked with one step."""
        layout, legal = self._layout, self.obs.get(MASK)
        shape = self.count, len(layout.actions.sizes)
        choices = np.zeros(shape, np.int64) if legal is None else legal.argmax(-1)
        actions = torch.from_numpy(layout.actions.to_env(choices)).to(device)
        try:
            _, *outcome, info = self.env.step(actions)
        except Exception:  # it takes arrays; or else the first real step will fail too
            return
        self.device = device
        resets_itself = self._mode is AutoresetMode.NEXT_STEP or (
            self._mode is AutoresetMode.SAME_STEP
            and isinstance(info, dict)
            and device_of(layout.observations, info.get("final_obs")) == device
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
        return masks_in(final, ended, self._layout.actions.sizes, ended)

    def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """If a wrong observation is why the envs fail, say so in place of NumPy."""
        try:
            return method(*args, **options)
        except (ValueError, TypeError, LookupError) as failure:
            # `SyncVectorEnv` shows nowhere else the observations that it could not stack.
            vector: Any = self.env.unwrapped
            for index, obs in enumerate(getattr(vector, "_env_obs", ())):
                try:
                    if obs is not None:
                        self._layout.observations.check_one(obs)
                except InvalidInputError as error:
                    raise bad_observation(vector.envs[index], error) from failure
            raise

    def flatten(self, batch: Any) -> Fields:
        try:
            fields = self._layout.observations.flatten(batch)
        except InvalidInputError as error:
            raise bad_observation(self.env, error) from None
        if (rows := len(next(iter(fields.values())))) != self.count:
            raise bad_observation(self.env, f"it has {rows} rows, for {self.count} envs.")
        return fields

    def _final(self, info: Any, index: Any) -> Fields:
        """The last observation of an env that has reset in the same step."""
        observations = self._layout.observations
        try:
            if isinstance(info, list):
                final = info[index]["final_obs"]
            elif self.device is not None and device_of(observations, info["final_obs"]):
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
            return observations.flatten_any(final)[0]
        except InvalidInputError as error:
            raise bad_observation(self.env, error) from None

    def _saveable(self) -> list[Any]:
        """The objects that hold all the envs' state, or none if some of it is out of reach."""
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
def _settle(
    rewards: NDArray[np.float64], flags: NDArray[np.bool_], resetting: NDArray[np.bool_]
) -> tuple[bool, bool]:
    """Complete the rows of `flags`: terminated, truncated, valid and ended.

    Tells whether any episode ended, and whether all rewards are in range.
    """
    any_ended, all_fit = False, True
    for env in range(len(rewards)):
        valid = not resetting[env]
        terminated, ended = valid and flags[0, env], valid and (flags[0, env] or flags[1, env])
        flags[0, env], flags[1, env] = terminated, ended and not terminated
        flags[2, env], flags[3, env] = valid, ended
        rewards[env] = rewards[env] if valid else 0.0
        any_ended |= ended
        all_fit &= abs(rewards[env]) <= _LARGEST_REWARD
    return any_ended, all_fit


def _bad_reward(rewards: NDArray[np.float64]) -> ValueError:
    index = int(np.argmin(np.abs(rewards) <= _LARGEST_REWARD))
    value = "NaN" if np.isnan(rewards[index]) else rewards[index]
    return InvalidInputError(
        f"Env {index} returned a reward of {value}. Rewards must be finite, and within 1e30: "
        "fix the env, or the data that it reads."
    )


def device_of(layout: ObservationLayout, batch: Any) -> torch.device | None:
    """None unless it is observations whose parts are all tensors, on one device."""
    try:
        parts = layout.unnest(batch).values()
    except InvalidInputError:
        return None
    devices = {part.device if isinstance(part, Tensor) else None for part in parts}
    return devices.pop() if len(devices) == 1 else None


def on_host(values: Sequence[Any]) -> list[Any]:
    return [each.numpy(force=True) if isinstance(each, Tensor) else each for each in values]


def masks_on_host(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    names = [name for name in (MASK, f"_{MASK}") if name in info]
    return info | dict(zip(names, on_host([info[name] for name in names]), strict=True))


def copied(layout: ObservationLayout, batch: Any, count: int) -> dict[str, Tensor]:
    """Fields that the env cannot change later. Only their shapes are checked."""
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


def where(rows: Tensor, first: dict[str, Tensor], second: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: part.where(rows.view(-1, *[1] * (part.dim() - 1)), second[name])
        for name, part in first.items()
    }


def pack(value: Any) -> Any:
    """A copy with NumPy's values as tensors. Raises TypeError for what no checkpoint can hold."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {_NUMPY: torch.from_numpy(np.array(value)), "scalar": isinstance(value, np.generic)}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict) and not any(isinstance(pack(key), dict) for key in value):
        return {key: pack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and _NUMPY in value:
        array = value[_NUMPY].numpy().copy()
        return array[()] if value["scalar"] else array
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    return type(value)(map(unpack, value)) if type(value) in (list, tuple) else value


def is_plain(value: Any) -> bool:
    """Whether a weights-only load would give `value` back. NumPy's floats would not pass."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str)
