"""The run folder: its layout, its one writer, atomic replacement and code signing."""
