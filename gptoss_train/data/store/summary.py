"""What `prepare` says of a source at its end."""

import numpy as np

from gptoss_train.data.store.index import SourceIndex

BAR_WIDTH = 30


def describe_drops(count: int) -> str:
    return f"{count:,} training document(s) were left out or cut short, as other sources hold them out"


def summarize(name: str, index: SourceIndex, dropped: int) -> list[str]:
    """Describe a source, of whose training documents other sources hold out `dropped`."""
    train, held_out = index.train, index.held_out
    left_out = f"{index.skipped:,} null or empty row(s) skipped"
    if "reach" in index.record:  # its shards also count the documents beyond their positions as skipped
        left_out = f"{index.record['share']:.2%} of the source is tokenized, chosen at random"
    lines = [
        f"{name}: {len(train):,} document(s) and {train.tokens:,} tokens to train on; {len(held_out):,} document(s) "
        f"and {held_out.tokens:,} tokens held out; {left_out}"
    ]
    if index.copies:
        lines.append(f"  {index.copies:,} training documents were left out, as they are held-out ones too")
    if dropped:
        lines.append(f"  {describe_drops(dropped)}")
    if not train:
        return lines
    lines.append(f"  {'length in tokens':>23}  {'documents':>13}  share of the tokens")
    lengths, counts = train.histogram["length"], train.histogram["count"]
    powers = np.frexp(lengths)[1] - 1
    for power in range(powers.min(), powers.max() + 1):
        within = powers == power
        share = int(lengths[within] @ counts[within]) / train.tokens
        span, bar = f"{2**power:,} - {2 ** (power + 1) - 1:,}", "#" * round(share * BAR_WIDTH)
        lines.append(f"  {span:>23}  {counts[within].sum():>13,}  {share:6.1%} {bar}".rstrip())
    return lines
