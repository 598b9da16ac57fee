"""The training loop of an agent that learns from a table. It steps no env."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fox_agent.agent.counterfactual.learner import CounterfactualLearner
from fox_agent.agent.counterfactual.table import CounterfactualTable, require_table
from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.training import BaseLoop, Customised, Optimization
from fox_agent.errors import InvalidInputError
from fox_agent.replay.buffer import PrioritizedReplay
from fox_callbacks.pool import Pool
from fox_kernels.dispatch import find_backend

_NORMALIZER_ROWS = 16_384


class CounterfactualLoop(BaseLoop):
    """Learns from a table. Replay holds its row indices, and a row drawn counts as an env step.

    The first round fits the regressions. They depend only on the table and the seed, so a resumed
    run fits them again and gets the same result.
    """

    learner: CounterfactualLearner

    def __init__(self, learner: CounterfactualLearner) -> None:
        super().__init__(learner)
        self._replay: PrioritizedReplay | None = None
        self._table: CounterfactualTable | None = None
        self._optimization: Optimization | None = None
        self._fingerprint: int | None = None  # of the table that the callbacks were fed from
        self._needs_warm_start = True
        self._logit_atoms: Tensor | None = None  # the atoms that the base logits were fitted on
        self._return: float | None = None

    @property
    def is_open(self) -> bool:
        return self._optimization is not None

    @property
    def latest_return(self) -> float | None:
        return self._return

    def local_replay(self, envs: AgentEnvs) -> PrioritizedReplay:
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
        customised: Callable[[], Customised],
    ) -> None:
        policy, group = self.learner.policy, optimization.group
        table = require_table(envs).for_variant(policy.variant)
        fingerprint = table.fingerprint()
        if len(set(group.gather(fingerprint))) > 1:
            raise InvalidInputError(
                "Each process's env gave different counterfactuals. Give them the same data, or "
                "pass counterfactual=False."
            )
        device = (
            backend.device
            if (backend := find_backend(self.learner.device))
            else torch.device("cpu")
        )
        if self._replay is None or group != self._group or fingerprint != self._fingerprint:
            self._replay = self._new_replay(len(table), planned_env_steps, device, group.rank)
            own = dict(enumerate(self._saved)).get(group.rank, {})
            if fingerprint == self._fingerprint and own.get("replay") is not None:
                self._replay.load_state_dict(own["replay"])
        elif self._replay.device != device:
            contents = self._replay.state_dict()
            self._replay = self._new_replay(len(table), planned_env_steps, device, group.rank)
            self._replay.load_state_dict(contents)
        self._needs_warm_start = self._needs_warm_start or fingerprint != self._fingerprint
        if self._needs_warm_start:
            policy.normalizer.pool.clear()
            sample = table.outcomes[:: len(table) // _NORMALIZER_ROWS + 1]
            policy.normalizer.observe(torch.from_numpy(sample[:, sample.std(0) > 0]).flatten())
        else:  # a checkpoint holds only the pools of rank 0
            pools = [each for each in policy.modules() if isinstance(each, Pool)]
            states = group.gather([pool.get_extra_state() for pool in pools])[0]
            for pool, state in zip(pools, states, strict=True):
                pool.set_extra_state(state)
        self._table, self._fingerprint, self._saved = table, fingerprint, []
        self._group, self._optimization, self._logit_atoms = group, optimization, None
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
        if self._logit_atoms is None:
            learner.fit_table(table)
        learner.cache_normalized_means()
        if self._logit_atoms is None or not torch.equal(self._logit_atoms, atoms):
            learner.fit_base_logits()
            self._logit_atoms = atoms.clone()
        if self._needs_warm_start:  # updates begin once `AtomWarmStart` has acted on this
            learner.warm_start()
            self._needs_warm_start = False
        else:
            batches = self._num_envs / settings.batch_size
            rate = settings.updates_per_step or batches * learner.updates_per_batch
            self._updates_due += vector_steps * rate
        while self._updates_due >= 1 - 1e-9:
            self._losses.append(loss := learner.update(replay, self._optimization))
            self._updates_due -= 1
            self.updates += 1
        self.rounds += 1
        self.env_steps += vector_steps * self._num_envs * self._group.size
        if ends_epoch:
            learner.update_shrinkage()
            self._return = learner.backtest_return(table, held_out=False)
        return loss

    def held_out_return(self) -> float | None:
        """Return the out-of-fold backtest's return, or None before the table has been fitted."""
        if self._table is None or self._logit_atoms is None:
            return None
        return self.learner.backtest_return(self._table, held_out=True)

    def state_dict(self, group: ProcessGroup, *, replay: bool) -> dict[str, Any]:
        processes = self._saved
        if self._replay is not None and not processes:
            processes = group.gather({"replay": self._replay.state_dict() if replay else None})
        own = {
            "fingerprint": self._fingerprint,
            "is_new": self._needs_warm_start,
            "return": self._return,
        }
        return self._base_state(processes, replay) | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fingerprint, self._needs_warm_start = state["fingerprint"], state["is_new"]
        self._return, self._replay, self._logit_atoms = state["return"], None, None

    def _algorithm_metrics(self) -> dict[str, float]:
        assert self._replay is not None
        network = self.learner.policy.network
        return {
            "train/episodes": 0.0,
            "train/epsilon": 0.0,
            **{
                name.replace("_", "/"): float(factor)
                for name, factor in network.named_buffers(recurse=False)
                if name.startswith("trust_")
            },
            **{f"replay/{name}": value for name, value in self._replay.metrics().items()},
        }

    def _new_replay(
        self, rows: int, planned_env_steps: int | None, device: torch.device, rank: int = 0
    ) -> PrioritizedReplay:
        settings, items = self.learner.settings, self.learner.replay_items(rows)
        replay = PrioritizedReplay(
            items,
            device=device,
            seed=derived_seed(settings.seed, "replay", rank),
            **self._replay_options((planned_env_steps or 0) // settings.batch_size),
        )
        replay.add(row=torch.arange(items))
        replay.step(self.updates)
        return replay
