"""Names that `fox_agent` imports. They are not public API, and may change in any release."""

from fox_envs._desks.history import WARM_UP
from fox_envs._features.cross_section import cross_sectional_names
from fox_envs._features.peers import PEER_NAMES
from fox_envs._prices.bar_ends import check_close_stamps
from fox_envs._prices.cleaning import with_positive_prices
from fox_envs._prices.times.zones import first_bar_at, to_common_zone

__all__ = [
    "PEER_NAMES",
    "WARM_UP",
    "check_close_stamps",
    "cross_sectional_names",
    "first_bar_at",
    "to_common_zone",
    "with_positive_prices",
]
