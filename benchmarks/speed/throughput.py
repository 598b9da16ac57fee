"""Env steps per second at equal work, and the time to solve CartPole, beside the peers.

Contenders take turns in one process, on one core. Each is warmed up once, so imports and the
loading of compiled code are not timed. Building the agent and its envs is.

    pip install -e '.[bench]'
    python -m benchmarks.speed.throughput [--fresh]
"""

import functools
import os
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.shared import harness

ENV = "CartPole-v1"
STEPS, WARM_UP, BUDGET, EVERY, GOAL = 20_000, 1_000, 50_000, 2_000, 475
MORE_SEEDS = range(5, 15)
WORK: dict[str, Any] = {"num_envs": 8, "hidden_sizes": (128, 128), "batch_size": 128}
WORK |= {"updates_per_step": 1, "learning_starts": WARM_UP, "eval_episodes": 0}

Goal = Callable[[Callable[[Any], Any]], bool]


def fox_at_equal_work(seed: int, steps: int) -> None:
    from fox_agent import C51

    harness.fit(C51(ENV, seed=seed, **WORK), steps)


def sb3_at_equal_work(seed: int, steps: int) -> None:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    work: dict[str, Any] = {"batch_size": 128, "train_freq": 1, "gradient_steps": 1}
    work |= {"policy_kwargs": {"net_arch": [128, 128]}, "buffer_size": 100_000}
    envs = make_vec_env(ENV, 8, seed=seed)
    DQN("MlpPolicy", envs, learning_starts=WARM_UP, seed=seed, device="cpu", **work).learn(steps)


def sbx_at_equal_work(seed: int, steps: int) -> float:
    """JAX compiles again for each model, so return the seconds that took, which are not counted."""
    from sbx import DQN
    from stable_baselines3.common.env_util import make_vec_env

    started = time.perf_counter()
    work: dict[str, Any] = {"batch_size": 128, "train_freq": 1, "gradient_steps": 1}
    work |= {"policy_kwargs": {"net_arch": [128, 128]}, "buffer_size": 100_000}
    model = DQN("MlpPolicy", make_vec_env(ENV, 8, seed=seed), learning_starts=WARM_UP, **work)
    model.learn(WARM_UP + 100).replay_buffer.reset()
    compiling = time.perf_counter() - started
    model.learn(steps)
    return compiling


def tianshou_at_equal_work(seed: int, steps: int) -> None:
    from tianshou.algorithm.modelfree.c51 import C51, C51Policy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net

    envs = DummyVectorEnv([functools.partial(gym.make, ENV)] * 8)
    envs.seed(seed)
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[128, 128], softmax=True, num_atoms=51)
    policy = C51Policy(net, gym.spaces.Discrete(2), v_min=0, v_max=100, eps_training=0.1)
    agent = C51(
        policy=policy, optim=AdamOptimizerFactory(), n_step_return_horizon=3, target_update_freq=100
    )
    buffer = PrioritizedVectorReplayBuffer(100_000, 8, alpha=0.6, beta=0.4)
    collector: Any = Collector(agent, envs, buffer, exploration_noise=True)
    collector.collect(n_step=WARM_UP, random=True, reset_before_collect=True)
    agent.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=steps - WARM_UP,
            collection_step_num_env_steps=8,
            batch_size=128,
            update_step_num_gradient_steps_per_sample=1 / 8,
            verbose=False,
            show_progress=False,
        )
    )


def fox_until(goal: Goal, seed: int, steps: int) -> int:
    from pytorch_lightning import Callback

    from fox_agent import C51

    class Stop(Callback):
        def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
            trainer.should_stop = goal(agent.predict)

    agent = C51(ENV, seed=seed, steps_per_epoch=EVERY, eval_episodes=0)
    harness.fit(agent, steps, [Stop()])
    return agent.env_steps


def sb3_until(goal: Goal, seed: int, steps: int) -> int:
    """With the RL Zoo's settings for CartPole."""
    from stable_baselines3 import DQN

    model = DQN(
        "MlpPolicy",
        ENV,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
        device="cpu",
    )

    def goes_on(*_: Any) -> bool:
        due = model.num_timesteps % EVERY == 0
        return not (due and goal(lambda obs: model.predict(obs, deterministic=True)[0]))

    return model.learn(steps, callback=goes_on).num_timesteps


class Evaluation:
    """Ten greedy episodes, the same for every contender."""

    def __init__(self) -> None:
        self.envs = gym.make_vec(ENV, 10)
        self.reached = False

    def __call__(self, predict: Callable[[Any], Any]) -> bool:
        obs, _ = self.envs.reset(seed=10_000)
        total, running = 0.0, np.ones(10, bool)
        while running.any():
            obs, rewards, terminated, truncated, _ = self.envs.step(predict(obs))
            total += rewards[running].sum()
            running &= ~(terminated | truncated)
        self.reached = bool(total / 10 >= GOAL)
        return self.reached


EQUAL_WORK: dict[str, Callable[[int, int], float | None]] = {
    "fox-agent, everything on": fox_at_equal_work,
    "Stable-Baselines3 DQN, uniform replay": sb3_at_equal_work,
    "SBX DQN (JAX), uniform replay": sbx_at_equal_work,
    "Tianshou C51, prioritized replay": tianshou_at_equal_work,
}
LIMIT = "The arithmetic limit"
SOLVERS = {"fox-agent, defaults": fox_until, "Stable-Baselines3 DQN, RL Zoo settings": sb3_until}


def arithmetic_limit() -> float:
    """Env steps a second, if the network's dense passes ran at torch's best float32 rate.

    An update makes three forward passes, and a backward pass that costs two.
    """
    import torch

    square = torch.rand(1_024, 1_024)
    fastest = min(timeit.repeat(lambda: square @ square, number=1, repeat=30))
    weights = 4 * 128 + 128 * 128 + 128 * 2 * 51
    rows = STEPS + (STEPS - WARM_UP) / 8 * 128 * 5
    return STEPS / (rows * weights / len(square) ** 3 * fastest)


def attempt(name: str, seed: int, steps: int | None = None) -> harness.Run:
    started = time.perf_counter()
    if name in EQUAL_WORK:
        untimed = EQUAL_WORK[name](seed, steps or STEPS) or 0.0
        return {"score": STEPS / (time.perf_counter() - started - untimed)}
    if name == LIMIT:
        return {"score": arithmetic_limit()}
    goal = Evaluation()
    taken = SOLVERS[name](goal, seed, steps or BUDGET)
    return {"score": time.perf_counter() - started, "steps": taken, "reached": goal.reached}


@functools.cache
def warm_up(name: str) -> None:
    harness.one_quiet_thread()
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    attempt(name, 100, 2_000)


def run(job: harness.Run) -> harness.Run:
    warm_up(job["name"])
    return job | attempt(job["name"], job["seed"])


def main() -> None:
    names = [*EQUAL_WORK, LIMIT, *SOLVERS]
    jobs = [{"name": name, "seed": seed} for seed in harness.SEEDS for name in names]
    # A shared host can halve its speed for seconds at a time, so the close race gets more rounds.
    jobs += [{"name": name, "seed": seed} for seed in MORE_SEEDS for name in names[:3]]
    results = harness.complete("throughput", jobs, run, harness.parser(__doc__).parse_args())
    scores = {name: harness.scores(results, name=name) for name in names}
    medians = {name: statistics.median(values) for name, values in scores.items()}
    ours = medians[next(iter(EQUAL_WORK))]
    rows = [[n, harness.spread(scores[n], ",.0f"), f"{ours / medians[n]:.1f}x"] for n in EQUAL_WORK]
    rows.append(
        [LIMIT, harness.spread(scores[LIMIT], ",.0f"), f"{ours / medians[LIMIT]:.0%} of it"]
    )
    header = [f"On {results[0]['cpu']}", "Env steps per second", "fox-agent is faster by"]
    harness.publish("throughput", header, rows)
    rows = []
    for name in SOLVERS:
        own = harness.matching(results, name=name)
        steps = harness.spread([result["steps"] for result in own], ",.0f")
        solved = f"{sum(result['reached'] for result in own)} of {len(own)}"
        rows.append([name, harness.spread(scores[name], ".1f"), steps, solved])
    harness.publish("solving", ["Agent", "Seconds", "Env steps", "Seeds that got there"], rows)


if __name__ == "__main__":
    main()
