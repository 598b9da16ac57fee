"""The DQN training loop: collect, update, advance the schedules, and feed the callbacks."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.dqn.atoms import observe_targets, remap_output_layer
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.dqn.update_path import Updater
from fox_agent.agent.rollout.collector import Collector
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.rollout.exploration import Exploration
from fox_agent.agent.rollout.logs import CheckedLogs
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.stages import stage_discount
from fox_agent.agent.training import BaseLoop, Customised, Optimization
from fox_agent.errors import InvalidInputError
from fox_agent.replay.transitions import TransitionReplay
from fox_callbacks.pool import Pool
from fox_kernels import replay_device

_ENV_STEPS_PER_UPDATE, _MIN_UPDATES_PER_STEP, _UPDATES_PER_EPOCH = 4, 2, 500

_PREFILL_CHUNK = 4_096
# Prefilling also takes rows at the end of each env's slice, and for each episode's first stack.
_BUFFER_HEADROOM = 1.05


class DQNLoop(BaseLoop):
    """Learns from env steps or logs. Each process has its own collector and replay."""

    learner: Learner

    def __init__(self, learner: Learner, exploration: Exploration | None = None) -> None:
        super().__init__(learner)
        self.epsilon = learner.settings.epsilon_start
        self._exploration = exploration
        self._collector: Collector | None = None
        # created by `local_replay` before `open`
        self._early_replay: TransitionReplay | None = None
        self._warm_up_end = learner.settings.learning_starts
        self._learning = self._is_offline = False
        self._updater: Updater | None = None
        if (support := learner.policy.support) is not None:
            support.on_move(self._on_atoms_moved)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the fast paths, whose views and addresses a copy must not share."""
        return vars(self) | {"_updater": None}

    @property
    def replay(self) -> TransitionReplay:
        assert self.learner.replay is not None, "training has not been opened"
        return self.learner.replay

    @property
    def collector(self) -> Collector:
        assert self._collector is not None, "training has not been opened"
        return self._collector

    @property
    def is_open(self) -> bool:
        return self._updater is not None

    @property
    def latest_return(self) -> float | None:
        recent = self.collector.recent_returns
        return float(np.mean(recent)) if recent else None

    @property
    def _settings(self) -> C51Settings:
        return self.learner.settings

    def local_replay(self, envs: AgentEnvs) -> TransitionReplay:
        """Return `replay`, or before `open` a host buffer whose contents `open` takes over."""
        if self.learner.replay is not None:
            return self.learner.replay
        if self._early_replay is None:
            if self._saved and (state := self._saved[0]["replay"]) is not None:
                self._early_replay = TransitionReplay.from_state_dict(state)
            else:
                host = torch.device("cpu")
                self._early_replay = self._new_replay(ProcessGroup(), host, envs.num_envs, math.inf)
        return self._early_replay

    def drop_replay(self) -> None:
        self.learner.replay, self._early_replay, self._saved = None, None, []

    def open(
        self,
        envs: AgentEnvs,
        optimization: Optimization,
        planned_env_steps: int,
        customised: Callable[[], Customised],
    ) -> None:
        device, self._num_envs = replay_device(self.learner.device), envs.num_envs
        self._is_offline = envs.is_offline
        self._prepare_replay(optimization.group, device, self._num_envs, planned_env_steps)
        if envs.logs is not None and not len(self.replay):
            prefill(envs.logs, self._num_envs, self.collector, self.learner, self._group)
            missing = 0 if self._is_offline else self._settings.learning_starts - len(envs.logs)
            self._warm_up_end = self.env_steps + max(missing, 1)
        if not self._is_offline:
            self.collector.open(envs.open_training(), self.replay)
        if not self.learner.policy.tried.is_complete:  # the user may have added to replay too
            added = [self.replay.actions()] if self.learner.policy.stages is None else []
            self._record_tried([*added, *self.collector.pop_actions()])
        self._learning = False
        self._param_groups = optimization.optimizer.param_groups
        self._updater = Updater(self.learner, optimization, customised)
        self.update_path = self._updater.path

    def close(self) -> None:
        self._updater = self.learner.policy.fast_greedy = None
        if self._collector is not None:
            self._collector.close()

    def run_round(self, vector_steps: int, progress: float, *, ends_epoch: bool) -> Tensor | None:
        assert self._updater is not None, "training has not been opened"
        self._updater.choose()
        self.update_path = self._updater.path
        settings, collector, replay = self._settings, self.collector, self.replay
        num_envs, updates_before = self._num_envs, self.updates
        self.epsilon = self._scheduled_epsilon(progress)
        # Updates start at a round's start, after the callbacks have acted on the warm-up's data.
        self._learning = learning = self._learning or all(
            self._group.gather(self._warm_up_is_done())
        )
        # An untrained network's choices are arbitrary, so the warm-up acts at random.
        epsilon = self.epsilon if learning or self.updates else 1.0
        rate = self._updates_per_step(num_envs) * learning
        if self._is_offline:
            self._update(rate * vector_steps)
        else:
            after_step = functools.partial(self._update, rate)
            collector.collect(vector_steps, epsilon, replay, self._updater.actor, after_step)
        self.rounds += 1
        self.env_steps += vector_steps * num_envs * self._group.size
        if not self._is_offline:
            self.learner.policy.inputs.observe(collector.pop_observations(), settings, self._group)
            if not self.learner.policy.tried.is_complete:
                self._record_tried(collector.pop_actions())
        if self._warm_up_is_done() and (
            ends_epoch or not learning or not collector.returns.informed
        ):
            self._feed_callbacks(progress, ends_epoch)
        if self.updates == updates_before:
            return None
        if collector.thresholds is not None and (ends_epoch or not updates_before):
            collector.thresholds.estimate(self._group)
        update = self._updater.latest()
        self.learner.refine_atoms(update)
        self._losses.append(update.loss.clone())
        return self._losses[-1]

    def state_dict(self, group: ProcessGroup, *, replay: bool) -> dict[str, Any]:
        processes = (
            self._saved
            if self.learner.replay is None
            else group.gather(self._process_state(replay))
        )
        return self._base_state(processes, replay) | {"warm_at": self._warm_up_end}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._warm_up_end = state["warm_at"]
        self.learner.replay = self._early_replay = None

    def _scheduled_epsilon(self, progress: float) -> float:
        settings = self._settings
        decayed = min(1.0, progress / max(settings.exploration_fraction, 1e-12))
        if not self.collector.returns.informed:
            decayed = 0.0  # the rewards so far give nothing to exploit
        return (1 - decayed) * settings.epsilon_start + decayed * settings.epsilon_end

    def _update(self, due: float) -> None:
        """Add `due`, which may be fractional, to the updates owed, and make the whole ones."""
        assert self._updater is not None
        self._updates_due += due
        while self._updates_due >= 1 - 1e-9:
            self._updater()
            self._updates_due -= 1
            self.updates += 1

    def _record_tried(self, batches: list[NDArray[np.int64]]) -> None:
        """Mark the actions of every process as tried. A collective call."""
        tried = self.learner.policy.tried
        if batches := [batch for batch in batches if len(batch)]:
            tried.add(np.concatenate(batches))
        if self._group.size > 1:
            tried.merge(np.any(self._group.gather(tried.mask.cpu().numpy()), 0))

    def _algorithm_metrics(self) -> dict[str, float]:
        metrics = {"train/episodes": float(self.collector.episodes), "train/epsilon": self.epsilon}
        return metrics | {f"replay/{name}": value for name, value in self.replay.metrics().items()}

    def _process_state(self, replay: bool) -> dict[str, Any]:
        return {
            "collector": self.collector.state_dict(),
            "replay": self.replay.state_dict(copy=False) if replay else None,
            # The module's state dict holds the pools of rank 0.
            "pools": [pool.get_extra_state() for pool in self._pools() if self._group.rank],
        }

    def _feed_callbacks(self, progress: float, ends_epoch: bool) -> None:
        """Give the support TD targets once they are meaningful, and Monte Carlo returns before."""
        assert self._updater is not None
        tracker, support = self.collector.returns, self.learner.policy.support
        returns = None if self._is_offline else tracker.flush(self.collector.runner.obs)
        if tracker.informed and self._atoms_follow_targets():
            optimization = self._updater.optimization
            if not ends_epoch or observe_targets(
                self.learner, optimization, tracker.limit, progress
            ):
                return
        if support is not None and returns is not None:
            support.observe(returns)

    def _atoms_follow_targets(self) -> bool:
        has_atoms = self.learner.policy.support is not None
        return has_atoms and self.updates > 0

    def _on_atoms_moved(self, old: Tensor) -> None:
        if self._atoms_follow_targets():
            remap_output_layer(self.learner, old, self._group if self.is_open else ProcessGroup())

    def _pools(self) -> list[Pool]:
        return [module for module in self.learner.modules() if isinstance(module, Pool)]

    def _warm_up_is_done(self) -> bool:
        return self.env_steps >= self._warm_up_end and len(self.replay) > 0

    def _updates_per_step(self, num_envs: int) -> float:
        for_epoch = _UPDATES_PER_EPOCH * num_envs / self._settings.steps_per_epoch
        usual = min(num_envs / _ENV_STEPS_PER_UPDATE, max(_MIN_UPDATES_PER_STEP, for_epoch))
        return self._settings.updates_per_step or usual * self._stages**0.5

    @property
    def _stages(self) -> int:
        """The rows that an env step adds to replay."""
        return len(self.learner.policy.stages or [None])

    def _prepare_replay(
        self, group: ProcessGroup, device: torch.device, num_envs: int, planned_env_steps: int
    ) -> None:
        """Set up this process's replay and collector: kept, restored from a checkpoint, or new."""
        if self.learner.replay is None:
            size, own = len(self._saved), dict(enumerate(self._saved)).get(group.rank)
        elif (group, device) == (self._group, self.replay.device):
            return
        else:
            size, own = self._group.size, self._process_state(replay=True)
        if size not in (0, group.size):
            warnings.warn(
                f"This agent was trained in {size} processes, and resumes in {group.size}. Its "
                "networks and schedules carry over, but replay has to fill again.",
                stacklevel=2,
            )
            own = None
        replay = self._new_replay(group, device, num_envs, planned_env_steps)
        seed = derived_seed(self._settings.seed, f"collector {self.env_steps}", group.rank)
        collector = Collector(self.learner.policy, self._settings, seed, self._exploration)
        if own is not None:
            collector.load_state_dict(own["collector"])
            for pool, state in zip(self._pools(), own["pools"], strict=False):
                pool.set_extra_state(state)
        stored = None if own is None else own["replay"]
        if self._early_replay is not None and group.size == 1:
            stored = self._early_replay.state_dict() if len(self._early_replay) else None
        if stored is not None and (differences := replay.differences(stored)):
            warnings.warn(
                f"The saved replay does not fit this agent ({', '.join(differences)}). Its "
                "networks and schedules carry over, but replay has to fill again.",
                stacklevel=2,
            )
            stored = None
        if stored is not None:
            replay.load_state_dict(stored)
        else:
            replay.step(self.updates)
            self._warm_up_end = self.env_steps + self._settings.learning_starts
        self.learner.replay, self._collector, self._group = replay, collector, group
        self._saved, self._early_replay = [], None

    def _new_replay(
        self, group: ProcessGroup, device: torch.device, num_envs: int, planned_env_steps: float
    ) -> TransitionReplay:
        settings = self._settings
        vector_steps = (planned_env_steps - settings.learning_starts) / (num_envs * group.size)
        planned = round(np.clip(vector_steps * self._updates_per_step(num_envs), 0, 2**62))
        return TransitionReplay(
            math.ceil(settings.buffer_size / group.size) * self._stages,
            num_envs=num_envs,
            n_steps=settings.n_steps * self._stages,
            gamma=stage_discount(settings.gamma, self._stages),
            device=device,
            seed=derived_seed(self._settings.seed, "replay", group.rank),
            **self._replay_options(planned),
        )


def fit_buffer_to_logs(logs: CheckedLogs, settings: C51Settings, is_explicit: bool) -> C51Settings:
    """Return settings whose `buffer_size` holds the logs. Raise if an explicit one is too small."""
    if is_explicit and settings.buffer_size < logs.rows_needed:
        raise InvalidInputError(
            f"The logs need a buffer_size of {logs.rows_needed:,}, not {settings.buffer_size:,}. "
            "Raise it, or leave it out."
        )
    size = max(settings.buffer_size, round(_BUFFER_HEADROOM * logs.rows_needed))
    return settings if is_explicit else dataclasses.replace(settings, buffer_size=size)


def prefill(
    logs: CheckedLogs, envs: int, collector: Collector, learner: Learner, group: ProcessGroup
) -> None:
    """Fill replay from logs, and fit the input and reward statistics to them.

    Another policy chose these actions, so each counts as exploratory.
    """
    policy, settings, replay = learner.policy, learner.settings, learner.replay
    assert replay is not None
    exploratory = np.ones(envs, bool) if settings.cut_returns else None
    collector.returns.clear()
    if collector.thresholds is not None:
        collector.thresholds.restart()
        logs.add_thresholds(np.random.default_rng(derived_seed(settings.seed, "thresholds")))
    if policy.memory is not None:
        logs.add_memory(policy.memory)
    for count, (step, choices) in enumerate(logs.steps(envs, group.rank, group.size), 1):
        collector.store(step, choices, exploratory, replay)
        if count % max(_PREFILL_CHUNK // envs, 1) == 0:
            policy.inputs.observe(collector.pop_observations(), settings, group)
    if seen := collector.pop_observations():
        policy.inputs.observe(seen, settings, group)
    returns = collector.returns.flush(step.next_obs)
    if policy.support is not None and returns is not None:
        policy.support.observe(returns)
