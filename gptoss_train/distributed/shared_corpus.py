"""Preparing the data on rank 0, and opening the result on all other ranks."""

from collections.abc import Callable

from gptoss_train.config.data import DataConfig
from gptoss_train.data.corpus import Corpus, open_corpus
from gptoss_train.distributed.peers import Peers


def prepare_corpus_collective(prepare: Callable[[], Corpus], data: DataConfig, peers: Peers) -> Corpus:
    """Call `prepare` on rank 0, and return its corpus on every rank. Collective."""
    corpus = peers.run_on_rank0(prepare)
    description = None
    if corpus and peers.size > 1:
        description = corpus.to_json()
    description = peers.broadcast(description)
    return peers.run_on_all_ranks(lambda: corpus or open_corpus(data, description))
