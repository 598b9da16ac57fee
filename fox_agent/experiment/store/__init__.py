"""The run folder: its layout, reading and writing it, atomic replacement and code signing."""
