"""A cointegrated pair of assets, and the usual rule for trading it."""

import numpy as np
import pandas as pd

RULE_WINDOW, RULE_ENTRY = 60, 1.0


def make(seed: int, count: int, others: int = 0) -> dict[str, pd.DataFrame]:
    """Daily bars of "a" and "b", whose log prices share a random walk and differ by a spread that
    reverts, and of `others` that share only the market with them.

    Each seed draws the spread's half-life and volatility, and how much of it falls on each leg.
    """
    rng = np.random.default_rng([seed, *b"pair"])
    market = 0.008 * rng.standard_normal(count)
    common = (market + rng.uniform(0.005, 0.012) * rng.standard_normal(count)).cumsum()
    decay, share = 1 - 0.5 ** (1 / rng.uniform(8, 20)), rng.uniform(0.5, 1)
    shocks = pd.Series(np.r_[0, rng.uniform(0.007, 0.012) * rng.standard_normal(count - 1)])
    spread = shocks.ewm(alpha=decay, adjust=False).mean().to_numpy() / decay
    logs = {"a": common + share * spread, "b": common - (1 - share) * spread}
    for number in range(others):
        logs[f"other_{number}"] = (market + 0.012 * rng.standard_normal(count)).cumsum()
    times, assets = pd.bdate_range("1990-01-01", periods=count), {}
    for name, each in logs.items():
        close = 100 * np.exp(each)
        opening = np.r_[close[0], close[:-1]]
        wicks = np.exp(np.abs(rng.normal(0, 0.004, (2, count))))
        high, low = np.maximum(opening, close) * wicks[0], np.minimum(opening, close) / wicks[1]
        columns = {"open": opening, "high": high, "low": low, "close": close}
        assets[name] = pd.DataFrame(columns | {"volume": rng.lognormal(13, 0.5, count)}, times)
    return assets


def z_score_rule(assets: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Weights that sell the spread above a z-score of 1, buy it below -1, and close at 0.

    The rule is told the pair and its hedge ratio.
    """
    spread = np.log(assets["a"]["close"] / assets["b"]["close"])
    z = (spread - spread.rolling(RULE_WINDOW).mean()) / spread.rolling(RULE_WINDOW).std()
    side = -np.sign(z).where(z.abs() > RULE_ENTRY)
    side = side.mask(side.isna() & (z * z.shift() < 0), 0.0).ffill().fillna(0.0)
    return pd.DataFrame({"a": side / 2, "b": -side / 2})
