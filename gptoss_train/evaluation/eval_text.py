"""The text that `gptoss eval` scores, and whether the weights were trained on it.

By default the text is what the checkpoint's run held out, and `eval` refuses if the data no longer gives that text.
The user may name other text. That is scored, but with a *label* of caveats: for instance that it is not what the run
held out, or that some of its documents were trained on.

Terms:

- A *source* is a named corpus under `data`. (A `ModelSource` is something else: where the weights come from.)
- A source's held-out text is either separate data (`val_paths`, `val_split`) or a *share*: a fraction that is split off
  its training files.
- The *pooled* sources are scored together, as one text. The *extra* sources each get only a loss of their own.
- A checkpoint's *data record* (data/record.py) has fingerprints of what its run held out and trained on.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import yaml

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.data import MAIN_SOURCE, DataConfig, SourceConfig, source_key
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.config.stages import Stage
from gptoss_train.config.validation import check_choice
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.history import DataHistory, read_stage_mixture, restore_data_config
from gptoss_train.data.pipeline import exclude_from_held_out, prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.record import DataRecord
from gptoss_train.data.run_corpus import rebuild_stage_corpus
from gptoss_train.data.slices import DataDemand, SlicesBySource
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.trained_text import TrainedText, find_trained_text
from gptoss_train.distributed.peers import Peers
from gptoss_train.distributed.shared_corpus import prepare_corpus_collective
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource
from gptoss_train.run.directory import RunDir
from gptoss_train.run.state import RunState
from gptoss_train.secrets import resolve_secrets

# Setting these keys under `data` does not count as choosing other text to score.
_KEYS_THAT_CHOOSE_NO_TEXT = {"cache_dir", "workers", "prepare_all", "max_prepare_minutes", "val_skip_trained"}

# These settings of a stage are enough to rebuild its stream of sequences.
_STORED_STAGE_KEYS = ("seq_len", "batch_tokens", "steps", "lr", "schedule", "warmup", "decay", "final_lr_ratio")


@dataclass(frozen=True)
class TextLabel:
    """Whether the run that trained the weights held out the scored text, and any caveats about that text."""

    is_held_out: bool | None = None  # whether the run held out all of it; None where that is not known
    remarks: list[str] = field(default_factory=list)  # Each follows "This text" on screen, and "which" in the JSON.

    def describe(self) -> str:
        """Join the remarks into the end of one sentence."""
        return ", and ".join(self.remarks)


@dataclass(frozen=True)
class EvalText:
    """The choice of text to score, which has not been read yet.

    Attributes:
        data: The settings of the sources.
        pooled_sources: The sources whose held-out text is scored together.
        extra_sources: The sources that are scored only by themselves.
        slices: The parts of each source that the run tokenized (see data/slices.py). None if the sources are tokenized
            whole.
        required_extra_sources: The extra sources that the user named. It is an error if one has no held-out text.
        checkpoint: The checkpoint whose weights are scored. None for weights in another format, such as an export.
        chosen_by_user: Whether the user's settings chose the text, and not the run's.
    """

    data: DataConfig
    pooled_sources: list[str]
    extra_sources: Sequence[str] = ()
    slices: SlicesBySource | None = None
    required_extra_sources: Sequence[str] = ()
    checkpoint: Checkpoint | None = None
    chosen_by_user: bool = False

    def describe(self) -> str:
        """Say where the pooled text comes from.

        This reads the sources' file listings, to find out whether a folder has a validation split.
        """
        preparer = DataPreparer(self.data, lambda _: None)
        return "; ".join(_describe_held_out_text(name, preparer) for name in self.pooled_sources)

    def open(self, tokenizer: Tokenizer, report: ProgressFn) -> Corpus:
        """Open the text in this process alone. It tokenizes what the cache lacks."""
        corpus, _ = self._prepare(tokenizer, report, holds_gpus=False)
        return self._with_original_settings(corpus)

    def open_collective(
        self,
        tokenizer: Tokenizer,
        report: ProgressFn,
        peers: Peers,
        holds_gpus: bool,
    ) -> tuple[Corpus, TextLabel]:
        """Open the text on all ranks, and return it with its label. Collective.

        Args:
            tokenizer: The model's tokenizer.
            report: Prints the progress of rank 0, which tokenizes what the cache lacks.
            peers: Carries rank 0's result, or its error, to the other ranks.
            holds_gpus: Whether GPUs stand idle meanwhile, in which case a long preparation is refused.
        """
        label = TextLabel()

        def prepare() -> Corpus:
            nonlocal label
            corpus, label = self._prepare(tokenizer, report, holds_gpus)
            return corpus

        corpus = prepare_corpus_collective(prepare, self.data, peers)
        # Only rank 0 has compared the text with the run.
        label = TextLabel(**peers.broadcast(asdict(label)))
        return self._with_original_settings(corpus), label

    def _prepare(
        self,
        tokenizer: Tokenizer,
        report: ProgressFn,
        holds_gpus: bool,
    ) -> tuple[Corpus, TextLabel]:
        """Tokenize the held-out text, and compare it with the checkpoint's run.

        A source with separate held-out data is opened under changed settings, so that its training text is not read.
        """
        names = [*self.pooled_sources, *self.extra_sources]
        source_resolver = DataPreparer(self.data, report).sources
        changes = {}
        for name in names:
            # A folder that `gptoss prepare` wrote is already tokenized, so there is nothing to save.
            if not source_resolver.find_prepared(name):
                changes[name] = _changes_to_drop_training_text(self.data.by_name[name])

        sources = {}
        for name, source in self.data.sources.items():
            sources[name] = replace(source, **changes.get(name, {}))
        # The main source's settings are those of `data` itself.
        held_out_only = replace(self.data, sources=sources, **changes.get(MAIN_SOURCE, {}))
        # A source that has only its held-out text left is tokenized whole, and not in slices.
        whole_sources = {name for name in changes if changes[name]}
        demand = self._make_demand(whole_sources)
        preparer = DataPreparer(held_out_only, report, holds_gpus)
        corpus = prepare_corpus(
            preparer,
            tokenizer,
            vocab_size=tokenizer.size,
            trained=[],
            scored=names,
            summaries=False,
            demand=demand,
        )

        run = _TrainingRun.from_checkpoint(self.checkpoint)
        if run is None:
            return corpus, TextLabel()
        labeller = _TextLabeller(
            corpus=self._with_original_settings(corpus),
            preparer=DataPreparer(self.data, report, holds_gpus),
            run=run,
            chosen_by_user=self.chosen_by_user,
        )
        label = labeller.check_and_label()
        return labeller.corpus, label

    def _with_original_settings(self, corpus: Corpus) -> Corpus:
        """Return the corpus with the user's data settings, in place of those that `_prepare` changed.

        A Hub source's `val_split` was loaded as if it were the training split, so it is moved to `held_out` here.
        """
        indexes = dict(corpus.indexes)
        for name, index in corpus.indexes.items():
            source = self.data.by_name.get(name)
            if source is not None and source.val_split and index.location.kind == "cache":
                indexes[name] = replace(index, held_out=index.train)
        return replace(corpus, data=self.data, indexes=indexes, scored=self.extra_sources)

    def _make_demand(self, whole_sources: set[str]) -> DataDemand | None:
        """Return what must be tokenized: the run's held-out text, and none of the slices that it trained on.

        None stands for all of every source.
        """
        if self.slices is None:
            return None
        held_out_slices = {}
        for name, slices in self.slices.items():
            held_out_slices[name] = replace(slices, stages={}) if slices.is_sampled else slices
        return DataDemand(stages=[], assigned=held_out_slices, whole=whole_sources)


def choose_eval_text(
    source: ModelSource,
    data_config: DataConfig,
    held_out_names: list[str],
    extra_names: Sequence[str] = (),
) -> EvalText:
    """Choose the text to score: what the user names, or else what the run held out.

    For weights that no run of ours trained, the default is the source code of Python's standard library.

    Args:
        source: The weights.
        data_config: The command's `data` settings. Where they name no text, they apply on top of the run's.
        held_out_names: The setting `held_out`, which has the sources to pool. If it is empty, they are the ones that
            `data_config` names, or those of the checkpoint's stage.
        extra_names: The setting `eval.sources`, which has the sources to score by themselves.
    """
    checkpoint = source if isinstance(source, Checkpoint) else None
    run = _TrainingRun.from_checkpoint(checkpoint)
    defaults = DataConfig()
    user_settings = {}
    for key, value in vars(data_config).items():
        if value != getattr(defaults, key):
            user_settings[key] = value

    user_sources = data_config.named_sources
    slices: SlicesBySource | None
    extra_sources = list(extra_names)
    if user_sources:
        data = data_config
        default_names = user_sources
        slices = {}  # With no slices for training, little besides the held-out text is tokenized.
    elif run:
        history = run.history
        data = replace(_read_data_config(history), **user_settings)
        default_names = history.sources(history.stage)
        slices = history.slices
        if history.record and not held_out_names:
            extra_sources += [name for name in history.record.scored if data.may_have_source(name)]
    else:
        data = replace(DataConfig(kind="stdlib"), **user_settings)
        default_names = [MAIN_SOURCE]
        slices = None

    data.check()
    for name in held_out_names:
        if not data.may_have_source(name):
            check_choice("held_out", name, list(data.by_name))
    EvalSuiteConfig(sources=list(extra_names)).check_sources(data)
    return EvalText(
        data=data,
        pooled_sources=data.text_sources(held_out_names or default_names),
        extra_sources=extra_sources,
        slices=slices,
        required_extra_sources=extra_names,
        checkpoint=checkpoint,
        chosen_by_user=bool(user_settings.keys() - _KEYS_THAT_CHOOSE_NO_TEXT),
    )


def _describe_held_out_text(name: str, preparer: DataPreparer) -> str:
    """Say where one source's held-out text comes from."""
    source = preparer.data.by_name.get(name)
    if source is None:
        return name
    if source.val_paths:
        return ", ".join(source.val_paths)
    if source.val_split:
        return f"{source.dataset} ({source.val_split})"

    # Opening the text explains what is wrong with a source that cannot be listed.
    with suppress(UserError):
        if source.paths and not preparer.sources.find_prepared(name):
            _, validation_files = preparer.sources.open_raw(name).inputs()
            if validation_files:
                return f"the validation split of {', '.join(source.paths)}"
    origin = ", ".join(source.paths) or source.dataset or "the standard library"
    return f"the held-out share of {origin}"


def _changes_to_drop_training_text(source: SourceConfig) -> dict[str, Any]:
    """Return the changes to a source's settings that leave only its separate held-out data.

    There are none for a source that holds out a share, since the share is cut from the training files.
    """
    if source.val_paths:
        return {"paths": []}
    if source.val_split:
        return {"split": source.val_split, "val_split": None, "val_fraction": 0}
    return {}


def _read_data_config(history: DataHistory) -> DataConfig:
    """Return the data settings in the run folder's config, or the checkpoint's own if there is no such folder.

    The folder's config is from the run's latest restart, so it has the new paths of any files that were moved.
    """
    run_dir = RunDir.containing(history.checkpoint)
    origin = history.checkpoint
    try:
        if run_dir is None or not run_dir.config_file.is_file():
            return history.data()
        origin = run_dir.config_file
        return restore_data_config(resolve_secrets(run_dir.read_config()["data"]))
    except (yaml.YAMLError, KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(
            f"The data settings in {origin} cannot be read ({error!r}). Name the text to score: data.val_paths=[...]"
        ) from None


@dataclass(frozen=True)
class _TrainingRun:
    """What a checkpoint tells of the run that wrote it."""

    checkpoint: Checkpoint
    state: RunState
    history: DataHistory

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint | None) -> "_TrainingRun | None":
        """Read a checkpoint's run. Returns None without a checkpoint, and for one that no run wrote."""
        if checkpoint is None:
            return None
        state = RunState.from_manifest(checkpoint.manifest)
        history = DataHistory.from_checkpoint(checkpoint.folder, state)
        if state is None or history is None:
            return None
        return _TrainingRun(checkpoint, state, history)

    def rebuild_stage(self) -> Stage:
        """Rebuild the stage that the checkpoint was saved in, as far as its stream of sequences depends on it."""
        name = self.history.stage
        settings = self.history.settings
        stored_values = {key: settings[f"stages.{name}.{key}"] for key in _STORED_STAGE_KEYS}
        return Stage(
            name=name,
            rope=self.checkpoint.rope,
            mixture=read_stage_mixture(settings, name),
            micro_batch_tokens=None,
            sequence_parallel=1,
            recompute=False,
            **stored_values,
        )


@dataclass
class _TextLabeller:
    """Compares the text to score with what a run held out and trained on.

    Attributes:
        corpus: The text. The comparison removes from it the documents that the run left out of its own evaluations,
            and with `data.val_skip_trained` also the documents that were trained on.
        preparer: Opens the sources under the command's own data settings.
        run: The run that trained the weights.
        chosen_by_user: Whether the user's settings chose the text. Such text is labelled, and never refused.
        remarks: The remarks of the label so far.
    """

    corpus: Corpus
    preparer: DataPreparer
    run: _TrainingRun
    chosen_by_user: bool
    remarks: list[str] = field(default_factory=list)

    def check_and_label(self) -> TextLabel:
        """Compare the text with the run, and return its label.

        Raises:
            UserError: If the user did not choose the text, and it is not what the run held out.
        """
        history = self.run.history
        run_tokenizer = self.run.checkpoint.tokenizer
        if _tokenizer_identity(run_tokenizer) != _tokenizer_identity(self.corpus.tokenizer):
            self.remarks.append("is read with another tokenizer or template than the run's")

        # Checkpoints of the oldest formats have no record of their held-out text.
        unmatched_sources = list(self.corpus.indexes)
        unchecked_sources: list[str] = []
        if history.record:
            unmatched_sources, unchecked_sources = self._match_against_record(history.record)
        elif self.chosen_by_user:
            self.remarks.append("may not be what the run held out")
        else:
            self._check_shares_unchanged()

        # Unless the run itself checked a source's held-out text, search the training text for its documents.
        suspect_sources = [*unmatched_sources, *unchecked_sources]
        trained_texts = []
        if suspect_sources:
            trained_texts = find_trained_text(history, run_tokenizer, self.preparer, is_own_run=False)
        trained_counts = self._count_trained_documents(suspect_sources, trained_texts)
        if trained_counts:
            counts = ", ".join(f"{count:,} of '{name}'" for name, count in trained_counts.items())
            self.remarks.append(f"has documents that the weights were trained on ({counts})")
            return TextLabel(is_held_out=False, remarks=self.remarks)

        # Finding nothing proves little if some of the training text is not on this machine.
        unavailable_texts = [text for text in trained_texts if text.documents is None]
        unavailable_sources = {text.record.source for text in unavailable_texts}
        if unavailable_sources and (history.record or self.chosen_by_user):
            names = ", ".join(f"'{source}'" for source in sorted(unavailable_sources))
            self.remarks.append(
                f"may have been trained on, as the weights' source(s) {names} cannot be compared with it here"
            )
            if not unmatched_sources:
                return TextLabel(is_held_out=None, remarks=self.remarks)
        if not history.record:
            return TextLabel(is_held_out=None, remarks=self.remarks)
        return TextLabel(is_held_out=not unmatched_sources, remarks=self.remarks)

    def _match_against_record(self, record: DataRecord) -> tuple[list[str], list[str]]:
        """Look up each source's held-out text among the texts that the run held out.

        Returns:
            Two lists of sources. An *unmatched* source's text is not one that the run held out. An *unchecked* source's
            text is, but the run could not compare it with all the text that the weights had been trained on.
        """
        records = [*record.replaced, *record.held_out.values()]
        records_by_fingerprint = {held_out.fingerprint: held_out for held_out in records}
        scored_by_run = {*self.run.history.sources(), *record.scored}

        unmatched_sources = []
        unchecked_sources = []
        for name in list(self.corpus.indexes):
            held_out = records_by_fingerprint.get(self.corpus.held_out_table(name).fingerprint)
            if held_out:
                skipped_hashes = np.array(held_out.skipped, np.uint64)
                self.corpus = exclude_from_held_out(self.preparer, self.corpus, name, skipped_hashes)
                if held_out.unchecked:
                    unchecked_sources.append(name)
            elif name in scored_by_run and not self.chosen_by_user and not self.remarks:
                raise self._changed_source_error(name)
            else:
                unmatched_sources.append(name)

        # Another tokenizer, which is the only remark so far, already explains why the fingerprints differ.
        if unmatched_sources and not self.remarks:
            self.remarks.append(f"is not what the run held out, for the source(s) {', '.join(unmatched_sources)}")
        return unmatched_sources, unchecked_sources

    def _check_shares_unchanged(self) -> None:
        """For a checkpoint with no data record, refuse if the held-out shares differ from those of the run.

        The shares count as unchanged if the checkpoint's stage still gets the same stream of training sequences.
        """
        run = self.run
        shares = []
        for name in run.history.sources(run.history.stage):
            if name in self.corpus.indexes and self._holds_out_a_share(name):
                shares.append(name)
        if not shares:
            return

        stage = run.rebuild_stage()
        training_corpus = rebuild_stage_corpus(
            self.preparer,
            run.checkpoint.tokenizer,
            run.checkpoint.config.vocab_size,
            stage,
            DataDemand.from_checkpoint([stage], run.state),
            run.history,
        )
        stream = training_corpus.stream(stage, run.history.settings["seed"])
        if stream.fingerprint != run.state.history.streams[stage.name]:
            raise self._changed_source_error(shares[0])

    def _holds_out_a_share(self, name: str) -> bool:
        """Return whether a source's held-out text is a share that changes when its training files do."""
        if self.preparer.sources.find_prepared(name):
            return False
        source = self.preparer.data.by_name[name]
        has_own_held_out_text = source.val_paths or source.val_split
        return not has_own_held_out_text and source.kind != "stdlib"

    def _count_trained_documents(self, source_names: list[str], trained_texts: list[TrainedText]) -> dict[str, int]:
        """Count each named source's held-out documents that occur in the training text available on this host.

        With `data.val_skip_trained`, such documents are dropped from the corpus and not counted.
        """
        history = self.run.history
        trained_tables = [text.documents for text in trained_texts if text.documents]
        if not trained_tables:
            return {}

        counts = {}
        for name in source_names:
            text = self.corpus.held_out_text(name)
            held_out_set = self.preparer.make_held_out_set([text], self.corpus.tokenizer)
            hashes_by_table = [held_out_set.find_in_table(table) for table in trained_tables]
            trained_hashes = np.unique(np.concatenate(hashes_by_table))
            count = int(np.isin(text.hashes(), trained_hashes).sum())
            if not count:
                continue

            # A run with no record did not check its own held-out text, so here that text may prove to be trained on.
            is_runs_own_text = not self.chosen_by_user and name in history.sources()
            if self.corpus.data.val_skip_trained:
                self.corpus = exclude_from_held_out(self.preparer, self.corpus, name, trained_hashes)
                self.preparer.report(f"{count:,} document(s) of '{name}' were trained on, and are not scored.")
            elif is_runs_own_text and history.record is None:
                raise UserError(
                    f"{count:,} of the {len(text.documents):,} held-out document(s) of the source '{name}' were "
                    f"trained on by {history.checkpoint}, as another source had them too. A score on them would be too "
                    "good. Add data.val_skip_trained=true to score only the others, or name other text: "
                    "data.val_paths=[...]"
                )
            else:
                counts[name] = count
        return counts

    def _changed_source_error(self, name: str) -> UserError:
        """Return the error for a source whose held-out text is not what it was during the run."""
        return UserError(
            f"The source '{name}' no longer gives the held-out text that {self.run.history.checkpoint} was scored on, "
            f"as the files or the settings of {source_key(name)} have changed. What it would hold out now may have "
            "been trained on. Put them back, or name the text to score: data.val_paths=[...]"
        )


def _tokenizer_identity(tokenizer: Tokenizer) -> tuple[object, ...]:
    """Return what decides the ids that a tokenizer gives to a document or a conversation."""
    return tokenizer.fingerprint, tokenizer.metadata.templates
