"""A test's results: how they are written to a folder, and read back as pandas objects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fox_agent.errors import InvalidInputError, MissingFileError, printable
from fox_agent.evaluation import wording
from fox_agent.experiment import staging
from fox_agent.io import files
from fox_agent.io.checksums import verified

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Reader = TypeVar("Reader", bound="Results")


def consistent(read: Callable[[Reader], T]) -> Callable[[Reader], T]:
    """A method whose files all come from one run, though another is being swapped in."""

    @functools.wraps(read)
    def method(self: Reader) -> T:
        return staging.consistently(self.path, lambda: read(self))

    return method


@dataclass(frozen=True)
class Outcome:
    """A test's figures, and on prices its report and its tables by name."""

    metrics: dict[str, Any]
    report: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        paths = [folder / f"{name}.csv" for name in self.tables]
        with ThreadPoolExecutor() as writers:
            list(writers.map(files.write_table, paths, self.tables.values()))
        if self.report:
            files.write_text(folder / "report.html", self.report)
        files.write_json(folder / "metrics.json", self.metrics)  # Last: it marks them as whole.


class Results:
    """What one test found. Each property reads its file, and gives a new object."""

    def __init__(self, path: Path, time_dtype: Any = None) -> None:
        self._given, self._absolute, self._time_dtype = path, path.absolute(), time_dtype

    @property
    def path(self) -> Path:
        """The folder that holds the files: as it was given, until the working folder changes."""
        return self._given if self._given.absolute() == self._absolute else self._absolute

    @property
    def _files(self) -> Path:
        return staging.current(self.path)

    @property
    @consistent
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json: the figures, and on prices the verdict."""
        path = self._files / "metrics.json"
        if not path.exists():
            raise MissingFileError(self._why_no_results())
        return {"format": files.FORMAT_VERSION, **files.read_json(verified(path))}

    @property
    @consistent
    def equity(self) -> pd.DataFrame:
        """Equity after costs at each close of the test, from the opening balance on.

        "agent" is the geometric mean over seeds. Then come "buy_and_hold", "seed_0" and so on. In a
        portfolio, "buy_and_hold" is equal weight. If cash earns interest, there is also "flat".
        """
        return self._table("equity").set_index("time")

    @property
    @consistent
    def positions(self) -> pd.DataFrame:
        """The target position held at each close, as a share of equity or in contracts.

        "agent" is the mean over seeds, followed by "seed_0" and so on. With several series the
        columns have two levels, so that ``positions[name]`` is such a table.
        """
        import pandas as pd

        rows = self._table("positions").set_index("time").groupby("series", sort=False)
        tables = {name: table.drop(columns="series") for name, table in rows}
        if len(tables) == 1:
            return tables.popitem()[1]
        # A series keeps its position at times when it has no bar, and opens flat.
        joined = pd.concat(tables, axis=1, names=["series", None], sort=True).ffill().fillna(0.0)
        return joined.reindex(self.equity.index)

    @property
    @consistent
    def trades(self) -> pd.DataFrame:
        """One row for each order filled, by seed, series and time."""
        return self._table("trades")

    @property
    @consistent
    def round_trips(self) -> pd.DataFrame:
        """One row for each stay on a side of the market, with its profit and holding time."""
        return self._table("round_trips")

    @property
    @consistent
    def report(self) -> Path:
        """The path of the report, which is one HTML file."""
        self._series("report")
        return verified(self._files / "report.html")

    def __repr__(self) -> str:
        lines = [f"<{type(self).__name__} {self.path}>", *self._summary()]
        return "\n".join(map(printable, lines))

    @consistent
    def _summary(self) -> list[str]:
        if not (self._files / "metrics.json").exists():
            return [self._why_no_results()]
        metrics = self.metrics
        if "env" in metrics:
            return [f"{metrics['env']}: mean return {metrics['mean_return']:.5g}"]
        header, rows = wording.summary_table(metrics)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        return [
            f"{metrics['verdict']['headline']}. Tested on {wording.dates(metrics['test'])}.",
            *(
                "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
                for label, *figures in (header, *rows)
            ),
            *metrics["flags"].values(),
            *([metrics["refit"]["note"]] if "refit" in metrics else []),
            f"Report: {self.report}",
        ]

    def _why_no_results(self) -> str:
        return f"{self.path} has no metrics.json"

    def _series(self, wanted: str) -> list[str]:
        metrics = self.metrics
        if "series" not in metrics:
            raise InvalidInputError(
                f"only a test on prices has {wanted!r}, and {self.path} is of {metrics['env']}: "
                "its returns are in metrics"
            )
        return list(metrics["series"])

    def _table(self, name: str) -> pd.DataFrame:
        series = self._series(name)
        return files.read_table(verified(self._files / f"{name}.csv"), series, self._times())

    def _times(self) -> Any:
        """The dtype of the bars' times. A CSV file holds offsets from UTC, but not the zone."""
        return self._time_dtype
