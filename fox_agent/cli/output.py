"""Print results and predictions on stdout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fox_agent.cli.streams import printing
from fox_agent.errors import printable
from fox_agent.evaluation import formatting
from fox_agent.experiment import Results, Run
from fox_agent.io.files import to_json

if TYPE_CHECKING:
    from fox_agent.experiment import Comparison

_EFFECTS_SHOWN, _ACTIONS_SHOWN = 3, 12


class _EscapingConsole(Console):
    """A console that escapes control characters, since lines and cells quote file names."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def console() -> Console:
    return _EscapingConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD)
    for number, title in enumerate(header):
        result.add_column(title, justify="right" if number else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def show_results(results: Results, as_json: bool) -> None:
    metrics, winner = results.metrics, results.winner if isinstance(results, Run) else None
    with printing():
        if as_json:
            searched = {"winner": winner} if winner else {}
            print(to_json({"folder": str(results.path), **searched, **metrics}))
            return
        if winner:
            console().print(f"The search chose {formatting.settings(winner)}.", style="bold")
        (_show_env if "env" in metrics else _show_prices)(metrics, results.path)


def show_comparison(comparison: Comparison, as_json: bool) -> None:
    metrics, out = comparison.metrics, console()
    with printing():
        if as_json:
            print(to_json({"folder": str(comparison.path), **metrics}))
            return
        tables = formatting.comparison_table(metrics), formatting.pairs_table(metrics)
        for header, rows in tables:
            for line in ["", *formatting.aligned(header, rows)] if rows else ():
                out.print(line)
        out.line()
        out.print(f"{comparison.headline}.", style="bold")
        for note in formatting.comparison_notes(metrics):
            out.print(f"Note: {note}")
        out.print(f"Report: {comparison.report}")


def _show_prices(metrics: dict[str, Any], folder: Path) -> None:
    out, test, verdict = console(), metrics["test"], metrics["verdict"]
    out.line()
    out.print(f"Held-out period, after costs: {formatting.dates(test)} ({test['bars']:,} bars)")
    out.print(table(*formatting.summary_table(metrics)), soft_wrap=False)
    out.print(verdict["headline"] + ".", style="bold")
    for statement, evidence in formatting.findings(verdict):
        out.print(f"  {statement}: {evidence}")
    if effects := metrics.get("effects"):
        out.print(table(*formatting.effects_table(effects[:_EFFECTS_SHOWN])), soft_wrap=False)
    for flag in metrics["flags"].values():
        out.print(f"Note: {flag}")
    if "refit" in metrics:
        out.print(f"Note: {metrics['refit']['note']}")
    out.print(f"Report: {folder / 'report.html'}")


def _show_env(metrics: dict[str, Any], folder: Path) -> None:
    out = console()
    out.line()
    if "desk" in metrics:
        for line in (*formatting.desk_summary(metrics), f"Report: {folder / 'report.html'}"):
            out.print(line, style="bold" if line == f"{metrics['desk']['headline']}." else None)
        return
    out.print(f"{metrics['env']}, {metrics['episodes']} greedy episodes with new seeds")
    out.print(table(*formatting.episodes_table(metrics)), soft_wrap=False)
    if len(metrics["seeds"]) > 1:
        out.print(f"Median over seeds: {metrics['median_return']:.5g}")
    out.print(f"Metrics: {folder / 'metrics.json'}")
    out.print(f"Report: {folder / 'report.html'}")


def show_prediction(prediction: dict[str, Any]) -> None:
    out, target = console(), prediction["target_position"]
    side = "long" if target > 0 else "short" if target < 0 else "flat"
    out.print(f"Target position for the next bar: {target:g} ({side})", style="bold")
    if "stop_loss" in prediction:
        out.print(
            f"Stop-loss {prediction['stop_loss']:.2%} and take-profit "
            f"{prediction['take_profit']:.2%} from the entry price"
        )
    out.print(
        f"As of the bar of {prediction['time'].replace('T', ' ')}, which closed at "
        f"{prediction['close']:.8g}, holding {prediction['current_position']:g}"
    )
    if (held := prediction["treated_as"]) != prediction["current_position"]:
        keep = ", so there is nothing to trade" if held == target and held else ""
        out.print(f"That is taken as {held:g}, drifted{keep}")
    tail = f"CVaR (worst {prediction['cvar_level'] * 100:g}%)"
    on_cvar, whose = prediction["acts_on"] == "cvar", f"Seed {prediction['seed']}'s own estimates"
    if "next_bar" in prediction["actions"][0]:
        header = ["Value", "Next bar's return", f"Its {tail}"]
        is_kelly = prediction["risk_aversion"] == 1
        aim = "the expected return" if is_kelly else "the certainty-equivalent return"
        meaning = (
            f"{whose}, as log returns. It takes the action of most value: what that adds to "
            f"{'the CVaR' if on_cvar else aim} from now on, after costs."
        )
    else:
        header = ["Expected return", tail]
        meaning = (
            f"{whose} of log return after costs, discounted by {prediction['gamma']:g} a bar. "
            f"It acts on {'CVaR' if on_cvar else 'the expected return'}."
        )
    actions = prediction["actions"]
    step = (
        1 if len({each["branch"] for each in actions}) > 1 else len(actions) // _ACTIONS_SHOWN + 1
    )
    rows = [_action_row(a, on_cvar) for n, a in enumerate(actions) if a["chosen"] or n % step == 0]
    out.print(table(["Action", *header, ""], rows), soft_wrap=False)
    out.print(meaning)
    if volatility := prediction["target_volatility"]:
        out.print(f"The chosen position is then scaled to a volatility of {volatility * 100:g}%.")
    if "forecast_bp" in prediction:
        parts = ", ".join(
            f"{each['feature']} {each['bp']:+.2f}" for each in prediction["contributions"]
        )
        out.print(
            f"Expected return of the asset: {prediction['forecast_bp']:+.2f} bp"
            + f", from {parts}" * bool(parts)
        )
    if len(prediction["seeds"]) > 1:
        votes = Counter(order["target_position"] for order in prediction["seeds"])
        tally = ", ".join(f"{count} for {value:g}" for value, count in votes.most_common())
        out.print(f"All seeds: {tally}.")
    _show_verdict(prediction)


def show_portfolio(predictions: list[dict[str, Any]]) -> None:
    rows = []
    for each in predictions:
        held, target = each["current_position"], each["target_position"]
        bar = each["time"].replace("T", " "), f"{each['close']:.8g}"
        order = "keep" if each["treated_as"] == target else "trade"
        why = (f"{part['feature']} {part['bp']:+.1f} bp" for part in each.get("contributions", ()))
        rows.append([each["series"], *bar, f"{held:.4g}", f"{target:.4g}", order, next(why, "")])
    out = console()
    out.print("Target positions for the next bar, as shares of the account", style="bold")
    header = ["Asset", "As of", "Close", "Held", "Target", "", "Largest effect"]
    out.print(table(header, rows), soft_wrap=False)
    _show_verdict(predictions[0])


def _show_verdict(prediction: dict[str, Any]) -> None:
    if prediction["verdict"]:
        whose = "The recipe's test, before this refit" if prediction["refit"] else "This run's test"
        console().print(f"{whose}: {prediction['verdict']}.")


def _action_row(action: dict[str, Any], on_cvar: bool) -> list[str]:
    figures = [action["expected_return"], action["cvar"]]
    if next_bar := action.get("next_bar"):
        figures = [figures[on_cvar], next_bar["expected_return"], next_bar["cvar"]]
    return [
        f"{action['branch'].replace('_', '-')} {action['value']:g}",
        *("n/a" if each is None else f"{each:+.4%}" for each in figures),
        "chosen" if action["chosen"] else "",
    ]
