"""The Gymnasium interfaces over a desk's model. A single env is a vector env of one."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fox_envs._arguments import OBSERVATION_LIMIT, check_names, integer
from fox_envs._desks.arrays import Array, Arrays, Streams, to_host
from fox_envs._desks.execution import Execution
from fox_envs._desks.hedging import Hedging
from fox_envs._desks.market_making import MarketMaking
from fox_envs._desks.model import Model, Policy, State
from fox_envs._errors import EnvTypeError, EnvValueError, ResetNeededError

VERSION = 1  # of a desk's saved state


class _Desk:
    """What the single env and the vector env both offer."""

    model: Model

    @property
    def baselines(self) -> dict[str, Policy]:
        """The textbook rules by name, each from one observation or a batch to actions."""
        return {name: rule.policy() for name, rule in self.model.rules.items()}

    @property
    def replays_bars(self) -> bool:
        return self.model.windows > 0

    def optimal_profit(self) -> float:
        """The highest expected total reward of any policy, by dynamic programming."""
        return self.model.solve(None)[0]

    def optimal_policy(self) -> Policy:
        return self.model.solve(None)[1]

    def expected_profit(self, policy: Policy) -> float:
        """The exact expected total reward of a deterministic policy of a batch of observations."""
        return self.model.solve(policy)[0]


class DeskVectorEnv(VectorEnv[Array, Array, Array], _Desk):
    """With a `device`, it takes and returns torch tensors there, and never waits for it.

    Episodes have a fixed length, so the host keeps a copy of the clock and knows when they end.
    """

    kind: ClassVar[Any]

    def __init__(
        self,
        num_envs: int = 1,
        *,
        device: Any = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **terms: Any,
    ) -> None:
        if render_mode is not None:
            # SB3's make_vec_env passes "rgb_array", and retries without it only on a TypeError.
            raise EnvTypeError(f"this env does not render, got render_mode={render_mode!r}")
        check_names(terms, self.kind.__init__)
        self._arrays = Arrays(device)
        self.model = model = self.kind(self._arrays, **terms)
        self.num_envs = integer("num_envs", num_envs, 1, model.max_envs)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = (
            model.observation_space,
            model.action_space,
        )
        self.observation_space = batch_space(model.observation_space, self.num_envs)
        self.action_space = batch_space(model.action_space, self.num_envs)
        self._state: State = {}
        self._clock = np.zeros(self.num_envs, np.int64)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Array, dict[str, Any]]:
        """With bars, `options["window"]` gives each env's window in place of a random one."""
        count, options = self.num_envs, options or {}
        mask = to_host(options.get("reset_mask", np.ones(count, bool)))
        if mask.shape != (count,) or mask.dtype != bool:
            raise EnvValueError(f"reset_mask must be {count} booleans, got {mask!r}")
        if not (self._state or mask.all()):
            raise ResetNeededError("the first reset() must reset every env")
        if isinstance(seed, Integral):
            super().reset(seed=int(seed))
            seed = range(int(seed), int(seed) + count)
        seeds: Any = [None] * count if seed is None else seed
        if len(seeds) != count:
            raise EnvValueError(f"give one seed or {count} of them, got {len(seeds)}")
        windows = options.get("window")
        if windows is not None:
            windows = np.broadcast_to(windows, count)
            if (
                windows.dtype.kind not in "iu"
                or not ((windows >= 0) & (windows < self.model.windows)).all()
            ):
                raise EnvValueError(f"window must be from 0 to below {self.model.windows:,}")
            windows = self._arrays(windows, "int64")
        if not self._state:
            self._state = {
                "stream": self._arrays(self.np_random.integers(2**63, size=count), "int64")
            }
        if (is_seeded := mask & [each is not None for each in seeds]).any():
            counters = Streams.counters_of([int(each or 0) for each in seeds])
            self._merge(is_seeded, {"stream": self._arrays(counters, "int64")})
        self._restart(mask, windows)
        return self._observations(), self._info()

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        xp, idle = self._arrays.xp, self._clock == self.model.steps
        if not self._state or (self.autoreset_mode is AutoresetMode.DISABLED and idle.any()):
            raise ResetNeededError("an env has no running episode: call reset() before step()")
        actions = self._checked(actions)
        self._restart(idle)
        rewards = (
            xp.zeros_like(self._state["profit"]) if idle.all() else self._advance(actions, ~idle)
        )
        terminated, final = self._state["time"] == self.model.steps, {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": self._observations(), "final_info": self._info()}
            final |= {"_final_obs": terminated, "_final_info": terminated}
            self._restart(self._clock == self.model.steps)
        return (
            self._observations(),
            rewards,
            terminated,
            xp.zeros_like(terminated),
            self._info() | final,
        )

    def state_dict(self) -> dict[str, Any]:
        """The running episodes and their random streams, as plain Python values."""
        state = {name: to_host(array).tolist() for name, array in self._state.items()}
        return {"version": VERSION, "identity": self._identity(), "state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue, bit for bit, from the `state_dict()` of an env with the same terms."""
        try:
            if state["version"] > VERSION:
                raise EnvValueError(
                    f"this env state has version {state['version']}: upgrade fox-agent"
                )
            if state["identity"] != self._identity():
                raise EnvValueError(
                    f"this state was saved by another env ({state['identity']}) than this one "
                    f"({self._identity()}): use the same terms and num_envs"
                )
            like = self._started(self._arrays(np.zeros(self.num_envs), "int64"), None)
            saved = {
                name: np.array(state["state"][name], to_host(like[name]).dtype).reshape(
                    like[name].shape
                )
                for name in (like if state["state"] else ())
            }
        except EnvValueError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise EnvValueError(
                f"this is not what an env's state_dict() returns ({error!r})"
            ) from error
        clock = saved.get("time", np.zeros_like(self._clock))
        if not ((clock >= 0) & (clock <= self.model.steps)).all():
            raise EnvValueError("this env state is damaged: its time is outside the episode")
        self._state = {name: self._arrays(array, array.dtype.name) for name, array in saved.items()}
        self._clock = clock

    def _advance(self, actions: Array, running: np.ndarray) -> Array:
        state, random = self._state, Streams(self._arrays, self._state["stream"])
        changed, profit, rewards = self.model.step(state, state["time"], actions, random)
        changed |= {"time": state["time"] + 1, "profit": state["profit"] + profit}
        self._merge(running, changed | {"stream": random.counters})
        self._clock += running
        return rewards if running.all() else rewards * self._arrays(running)

    def _identity(self) -> str:
        return f"{self.num_envs} x {self.kind.__name__} {self.model.terms}"

    def _started(self, counters: Array, windows: Array | None) -> State:
        random = Streams(self._arrays, counters)
        if self.model.windows and windows is None:
            windows = self._arrays.integers(random.uniform(1)[:, 0] * self.model.windows)
        state, time = self.model.start(random, windows), counters * 0
        return state | {
            "time": time,
            "profit": self._arrays.floats(time),
            "stream": random.counters,
        }

    def _restart(self, mask: np.ndarray, windows: Array | None = None) -> None:
        if mask.any():
            self._merge(mask, self._started(self._state["stream"], windows))
            self._clock[mask] = 0

    def _merge(self, mask: np.ndarray, new: State) -> None:
        """Take the entries of `new` for the envs in `mask`. No array is changed in place."""
        if not mask.all():
            rows, where = self._arrays(mask, "bool"), self._arrays.xp.where
            new = {
                n: where(rows[:, None] if a.ndim > 1 else rows, a, self._state[n])
                for n, a in new.items()
            }
        self._state = self._state | new

    def _observations(self) -> Array:
        xp = self._arrays.xp
        entries = xp.stack(self.model.observe(self._state, self._state["time"]), axis=1)
        return xp.astype(xp.clip(entries, -OBSERVATION_LIMIT, OBSERVATION_LIMIT), xp.float32)

    def _info(self) -> dict[str, Any]:
        return {"profit": self._state["profit"] + 0.0, "_profit": self._state["time"] >= 0}

    def _checked(self, actions: Any) -> Array:
        """Tensors are checked by their shape alone, since reading their values would wait."""
        xp, space = self._arrays.xp, self.action_space
        count = np.max(self.model.sizes)
        if self._arrays.device is not None and hasattr(actions, "cpu"):
            if actions.shape == space.shape and xp.isdtype(actions.dtype, "integral"):
                return xp.asarray(actions, dtype=xp.int64, device=self._arrays.device)
        else:
            given = np.asarray(actions)
            if (
                given.shape == space.shape
                and given.dtype.kind in "iu"
                and 0 <= given.min() <= given.max() < count
            ):
                return self._arrays(given, "int64")
        raise EnvValueError(
            f"give {self.num_envs} actions, each in {self.single_action_space}; got {actions!r}"
        )


class DeskEnv(gym.Env[np.ndarray, Any], _Desk):
    kind: ClassVar[type[DeskVectorEnv]]

    def __init__(self, *, render_mode: str | None = None, **terms: Any) -> None:
        check_names(terms, self.kind.kind.__init__)
        self._batch = self.kind(
            autoreset_mode=AutoresetMode.DISABLED, render_mode=render_mode, **terms
        )
        self.model = model = self._batch.model
        self.observation_space, self.action_space = model.observation_space, model.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._batch.reset(seed=seed, options=options)
        return observations[0], {"profit": info["profit"].item()}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape:
            raise EnvValueError(f"action {action!r} is not in {self.action_space}")
        observations, rewards, terminated, _, info = self._batch.step(np.asarray(action)[None])
        return (
            observations[0],
            rewards.item(),
            terminated.item(),
            False,
            {"profit": info["profit"].item()},
        )

    def state_dict(self) -> dict[str, Any]:
        return self._batch.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batch.load_state_dict(state)


class HedgingVectorEnv(DeskVectorEnv):
    kind = Hedging


class MarketMakingVectorEnv(DeskVectorEnv):
    kind = MarketMaking


class ExecutionVectorEnv(DeskVectorEnv):
    kind = Execution


class HedgingEnv(DeskEnv):
    """Hedge a sold European option. An action trades a share of the way to its delta."""

    kind = HedgingVectorEnv


class MarketMakingEnv(DeskEnv):
    """Quote around a mid price. The two branches are the depths of the bid and the ask."""

    kind = MarketMakingVectorEnv


class ExecutionEnv(DeskEnv):
    """Sell a parent order. An action is a pace, as a multiple of the even share of what is left."""

    kind = ExecutionVectorEnv
