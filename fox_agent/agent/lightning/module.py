"""The LightningModule's hooks, as a mixin for both `pytorch_lightning` and `lightning.pytorch`."""

import dataclasses
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fox_agent.agent.counterfactual import eligibility
from fox_agent.agent.counterfactual.loop import CounterfactualLoop
from fox_agent.agent.counterfactual.table import read_table
from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.dqn.loop import fit_buffer_to_logs
from fox_agent.agent.lightning import checks
from fox_agent.agent.lightning.assembly import choose_variant, with_scaled_defaults
from fox_agent.agent.lightning.checkpoint import AtomicCheckpointIO
from fox_agent.agent.lightning.save_load import SavedEnv, SaveLoadMixin
from fox_agent.agent.lightning.schedule import DummyLoader, EpochSchedule, ValidationBudget
from fox_agent.agent.lightning.trainer import (
    disable_ddp_sync,
    has_callback,
    log_metrics,
    missing_callbacks,
    optimization_from,
)
from fox_agent.agent.model.heads import Head
from fox_agent.agent.model.queries import QueryMixin
from fox_agent.agent.rollout.env_source import EnvLike
from fox_agent.agent.rollout.envs import AgentEnvs
from fox_agent.agent.rollout.exploration import Exploration
from fox_agent.agent.rollout.logs import Logs
from fox_agent.agent.rollout.predictions import PredictedReturns, predicted_returns
from fox_agent.agent.seeding import derived_seed
from fox_agent.agent.settings import DEFAULT_ENVS, C51Settings, with_settings_in_signature
from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_callbacks import Curriculum

_PROGRESS_BAR_SECONDS = 0.25


class C51Mixin(SaveLoadMixin, QueryMixin):
    @with_settings_in_signature
    def __init__(
        self,
        env: EnvLike | Logs,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        eval_env: EnvLike | None = None,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        encoder: nn.Module | None = None,
        exploration: Exploration | Literal["epsilon", "deep"] | None = None,
        validation: Callable[[Any], float] | None = None,
        logs: Logs | None = None,
        **settings: Any,
    ) -> None:
        """Build the agent.

        Args:
            env: An id, a function that makes an env, an `Env` or a `VectorEnv`. Or `Logs`, to
                learn offline.
            env_kwargs: Keyword arguments for the id or the function.
            eval_env: The env for validation. By default, separate envs like `env`.
            eval_env_kwargs: Keyword arguments for `eval_env`, or without it, changes to
                `env_kwargs` for validation.
            encoder: Maps a batch of observations to (batch, features), in place of the default.
            validation: Maps the agent to a score, in place of greedy episodes. Higher is better.
            logs: Transitions that prefill replay before the env's first step.
        """
        super().__init__()
        head = settings.pop("head") if isinstance(settings.get("head"), Head) else None
        if isinstance(exploration, str):
            settings["exploration"], exploration = exploration, None
        if not isinstance(exploration, Exploration | None):
            raise InvalidTypeError(
                f'exploration must be an Exploration, "epsilon" or "deep", not {exploration!r}.'
            )
        if not (validation is None or callable(validation)):
            raise InvalidTypeError(f"validation must be a function, not {validation!r}.")
        if not isinstance(logs, Logs | None):
            raise InvalidTypeError(f"logs must be fox_agent.Logs, not a {type(logs).__name__}.")
        parsed = C51Settings.from_keywords(settings)
        self._explicit_settings = parsed.explicit_keywords(settings)
        if parsed.seed is None:
            parsed = dataclasses.replace(parsed, seed=int(torch.randint(2**31, ())))
        given, layout, variant = env if isinstance(env, SavedEnv) else (env, None, None)
        is_custom = {
            "an encoder": encoder is not None,
            "another head": head is not None,
            "an exploration": exploration is not None,
            "logs": logs is not None,
            "a forward or compute_loss of your own": self._has_overrides(),
        }
        self._custom_parts = [name for name in is_custom if is_custom[name]]
        self._envs = AgentEnvs(
            parsed,
            given,
            env_kwargs,
            eval_env,
            eval_env_kwargs,
            layout,
            validates=validation is None,
            read_table=read_table if eligibility.is_wanted(parsed, self._custom_parts) else None,
            logs=logs,
        )
        if variant is None:
            variant = choose_variant(parsed, self._envs, self._custom_parts)
            parsed = with_scaled_defaults(parsed, self._envs, variant)
        parsed = dataclasses.replace(
            parsed.for_envs(DEFAULT_ENVS),
            counterfactual=variant.levels is not None,
            joint_actions=variant.staged,
        )
        if self._envs.logs is not None:
            parsed = fit_buffer_to_logs(
                self._envs.logs, parsed, "buffer_size" in self._explicit_settings
            )
        if self._envs.is_offline and "cut_returns" not in self._explicit_settings:
            # With no env to correct them, one-step values drift up until all actions look alike.
            parsed = dataclasses.replace(parsed, cut_returns=False)
        self._components = encoder, head, exploration
        self._build(self._envs.layout, parsed, variant)
        self._validation = validation
        self._fitting_id = 0
        self._has_custom_encoder = encoder is not None
        named = {"env": given} if isinstance(given, str) else {}
        # Use the caller's frame: in this one, Lightning would look up each setting in the signature
        # as a local variable.
        self.save_hyperparameters(named | dataclasses.asdict(self.settings), frame=sys._getframe(1))

    @property
    def env_steps(self) -> int:
        """Env steps taken in training so far, summed over all envs."""
        return self._training.env_steps

    def evaluate(
        self, env: EnvLike | None = None, episodes: int = 10, seed: int = 0
    ) -> NDArray[np.float64]:
        """Return the returns of greedy episodes on `env`, or by default on the validation env."""
        return self._envs.evaluate(self._policy, env, episodes, seed)

    def predicted_returns(
        self, env: EnvLike | None = None, episodes: int = 50, seed: int = 0
    ) -> PredictedReturns:
        """Play greedy episodes, and return each step's predicted and realised discounted return."""
        with self._envs.evaluation(env, episodes, self.settings.gamma) as runner:
            return predicted_returns(self._policy, runner, int(episodes), seed, self.settings)

    def validate(self) -> float | None:
        """Return the score that validation logs as `val/return`, or None without validation."""
        try:
            scores = self._scores("val", rank=0)
        finally:
            if not self._training.is_open:
                self._envs.close()
        return None if scores is None else float(scores.mean())

    def drop_replay(self) -> None:
        """Free replay's memory. Predictions are unchanged, and another fit refills it."""
        if self._training.is_open:
            raise InvalidInputError("This agent is in the middle of a fit, which needs its replay.")
        self._training.drop_replay()

    # Training. A Trainer step is one round of env steps and updates. Optimisation stays
    # "automatic", because only then does Lightning count steps, clip gradients and save by time.
    # The hooks that would make Lightning's own update are overridden to do nothing.

    def configure_callbacks(self) -> list[Any]:
        return missing_callbacks(self.trainer, self.settings, self._policy.support is not None)

    def configure_optimizers(self) -> Any:
        # A subclass's parameters get gradients only if it overrides `forward` or `compute_loss`.
        owner = self if self._has_overrides() else self._policy
        parameters = [p for p in owner.parameters() if p.requires_grad]
        rate = self.settings.learning_rate * self._learner.lr_multiplier
        return torch.optim.Adam(parameters, rate, eps=1e-6, fused=True)

    def setup(self, stage: str) -> None:
        if self._training.is_open and self._fitting_id == id(self):
            raise InvalidInputError(
                "This agent is in the middle of a fit, which another Trainer would end. In a "
                "callback, call agent.validate() or agent.evaluate(), or load a saved copy."
            )
        checks.check_callbacks(self.trainer, stage)
        checks.check_hparams(self)
        strategy = self.trainer.strategy
        if type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO":  # of either package
            strategy.checkpoint_io = AtomicCheckpointIO()
        if stage == "fit":
            checks.check_trainer(self.trainer)
            checks.check_attributes(self)
            if self._has_overrides():
                eligibility.is_wanted(self.settings, ["an assigned forward or compute_loss"])
            checks.free_finished_replays(self._learner)
            checks.check_buffer_size(self.settings, self._envs.num_envs, self.trainer.world_size)
            checks.check_memory(self._learner, strategy.root_device)
            self._learner.sync_target_structure()
            # Private, but Lightning has no other sign of `torch.compile`.
            if self._compiler_ctx is not None:
                raise InvalidInputError(
                    "torch.compile cannot trace an agent that steps envs. Fit the agent itself: "
                    "its update is already fused on a CPU, and a CUDA graph on a GPU."
                )

    def train_dataloader(self) -> DummyLoader:
        trainer: Any = self.trainer
        rounds = self._epoch_schedule().rounds_per_epoch
        # Each epoch's end is logged anyway, so Lightning need not warn that none would be.
        trainer.log_every_n_steps = min(trainer.log_every_n_steps, rounds)
        return DummyLoader(rounds)

    def on_train_start(self) -> None:
        checks.check_loader(self.trainer.train_dataloader, "fit")
        checks.check_optimization(self)
        # an id, so that a copy made during the fit does not count as fitting
        self._fitting_id = id(self)
        disable_ddp_sync(self.trainer)
        # Without a given seed, each process has drawn its own. Use that of rank 0.
        self._change_settings(seed=ProcessGroup.of(self.trainer).gather(self.settings.seed)[0])
        self._schedule = schedule = self._epoch_schedule()
        earlier_rounds = max(self._training.rounds - self.global_step, 0)
        self._learner.begin(
            earlier_rounds // schedule.rounds_per_epoch,
            curriculum=has_callback(self.trainer, Curriculum),
        )
        self._planned_rounds = schedule.planned_rounds(self.trainer, self._training.rounds)
        planned_steps = round(schedule.env_steps(self._planned_rounds))
        optimization = optimization_from(self.trainer)._replace(compute_loss=self._current_loss)
        self._training.open(self._envs, optimization, planned_steps, self._customised)
        self._clock = time.perf_counter(), self.env_steps
        self._validation_budget = ValidationBudget(self.settings.eval_time_share)

    def training_step(self, batch: int, batch_idx: int) -> Tensor:
        trainer: Any = self.trainer
        training = self._training
        checks.check_hparams(self)
        progress = min(training.rounds / self._planned_rounds, 1.0)
        if not trainer.lr_scheduler_configs:
            training.decay_learning_rate(progress)
        ends_epoch = batch_idx + 1 >= trainer.num_training_batches
        with torch.autocast(self.device.type, enabled=False):  # the learner has its own autocast
            loss = training.run_round(
                self._schedule.vector_steps(batch_idx), progress, ends_epoch=ends_epoch
            )
        every = trainer.log_every_n_steps
        is_last = ends_epoch or self.global_step + 1 == trainer.max_steps
        if is_last or (every and (self.global_step + 1) % every == 0):
            log_metrics(trainer, training.metrics())
        if is_last or time.perf_counter() - self._clock[0] > _PROGRESS_BAR_SECONDS:
            self._show_progress()
        return torch.zeros(()) if loss is None else loss

    def on_train_end(self) -> None:
        trainer: Any = self.trainer
        has_learned = self._training.updates or self.settings.counterfactual
        if not (has_learned or trainer.fast_dev_run or trainer.should_stop):
            warnings.warn(
                f"The agent has learned nothing: the run ended after {self.env_steps:,} env steps, "
                f"within the warm-up (learning_starts={self.settings.learning_starts}). "
                "Raise max_epochs or max_steps.",
                stacklevel=2,
            )

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Any,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        assert optimizer_closure is not None
        optimizer_closure()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        pass

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        pass

    def lr_scheduler_step(self, scheduler: Any, metric: Any | None) -> None:
        if self._training.updates:
            super().lr_scheduler_step(scheduler, metric)

    def teardown(self, stage: str) -> None:
        self._close_envs()

    def _close_envs(self) -> None:
        try:
            self._training.close()
        finally:
            self._envs.close()

    def _current_loss(self, batch: Any) -> Any:
        return self.compute_loss(batch)  # looked up at each call, as it may be assigned mid-fit

    def _epoch_schedule(self) -> EpochSchedule:
        return EpochSchedule(self.settings, self._envs.num_envs * self.trainer.world_size)

    def _show_progress(self) -> None:
        (then, steps_then), now = self._clock, time.perf_counter()
        shown = {
            "env_steps": self.env_steps,
            "steps/s": (self.env_steps - steps_then) // (now - then),
        }
        if (latest := self._training.latest_return) is not None:
            shown["return"] = latest
        self.trainer.progress_bar_metrics.update({name: float(shown[name]) for name in shown})
        self._clock = now, self.env_steps

    # Validation and test: greedy episodes, from the same starts each time.

    def val_dataloader(self) -> DummyLoader:
        return DummyLoader(1)

    def test_dataloader(self) -> DummyLoader:
        return self.val_dataloader()

    def validation_step(self, batch: int, batch_idx: int) -> None:
        checks.check_loader(self.trainer.val_dataloaders, "the Trainer")
        trainer: Any = self.trainer
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            self._log_scores("val")
        elif ProcessGroup.of(trainer).gather(self._validation_budget.allows(trainer))[0]:
            with self._validation_budget.timing():
                self._log_scores("val")

    def test_step(self, batch: int, batch_idx: int) -> None:
        checks.check_loader(self.trainer.test_dataloaders, "test")
        self._log_scores("test")

    def _scores(
        self, stage: str, rank: int, sanity_check: bool = False
    ) -> NDArray[np.float64] | None:
        with torch.autocast(self.device.type, enabled=False):
            if stage == "val" and self._validation is not None:
                return np.array([float(self._validation(self))])
            training = self._training
            if (
                stage == "val"
                and isinstance(training, CounterfactualLoop)
                and not self._envs.has_explicit_eval_env
            ):
                # Episodes on the training env would be in-sample, so use the out-of-fold backtest.
                if sanity_check or not self.settings.eval_episodes:
                    return None
                if (score := training.held_out_return()) is not None:
                    return np.array([score])
            if not (self.settings.eval_episodes and self._envs.can_evaluate):
                return None
            seed = derived_seed(self.settings.seed, stage, rank)
            return self._envs.validate(self._policy, seed, sanity_check=sanity_check)

    def _log_scores(self, stage: str) -> None:
        returns = self._scores(stage, self.global_rank, self.trainer.sanity_checking)
        if returns is None:
            if self.trainer.state.fn == "fit":
                return
            raise InvalidInputError(
                "There is nothing to evaluate on: set eval_episodes and eval_env."
            )
        returns = np.concatenate(ProcessGroup.of(self.trainer).gather(returns))
        options: dict[str, Any] = {"batch_size": 1, "sync_dist": self.trainer.world_size > 1}
        self.log(f"{stage}/return", float(returns.mean()), prog_bar=True, **options)
        self.log(f"{stage}/return_std", float(returns.std()), **options)
        if self.trainer.state.fn == "fit":  # a logger writes these scores in a separate row
            self.log("train/env_steps", float(self.env_steps), **options)
