"""Columns: which one is the open, the close, the volume or the symbol, and their values."""
