"""What `fox_agent` uses of this package beyond its public names. It may change in any release."""

from fox_envs._bars import above_zero
from fox_envs._prices.zones import first_at, in_one_zone
from fox_envs._stamps import check_stamps
from fox_envs._standing import standing_names

__all__ = ["above_zero", "check_stamps", "first_at", "in_one_zone", "standing_names"]
