"""Sizes beyond any real use. They are typing errors, and merely planning for one would take minutes or all memory."""

from gptoss_train.errors import UserError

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


def require_at_most(prefix: str, section: object, most: int, *names: str) -> None:
    """Each named field of `section` is unset, or at most `most`."""
    for name in names:
        if (value := getattr(section, name)) is not None and value > most:
            raise UserError(f"{prefix}.{name}={value} is beyond any real use. The limit is {most:,}.")
