"""The source for a data set on the Hugging Face Hub, which is read through `datasets`.

Each shard of a split is one input (see input_types.py). The data set's commit and its number of shards are saved in the
cache, as small JSON *records*, when they are first seen. So a resumed run reads the same data, and needs the network
only for shards that are not yet tokenized.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import ProgressFn, digest, read_or_compute_record, read_record
from gptoss_train.data.sources.arrow_tables import BATCH_ROWS
from gptoss_train.data.sources.chat_reader import make_reader
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space
from gptoss_train.remote.retry import (
    HUB_ATTEMPTS,
    MAX_BACKOFF_SECONDS,
    backoff_seconds,
    retry_hub_request,
    retryable_status,
)

# The size that is assumed for a shard, whose real one is unknown.
_NOMINAL_SHARD_BYTES = 2**30
# A data set that is downloaded, and not streamed, is cut into shards of about this many rows.
_DOWNLOADED_SHARD_ROWS = 250_000
# The size of a split is estimated from an even sample of at most this many of its files.
_MAX_SAMPLED_FILES = 8


class HubSource:
    """A source made of the splits in the settings `split` and `val_split` of one data set."""

    warnings = ()

    def __init__(
        self,
        key: str,
        config: SourceConfig,
        cache: Path,
        report: ProgressFn,
    ) -> None:
        """Set the source up without using the network.

        Args:
            key: The key of the source's settings, such as `data`, for messages.
            config: Those settings.
            cache: The cache of prepared data, in which the commit and the numbers of shards are recorded.
            report: Receives messages about retries, and about waiting for another job.
        """
        self._key = key
        self._config = config
        self._records_folder = cache / "records"
        self._report = report
        self._reader = make_reader(key, config)
        self._datasets_by_split: dict[str, Any] = {}
        read_settings = (
            config.dataset,
            config.name,
            config.revision,
            self._reader.cache_tag,
            config.streaming,
        )
        self.stamp = digest(read_settings, config.split, config.val_split)

    def inputs(self) -> tuple[list[TextInput], list[TextInput]]:
        """Return the shards to train on, and those to hold out."""
        return self._list_shards(self._config.split), self._list_shards(self._config.val_split)

    @property
    def needs_download(self) -> bool:
        """Whether `inputs` would first download the whole data set."""
        if self._config.streaming:
            return False
        return read_record(self._record_path("split", self._config.split)) is None

    def stored_size(self, split: str) -> tuple[str, float]:
        """Return the name of one of a split's files, and the estimated bytes of them all."""

        def measure() -> dict[str, Any]:
            return retry_hub_request(partial(self._measure_split, split), self._report)

        path = self._record_path("size", split)
        with self._as_user_error():
            record = read_or_compute_record(path, measure, self._report)
        return record["file"], record["bytes"]

    def _measure_split(self, split: str) -> dict[str, Any]:
        """Ask the Hub for the sizes of some of a split's files, and return the record that `stored_size` keeps."""
        from huggingface_hub import HfFileSystem

        split_name = split.partition("[")[0]  # A split may come with a slice, as in train[:10%].
        files = self._load_builder().config.data_files.get(split_name, [])
        stride = math.ceil(len(files) / _MAX_SAMPLED_FILES) or 1
        sample = [str(file) for file in files[::stride]]
        sizes = [HfFileSystem().info(file)["size"] for file in sample if file.startswith("hf://")]
        if not sizes:  # The files are hosted elsewhere.
            return {"file": "", "bytes": 0}
        return {
            "file": sample[0],
            "bytes": len(files) * sum(sizes) / len(sizes),
        }

    @cached_property
    def _commit(self) -> str:
        """The data set's commit, pinned on first use: a branch may move before a resume, or during a job array."""
        dataset = str(self._config.dataset)
        revision = self._config.revision

        def fetch_commit() -> dict[str, Any]:
            with self._as_user_error():
                from huggingface_hub import dataset_info

                info = retry_hub_request(partial(dataset_info, dataset, revision=revision), self._report)
                return {"commit": info.sha}

        path = self._records_folder / f"commit-{digest(dataset, revision)}.json"
        return read_or_compute_record(path, fetch_commit, self._report)["commit"]

    def _digest_split(self, split: str) -> str:
        """Identify the rows of a split, and how they are divided into shards."""
        config = self._config
        return digest(config.dataset, config.name, self._commit, split, config.streaming)

    def _record_path(self, kind: str, split: str) -> Path:
        return self._records_folder / f"{kind}-{self._digest_split(split)}.json"

    def _list_shards(self, split: str | None) -> list[TextInput]:
        """Return an input for each shard of a split. The Hub is asked for their number only the first time."""
        if split is None:
            return []
        record = read_or_compute_record(
            self._record_path("split", split),
            lambda: {"shards": self._dataset(split).num_shards},
            self._report,
        )
        num_shards = record["shards"]
        return [self._make_input(split, index, num_shards) for index in range(num_shards)]

    def _make_input(self, split: str, index: int, num_shards: int) -> TextInput:
        """Describe one shard as an input. The commit fixes its content, so its stamp also serves as its digest."""
        label = f"{self._config.dataset} ({split}, shard {index + 1} of {num_shards})"
        stamp = digest(self._digest_split(split), self._reader.cache_tag, index, num_shards)
        return self._reader.input_type(
            label=label,
            size=_NOMINAL_SHARD_BYTES,
            stamp=stamp,
            content_digest=lambda _: stamp,
            texts=partial(self._read_shard, label, split, index, num_shards),
        )

    def _load_builder(self) -> Any:
        import datasets

        return datasets.load_dataset_builder(
            self._config.dataset,
            self._config.name,
            revision=self._commit,
        )

    def _dataset(self, split: str) -> Any:
        """Return a split as an `IterableDataset`, which is loaded once."""
        if split not in self._datasets_by_split:
            with self._as_user_error():
                self._datasets_by_split[split] = self._load_dataset(split)
        return self._datasets_by_split[split]

    def _load_dataset(self, split: str) -> Any:
        """Open a split at the pinned commit. Without `streaming`, this downloads the whole data set."""
        import datasets

        # `datasets` would retry a failed read through a compressed file's decoder, which has lost bytes by then. So its
        # retries are turned off, and `_read_shard` starts the shard over.
        datasets.config.STREAMING_READ_MAX_RETRIES = 1
        config = self._config
        if not config.streaming:
            self._check_space_for_download()
        load = partial(
            datasets.load_dataset,
            config.dataset,
            config.name,
            split=split,
            revision=self._commit,
            streaming=config.streaming,
        )
        dataset = retry_hub_request(load, self._report)
        if config.streaming:
            return dataset
        return dataset.to_iterable_dataset(math.ceil(len(dataset) / _DOWNLOADED_SHARD_ROWS))

    def _check_space_for_download(self) -> None:
        """Refuse a download that would fill the disk."""
        builder = retry_hub_request(self._load_builder, self._report)
        folder = Path(builder.cache_dir)
        if folder.exists():
            return
        # `datasets` keeps the files of every split, and a copy in Arrow's format that is at least as large.
        sizes = [self.stored_size(str(split)) for split in builder.config.data_files]
        needed = 2 * sum(size for _, size in sizes)
        advice = f"Free some space, set HF_HOME to another folder, or drop {self._key}.streaming=false."
        check_free_space(folder, needed, f"Downloading {self._config.dataset}", advice)

    def _read_shard(
        self,
        label: str,
        split: str,
        index: int,
        num_shards: int,
    ) -> Iterator[bytes]:
        """Yield the documents of shard `index`, which `label` names in messages.

        After a transient failure it reads the shard again from its start, and skips the rows that it has yielded.
        """
        rows_done = 0
        failures = 0
        with self._as_user_error():
            while True:
                shard = self._dataset(split).shard(num_shards, index)
                batches = shard.with_format("arrow").iter(batch_size=BATCH_ROWS)
                try:
                    for text in islice(self._reader.read_batches(label, batches), rows_done, None):
                        rows_done += 1
                        failures = 0
                        yield text
                    return
                except Exception as error:
                    failures += 1
                    status = retryable_status(error)
                    is_transient = status or isinstance(error, ConnectionError)
                    if not is_transient or failures == HUB_ATTEMPTS:
                        raise
                    cause = f"the Hub answered HTTP {status}" if status else "the connection dropped"
                    pause = backoff_seconds(failures, error) if status else MAX_BACKOFF_SECONDS
                    self._report(f"{label}: {cause} after {rows_done:,} rows. Trying again in {pause:.0f} s.")
                    time.sleep(pause)

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        """Turn any failure to read the data set into an error that says which settings to check."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # datasets, the Hub client, HTTP and Arrow share no base class.
            key = self._key
            cause = " ".join(str(error).split())[:600].rstrip(".")
            raise UserError(
                f"{key}.dataset={self._config.dataset} cannot be read: {cause}. Check {key}.name, {key}.split, "
                f"{key}.revision, the network and `hf auth login`. The same command goes on from where it stopped."
            ) from None
