"""`gptoss prepare`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import run_subfolder
from gptoss_train.config.commands import PrepareConfig
from gptoss_train.config.stated import stated_settings
from gptoss_train.config.train import TrainConfig, in_subfolder
from gptoss_train.launcher import TORCHRUN, get_rank_info
from gptoss_train.training.settings import LaunchRequest, may_have_checkpoint, settings_for_new_run

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from gptoss_train.data.history import DataStart


def main(arguments: list[str]) -> None:
    def job(config: PrepareConfig) -> None:
        own = run_subfolder(arguments, config.run.dir)
        _prepare(config, Path(config.out).expanduser() / own if config.out else None, own)

    run_app("prepare", PrepareConfig, job, arguments)


def starting_point(config: TrainConfig, subfolder: str = "", as_new_run: bool = False) -> "DataStart":
    """Return where `train` would start under the same overrides. `subfolder` is that of a sweep's job."""
    from gptoss_train.data.history import DataStart

    stated = stated_settings(config)
    config = in_subfolder(config, subfolder)
    goes_on = not as_new_run and may_have_checkpoint(config)
    if not goes_on and not as_new_run:
        config = settings_for_new_run(LaunchRequest(config, stated)).config
    if not goes_on and config.init_from is None:  # this needs no torch, which takes seconds to import
        return DataStart.for_new_run(config, config.model, config.tokenizer, None)
    from gptoss_train.training.data_start import find_start, start_of_new_run

    return find_start(config, stated, with_weights=True) if goes_on else start_of_new_run(config, with_weights=True)


def _prepare(config: PrepareConfig, out: Path | None, subfolder: str) -> None:
    from gptoss_train.data.pipeline import check_sources, list_eval_sources, prepare_array_task, verify_corpus
    from gptoss_train.data.preparation.folder_writer import check_destination, write_prepared_folder
    from gptoss_train.data.preparation.preparer import DataPreparer
    from gptoss_train.data.record import record_epochs, repetition_warnings
    from gptoss_train.data.run_corpus import prepare_run_corpus
    from gptoss_train.data.sampling.chat_packing import ConversationsTooLongError

    task, tasks = config.array.task, config.array.tasks
    if tasks is None and (place := get_rank_info()).launcher == TORCHRUN and place.rank:
        return  # rank 0 does it all. Another launcher's variables may be a shell's, whose user waits for the data.
    preparation = DataPreparer(config.data, terminal.write)
    if out:
        check_destination(out, config.data.cache)
    scored = list_eval_sources(preparation, config.eval.sources)
    if not may_have_checkpoint(config):  # a wrong path comes before any download
        check_sources(preparation, [*(name for stage in config.resolved_stages() for name in stage.sources), *scored])
    start = starting_point(config, subfolder, as_new_run=out is not None)
    if start.checkpoint:
        config = cast(PrepareConfig, start.config)  # the run's own settings, with what is stated
        preparation = DataPreparer(config.data, terminal.write)
        terminal.write(f"Preparing for the run that goes on from {start.checkpoint}.")
    trained = {name for stage in start.remaining for name in stage.sources}
    scored = list_eval_sources(preparation, start.config.eval.sources, start.stages)
    tokenizer, vocab_size = start.tokenizer, start.model.vocab_size
    demand = None if out else start.demand  # a prepared folder serves any run
    preparation.sources.report_splits([*trained, *scored])
    preparation.sources.check_loss_masks_applied(trained)

    if task is not None and tasks is not None:
        prepare_array_task(preparation, tokenizer, vocab_size, [*trained, *scored], task, tasks, demand)
        terminal.write(
            f"Task {task} of {tasks} is done. After the last one, run the same command without array.* for the index."
        )
        return
    corpus = prepare_run_corpus(
        preparation,
        tokenizer,
        vocab_size,
        start.remaining,
        scored,
        demand,
        start.history,
        start.parent,
        summaries=False,
        add_checksums=config.verify,
    )
    streams = {}
    for stage in start.remaining:
        try:
            streams[stage.name] = corpus.stream(stage, config.seed)
        except ConversationsTooLongError as refusal:  # the tokens serve longer rows as they are
            logger.warning(f"`gptoss train` will refuse stage {stage.name}. {refusal}")
    for name, stream in streams.items():
        terminal.write("\n  ".join([f"Stage {name}", *stream.describe()]))
        for warning in stream.warnings():
            logger.warning(warning)
    assert corpus.record is not None
    for warning in repetition_warnings(record_epochs(corpus.record, streams)):
        logger.warning(warning)
    terminal.write("\n".join(corpus.summary()))
    if config.verify:
        terminal.write(f"All {verify_corpus(preparation, corpus):,} bytes match their checksums.")
    if out:
        is_new = write_prepared_folder(out, preparation, corpus.indexes, corpus.tokenizer, config.tokenizer)
        done = "Wrote" if is_new else "The same data is already in"
        terminal.write(f"{done} {out}. Use it with data=tokens 'data.paths=[{out}]'.")
