"""What examples/original_scale.toml learns and how fast, and what each technique is worth there.

    python -m benchmarks.trading.original_scale [--jobs 2] [--accelerator cuda]

The bracket env with the shaped reward has 8,000 bars to learn from, and 20,000 to test on.
"""

import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.shared import harness, known_series
from benchmarks.shared.harness import Run, matching
from benchmarks.shared.known_series import BP, Series

CONFIG = tomllib.loads((Path(__file__).parents[2] / "examples/original_scale.toml").read_text())
KNOWN, LANES, LENGTH = 8_000, 40, 500
ALGORITHMS: dict[str, dict[str, Any]] = {
    "From every order's outcome (the default)": {},
    "By stepping, `counterfactual=False`": {"counterfactual": False},
}
# The ablation has a sixteenth of the batch, and ten epochs of 24 updates.
SMALLER = {"batch_size": 1_024, "steps_per_epoch": 24 * 8 * CONFIG["agent"]["num_envs"]}
ROWS: dict[str, dict[str, Any]] = {
    "all on": {},
    "uniform replay": {"use_per": False},
    "no diversity": {"per_cooldown": 0},
    "no top-K": {"per_topk_fraction": 0},
    "no warm start": {"atom_warm_start": False},
    "no PopArt": {"popart": False},
    "no curriculum": {"curriculum": False},
}


def tested(agent: Any, series: Series, keywords: dict[str, Any]) -> Run:
    """The realised and the expected return a bar, over stretches of the test that start flat."""
    from fox_envs import BracketTradingVectorEnv

    stretches = KNOWN + LENGTH * np.arange(LANES)
    terms = keywords | {"bars": series.bars, "reward": "log_return"}
    env, realised, expected = BracketTradingVectorEnv(LANES, **terms), 0.0, 0.0
    for lane, start in enumerate(stretches):
        options = {"start": int(start), "reset_mask": np.arange(LANES) == lane}
        obs, _ = env.reset(seed=0, options=options if lane else {"start": int(start)})
    for step in range(LENGTH):
        actions = agent.predict(obs)
        obs, rewards, *_, info = env.step(actions)
        ordered = (actions[:, 0] - 1) * np.array([0.25, 0.5, 1.0])[actions[:, 1]]
        has_gapped = (info["exit_price"] == info["fill_price"]) & (info["position"] == 0)
        exposure = np.where(has_gapped, 0, (ordered + info["position"]) / 2)
        realised += rewards.mean() / LENGTH
        costs = info["cost"] / info["equity"]
        expected += (exposure * series.expected[stretches + step] - costs).mean() / LENGTH
    return {"realised": float(realised), "expected": float(expected)}


def stepping_speed(accelerator: str, **changes: Any) -> float:
    """Env steps a second over one epoch on the demo's bars, for benchmarks/gpu.py."""
    from fox_agent import C51
    from fox_envs import demo_bars

    harness.one_quiet_thread()
    market = {"bars": demo_bars(), "reward": CONFIG["trading"]["reward"], "episode_length": 1_000}
    settings = CONFIG["agent"] | {"seed": 0, "eval_episodes": 0, "counterfactual": False} | changes
    agent = C51("fox_envs:FoxBracketTrading-v0", env_kwargs=market, **settings)
    started = time.perf_counter()
    harness.fit(agent, agent.settings.steps_per_epoch, accelerator=accelerator, devices=1)
    return agent.env_steps / (time.perf_counter() - started)


def measure(job: Run) -> Run:
    from fox_agent import C51
    from fox_envs import Features

    harness.one_quiet_thread()
    if job["row"] in ROWS:
        series, epochs = known_series.with_paths("cascades", job["seed"]), CONFIG["epochs"]
        changes = SMALLER | ROWS[job["row"]]
    else:
        series, epochs = known_series.make("reversal", job["seed"], fair=True), 1
        changes = ALGORITHMS[job["row"]]
    known = series.bars[:KNOWN]
    keywords = {"features": Features.fit(known, extended=True), "fee": series.fee}
    training = {"bars": known, "reward": CONFIG["trading"]["reward"], "episode_length": 1_000}
    settings = CONFIG["agent"] | {"seed": job["seed"], "eval_episodes": 0} | changes
    agent = C51("fox_envs:FoxBracketTrading-v0", env_kwargs=keywords | training, **settings)
    started = time.perf_counter()
    harness.fit(agent, epochs * agent.settings.steps_per_epoch, accelerator=job["accelerator"])
    seconds = round(time.perf_counter() - started, 1)
    best = series.profit(series.best(KNOWN)[: LANES * LENGTH], KNOWN)
    found = {"seconds": seconds, "steps": agent.env_steps, "best": best}
    return job | found | tested(agent, series, keywords)


def publish(results: list[Run]) -> None:
    lines = [
        [
            name,
            f"{run['expected'] / run['best']:.0%}",
            f"{run['seconds']:.0f}",
            f"{run['steps'] / run['seconds']:,.0f}",
        ]
        for name in ALGORITHMS
        for run in matching(results, row=name)
    ]
    header = ["One epoch", "Share of the best profit", "Seconds", "Env steps per second"]
    harness.publish("original-scale", header, lines)

    def returns(row: str) -> np.ndarray:
        runs = sorted(matching(results, row=row), key=lambda run: run["seed"])
        return np.array([run["realised"] for run in runs]) / BP

    lines = [["all on", f"{returns('all on').mean():.1f}", ""]]
    for row in list(ROWS)[1:]:
        changes = returns(row) - returns("all on")
        reach = stats.t.ppf(0.975, len(changes) - 1) * stats.sem(changes)
        lines.append([row, f"{returns(row).mean():.1f}", f"{changes.mean():+.1f} ± {reach:.1f}"])
    harness.publish("bracket-ablation", ["Agent", "Return, bp a bar", "Change"], lines)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--accelerator", default="cpu")
    arguments = parser.parse_args()
    rows = [(row, 0) for row in ALGORITHMS] + [(row, seed) for seed in range(3) for row in ROWS]
    jobs = [{"row": row, "seed": seed, "accelerator": arguments.accelerator} for row, seed in rows]
    results = harness.complete("original_scale", jobs, measure, arguments)
    publish(matching(results, accelerator=arguments.accelerator))


if __name__ == "__main__":
    main()
