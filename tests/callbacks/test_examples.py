import ast
import runpy
from pathlib import Path

import pytest
import torch
from pytorch_lightning import LightningModule

from fox_callbacks import Normalizer, RobustPopArt
from tests.trainers import quiet_trainer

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


def test_the_manuals_two_callbacks_together_predict_in_raw_units(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pieces = (EXAMPLES.parent / "docs" / "callbacks.md").read_text().split("```")
    (block,) = [piece.removeprefix("python") for piece in pieces if "class Histogram" in piece]
    torch.manual_seed(0)
    namespace = {
        "torch": torch,
        "LightningModule": LightningModule,
        "Trainer": quiet_trainer,
        "Normalizer": Normalizer,
        "RobustPopArt": RobustPopArt,
    }
    exec(block, namespace)
    x = torch.randn(256, 4)
    errors = namespace["histogram"](x) - (5e6 + 1e5 * x[:, 0])
    assert errors.abs().median() < 0.25 * 1e5
