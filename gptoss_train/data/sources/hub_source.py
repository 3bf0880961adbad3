"""Data sets on the Hugging Face Hub, read through `datasets`."""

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
from gptoss_train.data.sources.chat_reader import reader_for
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

NOMINAL_SHARD_BYTES = 2**30
DOWNLOADED_SHARD_ROWS = 250_000
_MOST_SIZED_FILES = 8  # an even sample of a split's files stands for more


class HubSource:
    warnings = ()

    def __init__(self, key: str, config: SourceConfig, cache: Path, report: ProgressFn) -> None:
        self._key, self._config, self._cache, self._report = key, config, cache, report
        self._reader = reader_for(key, config)
        reading = (config.dataset, config.name, config.revision, self._reader.field, config.streaming)
        self.stamp = digest(reading, config.split, config.val_split)
        self._loaded: dict[str, Any] = {}

    def inputs(self) -> tuple[list[TextInput], list[TextInput]]:
        """Once they are known, only reading their texts needs the network."""
        return self._shards(self._config.split), self._shards(self._config.val_split)

    @property
    def needs_download(self) -> bool:
        """Whether `inputs` would first download the whole data set."""
        return not self._config.streaming and read_record(self._split_record("split", self._config.split)) is None

    def stored_size(self, split: str) -> tuple[str, float]:
        """Return the name of one of a split's files, and the estimated bytes of them all."""

        def measure() -> dict[str, Any]:
            from huggingface_hub import HfFileSystem

            files = self._builder().config.data_files.get(split.partition("[")[0], [])
            sample = [str(file) for file in files[:: math.ceil(len(files) / _MOST_SIZED_FILES) or 1]]
            sizes = [HfFileSystem().info(file)["size"] for file in sample if file.startswith("hf://")]
            if not sizes:  # its files lie elsewhere
                return {"file": "", "bytes": 0}
            return {"file": sample[0], "bytes": len(files) * sum(sizes) / len(sizes)}

        record = self._split_record("size", split)
        with self._explained():
            found = read_or_compute_record(record, partial(retry_hub_request, measure, self._report), self._report)
        return found["file"], found["bytes"]

    def _builder(self) -> Any:
        import datasets

        return datasets.load_dataset_builder(self._config.dataset, self._config.name, revision=self._commit)

    def _origin(self, split: str) -> str:
        config = self._config
        return digest(config.dataset, config.name, self._commit, split, config.streaming)

    def _split_record(self, kind: str, split: str) -> Path:
        return self._cache / "records" / f"{kind}-{self._origin(split)}.json"

    @cached_property
    def _commit(self) -> str:
        """A branch may move between the tasks of an array, or before a resume: keep to the first commit seen."""
        dataset, revision = str(self._config.dataset), self._config.revision

        def current() -> dict[str, Any]:
            with self._explained():
                from huggingface_hub import dataset_info

                return {
                    "commit": retry_hub_request(partial(dataset_info, dataset, revision=revision), self._report).sha
                }

        record = self._cache / "records" / f"commit-{digest(dataset, revision)}.json"
        return read_or_compute_record(record, current, self._report)["commit"]

    def _shards(self, split: str | None) -> list[TextInput]:
        if split is None:
            return []
        config, origin, record = self._config, self._origin(split), self._split_record("split", split)
        count = read_or_compute_record(record, lambda: {"shards": self._dataset(split).num_shards}, self._report)[
            "shards"
        ]

        def shard(number: int) -> TextInput:
            label = f"{config.dataset} ({split}, shard {number + 1} of {count})"
            stamp = digest(origin, self._reader.field, number, count)
            texts = partial(self._read, label, split, number, count)
            return self._reader.input_kind(label, NOMINAL_SHARD_BYTES, stamp, lambda _: stamp, texts)

        return [shard(number) for number in range(count)]

    def _dataset(self, split: str) -> Any:
        if split not in self._loaded:
            config, commit = self._config, self._commit
            with self._explained():
                import datasets

                # Its retries go on in a compressed file's decoder, which has lost bytes by then. `_read` starts over.
                datasets.config.STREAMING_READ_MAX_RETRIES = 1
                if not config.streaming:
                    self._require_space_for_download()
                choices = {"split": split, "revision": commit, "streaming": config.streaming}
                load = partial(datasets.load_dataset, config.dataset, config.name, **choices)
                dataset = retry_hub_request(load, self._report)
                if not config.streaming:
                    dataset = dataset.to_iterable_dataset(math.ceil(len(dataset) / DOWNLOADED_SHARD_ROWS))
            self._loaded[split] = dataset
        return self._loaded[split]

    def _require_space_for_download(self) -> None:
        """`datasets` keeps the files of every split, and a copy in Arrow's format that is at least as large."""
        builder = retry_hub_request(self._builder, self._report)
        if not Path(builder.cache_dir).exists():
            needed = 2 * sum(self.stored_size(str(split))[1] for split in builder.config.data_files)
            way_out = f"Free some space, set HF_HOME to another folder, or drop {self._key}.streaming=false."
            check_free_space(Path(builder.cache_dir), needed, f"Downloading {self._config.dataset}", way_out)

    def _read(self, label: str, split: str, number: int, count: int) -> Iterator[bytes]:
        rows = failures = 0
        with self._explained():
            while True:
                tables = self._dataset(split).shard(count, number).with_format("arrow").iter(batch_size=BATCH_ROWS)
                try:
                    for text in islice(self._reader.table(label, tables), rows, None):
                        rows, failures = rows + 1, 0
                        yield text
                    return
                except Exception as error:
                    status, failures = retryable_status(error), failures + 1
                    if not (status or isinstance(error, ConnectionError)) or failures == HUB_ATTEMPTS:
                        raise
                    cause = f"the Hub answered HTTP {status}" if status else "the connection dropped"
                    pause = backoff_seconds(failures, error) if status else MAX_BACKOFF_SECONDS
                    self._report(f"{label}: {cause} after {rows:,} rows. Trying again in {pause:.0f} s.")
                    time.sleep(pause)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # datasets, the Hub client, HTTP and Arrow share no base class
            key, cause = self._key, " ".join(str(error).split())[:600].rstrip(".")
            raise UserError(
                f"{key}.dataset={self._config.dataset} cannot be read: {cause}. Check {key}.name, {key}.split, "
                f"{key}.revision, the network and `hf auth login`. The same command goes on from where it stopped."
            ) from None
