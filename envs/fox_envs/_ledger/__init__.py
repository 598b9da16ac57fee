"""The accounting behind the envs and backtests: fills, costs, carry, margin and ruin.

`single_asset` and `multi_asset` are the two Numba kernels, and `backtest` is their public API.
"""
