"""The callback that connects a stock algorithm to `PrioritizedReplayBuffer`."""

from __future__ import annotations

import warnings
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EventCallback
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.replay import limits
from fox_agent.replay.options import whole
from fox_agent.sb3.algorithms import describe
from fox_agent.sb3.buffer import PrioritizedReplayBuffer
from fox_agent.sb3.hooks import GradientHooks
from fox_agent.sb3.trial import check_training_loop

_ITEMS_PER_STEP = 500  # metrics read every priority, so a larger buffer renews them less often
_ONLY_ONE = "Pass only one PrioritizedReplayCallback to learn()."


class PrioritizedReplayCallback(BaseCallback):
    """Makes DQN, QR-DQN, SAC, TD3, DDPG and TQC learn from a `PrioritizedReplayBuffer`.

    At every gradient step it weights the value loss and updates the batch's priorities. It also
    moves beta with the run's progress, and logs the buffer's metrics under `replay/`. Its hooks
    are on the networks only during gradient steps, so saving and evaluating are not affected.
    """

    model: Any

    def _on_training_start(self) -> None:
        algorithm = describe(self.model)
        buffer = self._buffer = self.model.replay_buffer
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise InvalidTypeError(
                f"PrioritizedReplayCallback needs a PrioritizedReplayBuffer, but the model has a "
                f"{type(buffer).__name__}. Pass it replay_buffer_class=PrioritizedReplayBuffer."
            )
        self._check_place()
        self._check_fit()
        self._detach()  # an exception in an earlier run may have left its hooks behind
        self._hooks = GradientHooks(algorithm, buffer.update_priorities)
        self._metrics: dict[str, float] = {}
        self._metrics_due = 0
        self._counts = self.model._n_updates, 0
        self._adopt_returns()
        check_training_loop(self.model)
        buffer._replay.cut()  # learn() may just have reset the envs

    def _on_rollout_start(self) -> None:
        if self.model._n_updates == self._counts[0]:
            self._hooks.forget_unused()
        self._hooks.finish()
        self._detach()
        counts = self.model._n_updates, self._hooks.steps
        if counts[0] > self._counts[0] and counts[1] == self._counts[1]:
            self._hooks.refuse("it trained without drawing from the buffer")
        self._counts = counts

    def _on_step(self) -> bool:
        ended, interval = sum(self.locals["dones"].tolist()), self.locals.get("log_interval")
        # SB3 writes out what has been recorded after this step, if it ends the right episode.
        if ended and interval and self.model._episode_num % interval + ended >= interval:
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        if self._buffer._hooks is not None:
            raise RuntimeError(_ONLY_ONE)
        if self.model.replay_buffer is not self._buffer:
            raise InvalidInputError(
                "The model's replay buffer was replaced during learn(). Load or assign a buffer "
                "between two calls of learn()."
            )
        if self._buffer._beta_by_progress:
            self._buffer._replay.set_progress(1 - self.model._current_progress_remaining)
        self._hooks.attach()
        self._buffer._hooks = self._hooks

    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self._metrics_due = 0
        self._record()

    def _check_place(self) -> None:
        if isinstance(self.parent, EventCallback):
            raise InvalidInputError(
                f"{type(self.parent).__name__} does not tell PrioritizedReplayCallback of gradient "
                "steps. Pass the two side by side: learn(callback=[one, other])."
            )
        if _count(self.locals.get("callback")) > 1:
            raise RuntimeError(_ONLY_ONE)

    def _check_fit(self) -> None:
        """A buffer that was loaded or assigned may have been made for another model."""
        buffer, model = self._buffer, self.model
        whole("batch_size", model.batch_size, 1, limits.BATCH_SIZE)
        pairs = {
            "n_envs": (buffer.n_envs, model.n_envs),
            "observations of shape": (buffer.obs_shape, get_obs_shape(model.observation_space)),
            "actions of size": (buffer.action_dim, get_action_dim(model.action_space)),
        }
        for what, (own, wanted) in pairs.items():
            if own != wanted:
                raise InvalidInputError(
                    f"The replay buffer was made for {what} {own}, but the model has {wanted}. "
                    "Use an env like the one that filled the buffer, or start with an empty one."
                )

    def _detach(self) -> None:
        if self._buffer._hooks is not None:
            self._buffer._hooks.detach()
            self._buffer._hooks = None

    def _adopt_returns(self) -> None:
        """SB3 tells a custom buffer neither the model's n_steps nor its gamma."""
        buffer, model = self._buffer, self.model
        if not buffer._given["n_steps"]:
            buffer.n_steps = whole("n_steps", model.n_steps, 1, limits.N_STEPS)
        if not buffer._given["gamma"]:
            buffer.gamma = model.gamma
        if buffer.n_steps > 1 and buffer.gamma != model.gamma:
            warnings.warn(
                f"The buffer discounts n-step returns by {buffer.gamma}, but the model's gamma is "
                f"{model.gamma}. Leave gamma out of replay_buffer_kwargs to use the model's.",
                stacklevel=2,
            )

    def _record(self) -> None:
        if self.n_calls >= self._metrics_due:
            self._metrics = self._buffer.metrics()
            self._metrics_due = self.n_calls + int(self._metrics["size"]) // _ITEMS_PER_STEP
        for name, value in self._metrics.items():
            self.logger.record(f"replay/{name}", value)


def _count(callback: Any) -> int:
    if isinstance(callback, CallbackList):
        return sum(map(_count, callback.callbacks))
    return isinstance(callback, PrioritizedReplayCallback)
