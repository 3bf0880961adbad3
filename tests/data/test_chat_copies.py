"""A held-out conversation is not trained on in another spelling, or with further turns."""

import json
import re

import pytest

from gptoss_train.config.data import SourceConfig, TokenizerConfig
from tests.data.chats import assistant, corpus_of_rows, shown, user, write_rows
from tests.data.corpora import files, pieces, prepare, stage

GREETING = [user("Hi"), assistant("Hello")]


def exchange(number, **fields):
    return [user(f"Q{number}."), assistant(f"A{number}.", **fields)]


def calling(number, spell):
    call = {"name": "tide", "arguments": spell({"at": number, "in": "m"})}
    return [user(f"Q{number}."), {"role": "assistant", "tool_calls": [call]}]


def as_sharegpt(number):
    return [{"from": "human", "value": f"Q{number}.\n"}, {"from": "gpt", "value": f"A{number}."}]


def questions(texts):
    return {int(number) for number in re.findall(r"Q(\d+)", "".join(texts))}


# The held-out conversation and its copy.
COPIES = {
    "a weight of 1": (exchange, lambda n: exchange(n, weight=1)),
    "an id": (exchange, lambda n: exchange(n, id=f"m{n}")),
    "no reasoning": (exchange, lambda n: exchange(n, reasoning_content="")),
    "white space": (exchange, as_sharegpt),
    "arguments": (lambda n: calling(n, dict), lambda n: calling(n, json.dumps)),
    "further turns": (exchange, lambda n: [*exchange(n), *GREETING]),
    "fewer turns": (lambda n: [*exchange(n), *GREETING], exchange),
    "very many turns": (lambda n: exchange(n) + GREETING * 17, lambda n: exchange(n) + GREETING * 18),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_a_held_out_conversation_is_not_trained_on(tmp_path, name):
    original, copy = COPIES[name]
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": original(n)} for n in (0, 1)])
    rows = [{"messages": copy(n)} for n in range(4)]
    assert questions(shown(corpus_of_rows(tmp_path, rows, val_fraction=None, val_paths=[str(held_out)]))) == {2, 3}


def test_conversations_that_only_open_alike_are_all_trained_on(tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": GREETING + exchange(0)}])
    rows = [{"messages": GREETING + exchange(n)} for n in range(4)]
    assert questions(shown(corpus_of_rows(tmp_path, rows, val_fraction=None, val_paths=[str(held_out)]))) == {1, 2, 3}


def test_a_share_takes_the_copies_of_its_conversations_out_of_training(tmp_path):
    rows = [{"messages": exchange(n, id=copy)} for n in range(30) for copy in "ab"]
    corpus = corpus_of_rows(tmp_path, rows, val_fraction=0.2)
    trained, held_out = (questions(shown(corpus, side)) for side in ("train", "held_out"))
    assert held_out and trained == set(range(30)) - held_out


def test_a_copy_of_what_another_source_holds_out_is_not_trained_on(tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": exchange(0)}])
    own = write_rows(tmp_path / "own.jsonl", [{"messages": exchange(9)}])
    other = SourceConfig(kind="chat", paths=[str(own)], val_paths=[str(held_out)])
    rows = [{"messages": exchange(n, weight=1) + GREETING} for n in range(3)]
    corpus = corpus_of_rows(tmp_path, rows, sources={"other": other})
    stream = corpus.stream(stage(128), 0)
    assert questions(pieces(corpus, map(stream.sequence, range(8)))) == {1, 2}


def test_a_tokenizer_does_not_learn_from_a_copy(tmp_path):
    secret = [user("Q"), assistant("zyzzyva " * 50)]
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": secret}])
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": secret + GREETING}, {"messages": exchange(1)}])
    corpus = prepare(files(tmp_path, path, kind="chat", val_paths=[str(held_out)]), TokenizerConfig(), 300)
    assert len(corpus.tokenizer.encode("zyzzyva")) == len("zyzzyva")


def test_held_out_conversations_that_are_longer_than_a_row_are_counted(tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", [{"messages": [user("x" * n), assistant("A")]} for n in (1, 2, 200)])
    corpus = corpus_of_rows(tmp_path, [{"messages": exchange(0)}], val_fraction=None, val_paths=[str(held_out)])
    (warning,) = corpus.held_out_warnings(64, ["main"])
    assert warning.startswith("1 of the 3 held-out conversations of 'main' are longer than a sequence of 64")
    assert corpus.held_out_warnings(256, ["main"]) == []
