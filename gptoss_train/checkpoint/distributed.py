"""Opening weights on many ranks: all get the same checkpoint, even of a live run, and share the checksums."""
