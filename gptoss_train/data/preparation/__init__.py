"""From sources to tokens at rest: tokenizing, holding out and indexing, each done once."""
