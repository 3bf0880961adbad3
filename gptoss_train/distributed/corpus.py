"""One rank prepares the data, and tells the others where it is."""

from collections.abc import Callable

from gptoss_train.config.data import DataConfig
from gptoss_train.data.corpus import Corpus, open_corpus
from gptoss_train.distributed.peers import Peers


def prepare_corpus_collective(prepare: Callable[[], Corpus], data: DataConfig, peers: Peers) -> Corpus:
    prepared = peers.run_on_rank0(prepare)
    described = peers.broadcast(prepared.to_json() if prepared and peers.size > 1 else None)
    return peers.run_on_all_ranks(lambda: prepared or open_corpus(data, described))
