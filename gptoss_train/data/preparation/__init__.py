"""Tokenizing sources, choosing their held-out text and indexing them. Each result is cached, so it is made once."""
