"""Observations and actions as plain data, and how Gymnasium's spaces become that."""
