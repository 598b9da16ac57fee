import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib.figure import Figure

from fox_agent import plots
from fox_agent.experiment import compare, train
from tests.experiment.conftest import TINY

NAME = "=<script>$\\x$_\x1b"


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    small = {name: value for name, value in TINY.items() if name not in ("epochs", "jobs")}
    options = {"seeds": 2, "steps": 160, "episodes": 2, "evaluations": 2, "jobs": 1}
    out = tmp_path_factory.mktemp("comparison")
    envs = {NAME: "CartPole-v1", "lake": "FrozenLake-v1"}
    return compare({NAME: "random", "_c51": small}, envs, out=out, progress=False, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train("CartPole-v1", out=tmp_path_factory.mktemp("run"), progress=False, **TINY)


def test_names_stay_text_in_the_page_the_terminal_and_the_tables(comparison):
    page = comparison.report.read_text()
    assert page.count("<svg") == 6
    assert "<script" not in page
    assert "=&lt;script&gt;$\\x$" in page
    assert "\x1b" not in repr(comparison)
    assert pd.read_csv(comparison.path / "curves.csv")["agent"][0] == f"'{NAME}"


def test_the_curves_are_the_comparisons_by_steps_and_by_seconds(comparison):
    before = dict(mpl.rcParams)
    curves = comparison.curves.query("agent == '_c51' and env == 'lake'").groupby("steps")
    for by in ("steps", "seconds"):
        figure = plots.learning_curves(comparison, by)
        line = figure.axes[1].lines[1]
        assert line.get_xdata().tolist() == pytest.approx(curves[[by]].median()[by].tolist())
        assert line.get_ydata().tolist() == curves["score"].mean().tolist()
        assert [text.get_text().strip() for text in figure.legends[0].get_texts()][1] == "_c51"
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(mpl.rcParams) == before


def test_a_run_on_an_env_has_a_report_with_its_atoms_and_calibration(run):
    page = run.report.read_text()
    assert page.count("<svg") == 4
    assert "Atoms over time" in page
    recorded = [line.get_ydata()[-1] for line in plots.atoms(run).axes[0].lines]
    assert recorded == run.trainings[0]["curve"][-1]["atoms"]
    assert len(recorded) == 11
    for source in (run, run.agent()):
        bars = plots.calibration(source).axes[0].patches
        assert sum(bar.get_height() for bar in bars) == pytest.approx(1)


def test_each_plot_is_a_figure_or_names_what_it_takes(comparison, run):
    for name in {*plots.__all__} - {"policy", "profits"}:  # Those are a desk's.
        plot = getattr(plots, name)
        right, wrong = (comparison, run) if name in ("scores", "improvement") else (run, comparison)
        assert isinstance(plot(right), Figure)
        with pytest.raises(TypeError, match="the argument must be"):
            plot(3 if name == "learning_curves" else wrong)
