"""Env steps a second with examples/original_scale.toml, beside an earlier release.

    python benchmarks/original_scale.py --earlier PATH [--accelerator cuda]

PATH is a checkout of that release. Each version runs in a process of its own, on one thread. After
a short fit that loads the compiled code, it is timed over a whole epoch and the first Trainer step
of the next, before which the callbacks sort the epoch's values.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import agent_runs

ROOT = Path(__file__).resolve().parents[1]
CONFIG = tomllib.loads((ROOT / "examples/original_scale.toml").read_text())


def steps_per_second(accelerator: str, **changes: Any) -> float:
    import torch
    from pytorch_lightning import Callback, Trainer

    from fox_agent import C51
    from fox_envs import demo_bars

    class Stop(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            trainer.should_stop = trainer.current_epoch > 0

    agent_runs.one_quiet_thread()
    market = {"bars": demo_bars(), "reward": CONFIG["trading"]["reward"], "episode_length": 1_000}
    settings = CONFIG["agent"] | {"seed": 0, "eval_episodes": 0} | changes
    agent = C51("fox_envs:FoxBracketTrading-v0", env_kwargs=market, **settings)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(
        accelerator=accelerator, devices=1, max_epochs=CONFIG["epochs"], callbacks=[Stop()], **quiet
    )
    started = time.perf_counter()
    trainer.fit(agent)
    if accelerator != "cpu":
        torch.cuda.synchronize()
    return agent.env_steps / (time.perf_counter() - started)


def measure_here(accelerator: str) -> float:
    steps_per_second(accelerator, steps_per_epoch=131_072, rollout_length=8)
    return steps_per_second(accelerator)


def measure_in(tree: Path, accelerator: str) -> float:
    paths = os.pathsep.join(str(tree / part) for part in ("", "kernels", "callbacks", "envs"))
    command = [sys.executable, __file__, "--accelerator", accelerator]
    environment = os.environ | {"PYTHONPATH": paths}
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--earlier", type=Path, metavar="PATH", help="or else only print the speed")
    parser.add_argument("--accelerator", default="cpu")
    arguments = parser.parse_args()
    if arguments.earlier is None:
        print(round(measure_here(arguments.accelerator)))
        return
    trees = {"Version 0.1.0": arguments.earlier.resolve(), "Now": ROOT}
    speeds = {name: measure_in(tree, arguments.accelerator) for name, tree in trees.items()}
    if arguments.accelerator != "cpu":
        print(speeds)
        return
    text = json.dumps({"steps_per_second": speeds, "cpu": agent_runs.cpu_name()}, indent=1)
    (agent_runs.RESULTS / "original_scale.json").write_text(text + "\n")
    earlier = next(iter(speeds.values()))
    rows = [[name, f"{speed:,.0f}", f"{speed / earlier:.1f}x"] for name, speed in speeds.items()]
    header = [f"On {agent_runs.cpu_name()}", "Env steps per second", "Ratio"]
    agent_runs.publish("original-scale", header, rows)


if __name__ == "__main__":
    main()
