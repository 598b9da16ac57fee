"""The checkpoint format, and inference from a checkpoint. Imports no Lightning."""
