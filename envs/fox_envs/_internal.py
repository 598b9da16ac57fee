"""Functions that `fox_agent` imports. They are not public API, and may change in any release."""

from fox_envs._features.cross_section import standing_names
from fox_envs._prices.bar_ends import check_stamps
from fox_envs._prices.cleaning import above_zero
from fox_envs._prices.times.zones import first_at, in_one_zone

__all__ = ["above_zero", "check_stamps", "first_at", "in_one_zone", "standing_names"]
