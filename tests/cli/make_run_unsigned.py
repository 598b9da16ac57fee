"""How `run_unsigned` was made, with commit e1aa45e first on the path and Python 3.11.

It stands for the runs with checksums and stored features from before those were signed, so it is
never made again.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from tests.cli.conftest import run_command
from tests.evaluation.prices import make_bars

FEATURE = "def stretch(bars):\n    return bars['close'] / bars['close'].rolling(10).mean() - 1\n"
TRAIN = (
    "train prices.csv --out run --epochs 1 --steps-per-epoch 160 --batch-size 16 --hidden-sizes 4 "
    "--members 2 --num-atoms 11 --lookback 16 --features stretch=mine.py:stretch"
)


def main():
    target = Path(__file__).resolve().with_name("run_unsigned")
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        make_bars(200, momentum=0.5).round(3).to_csv("prices.csv")
        Path("mine.py").write_text(FEATURE)
        assert (trained := run_command(TRAIN)).status == 0, trained.err
        prediction = run_command("predict run prices.csv --position 1 --json")
        Path("run/prediction.json").write_text(prediction.out)
        shutil.move("prices.csv", "run")
        unread = shutil.ignore_patterns(".lock", "events.*", "hparams.yaml", "report.html")
        shutil.copytree("run", target, ignore=unread)


if __name__ == "__main__":
    main()
