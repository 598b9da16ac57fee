"""``fox-agent predict``."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from fox_agent.cli.messages import printing
from fox_agent.cli.output import console, table
from fox_agent.errors import printable
from fox_agent.experiment import Run, staging
from fox_agent.io.files import to_json


def run(arguments: argparse.Namespace) -> int:
    def ask() -> tuple[list[dict[str, Any]], bool]:
        opened = Run.open(arguments.folder)
        predictions = opened.predict(
            arguments.sources,
            arguments.position,
            trade_return=arguments.trade_return,
            seed=arguments.agent_seed,
            trust=arguments.trust,
            **arguments.settings,
        )
        return predictions, opened.settings["portfolio"]

    predictions, is_portfolio = staging.consistently(Path(arguments.folder), ask)
    with printing():
        if arguments.json:
            print(to_json({"predictions": predictions} if predictions[1:] else predictions[0]))
            return 0
        if is_portfolio:
            _show_portfolio(predictions)
            return 0
        for number, prediction in enumerate(predictions):
            if predictions[1:]:
                print("\n" * bool(number) + printable(prediction["series"]))
            _show(prediction)
    return 0


def _show(prediction: dict[str, Any]) -> None:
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
        meaning = (
            f"{whose}, as log returns. It takes the action of most value: what that adds to "
            f"{'the CVaR' if on_cvar else 'the expected return'} from now on, after costs."
        )
    else:
        header = ["Expected return", tail]
        meaning = (
            f"{whose} of log return after costs, discounted by {prediction['gamma']:g} a bar. "
            f"It acts on {'CVaR' if on_cvar else 'the expected return'}."
        )
    rows = [_row(action, on_cvar) for action in prediction["actions"]]
    out.print(table(["Action", *header, ""], rows), soft_wrap=False)
    out.print(meaning)
    if len(prediction["seeds"]) > 1:
        votes = Counter(order["target_position"] for order in prediction["seeds"])
        tally = ", ".join(f"{count} for {value:g}" for value, count in votes.most_common())
        out.print(f"All seeds: {tally}.")
    _show_verdict(prediction)


def _show_portfolio(predictions: list[dict[str, Any]]) -> None:
    rows = []
    for each in predictions:
        held, target = each["current_position"], each["target_position"]
        bar = each["time"].replace("T", " "), f"{each['close']:.8g}"
        order = "keep" if each["treated_as"] == target else "trade"
        rows.append([each["series"], *bar, f"{held:.4g}", f"{target:.4g}", order])
    out = console()
    out.print("Target positions for the next bar, as shares of the account", style="bold")
    out.print(table(["Asset", "As of", "Close", "Held", "Target", ""], rows), soft_wrap=False)
    _show_verdict(predictions[0])


def _show_verdict(prediction: dict[str, Any]) -> None:
    if prediction["verdict"]:
        whose = "The recipe's test, before this refit" if prediction["refit"] else "This run's test"
        console().print(f"{whose}: {prediction['verdict']}.")


def _row(action: dict[str, Any], on_cvar: bool) -> list[str]:
    figures = [action["expected_return"], action["cvar"]]
    if next_bar := action.get("next_bar"):
        figures = [figures[on_cvar], next_bar["expected_return"], next_bar["cvar"]]
    return [
        f"{action['branch'].replace('_', '-')} {action['value']:g}",
        *("n/a" if each is None else f"{each:+.4%}" for each in figures),
        "chosen" if action["chosen"] else "",
    ]
