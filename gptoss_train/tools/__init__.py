"""The commands that work beside training: `bench`, `compare`, `inspect`, `plot` and `export`."""
