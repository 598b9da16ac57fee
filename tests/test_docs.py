"""The manual's code runs, its links lead somewhere, and its list of settings is the code's."""

import dataclasses
import math
import re
from pathlib import Path

import pytest
from pytorch_lightning import Trainer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from fox_agent import C51Settings, experiment
from tests.evaluation.prices import make_bars

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def short_runs(monkeypatch):
    init = Trainer.__init__

    def brief(self, *, max_epochs, **options):
        options = {"accelerator": "cpu", "limit_train_batches": 6} | options
        init(self, max_epochs=math.ceil(max_epochs / 25), **options)

    def small(agents, envs, whole=experiment.compare, **options):
        return whole(
            agents, envs, **options | {"seeds": 2, "jobs": 1, "episodes": 2, "evaluations": 2}
        )

    monkeypatch.setattr(Trainer, "__init__", brief)
    monkeypatch.setitem(vars(experiment), "compare", small)
    for kind in (OffPolicyAlgorithm, OnPolicyAlgorithm):

        def learn(self, total_timesteps, *args, whole=kind.learn, **options):
            return whole(self, min(total_timesteps, 150), *args, **options)

        monkeypatch.setattr(kind, "learn", learn)


# The runs are cut short, one resumes under a plainer Trainer, and the bars are years old.
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.filterwarnings("ignore:The number of training batches")
@pytest.mark.filterwarnings("ignore:.* is old:fox_envs.BarsWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_a_pages_python_runs_from_top_to_bottom(page, short_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_bars(1500).to_csv("prices.csv")
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_setting_is_listed_with_its_default():
    listed = re.findall(
        r"^\| `(\w+)` \| `(.*?)` \|", PAGES["settings.md"].read_text(), re.MULTILINE
    )
    defaults = dataclasses.asdict(C51Settings())
    assert dict(listed) == {name: repr(value).replace("'", '"') for name, value in defaults.items()}
