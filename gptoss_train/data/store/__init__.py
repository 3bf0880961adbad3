"""Tokens at rest: the formats of shards, indexes and prepared folders, and reading them."""
