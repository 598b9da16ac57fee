"""Out-of-sample evaluation on prices: splits, backtests, metrics, verdicts and the report.

These modules serve `fox_agent.experiment`, through which their results are public.
"""

__all__: list[str] = []
