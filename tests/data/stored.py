"""Opening the fixtures of stored shards."""

from pathlib import Path

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "shards_v1"  # the Hub data set example/notes: prose(40), in two files


def open_fixture(folder=FIXTURE, **options):
    data = DataConfig(kind="hub", dataset="example/notes", cache_dir=str(folder))
    return prepare_corpus(DataPreparer(data, print), TokenizerConfig(), 300, ["main"], **options)
