"""``fox-agent predict``."""

import argparse
from collections import Counter
from typing import Any

from fox_agent.cli.messages import printing
from fox_agent.cli.output import console, table
from fox_agent.evaluation.files import to_json
from fox_agent.experiment import Run


def run(arguments: argparse.Namespace) -> int:
    predictions = Run.open(arguments.folder).predict(
        arguments.sources,
        arguments.position,
        trade_return=arguments.trade_return,
        seed=arguments.agent_seed,
        **arguments.settings,
    )
    with printing():
        if arguments.json:
            print(to_json({"predictions": predictions} if predictions[1:] else predictions[0]))
            return 0
        for number, prediction in enumerate(predictions):
            if predictions[1:]:
                print("\n" * bool(number) + prediction["series"])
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
    rows = [
        [
            f"{action['branch'].replace('_', '-')} {action['value']:g}",
            f"{action['expected_return']:+.4%}",
            "n/a" if action["cvar"] is None else f"{action['cvar']:+.4%}",
            "chosen" if action["chosen"] else "",
        ]
        for action in prediction["actions"]
    ]
    tail = f"CVaR (worst {prediction['cvar_level'] * 100:g}%)"
    out.print(table(["Action", "Expected return", tail, ""], rows), soft_wrap=False)
    basis = "CVaR" if prediction["acts_on"] == "cvar" else "the expected return"
    out.print(
        f"Seed {prediction['seed']}'s own estimates of log return after costs, discounted by "
        f"{prediction['gamma']:g} a bar. It acts on {basis}."
    )
    if len(prediction["seeds"]) > 1:
        votes = Counter(order["target_position"] for order in prediction["seeds"])
        tally = ", ".join(f"{count} for {value:g}" for value, count in votes.most_common())
        out.print(f"All seeds: {tally}.")
    if prediction["verdict"]:
        whose = "The recipe's test, before this refit" if prediction["refit"] else "This run's test"
        out.print(f"{whose}: {prediction['verdict']}.")
