"""Runs the GPU benchmark and the GPU tests in under 8 minutes, and writes one JSON file.

It installs nothing and needs no network: a checkout and a Python with torch, CuPy, Numba, psutil,
pytest and Lightning are enough. With Gymnasium, it also tests and times whole fits.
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
FORMAT_VERSION = 1
# Seconds from the start by which each part is stopped, and what it then gets to write its report.
DEADLINES = {"machine": 100, "benchmark": 240, "tests": 465}
GRACE = 5

# In a process of its own, like the other parts: a driver that crashes still leaves a report.
DESCRIBE = """
import json, platform, sys, time, torch
from fox_kernels.dispatch import backend_for
from fox_kernels.interface import BackendUnavailableError

found = {"python": platform.python_version(), "torch": torch.__version__, "card": None}
if torch.cuda.is_available():
    card, start = torch.cuda.get_device_properties(0), time.perf_counter()
    found |= {"card": card.name, "architecture": f"sm_{card.major}{card.minor}"}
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
    def __init__(self, rehearse):
        self.start, self.problems, self._patience = time.monotonic(), [], 4 if rehearse else 1
        paths = [ROOT, ROOT / "kernels", ROOT / "callbacks", ROOT / "envs"]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "FOX_REHEARSE": "1" if rehearse else "",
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
            skipped[skip.get("message")] += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": dict(skipped), "failed": failed}


def check(folder, rehearse):
    runner = Runner(rehearse)
    runner.python("machine", "-c", DESCRIBE, folder / "machine.json")
    machine = read_json(folder / "machine.json", {})
    if "problem" in machine:
        runner.problems.append(machine["problem"])
    if rehearse or "cupy" in machine:
        flags = ["--rehearse"] if rehearse else []
        runner.python("benchmark", "benchmarks/gpu.py", folder / "benchmark.json", *flags)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={folder / 'tests.xml'}"]
    runner.python("tests", "-m", "pytest", "tests/gpu", "--continue-on-collection-errors", *options)

    status = "rehearsed" if rehearse else "passed" if machine.get("card") else "no card"
    return {
        "version": FORMAT_VERSION,
        "status": "failed" if runner.problems else status,
        "problems": runner.problems,
        "seconds": round(time.monotonic() - runner.start),
        "machine": machine,
        "tests": read_tests(folder / "tests.xml"),
        "benchmark": read_json(folder / "benchmark.json", []),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-check.json")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the emulator (needs g++) and time nothing"
    )
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        report = check(Path(folder), arguments.rehearse)
    partial = arguments.output.with_name(arguments.output.name + ".tmp")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(arguments.output)
    print(*report["problems"], f"{report['status']}: see {arguments.output}", sep="\n")
    return int(report["status"] == "failed")


if __name__ == "__main__":
    raise SystemExit(main())
