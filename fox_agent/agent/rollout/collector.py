"""Acts in the training envs, and stores the transitions in replay."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.deep_exploration import DeepExploration
from fox_agent.agent.rollout.exploration import Decision, EpsilonGreedy, Exploration, Outcome
from fox_agent.agent.rollout.gpu import DeviceRollout, GpuActor
from fox_agent.agent.rollout.returns import ReturnTracker
from fox_agent.agent.rollout.runner import EnvRunner, Step
from fox_agent.agent.rollout.serialization import pack, unpack
from fox_agent.agent.rollout.thresholds import ThresholdSearch
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK, are_legal
from fox_agent.agent.spaces.stages import stage_discount
from fox_agent.errors import InvalidInputError
from fox_agent.replay.transitions import TransitionReplay
from fox_kernels.transfers import PendingUpload

_RECENT_EPISODES = 20


class Collector:
    """Collects one process's experience, and keeps the envs' state from `close` to `open`."""

    def __init__(
        self, policy: Policy, settings: C51Settings, seed: int, exploration: Exploration | None
    ) -> None:
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.returns = ReturnTracker(policy, settings.gamma)
        self.thresholds = None if policy.start_threshold is None else ThresholdSearch(policy)
        self._policy, self._gamma = policy, settings.gamma
        if exploration is None and settings.exploration == "deep":
            exploration = DeepExploration(policy.layout, settings.exploration_repeat)
        self._exploration = exploration or EpsilonGreedy(settings.exploration_repeat, adaptive=True)
        self._cuts_returns = settings.cut_returns and settings.n_steps > 1
        self._sizes = policy.layout.actions.sizes
        self._random = np.random.default_rng(seed)
        self._runner: EnvRunner | None = None
        self._env_state: dict[str, Any] | None = None
        self._episode_returns = np.zeros(0)
        self._observations: list[Fields] = []
        self._actions: list[NDArray[np.int64]] = []

    @property
    def runner(self) -> EnvRunner:
        assert self._runner is not None, "the collector is closed"
        return self._runner

    def open(self, runner: EnvRunner, replay: TransitionReplay) -> None:
        """Restore the envs' saved state if they support that, and otherwise start new episodes."""
        self._runner, runner.memory = runner, self._policy.memory
        if self.thresholds is not None:
            runner.first_thresholds = self._policy.first_thresholds  # draws no random numbers
        if self._env_state is not None:
            runner.reset(0)  # Gymnasium's wrappers require a reset before any step
        is_restored = runner.restore(self._env_state)
        if (search := self.thresholds) is not None:
            runner.first_thresholds = lambda n: search.draw(n, self._random, self.recent_returns)
        if is_restored:
            return
        if search is not None:
            search.restart()
        replay.cut()
        self.returns.clear()
        runner.reset(int(self._random.integers(2**31)))
        self._exploration.reset(runner.count, self._sizes)
        self._episode_returns = np.zeros(runner.count)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            try:
                self._env_state = runner.state_dict()
            finally:
                runner.close()

    def collect(
        self,
        steps: int,
        epsilon: float,
        replay: TransitionReplay,
        actor: GpuActor | None,
        after_step: Callable[[], object],
    ) -> None:
        """Step the envs `steps` times, calling `after_step` after each.

        `actor` is given if replay is on a GPU. If the envs are on that GPU too, the steps stay on
        the device and are stored at the end.
        """
        self._policy.is_exploring = True
        try:
            if actor is not None and self._can_stay_on_device(replay):
                seed, layout = int(self._random.integers(2**63)), self._policy.layout
                assert isinstance(self._exploration, EpsilonGreedy)
                rollout = DeviceRollout(self.runner, layout, self._exploration, epsilon, seed)
                try:
                    for _ in range(steps):
                        rollout.step(actor)
                        after_step()
                finally:
                    self._store_device_rollout(rollout, replay)
            else:
                for left in reversed(range(steps)):
                    self._step(epsilon, replay, actor, has_next_step=left > 0)
                    after_step()
        finally:
            self._policy.is_exploring = False
        self.returns.bootstrap_truncations()

    def _can_stay_on_device(self, replay: TransitionReplay) -> bool:
        return (
            self.runner.can_stay_on_device
            and self.runner.device == replay.device
            and not self._policy.is_augmented
            and self.thresholds is None
            and type(self._exploration) is EpsilonGreedy
        )

    def store(
        self,
        step: Step,
        choices: NDArray[np.int64],
        exploratory: NDArray[np.bool_] | None,
        replay: TransitionReplay,
        extra_uploads: Sequence[PendingUpload] = (),
    ) -> None:
        """Add a step to replay, and send `extra_uploads` to the GPU in the same copy."""
        if self._policy.stages is None:
            flags = step.terminated, step.truncated, step.valid, exploratory
            replay._add_with_uploads(
                step.obs, choices, step.reward, step.next_obs, flags, extra_uploads
            )
        else:
            self._store_stages(step, choices, exploratory, replay)
        if self.thresholds is not None:
            self.thresholds.observe(step, is_own=self._runner is not None)
        self.returns.add(step)
        self._observations.append(step.obs)
        if not self._policy.tried.is_complete:
            self._actions.append(choices[step.valid])

    def _store_stages(
        self,
        step: Step,
        choices: NDArray[np.int64],
        exploratory: NDArray[np.bool_] | None,
        replay: TransitionReplay,
    ) -> None:
        """Add a row for each stage. `exploratory` is (envs, stages).

        The stages share the step's discount equally. The last has the reward, compounded so that
        the first stage's values are the env's.
        """
        stages = self._policy.stages
        assert stages is not None
        fields = [stages.fields(step.obs, choices, stage) for stage in range(len(stages))]
        fields.append(stages.fields(step.next_obs, choices, 0))
        none, zeros = np.zeros_like(step.valid), np.zeros_like(step.reward)
        for stage in range(len(stages)):
            reward, ends = zeros, (none, none)
            if stage == len(stages) - 1:
                reward = step.reward / stage_discount(self._gamma, len(stages)) ** stage
                ends = step.terminated, step.truncated
            flags = *ends, step.valid, None if exploratory is None else exploratory[:, stage]
            action = stages.encode(choices, stage)
            replay._add_with_uploads(fields[stage], action, reward, fields[stage + 1], flags, ())

    def _step(
        self, epsilon: float, replay: TransitionReplay, actor: GpuActor | None, has_next_step: bool
    ) -> None:
        runner = self.runner
        decision = Decision(self._policy, runner.obs, epsilon, self._random, actor)
        choices = self._exploration.act(decision)
        if type(self._exploration) not in (EpsilonGreedy, DeepExploration):
            choices = self._checked(choices)
        exploratory = self._exploration.explored(decision, choices) if self._cuts_returns else None
        if (stages := self._policy.stages) is not None and exploratory is not None:
            # A stage follows the greedy policy only if it and all before it took the greedy action.
            differs = choices != decision.greedy if epsilon < 1 else np.ones_like(choices, bool)
            exploratory = differs.cumsum(1)[:, [span.stop - 1 for span in stages.spans]] > 0
        step = runner.step(choices)
        # Queue the next forward pass ahead of the updates, if this step used one. Not at a round's
        # end, where callbacks change the policy and a run may be resumed.
        if actor is not None and stages is None and has_next_step and "greedy" in vars(decision):
            self.store(step, choices, exploratory, replay, actor.uploads_for(runner.obs))
            actor.start(runner.obs)
        else:
            self.store(step, choices, exploratory, replay)
        self._exploration.observe(Outcome(self._policy, step))
        self._track_episodes(step)

    def _store_device_rollout(self, rollout: DeviceRollout, replay: TransitionReplay) -> None:
        try:
            for step, choices, random in rollout.finish():
                self.store(step, choices, random if self._cuts_returns else None, replay)
                self._track_episodes(step)
        except BaseException:
            replay.cut()  # the envs have stepped past what was stored
            raise

    def _track_episodes(self, step: Step) -> None:
        self._episode_returns += step.reward
        if step.any_ended:
            ended = step.terminated | step.truncated
            self.episodes += int(ended.sum())
            self.recent_returns.extend(self._episode_returns[ended].tolist())
            self._episode_returns[ended] = 0

    def pop_observations(self) -> list[Fields]:
        """Return the observations stored since the last call."""
        seen, self._observations = self._observations, []
        return seen

    def pop_actions(self) -> list[NDArray[np.int64]]:
        """Return the actions stored since the last call. None are kept once all have been tried."""
        taken, self._actions = self._actions, []
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "totals": self._episode_returns.tolist(),
            "exploration": {
                "kind": type(self._exploration).__name__,
                "state": pack(self._exploration.state_dict()),
            },
            "random": self._random.bit_generator.state,
            "returns": self.returns.state_dict(),
            "thresholds": None if self.thresholds is None else self.thresholds.state_dict(),
            "envs": self._env_state if self._runner is None else self._runner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.episodes = state["episodes"]
        self.recent_returns = deque(state["recent_returns"], maxlen=_RECENT_EPISODES)
        self._episode_returns = np.array(state["totals"])
        self._load_exploration(**state["exploration"])
        self._random.bit_generator.state = state["random"]
        self.returns.load_state_dict(state["returns"])
        if self.thresholds is not None:
            self.thresholds.load_state_dict(state["thresholds"])
        self._env_state = state["envs"]

    def _load_exploration(self, kind: str, state: dict[str, Any]) -> None:
        self._exploration.reset(len(self._episode_returns), self._sizes)
        if kind == (own := type(self._exploration).__name__):
            self._exploration.load_state_dict(unpack(state))
        else:
            warnings.warn(
                f"This agent explored with {kind}, and now uses {own}. A checkpoint holds no "
                "code: pass exploration= to keep the first.",
                stacklevel=2,
            )

    def _checked(self, choices: Any) -> NDArray[np.int64]:
        array, shape = np.asarray(choices), (self.runner.count, len(self._sizes))
        if (
            array.shape != shape
            or array.dtype.kind not in "iu"
            or ((array < 0) | (array >= self._sizes)).any()
        ):
            raise InvalidInputError(
                f"{type(self._exploration).__name__}.act must return integers shaped {shape}, for "
                f"envs and branches, from 0 to below {self._sizes}. It gave {array!r}."
            )
        if MASK in self.runner.obs and not are_legal(self.runner.obs[MASK], array).all():
            raise InvalidInputError(
                f"{type(self._exploration).__name__}.act chose an illegal action. Choose among "
                "those that decision.action_mask allows."
            )
        return array.astype(np.int64)
