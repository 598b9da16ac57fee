"""The price loader: from a file or a DataFrame to clean OHLCV bars.

`load` and `assets` are the entry points. `formats` reads a source into a `Table`, and `pipeline`
runs the steps from that table to bars.
"""
