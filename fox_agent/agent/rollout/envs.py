"""An agent's training envs, its separate evaluation envs, and the evaluation loop."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fox_agent.agent.model.policy import Policy
from fox_agent.agent.rollout.env_source import EnvLike, EnvSource, TableReader
from fox_agent.agent.rollout.exploration import Decision, EpsilonGreedy
from fox_agent.agent.rollout.logs import CheckedLogs, Logs, layout_of
from fox_agent.agent.rollout.runner import EnvRunner, Step
from fox_agent.agent.rollout.serialization import is_plain
from fox_agent.agent.rollout.wrappers import record_every_episode
from fox_agent.agent.settings import DEFAULT_ENVS, MAX_EPISODES, C51Settings
from fox_agent.agent.spaces.layout import Layout
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.ranges import Range

_MAX_EVAL_ENVS = 16


class AgentEnvs:
    """Owns the sources of an agent's envs. Given a saved `layout`, it makes none until needed.

    Attributes:
        logs: Transitions that prefill replay.
        is_offline: Whether there are only logs, and no training env.
    """

    def __init__(
        self,
        settings: C51Settings,
        env: EnvLike | Logs | None,
        env_kwargs: Mapping[str, Any] | None,
        eval_env: EnvLike | None,
        eval_env_kwargs: Mapping[str, Any] | None,
        layout: Layout | None = None,
        validates: bool = True,
        read_table: TableReader | None = None,
        logs: Logs | None = None,
    ) -> None:
        """`read_table` is called on the training env, and `table` returns its result."""
        self.is_offline = isinstance(env, Logs)
        if isinstance(env, Logs):
            if logs is not None or env_kwargs:
                raise InvalidInputError("Logs in place of an env take no logs= or env_kwargs.")
            logs, env = env, None
        self._read_table = read_table
        self._validates = validates
        self._settings = settings
        self._arguments: dict[str, Any] = {
            "env": env,
            "env_kwargs": dict(env_kwargs or {}),
            "eval_env": eval_env,
            "eval_env_kwargs": dict(eval_env_kwargs or {}),
        }
        self._training: EnvSource | None = None
        self._evaluation: EnvSource | None = None
        self._eval_runner: EnvRunner | None = None
        if self.is_offline and eval_env is not None:
            source = EnvSource(settings, eval_env, eval_env_kwargs, agent_layout=layout)
            self._evaluation = source.for_evaluation(eval_env_kwargs or {}, is_eval_env=True)
            layout = layout or self._evaluation.layout
        elif self.is_offline and logs is not None:
            layout = layout or layout_of(logs).with_history_and_mask(
                settings.history, settings.action_mask
            )
        if layout is None and env is None:
            raise InvalidTypeError('C51 needs an env, such as C51("CartPole-v1").')
        if layout is None:
            assert env is not None
            self._training = EnvSource(self._settings, env, env_kwargs, read_table=read_table)
            layout = self._training.layout
            if omitted := self._training.omitted_entries:
                warnings.warn(
                    f"The agent reads no text, and leaves out {', '.join(omitted)}. If the "
                    "task depends on it, turn it into numbers with a gymnasium.ObservationWrapper.",
                    stacklevel=3,
                )
        self.layout = layout
        if self._training is not None:
            self._training.count(settings.num_envs, DEFAULT_ENVS)
            self._prepare_evaluation()
        elif self._evaluation is not None:
            self._check_layout(self._evaluation, "eval_env")
        self.logs = None if logs is None else CheckedLogs(logs, layout)

    @property
    def num_envs(self) -> int:
        if self.is_offline:
            return self._settings.num_envs or DEFAULT_ENVS
        return self._training_source().count(self._settings.num_envs, DEFAULT_ENVS)

    @property
    def can_evaluate(self) -> bool:
        if not self.is_offline:
            self._training_source()
        return self._evaluation is not None

    @property
    def has_explicit_eval_env(self) -> bool:
        """Whether the user passed `eval_env` or `eval_env_kwargs`."""
        return self._arguments["eval_env"] is not None or bool(self._arguments["eval_env_kwargs"])

    @property
    def table(self) -> Any:
        """The training env's counterfactual table, or None."""
        return None if self.is_offline else self._training_source().table

    def recipe(self) -> dict[str, Any]:
        """Return the arguments that rebuild these envs, or {} if a checkpoint cannot hold them."""
        return dict(self._arguments) if is_plain(self._arguments) else {}

    def open_training(self) -> EnvRunner:
        settings, source = self._settings, self._training_source()
        return source.open(self.num_envs, asynchronous=settings.async_envs, gamma=settings.gamma)

    def validate(
        self, policy: Policy, seed: int, *, sanity_check: bool = False
    ) -> NDArray[np.float64]:
        """Return greedy returns on envs that stay open until `close`.

        A `sanity_check` takes only a few steps.
        """
        assert self._evaluation is not None
        episodes = self._settings.eval_episodes
        if self._eval_runner is None:
            self._eval_runner = self._open_evaluation(self._evaluation, episodes)
        if sanity_check:
            return greedy_returns(policy, self._eval_runner, 1, seed, 5, warn=False)
        return self._returns(policy, self._eval_runner, episodes, seed)

    def evaluate(
        self, policy: Policy, env: EnvLike | None, episodes: int, seed: int
    ) -> NDArray[np.float64]:
        with self.evaluation(env, episodes) as runner:
            return self._returns(policy, runner, int(episodes), seed)

    @contextmanager
    def evaluation(
        self, env: EnvLike | None, episodes: int, gamma: float = 1.0
    ) -> Iterator[EnvRunner]:
        """Open envs for `episodes` of evaluation, whose rewards will be discounted by `gamma`."""
        if episodes < 1:
            raise InvalidInputError(f"episodes must be at least 1, not {episodes}.")
        episodes = Range(at_most=MAX_EPISODES).checked("episodes", int, episodes)
        if env is not None:
            source = self._check_layout(
                EnvSource(self._settings, env, agent_layout=self.layout), "env"
            )
            source = source.for_evaluation({})
        elif self.can_evaluate and self._evaluation is not None:
            source = self._evaluation
        else:
            source = self._training_source().separate(None).for_evaluation({})
        runner = self._open_evaluation(source, episodes, gamma)
        try:
            if not source.is_instance and source.size is None:
                record_every_episode(runner.env)
            yield runner
        finally:
            runner.close()

    def close(self) -> None:
        runner, self._eval_runner = self._eval_runner, None
        if runner is not None:
            runner.close()

    def _returns(
        self, policy: Policy, runner: EnvRunner, episodes: int, seed: int
    ) -> NDArray[np.float64]:
        max_steps, epsilon = self._settings.eval_max_steps, self._settings.eval_epsilon
        return greedy_returns(policy, runner, episodes, seed, max_steps, epsilon)

    def _open_evaluation(self, source: EnvSource, episodes: int, gamma: float = 1.0) -> EnvRunner:
        count = source.count(None, 1 if source.is_recording else min(episodes, _MAX_EVAL_ENVS))
        return source.open(
            count,
            asynchronous=self._settings.async_envs and count > 1,
            one_episode=True,
            gamma=gamma,
        )

    def _training_source(self) -> EnvSource:
        if self._training is None:
            if self.is_offline:
                raise InvalidInputError("This agent has only logs. To evaluate it, pass an env.")
            if self._arguments["env"] is None:
                raise InvalidInputError(
                    "This agent's checkpoint could not hold its env. To train or evaluate it, "
                    "pass one: C51.load_from_checkpoint(path, env=...)."
                )
            env, kwargs = self._arguments["env"], self._arguments["env_kwargs"]
            source = EnvSource(
                self._settings, env, kwargs, read_table=self._read_table, agent_layout=self.layout
            )
            self._training = self._check_layout(source, "env")
            self._prepare_evaluation()
        return self._training

    def _prepare_evaluation(self) -> None:
        assert self._training is not None
        env, kwargs = self._arguments["eval_env"], self._arguments["eval_env_kwargs"]
        if env is not None:
            if env is self._training.env and self._training.is_instance:
                raise InvalidInputError(
                    "eval_env is the training env itself, whose episodes evaluation would cut "
                    "short. Pass another instance, or leave eval_env out."
                )
            source = EnvSource(self._settings, env, kwargs, agent_layout=self.layout)
            source = self._check_layout(source, "eval_env")
            self._evaluation = source.for_evaluation(kwargs, is_eval_env=True)
        elif kwargs:
            source = self._training.separate(kwargs)
            self._evaluation = self._check_layout(source, "eval_env_kwargs").for_evaluation(kwargs)
        elif self._settings.eval_episodes:
            try:
                self._evaluation = self._training.separate(None).for_evaluation({})
            except ValueError as error:
                if self._validates:
                    advice = "Or pass eval_env, or eval_episodes=0."
                    warnings.warn(f"There will be no validation. {error} {advice}", stacklevel=2)

    def _check_layout(self, source: EnvSource, name: str) -> EnvSource:
        if source.layout != self.layout:
            raise InvalidInputError(
                f"{name} has other spaces ({source.layout}) than the agent ({self.layout})."
            )
        return source


def greedy_returns(
    policy: Policy,
    runner: EnvRunner,
    episodes: int,
    seed: int,
    max_steps: int,
    epsilon: float = 0.0,
    *,
    warn: bool = True,
) -> NDArray[np.float64]:
    """Return the returns of `greedy_steps`' episodes."""
    returns, is_over = np.zeros(episodes), np.zeros(episodes, bool)
    for numbers, rows, _, step in greedy_steps(policy, runner, episodes, seed, max_steps, epsilon):
        returns[numbers] += step.reward[rows]
        is_over[numbers] = (step.terminated | step.truncated)[rows]
    if warn and not is_over.all():
        warnings.warn(
            f"An evaluation episode had not ended after {max_steps} steps, and was cut there. "
            "Set eval_max_steps to change this limit.",
            stacklevel=2,
        )
    return returns


def greedy_steps(
    policy: Policy,
    runner: EnvRunner,
    episodes: int,
    seed: int,
    max_steps: int,
    epsilon: float = 0.0,
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.int64], Step]]:
    """Play `episodes` greedy episodes of at most `max_steps`.

    Yield the numbers of the running episodes, their envs' rows, all the actions, and the step.
    A fraction `epsilon` of the actions are random, which breaks loops in a deterministic game. Each
    env plays one episode per reset: taking the first to finish would favour short episodes.
    """
    exploration, random = EpsilonGreedy(), np.random.default_rng(seed)
    exploration.reset(runner.count, policy.layout.actions.sizes)
    runner.memory = policy.memory
    if policy.start_threshold is not None:
        runner.first_thresholds = policy.first_thresholds
    for first in range(0, episodes, runner.count):
        rows = np.arange(min(runner.count, episodes - first))
        runner.reset(seed + first, len(rows))
        for _ in range(max_steps):
            decision = Decision(policy, policy.with_tried_mask(runner.obs), epsilon, random)
            choices = exploration.act(decision) if epsilon else decision.greedy
            step = runner.step(choices)
            yield first + rows, rows, choices, step
            rows = rows[~(step.terminated | step.truncated)[rows]]
            if not len(rows):
                break
