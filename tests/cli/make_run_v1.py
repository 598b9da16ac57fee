"""How `run_v1` was made: python -m tests.cli.make_run_v1

That folder stands for the runs that users have on disk, so it is never made again. A new format
gets a new folder beside it.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars

TRAIN = (
    "train prices.csv --out run --epochs 2 --steps-per-epoch 160 --learning-starts 64 --num-envs 4 "
    "--batch-size 16 --hidden-sizes 8 --num-atoms 11 --buffer-size 256 --lookback 16 "
    "--episode-length 32 --accelerator cpu"
)


def main():
    target = Path(__file__).resolve().with_name("run_v1")
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        make_bars(150, momentum=0.5).round(3).to_csv("prices.csv")
        assert (trained := run_command(TRAIN)).status == 0, trained.err
        prediction = run_command("predict run prices.csv --position 1 --json")
        Path("run/prediction.json").write_text(prediction.out)
        shutil.move("prices.csv", "run")
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
        unread = shutil.ignore_patterns(".lock", "events.*", "hparams.yaml", "report.html")
        shutil.copytree("run", target, ignore=unread)


if __name__ == "__main__":
    main()
