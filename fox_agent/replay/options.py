"""The sampling options that every buffer takes, and their checks."""

from __future__ import annotations

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Any

from fox_kernels.state import LARGEST, SamplerSettings


@dataclass(frozen=True)
class Options:
    """See `PrioritizedReplay` for what each means. Values end up as plain Python types."""

    alpha: float = 0.6
    beta: float = 0.4
    beta_max: float = 1.0
    beta_annealing_steps: int = 500_000
    min_priority: float = 1e-6
    max_priority: float | None = None
    cooldown: int = 50
    window_share: float | None = None
    topk_fraction: float = 0.2
    refresh_interval: int = 50
    strategy: str = "proportional"
    normalize: str = "batch"

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "alpha": real("alpha", self.alpha, 0, LARGEST),
            "beta": real("beta", self.beta, 0, 1),
            "beta_max": real("beta_max", self.beta_max, 0, 1),
            "beta_annealing_steps": whole("beta_annealing_steps", self.beta_annealing_steps, 0),
            "min_priority": real("min_priority", self.min_priority, 0, LARGEST),
            "cooldown": whole("cooldown", self.cooldown, 0),
            "topk_fraction": real("topk_fraction", self.topk_fraction, 0, 1),
            "refresh_interval": whole("refresh_interval", self.refresh_interval, 1),
        }
        if self.max_priority is not None:
            checked["max_priority"] = real("max_priority", self.max_priority, 0, math.inf)
            if self.max_priority <= self.min_priority:
                raise ValueError(
                    f"max_priority ({self.max_priority}) must be above min_priority "
                    f"({self.min_priority}), or None for no cap."
                )
        if self.window_share is not None:
            checked["window_share"] = real("window_share", self.window_share, 0, 1)
            if self.window_share == 0:
                raise ValueError("window_share must be above 0, or None for a fixed window.")
        if self.beta > self.beta_max:
            raise ValueError(f"beta ({self.beta}) must not exceed beta_max ({self.beta_max}).")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(keywords) - set(known)):
            raise TypeError(f"Unknown replay options {unknown}. The sampling options are {known}.")
        return cls(**keywords)

    def top_rows(self, batch_size: int) -> int:
        return int(self.topk_fraction * batch_size + 1e-9)  # 0.29 * 100 falls just short of 29

    def window_batches(self, items: int, batch_size: int) -> int:
        """How many batches a window lasts in a buffer of that many items."""
        by_share = math.ceil((self.window_share or 1) * items / batch_size)
        return min(self.cooldown, items // batch_size, by_share)

    def for_sampler(self, capacity: int) -> SamplerSettings:
        return SamplerSettings(
            capacity=capacity,
            alpha=self.alpha,
            beta=self.beta,
            beta_max=self.beta_max,
            beta_annealing_steps=self.beta_annealing_steps,
            min_priority=self.min_priority,
            max_priority=min(self.max_priority or LARGEST, LARGEST),
            cooldown=self.cooldown,
            window_share=self.window_share or 0.0,
            by_rank=self.strategy == "rank",
            normalize_by_buffer=self.normalize == "buffer",
        )


_CHOICES = {"strategy": ("proportional", "rank"), "normalize": ("batch", "buffer")}


def real(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, not {value}.")
    return float(value)


def whole(name: str, value: Any, low: int) -> int:
    """An integer, which may be written as a float such as 1e6."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number: Any = value
    if not low <= number < 2**63 or number != int(number):
        raise ValueError(f"{name} must be a whole number from {low} to 2**63 - 1, not {value}.")
    return int(number)
