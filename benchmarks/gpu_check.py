"""Runs the GPU benchmark and the GPU tests in under 8 minutes, and writes one JSON file.

It installs nothing and needs no network: a checkout and a Python with torch, CuPy, Numba, psutil,
pytest and Lightning. Without Gymnasium and Stable-Baselines3 too, the check is "incomplete".
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests/gpu"
FORMAT_VERSION = 2
# Seconds from the start by which each part is stopped, and what it then gets to write its report.
DEADLINES = {"machine": 100, "tests": 330, "benchmark": 465}
# The graphs and whole fits go first, since they are what a GPU alone can show.
FIRST = ["test_update.py", "test_overlap.py", "test_front_ends.py"]
EXCUSED = {"needs two GPUs", "this GPU has no bfloat16"}
GRACE = 5

# In a process of its own, like the other parts: a driver that crashes still leaves a report.
DESCRIBE = """
import json, platform, sys, time, torch
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import BackendUnavailableError

found = {"python": platform.python_version(), "torch": torch.__version__, "gpu": None}
if torch.cuda.is_available():
    gpu, start = torch.cuda.get_device_properties(0), time.perf_counter()
    found |= {"gpu": gpu.name, "architecture": f"sm_{gpu.major}{gpu.minor}"}
    try:
        backend_for("cuda")
        found["cupy"] = sys.modules["cupy"].__version__
        found["seconds_to_load"] = round(time.perf_counter() - start, 1)
    except BackendUnavailableError as reason:
        found["problem"] = str(reason)
with open(sys.argv[1], "w") as file:
    json.dump(found, file)
"""


class Runner:
    def __init__(self, emulate):
        self.start, self.problems, self._patience = time.monotonic(), [], 4 if emulate else 1
        paths = [ROOT, ROOT / "kernels", ROOT / "callbacks", ROOT / "envs"]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "FOX_EMULATE": "1" if emulate else "",
        }

    def python(self, part, *arguments):
        left = self.start + DEADLINES[part] * self._patience - time.monotonic()
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, cwd=ROOT, env=self._environment) as process:
            try:
                if process.wait(left):
                    self.problems.append(f"{part}: exit status {process.returncode}")
            except subprocess.TimeoutExpired:
                self.problems.append(f"{part}: stopped at its time limit")
                process.send_signal(signal.SIGINT)  # pytest then reports the tests that it has run.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE)
                process.kill()


def read_json(path, default):
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return default


def read_tests(path):
    """Counts, reasons for skips, and the end of each failure's report, from pytest's XML."""
    passed, skipped, failed = 0, Counter(), {}
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        faults = case.findall("failure") + case.findall("error")
        if faults:
            failed[f"{case.get('classname')}.{case.get('name')}"] = (faults[0].text or "")[-2_000:]
        elif (skip := case.find("skipped")) is not None:
            skipped[skip.get("message") if case.get("classname") else skip.text] += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": dict(skipped), "failed": failed}


def check(folder, emulate):
    runner = Runner(emulate)
    runner.python("machine", "-c", DESCRIBE, folder / "machine.json")
    machine = read_json(folder / "machine.json", {})
    if "problem" in machine:
        runner.problems.append(machine["problem"])
    files = dict.fromkeys([*FIRST, *sorted(each.name for each in TESTS.glob("test_*.py"))])
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={folder / 'tests.xml'}"]
    options.append("--continue-on-collection-errors")
    runner.python("tests", "-m", "pytest", *(TESTS / name for name in files), *options)
    if emulate or "cupy" in machine:
        flags = ["--emulate"] if emulate else []
        runner.python("benchmark", "benchmarks/gpu.py", folder / "benchmark.json", *flags)
    tests, benchmark = read_tests(folder / "tests.xml"), read_json(folder / "benchmark.json", [])
    return {
        "version": FORMAT_VERSION,
        **judged(runner.problems, machine, tests, benchmark, emulate),
        "seconds": round(time.monotonic() - runner.start),
        "machine": machine,
        "tests": tests,
        "benchmark": benchmark,
    }


def judged(problems, machine, tests, benchmark, emulate=False):
    """The status is the first of these that applies."""
    not_run = [reason for reason in tests["skipped"] if reason not in EXCUSED]
    not_run += [row["skipped"] for row in benchmark if "skipped" in row and not row["optional"]]
    if not (tests["passed"] and benchmark):
        not_run.append("no test passed, or nothing was timed")
    missed = [row["work"] for row in benchmark if row.get("target_met") is False]
    reasons = {
        "failed": problems or tests["failed"],
        "emulated": emulate,
        "no GPU": not machine.get("gpu"),
        "incomplete": not_run,
        "targets missed": missed,
        "passed": True,
    }
    status = next(name for name, applies in reasons.items() if applies)
    return {"status": status, "problems": problems, "not_run": not_run, "missed_targets": missed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-check.json")
    parser.add_argument(
        "--emulate", action="store_true", help="run on the emulator (needs g++) and time nothing"
    )
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        report = check(Path(folder), arguments.emulate)
    partial = arguments.output.with_name(arguments.output.name + ".tmp")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(arguments.output)
    for key in ("problems", "not_run", "missed_targets"):
        for each in report[key]:
            print(f"{key.replace('_', ' ')}: {each}")
    print(f"{report['status']}: see {arguments.output}")
    return int(report["status"] in ("failed", "incomplete", "targets missed"))


if __name__ == "__main__":
    raise SystemExit(main())
