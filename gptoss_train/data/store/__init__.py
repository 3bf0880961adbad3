"""The on-disk formats of tokenized data (shards, indexes and prepared folders), and their readers."""
