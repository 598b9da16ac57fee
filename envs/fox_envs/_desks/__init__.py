"""Hedging, market making and execution, each written once against the array API."""
