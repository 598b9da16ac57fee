"""The GPU check says "passed" only if everything ran, and met its target."""

import runpy
from pathlib import Path

import pytest

judged = runpy.run_path(Path(__file__).parents[1] / "benchmarks/gpu_check.py")["judged"]

TESTS = {"passed": 9, "skipped": {"needs two GPUs": 1}, "failed": {}}
TIMED = {"work": "sort", "target_met": True}


@pytest.mark.parametrize(
    ("tests", "rows", "status"),
    [
        ({}, [TIMED, {"skipped": "needs torchrl", "optional": True}], "passed"),
        ({"skipped": {"a whole fit needs Gymnasium": 3}}, [TIMED], "incomplete"),
        ({}, [TIMED, {"skipped": "needs gymnasium", "optional": False}], "incomplete"),
        ({"passed": 0}, [TIMED], "incomplete"),
        ({}, [], "incomplete"),
        ({}, [TIMED | {"target_met": False}], "targets missed"),
        ({"failed": {"test": "why"}}, [TIMED], "failed"),
    ],
)
def test_the_status_on_a_gpu(tests, rows, status):
    report = judged([], {"gpu": "H100"}, TESTS | tests, rows)
    assert report["status"] == status
    assert bool(report["not_run"]) == (status == "incomplete")
    assert report["missed_targets"] == ["sort"] * (status == "targets missed")
