"""Which tokens of a task's answer are scored."""

import json

import pytest
import tokenizers

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.evaluation.tasks.harness import TaskRegistry, TaskRunner

CHOICE = "output_type: multiple_choice\ndoc_to_text: '{{start}}'\ndoc_to_choice: rest\ndoc_to_target: 0\n"
PAGE = "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{start}}'\n"


def merging_tokenizer():
    """Its only tokens of several letters are `ab` and `abc`."""
    pieces = ["<|endoftext|>", *"abcx ", "ab", "abc"]
    model = tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, [("a", "b"), ("ab", "c")])
    return Tokenizer(tokenizers.Tokenizer(model))


def exam(folder, kind, *documents):
    (folder / "rows.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    data = f"{{data_files: {{test: '{folder / 'rows.jsonl'}'}}, cache_dir: '{folder / 'cache'}'}}"
    head = f"task: words\ndataset_path: json\ndataset_kwargs: {data}\ntest_split: test\ntarget_delimiter: ''\n"
    (folder / "words.yaml").write_text(head + kind)
    return TaskRunner(TaskRegistry(["words"], folder).loaded["words"], merging_tokenizer(), None, None)


def test_every_choice_is_scored_from_the_first_token_that_any_of_them_changes(tmp_path):
    documents = [
        {"start": "xab", "rest": ["c", "x"]},
        {"start": "xa", "rest": ["bx"]},
        {"start": "a", "rest": ["b"]},
        {"start": "xab", "rest": [" c"]},
    ]
    spell = merging_tokenizer().ids_to_tokens
    requests = exam(tmp_path, CHOICE, *documents).requests
    assert [(spell(each.context), spell(each.continuation)) for each in requests] == [
        (["x"], ["abc"]),
        (["x"], ["ab", "x"]),
        (["x"], ["ab", "x"]),
        (["<|endoftext|>"], ["ab"]),
        (["x", "ab"], [" ", "c"]),
    ]


@pytest.mark.parametrize(
    ("kind", "start", "answer"),
    [(CHOICE, "xa", ""), (CHOICE, "", ""), (CHOICE, "xa", "?"), (PAGE, "", "c")],
    ids=["empty", "all empty", "dropped by the tokenizer", "empty page"],
)
def test_an_answer_with_no_tokens_is_refused_by_its_document(tmp_path, kind, start, answer):
    with pytest.raises(UserError, match="document 2 of words has no token to score"):
        exam(tmp_path, kind, {"start": "x", "rest": ["a"]}, {"start": start, "rest": [answer]})


def test_a_task_has_another_text_only_where_the_context_cuts_its_prompts(tmp_path):
    asked = exam(tmp_path, CHOICE, {"start": "xxxx", "rest": ["c", "cc"]})
    short, enough, more = (asked.describe_text("words", seq_len) for seq_len in (4, 5, 99))
    assert [(each["cut"], each["requests"]) for each in (short, enough)] == [(1, 2), (0, 2)]
    assert short["text_id"] != enough["text_id"] == more["text_id"]
