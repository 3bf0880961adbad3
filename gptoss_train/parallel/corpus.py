"""One rank prepares the data, and tells the others where it is."""

from collections.abc import Callable

from gptoss_train.config.data import DataConfig
from gptoss_train.data.corpus import Corpus, open_corpus
from gptoss_train.parallel.peers import Peers


def corpus_together(prepare: Callable[[], Corpus], data: DataConfig, peers: Peers) -> Corpus:
    prepared = peers.on_first(prepare)
    described = peers.broadcast(prepared.to_json() if prepared and peers.size > 1 else None)
    return peers.together(lambda: prepared or open_corpus(data, described))
