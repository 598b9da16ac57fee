"""The training loop between two Trainer steps: collect, update, and follow the schedules."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.collector import Collector
from fox_agent.agent.fused.update import FusedUpdate, can_fuse
from fox_agent.agent.graph import GraphedUpdate, prepare_optimizer
from fox_agent.agent.learner import Learner, Stepping, Update
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.stepper import Stepper
from fox_agent.replay.transitions import TransitionReplay
from fox_kernels import replay_device

_ENV_STEPS_PER_UPDATE = 4


def derived_seed(seed: int, purpose: str, rank: int = 0) -> int:
    """Unrelated seeds from one. Gymnasium seeds env i with s + i, so nearby seeds would overlap."""
    entropy = np.random.SeedSequence([seed, rank, *purpose.encode()])
    return int(entropy.generate_state(1)[0] >> 1)


class Training:
    """Owns the collector and the counters, which last from one `fit` to the next."""

    def __init__(self, learner: Learner, settings: C51Settings) -> None:
        assert settings.seed is not None
        self.learner = learner
        self.collector = Collector(
            learner.policy, settings.gamma, derived_seed(settings.seed, "collector")
        )
        self.rounds = 0
        self.updates = 0
        self.epsilon = settings.epsilon_start
        self._settings = settings
        self._seed = settings.seed
        self._updates_due = 0.0
        self._warm_at = settings.learning_starts
        self._losses: list[Tensor] = []
        self._saved_replay: dict[str, Any] | None = None
        self._replay_plan: tuple[torch.device, int] | None = None
        self._groups: list[dict[str, Any]] = []
        self._update: Callable[[], Update] | None = None

    @property
    def replay(self) -> TransitionReplay:
        assert self.learner.replay is not None, "training has not been opened"
        return self.learner.replay

    def open(self, stepper: Stepper, stepping: Stepping, planned_env_steps: int) -> None:
        """Get ready to train on the device where the learner now is."""
        device = self.learner.weighter.fraction.device
        home = replay_device(device)
        try:
            if self._replay_plan != (home, stepper.count):
                self._build_replay(home, stepper.count, planned_env_steps)
        except BaseException:
            stepper.close()
            raise
        self.collector.open(stepper, self.replay)
        self._groups = stepping.optimizer.param_groups
        wanted = self._settings.cuda_graph and home.type == "cuda"
        if prepare_optimizer(stepping.optimizer, device, wanted):
            self._update = GraphedUpdate(self.learner, stepping)
        elif self._settings.fused and can_fuse(self.learner.policy, stepping):
            self._update = fused = FusedUpdate(self.learner, stepping)
            self.learner.policy.fast_greedy = fused.greedy
        else:
            self._update = functools.partial(self.learner.update, stepping)

    def close(self) -> None:
        self._update = self.learner.policy.fast_greedy = None
        self.collector.close()

    def decay_learning_rate(self, progress: float) -> None:
        share = 1 - progress * (1 - self._settings.final_learning_rate_fraction)
        for group in self._groups:
            rate = share * group.setdefault("initial_lr", float(group["lr"]))
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def run_round(self, vector_steps: int, progress: float, *, ends_epoch: bool) -> Tensor | None:
        """Step the envs and update. `progress` runs from 0 to 1. Gives the last update's loss."""
        assert self._update is not None, "training has not been opened"
        settings, collector, replay = self._settings, self.collector, self.replay
        decayed = min(1.0, progress / max(settings.exploration_fraction, 1e-12))
        self.epsilon = (1 - decayed) * settings.epsilon_start + decayed * settings.epsilon_end
        # Updates begin with a round, so that the callbacks have acted on the warm-up's values.
        learning = self._is_warm()
        # An untrained network's choices are arbitrary, so the warm-up acts at random.
        epsilon = self.epsilon if learning or self.updates else 1.0
        update = None
        for _ in range(vector_steps):
            collector.step(epsilon, replay)
            self._updates_due += self._updates_per_step(collector.stepper.count) * learning
            while self._updates_due >= 1 - 1e-9:
                update = self._update()
                self._updates_due -= 1
                self.updates += 1
        self.rounds += 1
        collector.update_observation_statistics()
        if self._is_warm() and (ends_epoch or not learning or not collector.returns.informed):
            collector.returns.feed(collector.stepper.obs)
        if update is None:
            return None
        self.learner.refine_atoms(update)
        self._losses.append(update.loss.clone())
        return self._losses[-1]

    def metrics(self) -> dict[str, float]:
        """What is logged. The loss is averaged since the last call."""
        collector, policy = self.collector, self.learner.policy
        metrics = {
            "train/env_steps": float(collector.env_steps),
            "train/episodes": float(collector.episodes),
            "train/updates": float(self.updates),
            "train/epsilon": self.epsilon,
            "popart/center": float(policy.normalizer.center),
            "popart/scale": float(policy.normalizer.scale),
            "curriculum/fraction": float(self.learner.weighter.fraction),
        }
        metrics |= {f"replay/{name}": value for name, value in self.replay.metrics().items()}
        if collector.recent_returns:
            metrics["train/return"] = float(np.mean(collector.recent_returns))
        if self._losses:
            metrics["train/loss"] = float(torch.stack(self._losses).mean())
            self._losses = []
            if not math.isfinite(metrics["train/loss"]):
                raise ValueError(
                    f"The loss became {metrics['train/loss']} by env step {collector.env_steps}. "
                    "Lower learning_rate, or keep popart and normalize_observations on."
                )
        if policy.support is not None:
            atoms = policy.to_raw(policy.support.atoms)
            metrics |= {"atoms/min": float(atoms.min()), "atoms/max": float(atoms.max())}
        return metrics

    def state_dict(self, *, replay: bool) -> dict[str, Any]:
        return {
            "rounds": self.rounds,
            "updates": self.updates,
            "updates_due": self._updates_due,
            "warm_at": self._warm_at,
            "collector": self.collector.state_dict(),
            "replay": self._replay_state() if replay else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay is only rebuilt by the next `open`, since its device is not known before."""
        self.rounds = state["rounds"]
        self.updates = state["updates"]
        self._updates_due = state["updates_due"]
        self._warm_at = state["warm_at"]
        self.collector.load_state_dict(state["collector"])
        self._saved_replay = state["replay"]
        self.learner.replay = self._replay_plan = None

    def _replay_state(self) -> dict[str, Any] | None:
        if self._replay_plan is None:
            return self._saved_replay
        return {"num_envs": self._replay_plan[1], "state": self.replay.state_dict()}

    def _is_warm(self) -> bool:
        return self.collector.env_steps >= self._warm_at and len(self.replay) > 0

    def _updates_per_step(self, num_envs: int) -> float:
        return self._settings.updates_per_step or num_envs / _ENV_STEPS_PER_UPDATE

    def _build_replay(self, device: torch.device, num_envs: int, planned_env_steps: int) -> None:
        settings, saved = self._settings, self._replay_state()
        if saved is not None and saved["num_envs"] != num_envs:
            raise ValueError(
                f"The saved replay was collected with num_envs={saved['num_envs']}, not "
                f"{num_envs}. Go on with that number of envs."
            )
        annealing = settings.per_beta_annealing_steps
        if annealing is None:
            learning_steps = max(planned_env_steps - settings.learning_starts, 0)
            annealing = round(learning_steps / num_envs * self._updates_per_step(num_envs))
        replay = TransitionReplay(
            settings.buffer_size,
            num_envs=num_envs,
            n_steps=settings.n_steps,
            gamma=settings.gamma,
            device=device,
            seed=derived_seed(self._seed, "replay"),
            alpha=settings.per_alpha if settings.use_per else 0.0,
            beta=settings.per_beta_start,
            beta_max=settings.per_beta_max,
            beta_annealing_steps=annealing,
            cooldown=settings.per_cooldown if settings.use_per else 0,
            window_share=settings.per_window_share,
            topk_fraction=settings.per_topk_fraction if settings.use_per else 0.0,
        )
        if saved is not None:
            replay.load_state_dict(saved["state"])
        elif self.updates:
            replay.step(self.updates)
        self.learner.replay, self._replay_plan = replay, (device, num_envs)
        self._saved_replay = None
        if saved is None:  # also after a resume without replay, which has to fill again
            self._warm_at = self.collector.env_steps + settings.learning_starts
