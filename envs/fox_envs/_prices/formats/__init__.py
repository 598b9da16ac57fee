"""File formats: each reader turns bytes into a `Table`. `source` chooses the reader."""
