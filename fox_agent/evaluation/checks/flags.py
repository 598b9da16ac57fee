"""Warning flags that accompany a verdict, each as a short key and a sentence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.evaluation.checks.data_quality import DataIssue
from fox_agent.evaluation.formatting import figure
from fox_agent.evaluation.market import Market
from fox_agent.evaluation.splits import Period
from fox_envs import Ledger

# An agent that trades on more than this share of bars holds a position for four bars or fewer.
CHURN_SHARE = 0.25
# On short bars, far fewer trades are churn too: costs of this share of equity, in all and a year.
CHURN_COSTS = 0.1
IDLE_SHARE = 0.01
VOLATILITY_MISS = 0.2  # a share of the target
# Exposure is flagged at this multiple of its target, if it also exceeds the target by this much.
DRIFT, MIN_DRIFT = 2.0, 0.25


def result_flags(metrics: Mapping[str, Any], logs: np.ndarray, ruined: list[int]) -> dict[str, str]:
    """Flags from the metrics. ``logs`` are the bars' mean log returns, and ``ruined`` are seeds."""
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
    target = metrics["target_volatility"]
    is_one_account = metrics["portfolio"] or len(metrics["series"]) == 1
    if target and is_one_account and abs(agent["volatility"] / target - 1) > VOLATILITY_MISS:
        reason = (
            "the account was often flat, or at its limit on leverage"
            if agent["volatility"] < target
            else "the risk rose faster than past returns foretold"
        )
        flags["volatility"] = (
            f"The volatility was {agent['volatility']:.1%} against a target of {target:.1%}: "
            f"{reason}."
        )
    if agent["trades"] == 0:
        flags["never_traded"] = "The agent stayed flat throughout."
    if ruined:
        flags["ruin"] = f"An account lost everything, with seed {', '.join(map(str, ruined))}."
    if not (cost_rate or costs.get("commission") or costs.get("impact")):
        flags["no_costs"] = "Trading was free in this test, which it is nowhere else."
    if (trials := metrics["verdict"]["tries"]) > 1:
        flags["tries"] = (
            f"{trials:,} recipes have been tested on these bars. The best of many looks good by "
            "luck, so the verdict's intervals are widened to allow for them all."
        )
    return flags


def account_flags(
    market: Market,
    period: Period,
    orders: Mapping[int, Mapping[str, np.ndarray]],
    records: Mapping[int, Mapping[str, pd.DataFrame]],
    trades: pd.DataFrame,
) -> dict[str, str]:
    """Flags for an account that did not hold what was ordered."""
    flags = {}
    drifts = [_drift(n, each) for by_series in records.values() for n, each in by_series.items()]
    if not market.contract and (worst := max(drifts))[0] > DRIFT:
        cap = "max_gross" if market.portfolio else "max_leverage"
        flags["exposure"] = f"{worst[1]} An unchanged target makes no trade: {cap} caps the drift."
    alive = trades["equity_at_close"] > 0
    if calls := int((alive & (trades["reason"] == "liquidation")).sum()):
        flags["margin"] = (
            f"Equity fell to the margin, and the position was liquidated: {calls:,} times."
        )
    if market.contract:
        cut = sum(
            _bars_underfilled(orders[seed][name], record, market.ledger(name, period).traded[1:])
            for seed, by_series in records.items()
            for name, record in by_series.items()
        )
        if cut:
            flags["cut"] = (
                f"On {cut:,} bars the account held fewer contracts than were ordered, for want of "
                "margin or under the cap. More initial_capital would allow them."
            )
    if sold := trades["series"][trades["reason"] == "delisting"].unique().tolist():
        flags["delisted"] = (
            f"The bars of {', '.join(sold)} end early. What was held is sold at its last close, "
            "though a delisting often pays less."
        )
    if market.portfolio and (late := market.portfolio_ledger(period).stamped_at_close):
        flags["stamped_at_close"] = (
            f"The times of {', '.join(late)} may be their bars' closes, so orders there are filled "
            "at the close. Stamp each bar with its start to be filled at the open."
        )
    return flags


def _drift(name: str, record: pd.DataFrame) -> tuple[float, str]:
    """The largest ratio of exposure to its target, and a sentence that describes it."""
    equity, target = record["equity"].to_numpy(), record["position"].to_numpy()
    held = record["units"].to_numpy() * record["price"].to_numpy()
    is_filled = np.asarray(record.get("pending", 0)) == 0
    far = np.flatnonzero(is_filled & (np.abs(held) > (np.abs(target) + MIN_DRIFT) * equity))
    if not len(far):
        return 0.0, ""
    exposure = held[far] / equity[far]
    worst = (multiples := exposure / target[far]).argmax()
    return float(multiples[worst]), (
        f"The exposure to {name} drifted to {exposure[worst]:.3g} times equity at "
        f"{record.index[far[worst]]}, against a target of {target[far[worst]]:.3g}."
    )


def _bars_underfilled(orders: np.ndarray, record: pd.DataFrame, traded: np.ndarray) -> int:
    """Count the bars that end with fewer contracts than were ordered, other than after an exit."""
    wanted, rows = orders if orders.ndim == 1 else orders[:, 0], record.iloc[1:]
    by_signal = np.isin(rows["fill_reason"], [0, Ledger.REASONS.index("limit")])
    is_plain = traded & by_signal & (rows["exit_reason"] == 0) & (rows["equity"] > 0)
    return int((is_plain & (rows["position"] != wanted)).sum())


def price_flags(
    issues: Mapping[str, list[DataIssue]], traded: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Flags from each series' data-quality issues and its mask of bars with volume.

    A flag that several series raise has the first one's text, and the others' names.
    """
    notes = [(each.name, name, each.note) for name, found in issues.items() for each in found]
    for name, has_volume in traded.items():
        if (share := 1 - has_volume.mean()) >= IDLE_SHARE:
            text = f"{share:.0%} of bars have no volume. Orders wait for a bar that has some."
            notes.append(("no_volume", name, text))
    table = pd.DataFrame([row for row in notes if row[2]], columns=["flag", "series", "note"])
    flags = {}
    for flag, rows in table.groupby("flag", sort=False):
        first, *others = rows["series"]
        text = rows["note"].iloc[0] + (f" Likewise {', '.join(others)}." if others else "")
        flags[flag] = f"{first}: {text}" if len(issues) > 1 else text
    return flags
