"""Reasons to distrust a result: data quality, look-ahead bias and warning flags."""
