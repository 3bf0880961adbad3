"""An evaluation's JSON record, as text for a terminal."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

VERSION = 1  # of the record


def describe_rope(yarn_factor: float) -> str:
    return "plain RoPE" if yarn_factor == 1 else f"YaRN x{yarn_factor:g}"


def depth_labels(edges: list[float]) -> list[str]:
    return [f"{low * 100:.0f}-{high:.0%}" for low, high in itertools.pairwise(edges)]


def source_losses(record: Mapping[str, Any]) -> dict[str, float]:
    """Empty where the record's own loss says it all."""
    sources = record.get("sources", {})
    losses = {name: each["loss"] for name, each in sources.items() if each["loss"] is not None}
    return {} if list(losses.values()) == [record["loss"]] else losses


def report_lines(record: Mapping[str, Any]) -> Iterator[str]:
    loss, bits = _figure(record["loss"]), _figure(record["bits_per_byte"])
    yield f"Loss {loss}, {bits} bits per byte, over {record['tokens']:,} tokens"
    for name in source_losses(record):
        each = record["sources"][name]
        loss, bits = _figure(each["loss"]), _figure(each["bits_per_byte"])
        yield f"  {name}: loss {loss}, {bits} bits per byte, over {each['tokens']:,} tokens"
    yield "Loss by position in the document, or in the row that cuts it"
    for band in record["loss_by_position"]:
        yield f"  {band['start']:>9,} to {band['stop']:>9,}  {_figure(band['loss'])}  ({band['tokens']:,} tokens)"
    if distant := record["distant_context"]:
        yield (
            f"Gain from context beyond {distant['short_length']:,} tokens: {_figure(distant['gain'])} "
            f"(loss {_figure(distant['long_loss'])} with it and {_figure(distant['short_loss'])} without, "
            f"on {distant['tokens']:,} tokens)"
        )
    else:
        yield "Gain from distant context: no document is long enough"
    for task, grid in record["retrieval"].items():
        yield f"Retrieval: {task}, by length and depth (a guess in the right form: 1 in {1 / grid['chance']:,.0f})"
        yield " " * 11 + "".join(f"{label:>10}" for label in depth_labels(grid["depths"]))
        for length, correct, trials in zip(grid["lengths"], grid["correct"], grid["trials"], strict=True):
            cells = (f"{found}/{count}" for found, count in zip(correct, trials, strict=True))
            yield f"  {length:>9,}" + "".join(f"{cell:>10}" for cell in cells)


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"
