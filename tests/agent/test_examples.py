import ast
import runpy
from pathlib import Path

import numpy as np
import pytest

import fox_agent

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.parametrize(
    "name", ["munchausen.py", "quantile_head.py", "noisy_nets.py", "implicit_quantiles.py"]
)


def test_it_is_short_and_uses_public_names_alone(name):
    source = (EXAMPLES / name).read_text()
    assert len(source.splitlines()) < 60
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fox"):
            assert node.module == "fox_agent"
            assert {alias.name for alias in node.names} <= set(fox_agent.__all__)


def test_it_learns_cartpole_and_reloads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent, loaded = runpy.run_path(str(EXAMPLES / name))["main"](epochs=4, eval_episodes=0)
    assert agent.update_path == ("plain" if name == "noisy_nets.py" else "fused_layers")
    assert loaded.evaluate(episodes=5).mean() > 120  # acting at random gives 22
    obs = np.random.default_rng(0).normal(0, 0.1, (5, 4))
    np.testing.assert_array_equal(loaded.q_values(obs), agent.q_values(obs))
