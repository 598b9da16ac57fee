"""An assessment's equity, positions, fills and round trips, as the tables of a run folder."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fox_agent.evaluation.assessment import Assessment
from fox_agent.evaluation.metrics import mean_equity


def tables(found: Assessment) -> dict[str, pd.DataFrame]:
    return {
        "equity": _equity(found),
        "positions": _positions(found),
        "trades": found.trades,
        "round_trips": found.round_trips,
    }


def _equity(found: Assessment) -> pd.DataFrame:
    columns = {
        "time": found.buy_and_hold.index,
        "agent": mean_equity(list(found.agent.values())),
        "buy_and_hold": found.buy_and_hold["equity"].to_numpy(),
        **({} if found.flat is None else {"flat": found.flat["equity"].to_numpy()}),
        **{f"seed_{seed}": account["equity"].to_numpy() for seed, account in found.agent.items()},
    }
    return pd.DataFrame(columns, copy=False)


def _positions(found: Assessment) -> pd.DataFrame:
    names, parts = list(found.metrics["series"]), []
    for code, name in enumerate(names):
        held = {f"seed_{seed}": own[name]["position"] for seed, own in found.records.items()}
        times = next(iter(held.values())).index
        columns = {
            "series": pd.Categorical.from_codes([code], names).repeat(len(times)),
            "time": times,
            "agent": np.mean(list(held.values()), axis=0),
            **{label: each.to_numpy() for label, each in held.items()},
        }
        parts.append(pd.DataFrame(columns, copy=False))
    return pd.concat(parts, ignore_index=True)
