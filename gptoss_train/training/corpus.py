"""The data of a launch: the sources that it needs, and their rows on every rank."""

import logging
from dataclasses import replace

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.history import DataHistory
from gptoss_train.data.pipeline import list_eval_sources
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.run_tokenizer import prepare_run_tokenizer
from gptoss_train.data.record import record_epochs, repetition_warnings
from gptoss_train.data.run_corpus import prepare_run_corpus
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.slices import DataDemand
from gptoss_train.distributed.corpus import prepare_corpus_collective
from gptoss_train.distributed.peers import Peers
from gptoss_train.loading.resolve import tokenizer_for
from gptoss_train.loading.sources import ModelSource
from gptoss_train.remote.urls import is_url
from gptoss_train.training.checks import check_new_tokens

logger = logging.getLogger(__name__)


def used_sources(config: TrainConfig, stages: list[Stage], preparation: DataPreparer) -> list[str]:
    """List the sources that the stages train on, and those that are only held out."""
    trained = [name for stage in stages for name in stage.sources]
    return config.data.text_sources([*trained, *_scored(config, preparation)])


def _scored(config: TrainConfig, preparation: DataPreparer) -> list[str]:
    return list_eval_sources(preparation, config.eval.sources, config.resolved_stages())


def uses_cache(config: TrainConfig, stages: list[Stage], preparation: DataPreparer, demand: DataDemand | None) -> bool:
    """Return whether the ranks will read from data.cache_dir, and not only from local prepared folders."""
    if demand and any(source.slices and source.is_sampled for source in demand.assigned.values()):
        return True  # the cache holds the slices of a prepared folder too
    names = used_sources(config, stages, preparation)
    return not all((part := preparation.sources.find_prepared(name)) and not is_url(part.folder.name) for name in names)


def prepare_data(
    config: TrainConfig,
    source: ModelSource | None,
    resumed: Checkpoint | None,
    vocab_size: int,
    stages: list[Stage],
    peers: Peers,
    preparation: DataPreparer,
    demand: DataDemand | None,
) -> tuple[Corpus, dict[str, SequenceStream]]:
    """Prepare the data of the stages that are left, and return it with each stage's rows.

    `source` has the weights that the launch begins from. It is `resumed` unless they come from init_from.
    Only rank 0 looks at the inputs.
    """

    def prepare() -> Corpus:
        trained = [name for stage in stages for name in stage.sources]
        preparation.sources.check_no_test_files_trained(trained)
        preparation.sources.check_loss_masks_applied(trained)
        scored = _scored(config, preparation)
        names = config.data.text_sources([*trained, *scored])
        preparation.sources.report_splits(names)
        earlier = (
            DataHistory.from_checkpoint(source.folder, source.manifest.training)
            if isinstance(source, Checkpoint)
            else None
        )
        past, parent = (earlier, None) if resumed else (None, earlier)
        tokenizer = tokenizer_for(source, config.tokenizer)
        if config.freeze and source and source.tokenizer:
            check_new_tokens(config, source.tokenizer, prepare_run_tokenizer(preparation, tokenizer, vocab_size, names))
        return prepare_run_corpus(preparation, tokenizer, vocab_size, stages, scored, demand, past, parent)

    corpus = prepare_corpus_collective(prepare, config.data, peers)
    streams = peers.run_on_all_ranks(lambda: {stage.name: corpus.stream(stage, config.seed) for stage in stages})
    assert corpus.record is not None
    record = record_epochs(corpus.record, streams)
    for warning in repetition_warnings(record):
        logger.warning(warning)
    return replace(corpus, record=record), streams
