import gymnasium as gym
import numpy as np

import fox_envs  # noqa: F401
from tests.evaluation.prices import make_bars

HEDGING, MARKET_MAKING, EXECUTION = "FoxHedging-v0", "FoxMarketMaking-v0", "FoxExecution-v0"


def bars_with_volume(count=400, seed=0):
    """Hourly, with three times the volume at noon."""
    bars = make_bars(count, seed=seed, freq="h")
    noise = np.exp(0.3 * np.random.default_rng(seed).normal(size=count))
    return bars.assign(volume=1e3 * noise * np.where(bars.index.hour == 12, 3, 1))


def play(env_id, policy, count=20_000, options=None, **terms):
    """The total rewards, the profits and the observations of one episode in each env."""
    envs = gym.make_vec(env_id, count, **terms)
    policy = envs.baselines[policy] if isinstance(policy, str) else policy
    seen, totals = [envs.reset(seed=0, options=options)[0]], 0
    for _ in range(envs.model.steps):
        obs, rewards, terminated, _, info = envs.step(policy(seen[-1]))
        totals = totals + rewards
        seen.append(obs)
    assert terminated.all()
    return totals, info["profit"], np.stack(seen, 1)


def model_of(env_id, **terms):
    return gym.make(env_id, **terms).unwrapped.model
