"""The report of a test on prices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from fox_agent.evaluation import formatting
from fox_agent.evaluation.accounts import account_of
from fox_agent.evaluation.assessment import Assessment
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.report import charts
from fox_agent.evaluation.report.charts import HALF, NARROW, WIDE
from fox_agent.evaluation.report.templates import render

_SERIES_DRAWN, _EFFECTS_SHOWN = 6, 10
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def render_report(
    assessment: Assessment,
    market: Market,
    *,
    curves: Sequence[Mapping[str, Any]] = (),
    distribution: tuple[np.ndarray, np.ndarray] | None = None,
    notes: Sequence[str] = (),
    settings: str = "",
) -> str:
    """The report as HTML.

    Args:
        assessment: The results, whose metrics name the ``best_seed`` and each fold's periods.
        market: What was traded.
        curves: Each agent's training.json. A backtest has none.
        distribution: The atoms, and the probabilities of each choice in the first action branch, at
            the last bar.
        notes: What the loader inferred.
        settings: The run's config.
    """
    metrics, accounts = assessment.metrics, list(assessment.agent.values())

    def chart(draw: Any, size: tuple[float, float], *arguments: Any) -> Markup:
        return Markup(charts.svg(draw, size, *arguments))  # Holds none of the user's text.

    def over_time(draw: Any, height: float, *arguments: Any) -> Markup:
        """A time series chart, drawn at a desktop's width and at a phone's."""
        both = Markup('<div class="wide">{}</div><div class="narrow">{}</div>')
        return both.format(*(chart(draw, size, *arguments) for size in ((WIDE[0], height), NARROW)))

    starts = [pd.Timestamp(fold["test"]["first"]) for fold in metrics["folds"]]
    records = list(assessment.records[metrics["best_seed"]].items())[:_SERIES_DRAWN]
    label = formatting.benchmark_label(metrics)
    branch = next(iter(market.branches.items()))
    if curves:
        spread = chart(charts.spread, HALF, metrics["folds"], label)
    else:  # A backtest has no chart to put beside it.
        spread = over_time(charts.spread, 2.2, metrics["folds"], label) if starts[1:] else Markup()
    bins = (metrics["calibration"] or {}).get("bins")
    drawn = {
        "equity": over_time(
            charts.equity,
            WIDE[1],
            accounts,
            assessment.buy_and_hold,
            starts,
            label,
            assessment.flat,
        ),
        "drawdown": over_time(charts.drawdown, 2.0, accounts, assessment.buy_and_hold, label),
        "positions": {
            name: over_time(
                charts.positions,
                2.5,
                market.series[name]["close"].loc[record.index[0] : record.index[-1]],
                account_of(record)["exposure"],
            )
            for name, record in records
        },
        "spread": spread,
        "training": curves and chart(charts.learning, HALF, curves, "train_return"),
        "validation": curves and chart(charts.learning, HALF, curves, "validation_return"),
        "distribution": distribution and chart(charts.distribution, HALF, *branch, *distribution),
        "calibration": bins and chart(charts.calibration, HALF, bins),
    }
    header, rows = formatting.summary_table(metrics)
    return render(
        "prices",
        m=metrics,
        charts=drawn,
        header=header,
        rows=rows,
        baselines=formatting.BASELINES,
        holding=label,
        evidence=formatting.evidence,
        warnings=formatting.group_warnings(metrics["data_warnings"], market.series),
        years=_by_year(metrics["months"]),
        effects_shown=_EFFECTS_SHOWN,
        month_names=_MONTHS,
        notes=notes,
        settings=settings,
    )


def _by_year(months: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each year's twelve returns, None where it has no bars, and its totals."""
    table = pd.DataFrame(months)
    years = {}
    for year, rows in table.groupby(table["month"].str[:4]):
        by_month = dict(zip(rows["month"].str[5:].astype(int), rows["agent"], strict=True))
        totals = (1 + rows[["agent", "buy_and_hold"]]).prod() - 1
        years[year] = {"months": [by_month.get(month) for month in range(1, 13)], **totals}
    return years
