"""`Comparison`: the results of `compare` as pandas objects, and its folder."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import MissingFileError, OccupiedError, printable
from fox_agent.evaluation import aggregates, formatting
from fox_agent.experiment.messages import Message, option
from fox_agent.io import checksums, files

DOCUMENT, RUNS, REPORT = "comparison.json", "runs", "report.html"
_TABLES = ("scores", "curves")


class Comparison:
    """Every run of a comparison, and their statistics.

    Attributes:
        path: Its folder.
        metrics: The content of comparison.json, from which all else is read.
    """

    def __init__(self, path: Path, metrics: dict[str, Any]) -> None:
        self.path, self.metrics, self._absolute = path, metrics, path.absolute()

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Comparison:
        """The latest comparison that was finished in ``folder``. This runs no code."""
        path = Path(folder) / DOCUMENT
        if not (path.is_file() and (metrics := checksums.read_with_checksum(path))):
            raise MissingFileError(f"{folder} holds no finished comparison")
        return cls(Path(folder), metrics)

    @property
    def headline(self) -> str:
        """The verdict on each agent against the first."""
        return str(self.metrics["headline"])

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each run: agent, env, seed, its final score, and its seconds of training."""
        last = self.curves.drop_duplicates(["agent", "env", "seed"], keep="last")
        return last.drop(columns="steps").reset_index(drop=True)

    @property
    def curves(self) -> pd.DataFrame:
        """A row for each evaluation: agent, env, seed, steps, score and seconds."""
        rows = [run | point for run in self.metrics["runs"] for point in run["curve"]]
        return pd.DataFrame(rows)[["agent", "env", "seed", "steps", "score", "seconds"]]

    @property
    def summary(self) -> pd.DataFrame:
        """By agent: the iqm of its scores, and its interval from low to high, or NaN if withheld.

        With several envs, the scores are normalised.
        """
        return pd.DataFrame(self.metrics["summary"]).set_index("agent").astype(float)

    @property
    def by_env(self) -> pd.DataFrame:
        """By env and agent: iqm, low, high, worst and best in the env's units, and seconds."""
        return pd.DataFrame(self.metrics["by_env"]).set_index(["env", "agent"]).astype(float)

    @property
    def pairs(self) -> pd.DataFrame:
        """By agent and other: the verdict, the probability of improvement with its low and high,
        Holm's p_value, and the seeds_needed to settle a pair that is not distinguishable."""
        figures = ["probability", "low", "high", "p_value", "seeds_needed"]
        table = pd.DataFrame(self.metrics["pairs"], columns=["agent", "other", "verdict", *figures])
        return table.set_index(["agent", "other"]).astype(dict.fromkeys(figures, float))

    @property
    def report(self) -> Path:
        """The path of the report, which is one HTML file."""
        return (self.path if self.path.absolute() == self._absolute else self._absolute) / REPORT

    def __repr__(self) -> str:
        metrics = self.metrics
        lines = [
            f"<Comparison {self.path}>",
            f"{self.headline}.",
            *formatting.aligned(*formatting.comparison_table(metrics)),
            *formatting.comparison_notes(metrics),
            f"Report: {self.report}",
        ]
        return "\n".join(map(printable, lines))

    def write(self) -> None:
        from fox_agent.evaluation.report.comparison import render_comparison

        for name in _TABLES:
            files.write_table(self.path / f"{name}.csv", getattr(self, name))
        files.write_text(self.path / REPORT, render_comparison(self.metrics))
        checksums.write_with_checksum(self.path / DOCUMENT, self.metrics)


def check_folder(path: Path) -> None:
    """Refuse a folder in which a comparison would overwrite other files than a comparison's."""
    if path.is_file():
        raise OccupiedError(Message(f"{path} is a file: ", option("out"), " needs a folder"))
    if (path / DOCUMENT).exists() and b'"sha256"' in (path / DOCUMENT).read_bytes():
        return
    for name in (DOCUMENT, REPORT, "config.yaml", *(f"{table}.csv" for table in _TABLES)):
        if (path / name).exists():
            problem = f"{path} is not a comparison, and holds a {name}: choose another "
            raise OccupiedError(Message(problem, option("out")))


def mark_folder(path: Path) -> None:
    """Make ``path`` a comparison's folder, with no results yet, unless it is one."""
    if not (path / DOCUMENT).exists():
        checksums.write_with_checksum(path / DOCUMENT, {})


def summarise(
    runs: Sequence[Mapping[str, Any]],
    bounds: Mapping[str, Sequence[float] | None],
    episodes: int,
    confidence: float,
) -> dict[str, Any]:
    """The content of comparison.json. ``runs`` is ordered by agent, env and seed."""
    agents, seeds = ([*dict.fromkeys(run[key] for run in runs)] for key in ("agent", "seed"))
    scores, seconds = (
        np.reshape([run["curve"][-1][key] for run in runs], (len(agents), len(bounds), len(seeds)))
        for key in ("score", "seconds")
    )
    ends = np.array(
        [
            given or (own.min(), own.max())
            for given, own in zip(bounds.values(), scores.swapaxes(0, 1), strict=True)
        ],
        float,
    )
    pooled = aggregates.normalised(scores, ends[:, None]) if len(bounds) > 1 else scores

    def figures(values: np.ndarray) -> dict[str, float]:
        low, high = aggregates.iqm_interval(values, confidence)
        return {"iqm": float(aggregates.iqm(values)), "low": float(low), "high": float(high)}

    metrics = {
        "agents": agents,
        "envs": dict(zip(bounds, ends.tolist(), strict=True)),
        "seeds": seeds,
        "episodes": episodes,
        "confidence": confidence,
        "summary": [{"agent": name} | figures(pooled[a]) for a, name in enumerate(agents)],
        "by_env": [
            {"env": env, "agent": name}
            | figures(scores[a, e, None])
            | {"worst": scores[a, e].min(), "best": scores[a, e].max()}
            | {"seconds": np.median(seconds[a, e])}
            for e, env in enumerate(bounds)
            for a, name in enumerate(agents)
        ],
        "pairs": aggregates.compare_pairs(dict(zip(agents, pooled, strict=True)), confidence),
        "runs": runs,
    }
    return files.without_nan({"headline": formatting.comparison_headline(metrics)} | metrics)
