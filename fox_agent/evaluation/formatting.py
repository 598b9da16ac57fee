"""Format metrics as text, the same way for the terminal and the report."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

BASELINES = {"buy_and_hold": "buy-and-hold", "flat": "staying flat"}

# Each metric's label and format specification.
FIGURES = {
    "return": ("Return", "+,.1%"),
    "annual_return": ("Return a year", "+,.1%"),
    "volatility": ("Volatility", ".1%"),
    "sharpe": ("Sharpe", ".2f"),
    "sortino": ("Sortino", ".2f"),
    "max_drawdown": ("Max drawdown", ".1%"),
    "beta": ("Beta", ".2f"),
    "exposure": ("Exposure", ".0%"),
    "turnover": ("Turnover a year", ",.1f"),
    "trades": ("Trades", ",.0f"),
    "costs": ("Costs paid", ",.2f"),
    "carry": ("Funding and interest received", "+,.2f"),
}
STRESSES = {
    "zero_costs": "Return at zero costs",
    "double_costs": "Return at double costs",
    "delayed": "Return a bar late",
}


def baselines(portfolio: Any) -> dict[str, str]:
    """The baselines' names in a sentence, by their keys in the metrics."""
    return BASELINES | {"buy_and_hold": "equal weight"} if portfolio else BASELINES


def benchmark_label(metrics: Mapping[str, Any]) -> str:
    """The buy-and-hold baseline's name as a heading."""
    return baselines(metrics.get("portfolio"))["buy_and_hold"].capitalize()


def figure(value: float | None, name: str = "return") -> str:
    """Format ``value`` as the metric ``name`` is shown."""
    if value is None or not math.isfinite(value):
        return "n/a"
    style = FIGURES[name][1] if value else FIGURES[name][1].lstrip("+")
    if name == "trades" and value % 1:  # a mean over seeds
        style = ",.1f"
    return format(value + 0.0, style if abs(value) < 1e7 else ".2g")


def interval(bounds: list[float], name: str = "return") -> str:
    return " to ".join(figure(bound, name) for bound in bounds)


def dates(period: Mapping[str, Any]) -> str:
    """A stored period's range of dates, with the times if it lies within one day."""
    first, last = period["first"], period["last"]
    length = 16 if first[:10] == last[:10] else 10
    return f"{first[:length]} to {last[:length]}".replace("T", " ")


def summary_table(metrics: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row per metric: the agent's value, its interval, and the baselines'."""

    def row(label: str, name: str, of: Mapping[str, Any]) -> list[str]:
        bounds = of["agent"]["intervals"].get(name)
        benchmark = (
            figure(of["buy_and_hold"][name], name) if name in of.get("buy_and_hold", ()) else ""
        )
        spread = interval(bounds, name) if bounds else ""
        flat = figure(metrics["flat"][name], name) if name in metrics["flat"] else ""
        return [label, figure(of["agent"][name], name), spread, benchmark, flat]

    level = f"{metrics['verdict']['confidence'] * 100:g}% interval"
    # Stored results may lack metrics that were added later.
    rows = [row(label, n, metrics) for n, (label, _) in FIGURES.items() if n in metrics["agent"]]
    rows += [row(label, "return", metrics[k]) for k, label in STRESSES.items() if k in metrics]
    if "break_even_fee" in metrics:
        fee = metrics["break_even_fee"]
        rows.append(
            ["Break-even fee", "n/a" if fee is None else f"{fee * 1e4:,.2f} bp", "", "", ""]
        )
    return ["", "Agent", level, benchmark_label(metrics), "Flat"], rows


def evidence(verdict: Mapping[str, Any], baseline: str) -> str:
    """The agent's difference from one baseline, with its confidence interval."""
    if verdict.get("ruined"):
        return "an account lost everything"
    comparison = verdict["against"][baseline]
    risk = " at equal risk" if baseline == "buy_and_hold" and "tries" in verdict else ""
    return (
        f"{figure(comparison['annual_log_return_difference'])} a year in log return{risk} "
        f"({verdict['interval_level'] * 100:.6g}% interval {interval(comparison['interval'])})"
    )


def group_warnings(warnings: Iterable[str], series: Iterable[str]) -> list[list[str]]:
    """Group warnings that differ only in their series, quoted names and numbers."""
    prefixes = [re.escape(name) + ": " for name in series]
    details = re.compile(rf"^({'|'.join(prefixes)})|'[^']*'|\(.*?\)|[-+]?\d[\d,.:+-]*|s\b")
    groups: dict[str, list[str]] = {}
    for warning in dict.fromkeys(warnings):
        groups.setdefault(details.sub("", warning), []).append(warning)
    return list(groups.values())


def findings(verdict: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each statement of the verdict, with the figures behind it."""
    pairs = zip(verdict["statements"], BASELINES, strict=True)
    return [(statement, evidence(verdict, name)) for statement, name in pairs]


Table = tuple[list[str], list[list[str]]]


def effects_table(effects: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        [
            *(each["feature"], each["direction"], f"{each['size_bp']:.3g}"),
            *(f"{each['members']:.0%}", f"{each['folds']:.0%}"),
            *(figure(each["test_slope"], "beta"), each["held"] or "n/a"),
        ]
        for each in effects
    ]
    return ["Feature", "Direction", "Size, bp", "Members", "Folds", "Test slope", "Held"], rows


def aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines of plain text."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for label, *figures in (header, *rows)
    ]


def settings(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
    )


def number(value: float) -> str:
    """Four significant digits, with no exponent for a large score."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def span(low: float | None, high: float | None, form: Any = number) -> str:
    return "withheld" if low is None or high is None else f"{form(low)} to {form(high)}"


def interval_label(metrics: Mapping[str, Any]) -> str:
    return f"{metrics['confidence'] * 100:g}% interval"


def pair_statement(pair: Mapping[str, Any]) -> str:
    relation = "from" if pair["verdict"] == "not distinguishable" else "than"
    return f"{pair['agent']} is {pair['verdict']} {relation} {pair['other']}"


def seeds_advice(pair: Mapping[str, Any]) -> str:
    """How many seeds would settle a pair, or "" if it is settled."""
    if pair["verdict"] != "not distinguishable":
        return ""
    needed = pair["seeds_needed"]
    return f"about {needed:,} seeds" if needed else "over 1,000 seeds"


def comparison_headline(metrics: Mapping[str, Any]) -> str:
    first = metrics["agents"][0]
    statements = [
        pair_statement(pair)
        + (f" ({seeds} would settle it)" if (seeds := seeds_advice(pair)) else "")
        for pair in metrics["pairs"]
        if pair["other"] == first
    ]
    return "; ".join(statements) or f"{first} alone, with no agent to compare it with"


def comparison_table(metrics: Mapping[str, Any]) -> Table:
    """Each agent's scores on each env, and with several envs, its normalised score over all."""
    is_pooled, rows = len(metrics["envs"]) > 1, []
    for row in metrics["summary"] if is_pooled else ():
        figures = number(row["iqm"]), span(row["low"], row["high"])
        rows.append([row["agent"], "all, normalised", *figures, "", ""])
    for row in metrics["by_env"]:
        spreads = span(row["low"], row["high"]), span(row["worst"], row["best"])
        rows.append(
            [row["agent"], row["env"], number(row["iqm"]), *spreads, f"{row['seconds']:,.1f}"]
        )
    return ["Agent", "Env", "IQM", interval_label(metrics), "Worst to best", "Seconds"], rows


def pairs_table(metrics: Mapping[str, Any]) -> Table:
    rows = [
        [
            pair_statement(pair),
            f"{pair['probability']:.0%}",
            span(pair["low"], pair["high"], "{:.0%}".format),
            f"{pair['p_value']:.2g}",
            seeds_advice(pair),
        ]
        for pair in metrics["pairs"]
    ]
    return ["Verdict", "P(improvement)", interval_label(metrics), "Holm's p", "To settle it"], rows


def comparison_notes(metrics: Mapping[str, Any]) -> list[str]:
    if all(row["low"] is not None for row in metrics["by_env"]):
        return []
    return [f"An env's intervals need 10 seeds, and this has {len(metrics['seeds'])}."]


def episodes_table(metrics: Mapping[str, Any]) -> Table:
    names = ("mean_return", "std_return", "min_return", "max_return")
    rows = [
        [str(row["seed"]), f"{row['checkpoint_steps']:,}", *(f"{row[n]:.5g}" for n in names)]
        for row in metrics["seeds"]
    ]
    return ["Seed", "Checkpoint at step", "Mean return", "Std", "Min", "Max"], rows


def coverage_table(calibration: Mapping[str, Any]) -> Table:
    percent = "{:.0%}".format
    rows = [
        [percent(row["level"]), percent(row["covered"]), span(row["low"], row["high"], percent)]
        for row in calibration["coverage"]
    ]
    return ["Predicted interval", "Returns inside", interval_label(calibration)], rows


def signed(value: float) -> str:
    """Three significant digits and a sign, with no exponent below a million."""
    return f"{float(f'{value:.3g}'):+,g}"


def _desk_columns(desk: Mapping[str, Any]) -> dict[str, str]:
    columns = {"mean": "Mean", "deviation": "Deviation", "cvar": f"CVaR {desk['level'] * 100:g}%"}
    reward = "Mean reward" if desk["objective"] == "mean" else "CVaR of reward"
    return columns | ({"reward": reward} if desk["has_penalty"] else {})


def desk_table(desk: Mapping[str, Any]) -> Table:
    columns, exact = _desk_columns(desk), desk["exact"]
    rows = [["agent", *(number(desk["agent"][name]) for name in columns)]]
    for name, rule in desk["rules"].items():
        label = (
            f"{name}, {rule['parameter']} {number(rule['value'])}" if rule["parameter"] else name
        )
        rows.append([label, *(number(rule[each]) for each in columns)])
    if not exact:
        return ["", *columns.values()], rows
    rows.append(["optimum", *[""] * len(columns)])
    values = exact["agent"], *exact["rules"].values(), exact["optimum"]
    rows = [[*row, f"{value:.5g}"] for row, value in zip(rows, values, strict=True)]
    return ["", *columns.values(), "Exact mean reward"], rows


def desk_differences(desk: Mapping[str, Any]) -> Table:
    def cell(each: Mapping[str, Any]) -> str:
        return f"{signed(each['estimate'])} ({span(each['low'], each['high'], signed)})"

    columns = _desk_columns(desk)
    rows = [
        [name, *(cell(rule["difference"][each]) for each in columns)]
        for name, rule in desk["rules"].items()
    ]
    return ["Agent less", *columns.values()], rows


def desk_context(metrics: Mapping[str, Any]) -> str:
    desk, seeds = metrics["desk"], len(metrics["seeds"])
    agents = f"{seeds} seed{'s' * (seeds > 1)}"
    if not desk["bars"]:
        return f"{agents}, on {desk['episodes']:,} simulated episodes that training did not use"
    return (
        f"{agents}, tested on {dates(desk['test'])}: {desk['episodes']:,} windows, as much history "
        f"as {desk['independent_episodes']:,} that do not overlap"
    )


def desk_notes(metrics: Mapping[str, Any]) -> list[str]:
    desk, notes = metrics["desk"], []
    if any(
        each["low"] is None for row in desk["rules"].values() for each in row["difference"].values()
    ):
        notes.append("Intervals are withheld, since the test has too few independent episodes.")
    if desk["trials"] > 1:
        notes.append(f"The intervals allow for {desk['trials']:,} trials on these bars.")
    if desk["bars"]:
        notes.append("Prices are real, but fills and costs are simulated.")
    if len(metrics["seeds"]) == 1:
        notes.append("The verdict is about this one trained agent. --seeds 5 tests five.")
    return notes


def desk_summary(metrics: Mapping[str, Any]) -> list[str]:
    """A desk's results as lines of text."""
    desk = metrics["desk"]
    source = metrics["env"] + (f" on {desk['bars']}" if desk["bars"] else "")
    return [
        f"{source}: {desk_context(metrics)}",
        f"An episode's profit after costs, in {desk['unit']}:",
        "",
        *aligned(*desk_table(desk)),
        "",
        *aligned(*desk_differences(desk)),
        "",
        f"{desk['headline']}.",
        *(f"Note: {note}" for note in desk_notes(metrics)),
    ]
