"""A rule of your own through the agents' ledger, verdict and report."""

import numpy as np

from fox_agent.experiment import backtest
from fox_envs import demo_bars


def cross(bars):
    """Long while the 50-bar average is above the 200-bar one, and short while it is below."""
    close = bars["close"]
    return np.sign(close.rolling(50).mean() - close.rolling(200).mean())


def main(bars):
    # Given as a function, the rule is checked for looking ahead.
    return backtest(bars, cross, fee=5e-4)


if __name__ == "__main__":
    print(main(demo_bars()))
