"""Env steps a second with examples/original_scale.toml, on one thread.

    python -m benchmarks.speed.original_scale [--accelerator cuda]

After a short fit that loads the compiled code, it is timed over a whole epoch and the first
Trainer step of the next, before which the callbacks sort the epoch's values.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path
from typing import Any

from benchmarks.shared import harness

ROOT = Path(__file__).resolve().parents[2]
CONFIG = tomllib.loads((ROOT / "examples/original_scale.toml").read_text())


def steps_per_second(accelerator: str, **changes: Any) -> float:
    import torch
    from pytorch_lightning import Callback, Trainer

    from fox_agent import C51
    from fox_envs import demo_bars

    class Stop(Callback):
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            trainer.should_stop = trainer.current_epoch > 0

    harness.one_quiet_thread()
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--accelerator", default="cpu")
    accelerator = parser.parse_args().accelerator
    steps_per_second(accelerator, steps_per_epoch=131_072, rollout_length=8)
    speed = round(steps_per_second(accelerator))
    if accelerator != "cpu":
        print(speed)
        return
    text = json.dumps({"steps_per_second": speed, "cpu": harness.cpu_name()}, indent=1)
    (harness.RESULTS / "original_scale.json").write_text(text + "\n")
    rows = [[harness.cpu_name(), f"{speed:,}"]]
    harness.publish("original-scale", ["CPU", "Env steps per second"], rows)


if __name__ == "__main__":
    main()
