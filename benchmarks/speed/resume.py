"""Kill `fox-agent train` 20 times, and check that it ends as if it had never been stopped.

    python -m benchmarks.speed.resume

The first kill comes while the run folder is being set up and the last after training. The rest
come at random steps, and every other one of those waits for a checkpoint to be half written.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
KILLS, STEPS, CHECKPOINT_SECONDS = 20, 60_000, 0.1


def start(folder: Path) -> subprocess.Popen:
    words = f"train --demo --steps {STEPS} --checkpoint-seconds {CHECKPOINT_SECONDS} --quiet"
    command = [sys.executable, "-m", "fox_agent.cli", *words.split(), "--accelerator", "cpu"]
    return subprocess.Popen([*command, "--out", folder, "--resume"], stdout=subprocess.DEVNULL)


def finish(folder: Path) -> None:
    if start(folder).wait():
        raise SystemExit(f"the run in {folder} failed")


def wait_for(process: subprocess.Popen, condition: Callable[[], object], pause: float) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"the run ended with status {process.returncode} before its kill")
        time.sleep(pause)


def load(folder: Path, name: str = "last.ckpt") -> dict:
    with (folder / "seed-0" / name).open("rb") as file:
        return torch.load(file, weights_only=True)


def saved_steps(folder: Path) -> int:
    if not (folder / "seed-0/last.ckpt").exists():
        return 0
    return load(folder)["fox_agent"]["training"]["env_steps"]


def is_saving(folder: Path) -> bool:
    return any(folder.glob("seed-0/.*.partial"))


def kill_once(folder: Path, number: int, step: int, chance: random.Random) -> dict:
    before = saved_steps(folder)

    def has_got_there() -> bool:
        if (now := saved_steps(folder)) < before:
            raise SystemExit(f"the run went back from step {before} to {now}")
        return now > max(before, step)

    with start(folder) as process:
        try:
            if number == 0:
                wait_for(process, (folder / "config.yaml").exists, 0.001)
            elif number == KILLS - 1:
                wait_for(process, (folder / "seed-0/training.json").exists, 0.01)
            else:
                wait_for(process, has_got_there, 0.1)
                if number % 2:
                    wait_for(process, lambda: is_saving(folder), 0.0005)
                else:
                    time.sleep(chance.uniform(0, CHECKPOINT_SECONDS))
        finally:
            process.send_signal(signal.SIGKILL)
    return {"during_a_save": is_saving(folder), "checkpoint_steps": saved_steps(folder)}


def same_weights(first: Path, second: Path, name: str) -> bool:
    ours, theirs = (load(folder, name)["state_dict"] for folder in (first, second))
    return all(torch.equal(ours[key], theirs[key]) for key in ours.keys() | theirs.keys())


def main() -> None:
    chance = random.Random()
    steps = sorted(chance.randrange(STEPS * 3 // 4) for _ in range(KILLS))
    with tempfile.TemporaryDirectory() as work:
        whole, killed = Path(work, "whole"), Path(work, "killed")
        finish(whole)
        kills = []
        for number, step in enumerate(steps):
            kills.append(kill_once(killed, number, step, chance))
            print(f"kill {number + 1}: {kills[-1]}", file=sys.stderr)
        finish(killed)
        same = {name: same_weights(whole, killed, name) for name in ("last.ckpt", "best.ckpt")}
        for name in ("metrics.json", "trades.csv"):
            same[name] = (whole / name).read_bytes() == (killed / name).read_bytes()
    results = ROOT / "benchmarks/results/resume.json"
    results.parent.mkdir(exist_ok=True)
    results.write_text(json.dumps({"identical": same, "kills": kills}, indent=1) + "\n")
    saving = sum(kill["during_a_save"] for kill in kills)
    print(f"Resumed after {len(kills)} kills, {saving} of them during a save. Identical: {same}")
    if not all(same.values()):
        raise SystemExit("the killed run differs from the whole one")


if __name__ == "__main__":
    main()
