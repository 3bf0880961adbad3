"""A stage's rows: the entries of its mixture, interleaved by their shares of the tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, MixtureEntry
from gptoss_train.config.stages import Stage
from gptoss_train.data.cache import digest
from gptoss_train.data.sampling.chat_packing import ConversationSampler, Unfit, fitting, make_sampler
from gptoss_train.data.sampling.epochs import MOST_PADDING, DocumentSpan, EpochSampler, Successive, stage_epochs
from gptoss_train.data.sampling.needles import retrieval_sequence
from gptoss_train.data.sampling.shuffle import derive_key
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.data.store.index import DocumentTable, SourceIndex
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

FEW_LONG_TOKENS = 0.01
_SUBSTITUTE_ROWS = 2**44  # a batch that is passed over is replaced by one from this far along the stream


def first_sequence_index(stage: Stage, steps_done: int, substitutions: int) -> int:
    """Of the batch that follows so many of the stage's steps."""
    return steps_done * stage.global_batch_size + substitutions * _SUBSTITUTE_ROWS


@dataclass(frozen=True)
class _Entry:
    label: str
    source: str
    weight: Fraction
    text: Successive  # the rows, or the filler of synthetic ones
    content: str  # a digest of what the rows are made from
    tokens: int  # in the distinct documents that it draws on
    documents: int
    is_sample: bool  # whether those are fewer than the source has
    synthetic: Callable[[Callable[[int], PackedSequence], int], PackedSequence] | None = (
        None  # makes a row, of one document, from the filler
    )
    unfit: Unfit | None = None  # the conversations that are skipped

    @property
    def epochs(self) -> EpochSampler | None:
        """The epochs of its first slice, which decide its share of the rows. None where the rows are synthetic."""
        return None if self.synthetic else self.text.first

    @property
    def fill(self) -> Fraction:
        return self.epochs.fill if self.epochs else Fraction(1)


def _mask_sum(index: SourceIndex) -> int:
    """Return a number that changes with the masks of a source's training inputs, or 0 if they have none."""
    uses = zip(index.shards, index.record["shards"], strict=True)
    return sum(shard.state.mask_sum for shard, use in uses if not use["held_out"]) % 2**64


class SequenceStream:
    def __init__(
        self,
        stage: Stage,
        seed: int,
        data: DataConfig,
        indexes: Mapping[str, SourceIndex],
        tokenizer: Tokenizer,
        tables: Mapping[str, Sequence[DocumentTable]],
    ) -> None:
        """`tables` has each entry's slices in their order. A whole source is its index's own table."""
        self._tables = tables
        self._stage, self._seed, self._data, self._indexes, self._tokenizer = stage, seed, data, indexes, tokenizer
        self._entries = [self._entry(label, entry) for label, entry in sorted(stage.mixture.items()) if entry.weight]
        self.entry_names = [entry.label for entry in self._entries]
        # An entry whose rows have padding needs more of them for its share of the tokens.
        demands = [entry.weight / entry.fill for entry in self._entries]
        self._row_shares = [demand / sum(demands) for demand in demands]
        self._turns = [(demand / sum(demands[at:])).as_integer_ratio() for at, demand in enumerate(demands)]
        contents = [(entry.label, entry.content) for entry in self._entries]
        self.fingerprint = digest(
            seed, stage.name, stage.seq_len, stage.extends_context, tokenizer.fingerprint, contents, self._turns
        )

    def sequence(self, index: int) -> PackedSequence:
        entry, text, own_index = self._locate(index)
        row = entry.synthetic(text.sequence, own_index) if entry.synthetic else text.sequence(own_index)
        return PackedSequence(row.tokens, row.labels, row.lengths, entry.label)

    def origin(self, index: int) -> tuple[str, list[DocumentSpan]]:
        """The source of `row(index)`, and the parts of its documents. A synthetic row has none."""
        entry, text, own_index = self._locate(index)
        return entry.source, [] if entry.synthetic else text.parts(own_index)

    def lengths(self, index: int) -> tuple[int, ...]:
        """`row(index).lengths`, without reading a token."""
        entry, text, own_index = self._locate(index)
        return (self._stage.seq_len,) if entry.synthetic else text.lengths(own_index)

    def epochs_per_entry(self) -> list[tuple[str, float, bool]]:
        """Return each stored entry's source, its epochs in the whole stage, and whether it takes only a sample."""
        entries = zip(self._entries, self._passes(), strict=True)
        return [(entry.source, passes, entry.is_sample) for entry, passes in entries if entry.epochs]

    def describe(self) -> list[str]:
        weights, lines = sum(entry.weight for entry in self._entries), []
        for entry, passes in zip(self._entries, self._passes(), strict=True):
            line = f"{entry.label}: {float(entry.weight / weights):.1%} of the tokens, "
            if entry.epochs is None:
                lines.append(line + "synthetic")
                continue
            epochs = f"{passes:,.0f}" if passes >= 100 else f"{passes:.3g}"
            sample = "a random sample of " if entry.is_sample else ""
            line += f"{epochs} epochs of {sample}{entry.tokens:,} tokens in {entry.documents:,} "
            padding = f", {float(1 - entry.fill):.1%} padding"
            if unfit := entry.unfit:
                skipped = f"{unfit.too_long:,} longer than a row and {unfit.incomplete:,} that the template shortens"
                lines.append(f"{line}conversation(s){padding}; skipped: {skipped}")
            elif isinstance(entry.epochs, ConversationSampler):
                lines.append(f"{line}conversation(s), {entry.epochs.too_long:,} longer than a row{padding}")
            else:
                lines.append(f"{line}document(s){padding * self._stage.extends_context}")
        if self._stage.extends_context:
            original = self._stage.rope.original_length
            lines.append(f"{self._long_share():.1%} of the tokens have more context than the pretrained {original:,}")
        return lines

    def warnings(self) -> list[str]:
        stage, found = self._stage, []
        key, original = f"stages.{stage.name}.mixture", stage.rope.original_length
        has_text = not all(isinstance(entry.epochs, ConversationSampler) for entry in self._entries)
        if stage.extends_context and has_text and (share := self._long_share()) < FEW_LONG_TOKENS:
            found.append(
                f"Stage {stage.name} sees {'almost ' if share else ''}no long documents: {share:.1%} of its tokens "
                f"have more context than the pretrained {original:,}, so it cannot teach a longer context. "
                f"Add a source of long documents to {key}, or an entry with a min_length above {original}."
            )
        for entry in self._entries:
            if isinstance(entry.epochs, ConversationSampler):
                if count := entry.epochs.too_long:
                    found.append(
                        f"{count:,} of the {len(entry.epochs.documents):,} conversations of {key}.{entry.label} are "
                        f"longer than a row of {stage.seq_len:,} tokens. The run began under an earlier release, and "
                        "goes on cutting them into parts that do not see each other. A new run would not."
                    )
            elif stage.extends_context and 1 - entry.fill >= MOST_PADDING:
                found.append(
                    f"{float(1 - entry.fill):.0%} of the rows of {key}.{entry.label} is padding, as all its text does "
                    f"not fill one row of {stage.seq_len:,} tokens. Add text."
                )
        return found

    def _locate(self, index: int) -> tuple[_Entry, Successive | EpochSampler, int]:
        """Return the entry of a row, the text that it is drawn from, and its index there."""
        is_substitute = index >= _SUBSTITUTE_ROWS  # it must stay the same when the entry gets further slices
        # Each entry takes its share of the indices that those before it left, as evenly spaced as can be.
        for entry, (share, whole) in zip(self._entries, self._turns, strict=True):
            before = (index * share + whole // 2) // whole
            if ((index + 1) * share + whole // 2) // whole > before:
                return entry, entry.text.first if is_substitute else entry.text, before
            index -= before
        raise AssertionError("the last entry takes every index that is left")

    def _entry(self, label: str, entry: MixtureEntry) -> _Entry:
        stage, name = self._stage, entry.source or label
        key, weight = derive_key(self._seed, stage.name, label), Fraction(str(entry.weight))
        synthetic = self._data.is_synthetic(name)
        every = self._indexes[MAIN_SOURCE if synthetic else name].train
        first, *later = (table.with_min_length(entry.min_length) for table in self._tables[label])
        if not first:
            raise UserError(
                f"stages.{stage.name}.mixture.{label}.min_length={entry.min_length} leaves no documents: the longest "
                f"in the source '{name}' has {every.longest:,} tokens. Lower it, or use a source of longer documents."
            )

        is_sample = self._tables[label][-1] is not every
        distinct = [first, *later] if is_sample else [every.with_min_length(entry.min_length)]
        unfit = None
        settings = self._data.settings_of(name)
        if first.store.has_conversations and not synthetic and not settings.is_first_reader:
            unfit = Unfit.of(self._tables[label] if is_sample else [every], stage.seq_len, entry.min_length)
            first_incomplete = self._indexes[name].record.get("warnings", {}).get("left out", "")
            unfit.check(stage.name, label, stage.seq_len, first_incomplete)
            first, *later = (fitting(table, stage.seq_len) for table in (first, *later))
            distinct = [fitting(table, stage.seq_len) for table in distinct]

        def epochs(documents: DocumentTable, key: int) -> EpochSampler:
            if synthetic or documents.store.has_conversations:
                return make_sampler(documents, stage.seq_len, False, key, cuts=unfit is None)
            return stage_epochs(documents, stage.seq_len, stage.extends_context, key)

        further = [epochs(table, derive_key(key, "slice", number)) for number, table in enumerate(later, 1) if table]
        text = Successive([epochs(first, key), *further], stage.seq_len)
        sizes = sum(table.tokens for table in distinct), sum(map(len, distinct)), is_sample
        if synthetic:
            retrieval = self._data.by_name[name].retrieval

            def row(filler: Callable[[int], PackedSequence], index: int) -> PackedSequence:
                return retrieval_sequence(retrieval, self._tokenizer, filler, stage.seq_len, key, index)

            row(text.sequence, 0)  # refuses rows that are too short, now and not in mid-run
            return _Entry(label, name, weight, text, digest(first.fingerprint, asdict(retrieval)), *sizes, row)
        content = first.fingerprint
        if first.store.has_conversations:
            version = [] if settings.is_first_reader else [settings.reader_version]
            content = digest(content, self._tokenizer.fingerprint_for("chat"), *version)
        if not settings.is_first_reader and (masks := _mask_sum(self._indexes[name])):
            content = digest(content, masks)
        return _Entry(label, name, weight, text, content, *sizes, unfit=unfit)

    def _passes(self) -> list[float]:
        """The epochs that the whole stage makes over each entry."""
        tokens = self._stage.steps * self._stage.global_batch_size * self._stage.seq_len
        shares = zip(self._entries, self._row_shares, strict=True)
        return [float(tokens * share * entry.fill / entry.tokens) if entry.epochs else 0.0 for entry, share in shares]

    def lacks_text_beyond(self, length: int) -> bool:
        """Return whether the stage has plain text, and no token with more than `length` tokens of context."""
        only_conversations = all(isinstance(entry.epochs, ConversationSampler) for entry in self._entries)
        return not only_conversations and self._long_share(length) == 0

    def _long_share(self, length: int | None = None) -> float:
        original = length or self._stage.rope.original_length
        synthetic = 1 - original / self._stage.seq_len  # such a row is one document
        weighted = sum(
            float(entry.weight) * (entry.epochs.share_beyond(original) if entry.epochs else synthetic)
            for entry in self._entries
        )
        return weighted / float(sum(entry.weight for entry in self._entries))
