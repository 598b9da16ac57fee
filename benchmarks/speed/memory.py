"""Resident memory over two million env steps, with validation, logging and checkpoints on.

python -m benchmarks.speed.memory [--fresh]
"""

import tempfile
from typing import Any

import psutil

from benchmarks.shared import harness

MARKS = (200_000, 500_000, 1_000_000, 1_500_000, 2_000_000)  # replay is full from 100,000


def run(job: harness.Run) -> harness.Run:
    from pytorch_lightning import Callback, Trainer

    from fox_agent import C51

    harness.one_quiet_thread()
    curve = []

    class Measure(Callback):
        def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
            curve.append([agent.env_steps, round(psutil.Process().memory_info().rss / 2**20, 1)])

    agent = C51("CartPole-v1", seed=0, num_envs=16, updates_per_step=1, steps_per_epoch=20_000)
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            max_epochs=job["steps"] // agent.settings.steps_per_epoch,
            accelerator="cpu",
            callbacks=[Measure()],
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(agent)
    return job | {"curve": curve}


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    (result,) = harness.complete("memory", [{"steps": MARKS[-1]}], run, arguments)
    resident = dict(result["curve"])
    row = ["Resident MiB", *(f"{resident[mark]:.0f}" for mark in MARKS)]
    harness.publish("memory", ["Env steps", *(f"{mark:,}" for mark in MARKS)], [row])


if __name__ == "__main__":
    main()
