"""Stored files: atomic writes, checksums, and versioned JSON and CSV."""
