import ast
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "name", ["robust_popart_regression", "atom_warm_start_histogram", "curriculum_classifier"]
)
def test_each_callback_halves_the_error_of_a_model_that_knows_nothing_of_the_agent(name):
    path = EXAMPLES / f"{name}.py"
    imports = [n for n in ast.walk(ast.parse(path.read_text())) if "Import" in type(n).__name__]
    assert not any("fox_agent" in ast.unparse(node) for node in imports)
    errors = runpy.run_path(str(path))["compare"]()
    assert errors["with"] < errors["without"] / 2
