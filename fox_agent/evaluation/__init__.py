"""Out-of-sample evaluation on prices: splits, backtests, metrics, verdicts and the report.

`splits` cuts the periods, `decisions` runs a policy over a `market`, `accounts` backtests its
orders, and `assessment` turns the records into metrics and a `verdict`. The results are public
through `fox_agent.experiment`.
"""

__all__: list[str] = []
