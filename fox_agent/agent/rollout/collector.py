"""Acts in the training envs, and stores what happens."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.exploration import Decision, EpsilonGreedy, Exploration, Outcome
from fox_agent.agent.rollout.gpu import CardActor, ResidentRound
from fox_agent.agent.rollout.returns import ReturnLog
from fox_agent.agent.rollout.runner import EnvRunner, Step, pack, unpack
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Fields
from fox_agent.agent.spaces.masks import MASK, are_legal
from fox_agent.errors import InvalidInputError
from fox_agent.replay.transitions import TransitionReplay
from fox_kernels.transfers import Parcel

_RECENT_EPISODES = 20


class Collector:
    """Gathers experience. Between `close` and the next `open` it keeps its place."""

    def __init__(
        self, policy: Policy, settings: C51Settings, seed: int, exploration: Exploration | None
    ) -> None:
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self.returns = ReturnLog(policy, settings.gamma)
        self._policy = policy
        self._exploration = exploration or EpsilonGreedy(settings.exploration_repeat, adaptive=True)
        self._cuts_returns = settings.cut_returns and settings.n_steps > 1
        self._sizes = policy.layout.actions.sizes
        self._random = np.random.default_rng(seed)
        self._runner: EnvRunner | None = None
        self._paused: dict[str, Any] | None = None
        self._totals = np.zeros(0)
        self._seen: list[Fields] = []
        self._taken: list[NDArray[np.int64]] = []

    @property
    def runner(self) -> EnvRunner:
        assert self._runner is not None, "the collector is closed"
        return self._runner

    def open(self, runner: EnvRunner, replay: TransitionReplay) -> None:
        """Go on where the envs were if they can be restored, and else start new episodes."""
        self._runner = runner
        if self._paused is not None:
            runner.reset(0)  # Gymnasium's wrappers insist on a reset before any step
            if runner.restore(self._paused):
                return
        replay.cut()
        self.returns.clear()
        runner.reset(int(self._random.integers(2**31)))
        self._exploration.reset(runner.count, self._sizes)
        self._totals = np.zeros(runner.count)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            try:
                self._paused = runner.state_dict()
            finally:
                runner.close()

    def collect(
        self,
        steps: int,
        epsilon: float,
        replay: TransitionReplay,
        actor: CardActor | None,
        after_step: Callable[[], object],
    ) -> None:
        """Make a round of steps. There is an `actor` if replay is on a card."""
        exploration = self._exploration
        stays = self.runner.can_stay_on_device and self.runner.device == replay.device
        if actor is not None and stays and type(exploration) is EpsilonGreedy:
            seed = int(self._random.integers(2**63))
            resident = ResidentRound(self.runner, self._policy.layout, exploration, epsilon, seed)
            try:
                for _ in range(steps):
                    resident.step(actor)
                    after_step()
            finally:
                self._store_resident(resident, replay)
        else:
            for left in reversed(range(steps)):
                self._step(epsilon, replay, actor, goes_on=left > 0)
                after_step()
        self.returns.settle()

    def store(
        self,
        step: Step,
        choices: NDArray[np.int64],
        exploratory: NDArray[np.bool_] | None,
        replay: TransitionReplay,
        cargo: Sequence[Parcel] = (),
    ) -> None:
        flags = step.terminated, step.truncated, step.valid, exploratory
        replay._add_own(step.obs, choices, step.reward, step.next_obs, flags, cargo)
        self.returns.add(step)
        self._seen.append(step.obs)
        if not self._policy.tried.is_complete:
            self._taken.append(choices[step.valid])

    def _step(
        self, epsilon: float, replay: TransitionReplay, actor: CardActor | None, goes_on: bool
    ) -> None:
        runner = self.runner
        decision = Decision(self._policy, runner.obs, epsilon, self._random, actor)
        choices = self._exploration.act(decision)
        if type(self._exploration) is not EpsilonGreedy:
            choices = self._checked(choices)
        exploratory = self._exploration.explored(decision, choices) if self._cuts_returns else None
        step = runner.step(choices)
        # Not across a round's end, where callbacks change the policy and a run may be resumed.
        if actor is not None and goes_on and "greedy" in vars(decision):
            self.store(step, choices, exploratory, replay, actor.parcels(runner.obs))
            actor.start(runner.obs)
        else:
            self.store(step, choices, exploratory, replay)
        self._exploration.observe(Outcome(self._policy, step))
        self._tally(step)

    def _store_resident(self, resident: ResidentRound, replay: TransitionReplay) -> None:
        try:
            for step, choices, random in resident.finish():
                self.store(step, choices, random if self._cuts_returns else None, replay)
                self._tally(step)
        except BaseException:
            replay.cut()  # the envs have gone on beyond what was stored
            raise

    def _tally(self, step: Step) -> None:
        self._totals += step.reward
        if step.any_ended:
            ended = step.terminated | step.truncated
            self.episodes += int(ended.sum())
            self.recent_returns.extend(self._totals[ended].tolist())
            self._totals[ended] = 0

    def take_seen(self) -> list[Fields]:
        """The observations since the last call."""
        seen, self._seen = self._seen, []
        return seen

    def take_actions(self) -> list[NDArray[np.int64]]:
        """The actions since the last call. None are kept once all have been tried."""
        taken, self._taken = self._taken, []
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "totals": self._totals.tolist(),
            "exploration": {
                "kind": type(self._exploration).__name__,
                "state": pack(self._exploration.state_dict()),
            },
            "random": self._random.bit_generator.state,
            "returns": self.returns.state_dict(),
            "envs": self._paused if self._runner is None else self._runner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.episodes = state["episodes"]
        self.recent_returns = deque(state["recent_returns"], maxlen=_RECENT_EPISODES)
        self._totals = np.array(state["totals"])
        self._load_exploration(**state["exploration"])
        self._random.bit_generator.state = state["random"]
        self.returns.load_state_dict(state["returns"])
        self._paused = state["envs"]

    def _load_exploration(self, kind: str, state: dict[str, Any]) -> None:
        self._exploration.reset(len(self._totals), self._sizes)
        if kind == (own := type(self._exploration).__name__):
            self._exploration.load_state_dict(unpack(state))
        else:
            warnings.warn(
                f"This agent explored with {kind}, and goes on with {own}. A checkpoint holds no "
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
