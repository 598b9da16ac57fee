"""Columns: assigning each its role (open, close, volume, symbol), and parsing its values."""
