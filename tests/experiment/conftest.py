import pytest

from fox_agent.experiment import train
from tests.evaluation.prices import make_bars

# Settings under which training takes a moment.
TINY = {
    "epochs": 2,
    "steps_per_epoch": 160,
    "learning_starts": 64,
    "num_envs": 8,
    "updates_per_step": 0.5,
    "batch_size": 16,
    "hidden_sizes": [16],
    "num_atoms": 11,
    "buffer_size": 2000,
    "jobs": 1,
}


def expecting(message):
    """A mark for a test that provokes this `BarsWarning` along the way."""
    return pytest.mark.filterwarnings(f"ignore:{message}:fox_envs.BarsWarning")


# What `predict` rightly says of the tests' bars, which are years old, short and synthetic.
OLD_BARS = expecting(".* is old. it ends at")
STALE_BARS = expecting(".* is stale. it ends at")
SHORT_HISTORY = expecting(r".* has \d+ bars, and the features look back over")
OTHER_INSTRUMENT = expecting(".* may be another instrument")


CLOSES_ONLY = expecting("bars. took each of .* for an asset's closes")


def hourly_bars(seed=0):
    """Their test period holds the night on which New York's clocks go back."""
    bars = make_bars(400, seed=seed, momentum=-0.6, freq="h", start="2021-10-23")
    return bars.tz_localize("UTC").tz_convert("America/New_York")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fox_agent.evaluation.bootstrap._REPLICATES", 200)


@pytest.fixture(autouse=True, scope="module")
def blank_charts():
    """Drawing is most of a tiny run's time, and the report's own tests cover it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("svg", "to_svg"):
            patch.setattr(f"fox_agent.evaluation.report.charts.{name}", lambda *_: "<svg></svg>")
        yield


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Two seeds on `hourly_bars`, with a column that must be named. Leave its files alone."""
    bars = hourly_bars().rename(columns={"close": "c_mid"})
    out = tmp_path_factory.mktemp("runs") / "run"
    return train(bars, columns={"close": "c_mid"}, seeds=2, out=out, progress=False, **TINY)
