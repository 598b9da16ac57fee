"""A scikit-learn model, fitted afresh before each of four test periods."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fox_agent.experiment import backtest
from fox_envs import demo_bars

FEE = 5e-4


def features(bars):
    logs = np.log(bars["close"])
    return pd.DataFrame({f"return_{span}": logs.diff(span) for span in (1, 5, 20)}).fillna(0.0)


def fit(training_bars):
    """Learn what a position earns: the return from the next open to the one after."""
    earned = training_bars["open"].pct_change().shift(-2).dropna()
    model = make_pipeline(StandardScaler(), Ridge(alpha=100))
    model.fit(features(training_bars).loc[earned.index], earned)

    def policy(bars):
        """Change sides only for a forecast that covers the fee."""
        forecast = pd.Series(model.predict(features(bars)), bars.index)
        return np.sign(forecast).where(forecast.abs() > FEE).ffill().fillna(0.0)

    return policy


def main(bars):
    return backtest(bars, fit, fee=FEE, folds=4)


if __name__ == "__main__":
    print(main(demo_bars()))
