"""Sizes beyond any real use. They are typing errors, and merely planning for one would take minutes or all memory."""

LAYERS = 1024
WIDTH = 2**18
HEADS = 4096
EXPERTS = 2**16
VOCABULARY = 2**24
ROW_TOKENS = 2**24
BATCH_TOKENS = 2**32
BATCH_ROWS = 2**22
STEPS = 10**12
SCORED_TOKENS = 10**13
RANKS = 2**20
MINUTES = 10**6
