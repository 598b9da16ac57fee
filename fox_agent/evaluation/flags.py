"""What a reader of the verdict should also know, each by a short name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation.doubts import Doubt
from fox_agent.evaluation.wording import figure

# An agent that trades on more than this share of bars holds a position for four bars or fewer.
CHURN_SHARE = 0.25
# On short bars far fewer trades will do the harm: costs of this much, in all and in a year.
CHURN_COSTS = 0.1
IDLE_SHARE = 0.01


def result_flags(metrics: Mapping[str, Any], logs: np.ndarray, ruined: list[int]) -> dict[str, str]:
    """``logs`` is the mean log return of each bar, and ``ruined`` lists seeds."""
    agent, flags = metrics["agent"], {}
    free, double, late = (
        metrics[label]["agent"]["return"] for label in ("zero_costs", "double_costs", "delayed")
    )
    share, costs = agent["share_of_bars_traded"], metrics["costs"]
    years = metrics["test"]["bars"] / metrics["test"]["bars_per_year"]
    cost_rate = costs["fee"] + costs["spread"] + costs["slippage"]
    yearly_costs = agent["turnover"] * cost_rate
    if share > CHURN_SHARE or yearly_costs * min(years, 1) > CHURN_COSTS:
        flags["churn"] = (
            f"Churn: the agent trades on {share:.0%} of bars, so its result rests on the costs "
            f"assumed: {figure(free)} without costs, {figure(agent['return'])} with them."
        )
    if agent["return"] > 0 >= double:
        flags["thin_margin"] = f"At double costs the gain becomes {figure(double)}."
    if agent["return"] > 0 >= late:
        flags["needs_speed"] = f"With one bar's delay the gain becomes {figure(late)}."
    if logs.max() >= logs.sum() > 0:
        rest = float(np.expm1(logs.sum() - logs.max()))
        flags["one_bar"] = f"One bar makes the whole gain: without it the return is {figure(rest)}."
    if agent["trades"] == 0:
        flags["never_traded"] = "The agent stayed flat throughout."
    if ruined:
        flags["ruin"] = f"An account lost everything, with seed {', '.join(map(str, ruined))}."
    if not cost_rate:
        flags["no_costs"] = "Trading was free in this test, which it is nowhere else."
    if (tries := metrics["verdict"]["tries"]) > 1:
        flags["tries"] = (
            f"{tries:,} recipes have been tested on these bars. The best of many looks good by "
            "luck, so the verdict's intervals are widened to allow for them all."
        )
    return flags


def price_flags(
    doubts: Mapping[str, list[Doubt]], traded: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Both are by series. With several, a flag has the first one's figures and all their names."""
    notes = [(each.name, name, each.note) for name, own in doubts.items() for each in own]
    for name, has_volume in traded.items():
        if (share := 1 - has_volume.mean()) >= IDLE_SHARE:
            text = f"{share:.0%} of bars have no volume. Orders wait for a bar that has some."
            notes.append(("no_volume", name, text))
    table = pd.DataFrame([row for row in notes if row[2]], columns=["flag", "series", "note"])
    flags = {}
    for flag, rows in table.groupby("flag", sort=False):
        first, *others = rows["series"]
        text = rows["note"].iloc[0] + (f" Likewise {', '.join(others)}." if others else "")
        flags[flag] = f"{first}: {text}" if len(doubts) > 1 else text
    return flags
