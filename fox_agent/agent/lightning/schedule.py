"""When things run in a fit: the Trainer steps of an epoch, and the time budget of validation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from fox_agent.agent.settings import C51Settings

# The schedules' span when neither the Trainer nor total_steps gives one.
_OPEN_ENDED_ENV_STEPS = 1_000_000

_QUICK_VALIDATION_SECONDS = 2.0  # a validation that is quicker than this always runs


class DummyLoader:
    """A data loader that yields 0 to `count - 1`, since the agent makes its own data.

    It has a length because Lightning would otherwise prefetch a batch.
    """

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._count))

    # These tell Lightning that resuming mid-epoch is safe: the agent uses only `batch_idx`.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EpochSchedule:
    """Divides an epoch into rounds (Trainer steps), and converts rounds to env steps."""

    def __init__(self, settings: C51Settings, num_envs: int) -> None:
        """`num_envs` is summed over all processes."""
        self._settings = settings
        self._num_envs = num_envs
        self._vector_steps = math.ceil(settings.steps_per_epoch / num_envs)
        self._rollout_length = settings.rollout_length or min(
            math.ceil(self._vector_steps / 10), 25
        )
        self.rounds_per_epoch = math.ceil(self._vector_steps / self._rollout_length)

    def vector_steps(self, batch_idx: int) -> int:
        """Return the steps of the vector env in this round. An epoch's last may be shorter."""
        length = self._rollout_length
        return min(length, self._vector_steps - batch_idx % self.rounds_per_epoch * length)

    def rounds_within(self, env_steps: int) -> int:
        """Return the most rounds, from the start of a fit, that take no more than `env_steps`."""
        epochs, rest = divmod(env_steps // self._num_envs, self._vector_steps)
        return epochs * self.rounds_per_epoch + rest // self._rollout_length

    def planned_rounds(self, trainer: Any, rounds_done: int) -> float:
        """Return the rounds that will be done when this fit ends, including earlier fits."""
        if self._settings.total_steps is not None:
            return self._settings.total_steps / self.env_steps(1)
        budgets = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if trainer.max_epochs is not None and trainer.max_epochs >= 0:
            budgets.append(trainer.max_epochs * trainer.num_training_batches)
        if not budgets:
            return _OPEN_ENDED_ENV_STEPS / self.env_steps(1)
        return max(rounds_done + min(budgets) - trainer.global_step, 1)

    def env_steps(self, rounds: float) -> float:
        return rounds * self._vector_steps * self._num_envs / self.rounds_per_epoch


class ValidationBudget:
    """Skips validations while they have taken more than `share` of the fit's wall time."""

    def __init__(self, share: float | None) -> None:
        self._share = share
        self._started = monotonic()
        self._spent = self._last_duration = 0.0

    def allows(self, trainer: Any) -> bool:
        is_last = (
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or trainer.current_epoch + 1 == trainer.max_epochs
        )
        if self._share is None or self._last_duration < _QUICK_VALIDATION_SECONDS or is_last:
            return True
        return self._spent <= self._share * (monotonic() - self._started)

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = monotonic()
        yield
        self._last_duration = monotonic() - started
        self._spent += self._last_duration
