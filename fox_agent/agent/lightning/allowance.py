"""Keeps slow validations to a share of a fit's time."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

_BRIEF = 2.0  # seconds


class Allowance:
    def __init__(self, share: float | None) -> None:
        self._share = share
        self._started = monotonic()
        self._spent = self._latest = 0.0

    def allows(self, trainer: Any) -> bool:
        is_last = (
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or trainer.current_epoch + 1 == trainer.max_epochs
        )
        if self._share is None or self._latest < _BRIEF or is_last:
            return True
        return self._spent <= self._share * (monotonic() - self._started)

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = monotonic()
        yield
        self._latest = monotonic() - started
        self._spent += self._latest
