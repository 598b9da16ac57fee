"""Results, as printed on stdout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fox_agent.cli.messages import printing
from fox_agent.errors import printable
from fox_agent.evaluation import wording
from fox_agent.experiment import Results
from fox_agent.io.files import to_json


class _Literal(Console):
    """Shows each line and cell as text, since they hold names from files and folders."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def console() -> Console:
    return _Literal(markup=False, highlight=False, emoji=False, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD)
    for number, title in enumerate(header):
        result.add_column(title, justify="right" if number else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def show_results(results: Results, as_json: bool) -> None:
    metrics = results.metrics
    with printing():
        if as_json:
            print(to_json({"folder": str(results.path), **metrics}))
        else:
            (_show_env if "env" in metrics else _show_prices)(metrics, results.path)


def _show_prices(metrics: dict[str, Any], folder: Path) -> None:
    out, test, verdict = console(), metrics["test"], metrics["verdict"]
    out.line()
    out.print(f"Held-out period, after costs: {wording.dates(test)} ({test['bars']:,} bars)")
    out.print(table(*wording.summary_table(metrics)), soft_wrap=False)
    out.print(verdict["headline"] + ".", style="bold")
    for statement, evidence in wording.findings(verdict):
        out.print(f"  {statement}: {evidence}")
    for flag in metrics["flags"].values():
        out.print(f"Note: {flag}")
    if "refit" in metrics:
        out.print(f"Note: {metrics['refit']['note']}")
    out.print(f"Report: {folder / 'report.html'}")


def _show_env(metrics: dict[str, Any], folder: Path) -> None:
    names = ("mean_return", "std_return", "min_return", "max_return")
    rows = [
        [str(row["seed"]), f"{row['checkpoint_steps']:,}", *(f"{row[n]:.5g}" for n in names)]
        for row in metrics["seeds"]
    ]
    out = console()
    out.line()
    out.print(f"{metrics['env']}, {metrics['episodes']} greedy episodes with new seeds")
    header = ["Seed", "Checkpoint at step", "Mean return", "Std", "Min", "Max"]
    out.print(table(header, rows), soft_wrap=False)
    if len(rows) > 1:
        out.print(f"Median over seeds: {metrics['median_return']:.5g}")
    out.print(f"Metrics: {folder / 'metrics.json'}")
