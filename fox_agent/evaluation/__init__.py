"""Out-of-sample evaluation on prices: splits, backtests, metrics, verdicts and the report.

These modules serve the command line. What is supported is its output: ``metrics.json``,
``trades.csv`` and ``report.html``.
"""

__all__: list[str] = []
