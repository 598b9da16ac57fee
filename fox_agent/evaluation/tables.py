"""An assessment's equity, positions and fills, as the tables that a run folder holds."""

from __future__ import annotations

import numpy as np
import pandas as pd

from fox_agent.evaluation.assessment import Assessment
from fox_agent.evaluation.metrics import log_equity


def tables(found: Assessment) -> dict[str, pd.DataFrame]:
    return {"equity": _equity(found), "positions": _positions(found), "trades": found.trades}


def _equity(found: Assessment) -> pd.DataFrame:
    held = found.buy_and_hold["equity"]
    logs = np.mean([log_equity(account) for account in found.agent.values()], axis=0)
    columns = {
        "agent": held.iloc[0] * np.exp(logs - logs[0]),
        "buy_and_hold": held,
        **{f"seed_{seed}": account["equity"] for seed, account in found.agent.items()},
    }
    return pd.DataFrame(columns).rename_axis("time").reset_index()


def _positions(found: Assessment) -> pd.DataFrame:
    by_series = {
        name: pd.DataFrame(
            {f"seed_{seed}": records[name]["position"] for seed, records in found.records.items()}
        )
        for name in found.metrics["series"]
    }
    table = pd.concat(by_series, names=["series", "time"])
    table.insert(0, "agent", table.mean(axis=1))
    return table.reset_index()
