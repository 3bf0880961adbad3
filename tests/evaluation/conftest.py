"""One small run, trained by the real command, for the commands that read runs."""

import contextlib
import io
from types import SimpleNamespace

import pytest

from gptoss_train.cli.main import run_command
from gptoss_train.errors import UserError
from tests.data.corpora import prose, write_jsonl


def call(command, arguments):
    """What the command prints, or its refusal."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run_command(command, arguments)
    except UserError as error:
        return f"error: {error}"
    return printed.getvalue()


@pytest.fixture(scope="package")
def gptoss(ranks):
    """In other processes, so that this one joins no process group."""
    return lambda command, *arguments, count=1: ranks(count, call, command=command, arguments=arguments)[0]


@pytest.fixture(scope="package")
def run(gptoss, tmp_path_factory):
    """Its extension stage draws on a source of its own, whose held-out text is `book`."""
    folder = tmp_path_factory.mktemp("run")
    notes, books = (
        write_jsonl(folder / "notes.jsonl", prose(200)),
        write_jsonl(folder / "books.jsonl", prose(9, 1, (300, 400))),
    )
    (book := folder / "book.txt").write_text(" ".join(prose(20, 2)))
    printed = gptoss(
        "train", f"run.dir={folder / 'run'}", "wandb.mode=disabled", "run.sample_tokens=0", "eval.every_steps=4",
        "model.vocab_size=384", "model.hidden_size=32", "model.intermediate_size=16", "model.num_hidden_layers=2",
        "model.head_dim=8", "model.sliding_window=16", "data=files", f"data.paths=[{notes}]",
        f"data.cache_dir={folder / 'cache'}", f"+data.sources.long.paths=[{books}]",
        f"+data.sources.long.val_paths=[{book}]", "+stages.extend.mixture.long.weight=1",
        "stages.pretrain.seq_len=64", "stages.pretrain.batch_tokens=256", "stages.pretrain.steps=6",
        "stages.extend.seq_len=256", "stages.extend.batch_tokens=256", "stages.extend.steps=2",
    )  # fmt: skip
    assert not printed.startswith("error"), printed
    return SimpleNamespace(dir=folder / "run", book=book, cache=folder / "cache")
