"""The data of a run, under the rule that held-out text is never trained on.

Whatever any source of any stage holds out is dropped from the stages that are left, and stays held out for the rest of
the run. Text that is newly held out is first compared with all that the weights were already trained on.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import MAIN_SOURCE, TokenizerConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data.cache import digest
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.history import DataHistory
from gptoss_train.data.pipeline import drop_held_out, exclude_from_held_out, open_sources, report_sources
from gptoss_train.data.preparation.overlap import HeldOutSet, HeldOutText
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.record import DataRecord, HeldOutRecord, StageRecord, TableRecord
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.store.index import DocumentTable
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.trained_text import (
    TrainedText,
    find_dropping_texts,
    find_held_out,
    find_trained_text,
    reopen_source,
)
from gptoss_train.errors import UserError

logger = logging.getLogger(__name__)

# The settings of a source with which a user chooses its held-out text.
_CHOOSING = ("paths", "val_paths", "val_fraction", "max_tokens", "text_field", "dataset", "name", "val_split", "split")


@dataclass(frozen=True)
class _Held:
    """A held-out text and its record. The text is None where it cannot be found."""

    record: HeldOutRecord
    text: HeldOutText | None


def prepare_run_corpus(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    stages: Sequence[Stage],
    scored: Iterable[str],
    demand: DataDemand | None,
    history: DataHistory | None = None,
    parent: DataHistory | None = None,
    summaries: bool = True,
    add_checksums: bool = False,
) -> Corpus:
    """Prepare the `stages` that a run has left, and return their corpus with the run's record.

    `history` is the checkpoint that the run goes on from, and `parent` is that of init_from.
    """
    trained = [name for stage in stages for name in stage.sources]
    corpus, new = open_sources(preparer, tokenizer, vocab_size, trained, scored, add_checksums, demand)
    corpus.check_has_held_out(corpus.scored)
    try:
        corpus = _Recorder(preparer, corpus, stages, history, parent, checks=True).record()
    except UserError:
        if history is None or (changed := _with_changed_rows(preparer, corpus, stages, history)) is None:
            raise
        corpus = changed
    if summaries:
        report_sources(corpus, new, preparer.report)
    return corpus


def _with_changed_rows(
    preparer: DataPreparer, corpus: Corpus, stages: Sequence[Stage], history: DataHistory
) -> Corpus | None:
    """Return the corpus unchecked if the current stage's own text has changed, and its rows with it.

    Its held-out text has then changed too, but the cause is the other change, which a resume refuses by name.
    """
    if history.record is None or (then := history.record.stages[history.stage]).inputs == _digest_of(corpus, stages[0]):
        return None
    corpus = _Recorder(preparer, corpus, stages, history, None, checks=False).record()
    return None if _digest_of(corpus, stages[0]) == then.rows else corpus


def rebuild_stage_corpus(
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    vocab_size: int,
    stage: Stage,
    demand: DataDemand | None,
    history: DataHistory,
) -> Corpus:
    """Return the corpus of a stage that has begun, as its run trained on it."""
    demand = demand and replace(demand, stages=[stage], current=stage.name)
    corpus, _ = open_sources(preparer, tokenizer, vocab_size, stage.sources, (), False, demand)
    held_out = find_dropping_texts(preparer, tokenizer, history)
    return drop_held_out(preparer, corpus, corpus.indexes, held_out)[0]


class _Recorder:
    """Settles what one launch holds out. `corpus` has the sources of this launch, with nothing dropped yet."""

    def __init__(
        self,
        preparer: DataPreparer,
        corpus: Corpus,
        stages: Sequence[Stage],
        history: DataHistory | None,
        parent: DataHistory | None,
        checks: bool,
    ) -> None:
        self._preparation = preparer
        self._corpus = corpus
        self._stages = stages
        self._history, self._parent = history, parent
        self._inputs = {stage.name: _digest_of(corpus, stage) for stage in stages}
        self._held: dict[str, _Held] = {}
        self._replaced: list[_Held] = []
        self._finished: dict[str, StageRecord] = {}
        self._inherited: list[TableRecord] = []
        self._reopened: dict[str, Corpus] = {}  # the sources of finished stages, for a run with no record
        self._checks = checks
        self._notes: list[str] = []  # reported once every check has passed
        if history and history.record:
            self._finished = {name: history.record.stages[name] for name in history.mixtures}
            self._inherited = history.record.inherited

    def record(self) -> Corpus:
        """Return the corpus without any held-out text in its training tables, and with its record."""
        earlier = self._earlier_records()
        unchecked = self._hold_out_own_sources(earlier)
        if self._history and self._history.record:
            self._keep_earlier(earlier)
        elif self._history:
            unchecked += self._hold_out_finished_sources(self._history)
        is_first_record = self._history is None or self._history.record is None
        if self._checks and (self._history or self._parent) and (unchecked or is_first_record):
            self._check_not_trained(unchecked)
        corpus, owners = self._drop()
        if self._find_missing(corpus):
            corpus, owners = self._drop()

        for note in self._notes:
            self._preparation.report(note)
        for source in sorted({source for held in self._held.values() for source in held.record.unchecked}):
            logger.warning(
                f"The weights were trained on a source '{source}' that is not prepared here, so it is not known "
                "whether that had any of the held-out text. If it had, the held-out losses are too good."
            )

        def final(held: _Held) -> HeldOutRecord:
            has_dropped = held.record.has_dropped or (held.text is not None and held.text.key in owners)
            return replace(held.record, has_dropped=has_dropped)

        stages = {
            stage.name: StageRecord(_tables_of(corpus, stage), self._inputs[stage.name], _digest_of(corpus, stage))
            for stage in self._stages
        }
        record = DataRecord(
            tokenizer=corpus.tokenizer.fingerprint,
            held_out={name: final(held) for name, held in self._held.items()},
            replaced=[final(held) for held in self._replaced],
            scored=list(corpus.scored),
            stages=self._finished | stages,
            inherited=self._inherited,
        )
        return replace(corpus, record=record)

    def _earlier_records(self) -> list[HeldOutRecord]:
        """List what the run has held out so far, and mark what it has scored."""
        if self._history is None or (record := self._history.record) is None:
            return []
        scored = {*self._history.sources(), *record.scored}
        current = [
            replace(each, was_scored=each.was_scored or name in scored) for name, each in record.held_out.items()
        ]
        return [*record.replaced, *current]

    def _hold_out_own_sources(self, earlier: list[HeldOutRecord]) -> list[str]:
        """Hold out the text of this launch's sources. Returns those whose held-out text is new to the run."""
        by_content = {each.fingerprint: each for each in earlier}
        by_source = {each.table.source: each for each in earlier}
        unchecked = []
        for name in self._corpus.indexes:
            held = self._describe(self._corpus, name)
            before = by_source.get(name)
            is_same = before is not None and before.fingerprint == held.record.fingerprint
            if before and before.was_scored and not is_same and self._checks:
                self._accept_change(name, before, held.record)
            if same := before if is_same else by_content.get(held.record.fingerprint):
                record = replace(
                    held.record, has_dropped=same.has_dropped, was_scored=same.was_scored, unchecked=same.unchecked
                )
                self._held[name] = _Held(record, held.text)
                self._skip(name, same.skipped)
            else:
                self._held[name] = held
                if self._corpus.held_out_table(name):
                    unchecked.append(name)
        return unchecked

    def _describe(self, corpus: Corpus, name: str) -> _Held:
        text = corpus.held_out_text(name)
        config = corpus.data.by_name.get(name) or corpus.data.by_name[MAIN_SOURCE]
        tokenizer = corpus.tokenizer.fingerprint_for(self._preparation.sources.kind(name))
        is_whole = text.documents is corpus.indexes[name].held_out
        choice = digest([getattr(config, key) for key in _CHOOSING], config.revision, tokenizer, is_whole)
        table = TableRecord.of(name, text.documents)
        record = HeldOutRecord(table, table.fingerprint, choice, text.cut_hash, text.cut_at)
        return _Held(replace(record, is_share=text.is_share, is_exact=text.is_exact), text)

    def _accept_change(self, name: str, before: HeldOutRecord, now: HeldOutRecord) -> None:
        """Let a scored source hold out other text only if its settings ask for that."""
        assert self._history is not None
        if before.choice == now.choice:
            raise UserError(
                f"The held-out text of the source '{name}' has changed since step {self._history.step}: its settings are "
                "the same, but the text in its files is not. Put it back. To score other text from here on, give that "
                f"text another path and name it in {source_key(name)}.val_paths."
            )
        self._notes.append(
            f"Changed from step {self._history.step + 1} on: the held-out text of '{name}'. Its scores cannot be "
            "compared with the earlier ones."
        )

    def _keep_earlier(self, earlier: list[HeldOutRecord]) -> None:
        """Go on holding out what the run has scored or dropped, whatever has become of its source."""
        assert self._history is not None
        present = {held.record.fingerprint for held in self._held.values()}
        for record in reversed(earlier):
            if not record.was_scored and not record.has_dropped:
                continue
            name = record.table.source
            if name in self._held and record.fingerprint in present:
                continue
            held = _Held(record, find_held_out(record, self._preparation, self._corpus.tokenizer, self._history))
            if name in self._held:
                self._replaced.insert(0, held)
            else:
                self._held[name] = held

    def _hold_out_finished_sources(self, history: DataHistory) -> list[str]:
        """For a run with no record, hold out the text of the sources that only finished stages use, and list them."""
        found = []
        for name in history.sources():
            if name not in self._held and (
                corpus := reopen_source(self._preparation, self._corpus.tokenizer, history, name)
            ):
                self._held[name] = self._describe(corpus, name)
                self._reopened[name] = corpus
                found.append(name)
        return found

    def _check_not_trained(self, names: list[str]) -> None:
        """Refuse held-out text that the weights were trained on, unless data.val_skip_trained leaves it out."""
        trained = self._trained_text()
        texts = [text for name in names if (text := self._held[name].text)]
        held_out = self._set_of(texts)
        seen: list[tuple[TrainedText, DocumentTable]] = []
        for each in trained:
            if each.documents is None:
                self._cannot_check(each, names)
            elif len(held_out.find_in_table(each.documents)):
                seen.append((each, each.documents))
        for text in texts if seen else []:
            alone = self._set_of([text])
            found = [(each, hashes) for each, documents in seen if len(hashes := alone.find_in_table(documents))]
            if not found:
                continue
            hashes = np.unique(np.concatenate([hashes for _, hashes in found]))
            count = int(np.isin(text.hashes(), hashes).sum())
            if not self._corpus.data.val_skip_trained:
                raise self._already_trained(text, count, found[0][0])
            self._skip(text.source, hashes.tolist())
            self._notes.append(
                f"{count:,} of the {len(text.documents):,} held-out document(s) of '{text.source}' were already "
                "trained on, and are never scored."
            )

    def _trained_text(self) -> list[TrainedText]:
        """Find what the weights were trained on, and add it to the record."""
        tokenizer = self._corpus.tokenizer
        if parent := self._parent:
            trained = find_trained_text(parent, tokenizer, self._preparation, is_own_run=False)
            self._inherited = list(dict.fromkeys(each.record for each in trained))
            return trained
        assert self._history is not None
        trained = find_trained_text(self._history, tokenizer, self._preparation, is_own_run=True)
        if self._history.record is None:
            for stage in self._history.mixtures:
                self._finished[stage] = StageRecord([each.record for each in trained if each.stage == stage])
        return trained

    def _cannot_check(self, trained: TrainedText, names: list[str]) -> None:
        """A run answers for its own record. Older checkpoints and other runs' weights may come without their data."""
        source = trained.record.source
        if self._history and trained.stage and trained.record.fingerprint:
            key = source_key(names[0])
            raise UserError(
                f"The source '{names[0]}' now holds out text that stage {trained.stage} may have trained on. That "
                f"cannot be checked, as the text of its source '{source}' is gone or has changed. Put it back, or hold "
                f"out nothing new: {key}.val_fraction=0, with no {key}.val_paths."
            )
        for name in names:
            held = self._held[name]
            unchecked = sorted({*held.record.unchecked, source})
            self._held[name] = replace(held, record=replace(held.record, unchecked=unchecked))

    def _already_trained(self, text: HeldOutText, count: int, trained: TrainedText) -> UserError:
        history = self._history or self._parent
        assert history is not None
        trainer = f"stage {trained.stage}" if trained.stage else "the run that its weights came from"
        return UserError(
            f"{count:,} of the {len(text.documents):,} held-out document(s) of the source '{text.source}' were already "
            f"trained on: {history.checkpoint} had them in the source '{trained.record.source}' of {trainer}. A score on "
            "them would be too good. Add data.val_skip_trained=true to go on and score only the others, or hold out "
            f"other text with {source_key(text.source)}.val_paths, or train new weights, which never see them."
        )

    def _skip(self, name: str, hashes: list[int]) -> None:
        """Take documents out of a source's held-out text."""
        if not hashes:
            return
        skipped: NDArray[np.uint64] = np.array(hashes, np.uint64)
        if name in self._corpus.indexes:
            corpus = self._corpus = exclude_from_held_out(self._preparation, self._corpus, name, skipped)
        else:
            corpus = exclude_from_held_out(self._preparation, self._reopened[name], name, skipped)
        held, documents = self._held[name], corpus.held_out_table(name)
        assert held.text is not None
        record = replace(held.record, table=TableRecord.of(name, documents), skipped=hashes)
        self._held[name] = _Held(record, replace(held.text, documents=documents))

    def _drop(self) -> tuple[Corpus, set[str]]:
        texts = [held.text for held in (*self._held.values(), *self._replaced) if held.text]
        trained = [name for stage in self._stages for name in stage.sources]
        return drop_held_out(self._preparation, self._corpus, trained, self._set_of(texts))

    def _set_of(self, texts: list[HeldOutText]) -> HeldOutSet:
        return self._preparation.make_held_out_set(texts, self._corpus.tokenizer)

    def _find_missing(self, corpus: Corpus) -> bool:
        """Prepare again the held-out text that the cache has lost, if the stages left may hold any of it."""
        missing = [name for name, held in self._held.items() if held.text is None]
        if not missing or self._history is None or self._history.record is None or not self._checks:
            return False
        known = {table.fingerprint for stage in self._history.record.stages.values() for table in stage.tables}
        if all(table.fingerprint in known for stage in self._stages for table in _tables_of(corpus, stage)):
            return False
        for name in missing:
            record = self._held[name].record
            text = find_held_out(record, self._preparation, corpus.tokenizer, self._history, reopen=True)
            if text is None and name in self._history.sources():
                raise UserError(
                    f"The held-out text of the source '{name}' is gone or has changed, so it cannot be kept out of "
                    "the stages that are left. Put it back, or choose a new run.dir, with "
                    f"init_from={self._history.checkpoint} to keep the weights."
                )
            self._held[name] = _Held(record, text)
        return True


def _tables_of(corpus: Corpus, stage: Stage) -> list[TableRecord]:
    """Describe the tables that a stage draws on."""
    records = [
        TableRecord.of(name, table, stage.mixture[label].min_length)
        for label, (name, tables) in corpus.entry_tables(stage).items()
        for table in tables
    ]
    return list(dict.fromkeys(records))


def _digest_of(corpus: Corpus, stage: Stage) -> str:
    """Return a digest of the documents that each entry of a stage begins with."""
    entries = sorted(corpus.entry_tables(stage).items())
    return digest(
        [tables[0].with_min_length(stage.mixture[label].min_length).fingerprint for label, (_, tables) in entries]
    )
