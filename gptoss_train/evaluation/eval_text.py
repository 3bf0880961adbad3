"""Whether the text that `eval` scores is what the run held out. Other text must be asked for, and is labelled.

The text that `eval` scores: what the user names, or else what the source's run held out.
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
from gptoss_train.data.run_corpus import rebuild_stage_corpus
from gptoss_train.data.slices import DataDemand, SlicesBySource
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.trained_text import TrainedText, find_trained_text
from gptoss_train.distributed.corpus import prepare_corpus_collective
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource
from gptoss_train.run.directory import CHECKPOINTS_DIR
from gptoss_train.secrets import resolve_secrets


@dataclass(frozen=True)
class TextLabel:
    is_held_out: bool | None = None  # by the run, all of it; None where that is not known
    remarks: list[str] = field(default_factory=list)  # each goes on from "This text"

    def describe(self) -> str:
        return ", and ".join(self.remarks)


def check_against_run(
    corpus: Corpus, preparation: DataPreparer, checkpoint: Checkpoint, is_named: bool
) -> tuple[Corpus, TextLabel]:
    """Compare the text with the record of the checkpoint's run. Returns the text to score, and its label.

    Unless the text `is_named` by the user, a source that the run scored must hold out what it did then.
    """
    if (past := DataHistory.from_checkpoint(checkpoint.folder, checkpoint.manifest.training)) is None:
        return corpus, TextLabel()
    remarks = []
    own, tokenizer = checkpoint.tokenizer, corpus.tokenizer
    if (own.fingerprint, own.metadata.templates) != (tokenizer.fingerprint, tokenizer.metadata.templates):
        remarks.append("is read with another tokenizer or template than the run's")

    others = list(corpus.indexes)
    unchecked = []  # the run's own text, which it could not compare with all that its weights had seen
    if past.record:
        records = {each.fingerprint: each for each in (*past.record.replaced, *past.record.held_out.values())}
        scored = {*past.sources(), *past.record.scored}
        for name in corpus.indexes:
            if record := records.get(corpus.held_out_table(name).fingerprint):
                corpus = exclude_from_held_out(preparation, corpus, name, np.array(record.skipped, np.uint64))
                others.remove(name)
                if record.unchecked:
                    unchecked.append(name)
            elif name in scored and not is_named and not remarks:
                raise _changed(past, name)
        if others and not remarks:
            remarks.append(f"is not what the run held out, for the source(s) {', '.join(others)}")
    elif is_named:
        remarks.append("may not be what the run held out")
    else:
        _check_shares(corpus, preparation, checkpoint, past)

    names = [*others, *unchecked]
    found = find_trained_text(past, checkpoint.tokenizer, preparation, is_own_run=False) if names else []
    corpus, trained = _check_not_trained(corpus, preparation, found, past, names, is_named)
    if trained:
        counts = ", ".join(f"{count:,} of '{name}'" for name, count in trained.items())
        return corpus, TextLabel(False, [*remarks, f"has documents that the weights were trained on ({counts})"])
    missing = {each.record.source for each in found if each.documents is None}
    if missing and (past.record or is_named):
        listed = ", ".join(f"'{source}'" for source in sorted(missing))
        remarks.append(f"may have been trained on, as the weights' source(s) {listed} cannot be compared with it here")
        if not others:
            return corpus, TextLabel(None, remarks)
    return corpus, TextLabel(not others if past.record else None, remarks)


def _check_not_trained(
    corpus: Corpus,
    preparation: DataPreparer,
    found: list[TrainedText],
    past: DataHistory,
    names: list[str],
    is_named: bool,
) -> tuple[Corpus, dict[str, int]]:
    """Look for the named sources' text in the run's training text, where that is at hand, and count what is there."""
    tables = [each.documents for each in found if each.documents]
    counts = {}
    for name in names if tables else []:
        text = corpus.held_out_text(name)
        held_out = preparation.make_held_out_set([text], corpus.tokenizer)
        hashes = np.unique(np.concatenate([held_out.find_in_table(table) for table in tables]))
        count = int(np.isin(text.hashes(), hashes).sum())
        if count and corpus.data.val_skip_trained:
            corpus = exclude_from_held_out(preparation, corpus, name, hashes)
            preparation.report(f"{count:,} document(s) of '{name}' were trained on, and are not scored.")
        elif count and not is_named and past.record is None and name in past.sources():
            raise UserError(
                f"{count:,} of the {len(text.documents):,} held-out document(s) of the source '{name}' were trained on "
                f"by {past.checkpoint}, as another source had them too. A score on them would be too good. Add "
                "data.val_skip_trained=true to score only the others, or name other text: data.val_paths=[...]"
            )
        elif count:
            counts[name] = count
    return corpus, counts


def _check_shares(corpus: Corpus, preparation: DataPreparer, checkpoint: Checkpoint, past: DataHistory) -> None:
    """For a checkpoint with no record, check that the shares are the run's: its stage must still get the same rows."""
    shares = [name for name in past.sources(past.stage) if name in corpus.indexes and _is_a_share(preparation, name)]
    if not shares:
        return
    training, stage = checkpoint.manifest.training, _stage_of(checkpoint, past)
    tokenizer, demand = checkpoint.tokenizer, DataDemand.from_checkpoint([stage], training)
    trained = rebuild_stage_corpus(preparation, tokenizer, checkpoint.config.vocab_size, stage, demand, past)
    if trained.stream(stage, past.settings["seed"]).fingerprint != training["history"]["streams"][stage.name]:
        raise _changed(past, shares[0])


def _is_a_share(preparation: DataPreparer, name: str) -> bool:
    if preparation.sources.find_prepared(name):
        return False
    config = preparation.data.by_name[name]
    return not config.val_paths and not config.val_split and config.kind != "stdlib"


def _stage_of(checkpoint: Checkpoint, past: DataHistory) -> Stage:
    """Rebuild the checkpoint's stage, as far as its rows depend on it."""
    keys = ("seq_len", "batch_tokens", "steps", "lr", "schedule", "warmup", "decay", "final_lr_ratio")
    return Stage(
        name=past.stage,
        rope=checkpoint.rope,
        mixture=read_stage_mixture(past.settings, past.stage),
        micro_batch_tokens=None,
        sequence_parallel=1,
        recompute=False,
        **{key: past.settings[f"stages.{past.stage}.{key}"] for key in keys},
    )


def _changed(past: DataHistory, name: str) -> UserError:
    return UserError(
        f"The source '{name}' no longer gives the held-out text that {past.checkpoint} was scored on, as the files or "
        f"the settings of {source_key(name)} have changed. What it would hold out now may have been trained on. Put "
        "them back, or name the text to score: data.val_paths=[...]"
    )


# The keys under `data` that have no say in which text is scored.
_NOT_CHOOSING = {"cache_dir", "workers", "prepare_all", "max_prepare_minutes", "val_skip_trained"}


@dataclass(frozen=True)
class EvalText:
    data: DataConfig
    names: list[str]  # of sources with text of their own
    also: Sequence[str] = ()  # those that are only scored by themselves
    slices: SlicesBySource | None = None  # that the run has of these sources; None if it takes them whole
    named_also: Sequence[str] = ()  # those of `also` that the user named
    checkpoint: Checkpoint | None = None  # of the run whose weights are scored
    is_named: bool = False  # whether the user's settings chose the text, and not the run's

    def describe(self) -> str:
        """Name the text. This lists the sources' files, as a folder may have a validation split."""
        sources = DataPreparer(self.data, lambda _: None).sources

        def one(name: str) -> str:
            source = self.data.by_name[name]
            if source.val_paths or source.val_split:
                return ", ".join(source.val_paths) or f"{source.dataset} ({source.val_split})"
            with suppress(UserError):  # opening the text explains what is wrong
                if source.paths and not sources.find_prepared(name) and sources.open_raw(name).inputs()[1]:
                    return f"the validation split of {', '.join(source.paths)}"
            return f"the held-out share of {', '.join(source.paths) or source.dataset or 'the standard library'}"

        return "; ".join(one(name) if name in self.data.by_name else name for name in self.names)

    def open(self, tokenizer: Tokenizer, report: ProgressFn) -> Corpus:
        """Open the text in this process alone."""
        return self.open_labelled(tokenizer, report)[0]

    def open_labelled(
        self, tokenizer: Tokenizer, report: ProgressFn, peers: Peers | None = None, holds_gpus: bool = False
    ) -> tuple[Corpus, TextLabel]:
        """Open the text, and tell how it stands to the run. It tokenizes what the cache lacks.

        Where a source has held-out text of its own, nothing else is read.
        """
        label = TextLabel()

        def prepare() -> Corpus:
            nonlocal label
            names, given = [*self.names, *self.also], DataPreparer(self.data, report).sources
            raw = {name: self.data.by_name[name] for name in names if not given.find_prepared(name)}
            alone = {name: _held_out_alone(source) for name, source in raw.items()}
            sources = {name: replace(source, **alone.get(name, {})) for name, source in self.data.sources.items()}
            data = replace(self.data, sources=sources, **alone.get(MAIN_SOURCE, {}))
            demand = self._demand(whole={name for name, changes in alone.items() if changes})
            preparation = DataPreparer(data, report, holds_gpus)
            corpus = prepare_corpus(preparation, tokenizer, tokenizer.size, [], names, summaries=False, demand=demand)
            if self.checkpoint is None:
                return corpus
            preparation = DataPreparer(self.data, report, holds_gpus)
            corpus, label = check_against_run(self._as_named(corpus), preparation, self.checkpoint, self.is_named)
            return corpus

        if peers is None:
            return self._as_named(prepare()), label
        corpus = prepare_corpus_collective(prepare, self.data, peers)
        return self._as_named(corpus), TextLabel(**peers.broadcast(asdict(label)))

    def _as_named(self, corpus: Corpus) -> Corpus:
        """Undo `_held_out_alone`, under which a Hub source's held-out split was prepared as its training text."""
        swapped = [name for name, source in self.data.by_name.items() if source.val_split]
        indexes = {
            name: replace(index, held_out=index.train) if name in swapped and index.location.kind == "cache" else index
            for name, index in corpus.indexes.items()
        }
        return replace(corpus, data=self.data, indexes=indexes, scored=self.also)

    def _demand(self, whole: set[str]) -> DataDemand | None:
        """Ask for the text that the run held out, and for none of the slices that it trained on."""
        if self.slices is None:
            return None
        taken = {name: replace(each, stages={}) if each.is_sampled else each for name, each in self.slices.items()}
        return DataDemand([], taken, whole=whole)


def choose_eval_text(source: ModelSource, typed: DataConfig, names: list[str], also: Sequence[str] = ()) -> EvalText:
    """Choose the text. `typed`, `names` and `also` are the settings `data`, `held_out` and `eval.sources`."""
    checkpoint = source if isinstance(source, Checkpoint) else None
    past = DataHistory.from_checkpoint(checkpoint.folder, checkpoint.manifest.training) if checkpoint else None
    changes = {key: value for key, value in vars(typed).items() if value != getattr(DataConfig(), key)}
    names_main = typed.kind != "files" or bool(typed.paths or typed.val_paths or typed.dataset)
    slices: SlicesBySource | None = {}  # so that little besides the held-out text is tokenized
    scored: list[str] = []
    if names_main or typed.sources:
        data, usual = typed, [*[MAIN_SOURCE] * names_main, *typed.sources]
    elif past:
        data, usual, slices = replace(_data_of_run(past), **changes), past.sources(past.stage), past.slices
        if past.record and not names:
            scored = [name for name in past.record.scored if data.may_have_source(name)]
    else:
        data, usual, slices = replace(DataConfig(kind="stdlib"), **changes), [MAIN_SOURCE], None
    data.check()
    for name in names:
        if not data.may_have_source(name):
            check_choice("held_out", name, list(data.by_name))
    EvalSuiteConfig(sources=list(also)).check_sources(data)
    is_named = bool(changes.keys() - _NOT_CHOOSING)
    return EvalText(data, data.text_sources(names or usual), [*also, *scored], slices, also, checkpoint, is_named)


def _held_out_alone(source: SourceConfig) -> dict[str, Any]:
    """The changes that make a source's own held-out text its only text. Empty where it holds out a share."""
    if source.val_paths:
        return {"paths": []}
    return {"split": source.val_split, "val_split": None, "val_fraction": 0} if source.val_split else {}


def _data_of_run(past: DataHistory) -> DataConfig:
    """Return the data settings of the run's last launch, which knows of moved files, or else the checkpoint's."""
    folder = past.checkpoint.resolve().parent
    path = folder.parent / "config.yaml"
    has_run = folder.name == CHECKPOINTS_DIR and path.is_file()
    try:
        return (
            restore_data_config(resolve_secrets(yaml.safe_load(path.read_bytes())["data"])) if has_run else past.data()
        )
    except (yaml.YAMLError, KeyError, TypeError, ValueError, UserError) as error:
        raise UserError(
            f"The data settings in {path if has_run else past.checkpoint} cannot be read ({error!r}). "
            "Name the text to score: data.val_paths=[...]"
        ) from None
