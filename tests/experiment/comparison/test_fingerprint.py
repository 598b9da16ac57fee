import subprocess
import sys
from pathlib import Path

import pytest

from fox_agent.experiment.comparison.fingerprint import fingerprint

SCRIPT = """
import numpy as np, torch
RATE, KEYWORDS, TABLE, made = 0.1, {"arch": [8], "names": {"a", "b", "c"}}, np.arange(3), []
torch.manual_seed(0)
NETWORK = torch.nn.Linear(2, 2)

class Rule:
    gain = 2
    def __call__(self, obs):
        return self.gain * helper(obs)

def helper(obs):
    return TABLE[obs] + 1

def outer(width):
    def agent(env, seed, depth=3):
        made.append(seed)
        return RATE, KEYWORDS, Rule(), width, NETWORK, agent
    return agent

agent = outer(16)
"""


def digest(script):
    names = {"__name__": "script"}
    exec(script, names)
    return fingerprint(names["agent"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1", "0.2"),
        ("[8]", "[8, 8]"),
        ("arange(3)", "arange(4)"),
        ("gain = 2", "gain = 3"),
        ("+ 1", "- 1"),
        ("outer(16)", "outer(32)"),
        ("depth=3", "depth=4"),
        ("manual_seed(0)", "manual_seed(1)"),
    ],
)
def test_it_changes_with_whatever_the_agent_reads(old, new):
    assert digest(SCRIPT.replace(old, new)) != digest(SCRIPT)


def test_it_ignores_other_edits_and_what_the_agent_has_collected():
    assert digest(f"\n\nOTHER = 1  # a comment{SCRIPT}agent(None, 1)") == digest(SCRIPT)


def test_it_is_the_same_in_another_process():
    ending = f"from {fingerprint.__module__} import fingerprint\nprint(fingerprint(agent))"
    Path("script.py").write_text(SCRIPT + ending)
    printed = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == digest(SCRIPT)
