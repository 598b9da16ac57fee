import shutil
import subprocess
import sys

from fox_agent.experiment import Run
from tests.cli.conftest import run_command

CASES = [
    "train --demo --seeds 1000000000",
    "walk-forward --demo --folds 1000000000",
    "train --demo --seeds 1000 --folds 100",
    "train --demo --jobs 1000000000",
    "train --demo --threads 1000000000",
    "train --demo --steps 1e30",
    "train --demo --lookback 1e15",
    "train --demo --episode-length 1e30",
    "train --demo --num-atoms 100000",
    "train --demo --num-envs 100000000",
    "train --demo --hidden-sizes 1000000",
    "train CartPole-v1 --episodes 1e12",
    "train CartPole-v1 --buffer-size 1e13",
    "backtest --demo --strategy a.csv --folds 1e9",
    "search --demo --space gamma=0.1..0.9 --trials 1e9",
    "search --demo --space lookback=16..1e12",
    "train --demo --positions " + ",".join(map(str, range(2000))),
]
SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from fox_agent.cli import main
for case in sys.argv[1:]:
    main(case.split())
"""


def test_a_size_beyond_its_limit_is_refused_in_little_memory_and_time():
    done = subprocess.run([sys.executable, "-c", SCRIPT, *CASES], capture_output=True, text=True)
    errors = done.stderr.splitlines()
    assert len(errors) == len(CASES), done.stderr
    for case, error in zip(CASES, errors, strict=True):
        setting = case.rpartition("--")[2].split()[-2 + ("=" in case and "trials" not in case)]
        assert setting.partition("=")[0].replace("-", "_") in error
        assert "at most" in error


def test_a_network_that_is_too_large_costs_no_run_that_it_would_replace(run):
    shutil.copytree(run.path, "run")
    words = "train --demo --hidden-sizes 60000,60000 --out run --overwrite"
    assert "the limit is" in run_command(words).error
    assert Run.open("run").metrics == run.metrics
