"""How the loader speaks: refusals, warnings, and notes of what it inferred."""

OHLCV = ("open", "high", "low", "close", "volume")


class BarsError(ValueError):
    """Bars cannot be read safely. The message names the cause and the fix."""


class BarsWarning(UserWarning):
    """Rows were dropped, or the data looks wrong."""
