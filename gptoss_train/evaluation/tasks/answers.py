"""Answering requests on all ranks: rank 0 deals batches, and collects what they give."""

from collections.abc import Callable, Sequence
from typing import Any

from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.evaluation.tasks.completion import complete, prompt_batches
from gptoss_train.evaluation.tasks.likelihood import score_trees, tree_batches
from gptoss_train.evaluation.tasks.requests import Answer, Generation, Perplexity, Request
from gptoss_train.runtime.decoding import Decoder, Work

Progress = Callable[[int, int], None]  # the batches done, and all


def answer(
    requests: Sequence[Request],
    decoder: Decoder,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: Progress = lambda done, total: None,
) -> list[Answer]:
    """All ranks must call. Only rank 0 has requests, and only it gets answers."""
    generations = [(number, each) for number, each in enumerate(requests) if isinstance(each, Generation)]
    others = [(number, each) for number, each in enumerate(requests) if not isinstance(each, Generation)]
    found: list[Any] = [(0.0, True)] * len(requests)
    trees = tree_batches(others, seq_len, decoder.pass_tokens)
    for number, (total, greedy) in _dealt(trees, lambda batch: score_trees(decoder, batch), decoder, progress):
        found[number] = found[number][0] + total, found[number][1] and greedy
    prompts = prompt_batches(generations, seq_len, decoder.pass_tokens)
    for number, text in _dealt(prompts, lambda batch: complete(decoder, tokenizer, batch), decoder, progress):
        found[number] = text
    return [each[0] if isinstance(asked, Perplexity) else each for asked, each in zip(requests, found, strict=True)]


def _dealt(
    batches: Sequence[Sequence[Any]], work: Callable[[Any], Work[list[Any]]], decoder: Decoder, progress: Progress
) -> list[tuple[int, Any]]:
    """Each result under its request's number. Neighbouring batches cost about the same, and run side by side."""
    peers = decoder.machine.mesh.peers
    results: list[tuple[int, Any]] = []
    for start in range(0, total := peers.broadcast(len(batches)), peers.size):
        turn = batches[start : start + peers.size]
        own = peers.scatter([[each.to_json() for each in batch] for batch in turn] + [[]] * (peers.size - len(turn)))
        gathered = peers.gather(decoder.run(work(own) if own else None))
        for batch, values in zip(turn, gathered, strict=False):
            results += zip((number for each in batch for number in each.numbers), values, strict=True)
        progress(min(start + peers.size, total), total)
    return results
