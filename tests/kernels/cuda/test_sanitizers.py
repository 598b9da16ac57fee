"""The emulator under AddressSanitizer and ThreadSanitizer: `make sanitize`."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulator import build

pytestmark = [
    pytest.mark.sanitizer,
    pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers are set up for Linux"),
]

CAUGHT = 66


def run_under(sanitizer, *fault):
    assert build.COMPILER, "the sanitizers need g++"
    options = f"exitcode={CAUGHT}:halt_on_error=1"
    environment = os.environ | {
        "FOX_SANITIZER": sanitizer,
        # AddressSanitizer hooks C++ exceptions at start-up, before Python has loaded any C++.
        "LD_PRELOAD": f"{build.library(sanitizer)} {build.library('c++')}",
        "ASAN_OPTIONS": f"{options}:detect_leaks=0",
        "UBSAN_OPTIONS": options,
        "TSAN_OPTIONS": f"{options}:die_after_fork=0",
    }
    command = [sys.executable, "-m", "tests.emulator.sanitized", *fault]
    return subprocess.run(
        [*without_address_randomization(), *command],
        cwd=Path(__file__).parents[3],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )


def without_address_randomization():
    """Sanitizers before GCC 14 crash at start-up where Linux randomizes many address bits."""
    prefix = ["setarch", platform.machine(), "-R"]
    allowed = shutil.which("setarch") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if allowed else []


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_every_kernel_runs_clean(sanitizer):
    result = run_under(sanitizer)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report", "place"),
    [
        ("address", "global overrun", "heap-buffer-overflow", "in gather"),
        ("address", "shared overrun", "global-buffer-overflow", "in project"),
        ("thread", "missing barrier", "data race", "tile_steps"),
        ("thread", "fence of one block", "data race", "climb"),
    ],
)
def test_a_planted_fault_is_caught(sanitizer, fault, report, place):
    result = run_under(sanitizer, fault)
    assert result.returncode == CAUGHT, result.stderr[-6000:]
    assert report in result.stderr
    assert place in result.stderr
