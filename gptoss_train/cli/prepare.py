"""`gptoss prepare`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_subfolder
from gptoss_train.config.commands.prepare import PrepareConfig
from gptoss_train.config.data import TokenizerConfig
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.launcher import TORCHRUN, find_place

if TYPE_CHECKING:
    from gptoss_train.data.tokenizer import Tokenizer

_say = partial(print, flush=True)


def main(arguments: list[str]) -> None:
    def job(config: PrepareConfig) -> None:
        _prepare(config, Path(config.out).expanduser() / sweep_subfolder(arguments) if config.out else None)

    run_app("prepare", PrepareConfig, job, arguments)


def starting_point(config: TrainConfig) -> "tuple[Tokenizer | TokenizerConfig, int, list[Stage]]":
    """The tokenizer, the size of the vocabulary and the stages of a new run."""
    if config.init_from is None:
        return config.tokenizer, config.model.vocab_size, config.resolved_stages()
    from gptoss_train.checkpoint.source import open_source, tokenizer_for

    source = open_source(config.init_from, config.data.cache)
    return tokenizer_for(source, config.tokenizer), source.config.vocab_size, config.resolved_stages(source.rope)


def _prepare(config: PrepareConfig, out: Path | None) -> None:
    from gptoss_train.data.corpus import check_sources, prepare_corpus, prepare_share, scored_sources, verify_corpus
    from gptoss_train.data.preparation.export import check_destination, write_prepared
    from gptoss_train.data.preparation.prepare import Preparation

    task, tasks = config.array.task, config.array.tasks
    if tasks is None and (place := find_place()).launcher == TORCHRUN and place.rank:
        return  # rank 0 does it all. Another launcher's variables may be a shell's, whose user waits for the data.
    preparation = Preparation(config.data, _say)
    if out:
        check_destination(out, preparation.cache)
    trained = {name for stage in config.resolved_stages() for name in stage.sources}
    scored = scored_sources(preparation, config.eval.sources)
    check_sources(preparation, [*trained, *scored])
    tokenizer, vocab_size, stages = starting_point(config)

    if task is not None and tasks is not None:
        prepare_share(preparation, tokenizer, vocab_size, [*trained, *scored], task, tasks)
        _say(f"Task {task} of {tasks} is done. After the last one, run the same command without array.* for the index.")
        return
    corpus = prepare_corpus(preparation, tokenizer, vocab_size, trained, scored, False, add_checksums=config.verify)
    corpus.require_held_out(scored)
    for stage in stages:
        stream = corpus.stream(stage, config.seed)
        _say(f"Stage {stage.name}", *(f"  {line}" for line in stream.describe()), sep="\n")
        for warning in stream.warnings():
            _say(f"warning: {warning}")
    _say(*corpus.summary(), sep="\n")
    if config.verify:
        _say(f"All {verify_corpus(preparation, corpus):,} bytes match their checksums.")
    if out:
        is_new = write_prepared(out, preparation, corpus.indexes, corpus.tokenizer, config.tokenizer)
        done = "Wrote" if is_new else "The same data is already in"
        _say(f"{done} {out}. Use it with data=tokens 'data.paths=[{out}]'.")
