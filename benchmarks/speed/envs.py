"""Steps per second of the trading envs, beside gym-trading-env and gym-anytrading.

    python -m benchmarks.speed.envs

Every env is made by `gym.make`, trades the same seeded random walk with random actions, and is
reset when an episode ends. Rounds are interleaved, and each figure is the median round.
"""

import json
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from benchmarks.shared.harness import cpu_name
from fox_envs import Features

with warnings.catch_warnings():  # gym-trading-env turns all warnings into errors on import
    import gym_anytrading  # noqa: F401
    import gym_trading_env.environments  # noqa: F401

BARS, COPIES, ROUNDS = 30_000, 256, 7
RESULTS = Path(__file__).parents[1] / "results" / "envs.json"

# Takes one round of steps, and returns how many env steps that was.
Round = Callable[[], int]


def random_walk() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    path = 100 * np.exp(np.cumsum(rng.normal(0, 0.002, BARS + 1)))
    opening, close = path[:-1], path[1:]
    columns = {
        "open": opening,
        "high": np.maximum(opening, close) * 1.001,
        "low": np.minimum(opening, close) * 0.999,
        "close": close,
        "volume": rng.lognormal(8, 1, BARS),
    }
    return pd.DataFrame(columns, pd.date_range("2020-01-01", periods=BARS, freq="h"))


def single(env: gym.Env[Any, Any], steps: int = 20_000) -> Round:
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(steps)]

    def run() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return steps

    return run


def vector(envs: gym.vector.VectorEnv[Any, Any, Any], steps: int) -> Round:
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(steps)]

    def run() -> int:
        for action in actions:
            envs.step(action)
        return steps * envs.num_envs

    return run


def contenders() -> dict[str, Round]:
    bars, features = random_walk(), Features()
    # gym-trading-env observes the columns whose names hold "feature": give it the same ones.
    names = [f"feature_{name}" for name in features.names]
    featured = bars.join(pd.DataFrame(features.transform(bars), bars.index, names))
    peer = {"df": featured, "positions": [-1, 0, 1], "trading_fees": 5e-4, "verbose": 0}
    stocks = {"df": bars.rename(columns=str.title), "window_size": 10, "frame_bound": (10, BARS)}
    plain, bracket = "FoxTrading-v0", "FoxBracketTrading-v0"
    return {
        "gym-trading-env": single(gym.make("TradingEnv", **peer)),
        plain: single(gym.make(plain, bars=bars)),
        bracket: single(gym.make(bracket, bars=bars)),
        f"gym-anytrading x {COPIES}": vector(
            gym.make_vec("stocks-v0", COPIES, vectorization_mode="sync", **stocks), 150
        ),
        f"{plain} x {COPIES}": vector(gym.make_vec(plain, COPIES, bars=bars), 4000),
        f"{plain} x {COPIES}, episodes of 256": vector(
            gym.make_vec(plain, COPIES, bars=bars, episode_length=256), 4000
        ),
        f"{bracket} x {COPIES}": vector(gym.make_vec(bracket, COPIES, bars=bars), 4000),
    }


def main() -> None:
    rounds = contenders()
    rates: dict[str, list[float]] = {name: [] for name in rounds}
    for name, run in rounds.items():
        with warnings.catch_warnings():  # Gymnasium warns that a peer reuses its observation
            warnings.simplefilter("error" if name.startswith("Fox") else "ignore")
            run()  # compiles
    for _ in range(ROUNDS):
        for name, run in rounds.items():
            start = time.process_time()
            rates[name].append(run() / (time.process_time() - start))

    print("| Env | Steps per second | Ratio to the peer |\n|---|---:|---:|")
    peer = 1.0
    for name, each in rates.items():
        rate = statistics.median(each)
        peer = peer if name.startswith("Fox") else rate
        print(f"| {name} | {rate:,.0f} | {rate / peer:.1f} |")
    report = {"python": platform.python_version(), "gymnasium": version("gymnasium")}
    report |= {name: version(name) for name in ("gym-trading-env", "gym-anytrading")}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(
        json.dumps({"versions": report, "cpu": cpu_name(), "steps_per_cpu_second": rates}, indent=1)
    )


if __name__ == "__main__":
    main()
