"""The training loop of an agent that learns from a table. It steps no env."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fox_agent.agent.counterfactual.learner import CounterfactualLearner, replayed_return
from fox_agent.agent.counterfactual.table import Counterfactuals, require_table
from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.training import Loop, Optimization
from fox_agent.errors import InvalidInputError
from fox_agent.replay.buffer import PrioritizedReplay
from fox_callbacks.pool import Pool
from fox_kernels.dispatch import find_backend

_REWARDS_FED = 16_384


class CounterfactualLoop(Loop):
    """An env step is a row drawn from replay, which holds the number of every row of the table.

    The first round fits the regressions. They follow from the table and the seed, so a resumed
    run fits them again and gets the same.
    """

    learner: CounterfactualLearner

    def __init__(self, learner: CounterfactualLearner) -> None:
        super().__init__(learner)
        self._replay: PrioritizedReplay | None = None
        self._table: Counterfactuals | None = None
        self._optimization: Optimization | None = None
        self._fingerprint: int | None = None  # of the table that the callbacks were fed from
        self._is_new = True
        self._counted: Tensor | None = None  # the atoms that the logits were counted on
        self._return: float | None = None

    @property
    def is_open(self) -> bool:
        return self._optimization is not None

    @property
    def latest_return(self) -> float | None:
        return self._return

    def own_replay(self, envs: AgentEnvs) -> PrioritizedReplay:
        if self._replay is None:
            self._replay = self._new_replay(len(require_table(envs)), None, torch.device("cpu"))
        return self._replay

    def drop_replay(self) -> None:
        self._replay, self._saved = None, []

    def open(
        self,
        envs: AgentEnvs,
        optimization: Optimization,
        planned_env_steps: int,
        is_customised: Callable[[], bool],
    ) -> None:
        table, policy, group = require_table(envs), self.learner.policy, optimization.group
        if table.levels.shape[1] != policy.levels:
            raise InvalidInputError(
                f"The env's actions set {table.levels.shape[1]} levels, and the agent's "
                f"{policy.levels}."
            )
        fingerprint = table.fingerprint()
        if len(set(group.gather(fingerprint))) > 1:
            raise InvalidInputError(
                "Each process's env gave other counterfactuals. Give them all the same data, or "
                "pass counterfactual=False."
            )
        home = (
            backend.device
            if (backend := find_backend(self.learner.device))
            else torch.device("cpu")
        )
        if self._replay is None or group != self._group or fingerprint != self._fingerprint:
            self._replay = self._new_replay(len(table), planned_env_steps, home, group.rank)
            own = dict(enumerate(self._saved)).get(group.rank, {})
            if fingerprint == self._fingerprint and own.get("replay") is not None:
                self._replay.load_state_dict(own["replay"])
        elif self._replay.device != home:
            held = self._replay.state_dict()
            self._replay = self._new_replay(len(table), planned_env_steps, home, group.rank)
            self._replay.load_state_dict(held)
        self._is_new = self._is_new or fingerprint != self._fingerprint
        if self._is_new:
            policy.normalizer.pool.clear()
            rewards = table.rewards[:: len(table) // _REWARDS_FED + 1]
            policy.normalizer.observe(torch.from_numpy(rewards[:, rewards.std(0) > 0]).flatten())
        else:  # a checkpoint holds only what the first process fed its callbacks
            pools = [each for each in policy.modules() if isinstance(each, Pool)]
            states = group.gather([pool.get_extra_state() for pool in pools])[0]
            for pool, state in zip(pools, states, strict=True):
                pool.set_extra_state(state)
        self._table, self._fingerprint, self._saved = table, fingerprint, []
        self._group, self._optimization, self._counted = group, optimization, None
        self._num_envs = envs.num_envs
        self._param_groups = optimization.optimizer.param_groups
        self.update_path = "counterfactual"

    def close(self) -> None:
        self._optimization = None

    def run_round(self, vector_steps: int, progress: float, *, ends_epoch: bool) -> Tensor | None:
        learner, table, replay = self.learner, self._table, self._replay
        assert table is not None
        assert replay is not None
        assert self._optimization is not None
        settings, atoms, loss = learner.settings, learner.policy.head.support.atoms, None
        if self._counted is None:
            learner.take(table)
        learner.follow_units()
        if self._counted is None or not torch.equal(self._counted, atoms):
            learner.count_atoms()
            self._counted = atoms.clone()
        if self._is_new:  # updates begin once `AtomWarmStart` has acted on this
            learner.feed_support()
            self._is_new = False
        else:
            rate = settings.updates_per_step or self._num_envs / settings.batch_size
            self._updates_due += vector_steps * rate
        while self._updates_due >= 1 - 1e-9:
            self._losses.append(loss := learner.update(replay, self._optimization))
            self._updates_due -= 1
            self.updates += 1
        self.rounds += 1
        self.env_steps += vector_steps * self._num_envs * self._group.size
        if ends_epoch:
            learner.judge()
            self._return = replayed_return(learner, table, held_out=False)
        return loss

    def held_out_return(self) -> float | None:
        """None until a fit has taken the table."""
        if self._table is None or self._counted is None:
            return None
        return replayed_return(self.learner, self._table, held_out=True)

    def state_dict(self, group: ProcessGroup, *, replay: bool) -> dict[str, Any]:
        processes = self._saved
        if self._replay is not None and not processes:
            processes = group.gather({"replay": self._replay.state_dict() if replay else None})
        own = {"fingerprint": self._fingerprint, "is_new": self._is_new, "return": self._return}
        return self._counters(processes, replay) | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fingerprint, self._is_new = state["fingerprint"], state["is_new"]
        self._return, self._replay, self._counted = state["return"], None, None

    def _own_metrics(self) -> dict[str, float]:
        assert self._replay is not None
        network = self.learner.policy.network
        return {
            "train/episodes": 0.0,
            "train/epsilon": 0.0,
            "trust/regression": float(network.trust_regression),
            "trust/residual": float(network.trust_residual),
            "trust/shape": float(network.trust_shape),
            **{f"replay/{name}": value for name, value in self._replay.metrics().items()},
        }

    def _new_replay(
        self, rows: int, planned_env_steps: int | None, device: torch.device, rank: int = 0
    ) -> PrioritizedReplay:
        settings = self.learner.settings
        replay = PrioritizedReplay(
            rows,
            device=device,
            seed=derived_seed(settings.seed, "replay", rank),
            **self._replay_options((planned_env_steps or 0) // settings.batch_size),
        )
        replay.add(row=torch.arange(rows))
        replay.step(self.updates)
        return replay
