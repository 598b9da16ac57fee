"""The sampling options that every buffer takes, their checks, and the limits on sizes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fox_agent.errors import InvalidTypeError, SettingError
from fox_agent.ranges import Range, check_fields, ranged
from fox_kernels.state import LARGEST, MAX_CAPACITY, MAX_MASS_WINDOW, SamplerSettings

# The largest sizes that a buffer accepts. Each is far above real use.
MAX_BATCH_SIZE = 2**24
MAX_N_STEPS = 10_000
MAX_ENVS = 2**16

_INT64_END = 2**63

# cooldown="auto" ends a window once this share of the mass is cooling, or at MAX_MASS_WINDOW.
_AUTO_MASS_SHARE = 0.05
# It re-ranks once it has drawn this share of the items, but no sooner than this many batches.
_AUTO_STALE_SHARE = 0.25
_AUTO_SOONEST = 10
_AUTO_SPARE_RANKS = 1_024


@dataclass(frozen=True)
class SamplingOptions:
    """See `PrioritizedReplay` for what each means. Values are converted to plain Python types."""

    alpha: float = ranged(0.6, at_least=0, at_most=LARGEST)
    beta: float = ranged(0.4, at_least=0, at_most=1)
    beta_max: float = ranged(1.0, at_least=0, at_most=1)
    beta_annealing_steps: int = ranged(500_000, at_least=0, below=_INT64_END)
    min_priority: float = ranged(1e-6, at_least=0, at_most=LARGEST)
    max_priority: float | None = ranged(None, above=0, note="or None for no cap")
    cooldown: int | Literal["auto"] = ranged("auto", at_least=0, at_most=MAX_CAPACITY)
    window_share: float | None = ranged(None, above=0, at_most=1, note="or None for no limit")
    topk_fraction: float = ranged(0.2, at_least=0, at_most=1)
    refresh_interval: int = ranged(50, at_least=1, below=_INT64_END)
    strategy: Literal["proportional", "rank"] = "proportional"
    normalize: Literal["batch", "buffer"] = "batch"

    def __post_init__(self) -> None:
        if self.max_priority == math.inf:  # a range holds finite numbers
            object.__setattr__(self, "max_priority", None)
        check_fields(self)
        if self.max_priority is not None and self.max_priority <= self.min_priority:
            rule = f"above min_priority ({self.min_priority}), or None for no cap"
            raise SettingError("max_priority", self.max_priority, rule)
        if self.beta > self.beta_max:
            raise SettingError("beta", self.beta, f"at most beta_max ({self.beta_max})")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> SamplingOptions:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(keywords) - set(known)):
            raise InvalidTypeError(
                f"Unknown replay options {unknown}. The sampling options are {known}."
            )
        return cls(**keywords)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> SamplingOptions:
        """Return saved options. A cooldown above the limit is capped, which changes no draw."""
        cooldown = saved["cooldown"]
        capped = cooldown if cooldown == "auto" else min(cooldown, MAX_CAPACITY)
        return cls.from_keywords({**saved, "cooldown": capped})

    @property
    def longest_window(self) -> int:
        """The most batches that a window can last."""
        return MAX_MASS_WINDOW if self.cooldown == "auto" else self.cooldown

    def top_rows(self, batch_size: int) -> int:
        return int(self.topk_fraction * batch_size + 1e-9)  # 0.29 * 100 falls just short of 29

    def window_batches(self, items: int, batch_size: int) -> int:
        """Return how many batches a fixed window lasts in a buffer of that many items."""
        by_share = math.ceil((self.window_share or 1) * items / batch_size)
        return min(self.longest_window, items // batch_size, by_share)

    def ranking_schedule(self, items: int, batch_size: int) -> tuple[int, int]:
        """Return how many items to rank, and for how many batches that ranking lasts."""
        if self.cooldown != "auto" or self.strategy == "rank":
            # A window's draws can use up this many of the ranked items, and no more.
            return max(self.longest_window, 1) * batch_size, self.refresh_interval
        # The highest quarter of the items holds more mass than a window draws.
        batches = max(math.ceil(_AUTO_STALE_SHARE * items / batch_size), _AUTO_SOONEST)
        most, lasts = (
            min(batches, MAX_MASS_WINDOW) * batch_size,
            min(batches, self.refresh_interval),
        )
        # The scan passes only its top rows, and the few ranked items that are drawn or overwritten.
        scanned = 3 * self.top_rows(batch_size) * lasts // 2 + 2 * batch_size + _AUTO_SPARE_RANKS
        return min(most, scanned), lasts

    def sweeps(self, items: int, batch_size: int) -> bool:
        """Return whether a fixed window draws half of the items, where "auto" could draw fewer."""
        batches = self.window_batches(items, batch_size)
        return batches > 2 and 2 * batches * batch_size >= items

    def for_kernels(self, capacity: int) -> SamplerSettings:
        return SamplerSettings(
            capacity=capacity,
            alpha=self.alpha,
            beta=self.beta,
            beta_max=self.beta_max,
            beta_annealing_steps=self.beta_annealing_steps,
            min_priority=self.min_priority,
            max_priority=min(self.max_priority or LARGEST, LARGEST),
            cooldown=self.longest_window,
            window_share=self.window_share or 0.0,
            mass_share=_AUTO_MASS_SHARE if self.cooldown == "auto" else 0.0,
            by_rank=self.strategy == "rank",
            normalize_by_buffer=self.normalize == "buffer",
        )


def checked_float(name: str, value: Any, low: float, high: float) -> float:
    """Return a setting as a float, or raise SettingError if it is out of range."""
    return float(Range(at_least=low, at_most=high).checked(name, float, value))


def checked_int(name: str, value: Any, low: int, high: int = _INT64_END - 1) -> int:
    """Return a setting as an int, or raise SettingError. A whole float such as 1e6 is accepted."""
    return int(Range(at_least=low, at_most=high).checked(name, int, value))
