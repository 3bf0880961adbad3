"""Each answer is predicted as the model will write it, after all that came before it."""

import hashlib
import re

import numpy as np
import pytest

from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.store.origins import find_document_origins
from gptoss_train.errors import UserError
from tests.data.chats import TOOL, WITH_TOOLS, assistant, conversations, corpus_of_rows, shown, user, with_template
from tests.data.corpora import stage

# Like the release's, it has no tags, shows a message's first call, drops a later system message, and drops the
# reasoning of calls once an answer follows them.
FORGETFUL = """
{%- for m in messages -%}
    {%- set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') -%}
    {%- set reasons = m.thinking and not answers | list and (m.tool_calls or loop.last) -%}
    {%- if m.role == 'assistant' -%}
        {{- '<|go|>a:' + ('(' + m.thinking + ')' if reasons else '') -}}
        {%- if m.tool_calls -%}
            {{- m.tool_calls[0].function.name + '<|call|>' -}}
        {%- else -%}
            {{- m.content + ('<|stop|>' if loop.last else '<|over|>') -}}
        {%- endif -%}
    {%- elif m.role != 'system' or loop.first -%}
        {{- '<|go|>' + m.role[0] + ':' + m.content + '<|over|>' -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|go|>a:' if add_generation_prompt -}}
"""


@pytest.fixture
def forgetful(tmp_path):
    return with_template(tmp_path, FORGETFUL, "<|go|>", "<|over|>", "<|stop|>", "<|call|>")


def brief(corpus):
    return [text.replace("<|go|>", "").replace("<|over|>", "|") for text in shown(corpus)]


def calling(*names, **fields):
    return {
        "role": "assistant",
        "tool_calls": [{"id": name, "name": name, "arguments": {}} for name in names],
        **fields,
    }


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def test_an_earlier_answer_is_learnt_with_its_reasoning_and_the_token_that_stops(tmp_path):
    messages = [user("Q"), assistant("A", thinking="first"), user("R"), assistant("B", thinking="second"), user("Bye")]
    asked, analysis = "<|start|>user<|message|>{}<|end|><|start|>assistant", "<|channel|>analysis<|message|>{}<|end|>"
    final = "<|channel|>final<|message|>{}"
    written = f"«{analysis}<|start|>assistant{final}<|return|>»"
    assert set(shown(corpus_of_rows(tmp_path, [{"messages": messages}]))) == {
        (asked + written).format("Q", "first", "A"),
        f"{asked}{final}<|end|>{asked}{written}".format("Q", "A", "R", "second", "B"),
    }


def test_an_answer_follows_the_reasoning_of_its_calls_as_it_does_when_it_is_generated(tmp_path, forgetful):
    messages = [user("Q"), calling("tide", thinking="look"), result("4"), assistant("A", thinking="so")]
    corpus = corpus_of_rows(tmp_path, [{"messages": messages}], forgetful)
    assert brief(corpus) == ["u:Q|a:«(look)tide<|call|>»t:4|a:«(so)A<|stop|>»"]


def test_parallel_calls_come_one_at_a_time_where_the_template_shows_only_the_first(tmp_path, forgetful):
    results = [result("west", tool_call_id="wind"), result("4", tool_call_id="tide")]
    corpus = corpus_of_rows(tmp_path, [{"messages": [user("Q"), calling("tide", "wind"), *results]}], forgetful)
    assert brief(corpus) == ["u:Q|a:«tide<|call|>»t:4|a:«wind<|call|>»"]


def simple(count):
    return [{"messages": [user(f"Q{number}"), assistant("A")]} for number in range(count)]


DROPPED = {
    "a message of the role system": {"messages": [user("Q"), {"role": "system", "content": "Q"}, assistant("blind")]},
    "a tool call": {"messages": [user("Q"), calling("tide", "wind", weight=0), result("both"), assistant("blind")]},
    "a speaker's name": {"messages": [user("Q", name="Ada"), user("R", name="Bo"), assistant("blind")]},
    "a list of tools": {"messages": [user("tide"), assistant("blind")], "tools": [TOOL]},
}


@pytest.mark.parametrize("what", DROPPED)
def test_no_answer_is_learnt_after_something_that_the_template_drops(tmp_path, forgetful, what):
    corpus = corpus_of_rows(tmp_path, [*simple(30), DROPPED[what]], forgetful)
    stream = corpus.stream(stage(64), 0)
    assert "blind" not in "".join(shown(corpus))
    assert min(min(stream.lengths(index)) for index in range(20)) > 1
    assert "and 1 of which the chat template drops a part" in stream.describe()[0]
    with pytest.raises(UserError, match=f"a part of 1 of the 6 conversations.*Document 6 of .* has {what}"):
        corpus_of_rows(tmp_path, [*simple(5), DROPPED[what]], forgetful).stream(stage(64), 0)


def test_a_template_that_has_no_place_for_reasoning_or_never_stops_is_refused(tmp_path):
    ending = with_template(tmp_path, "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    with pytest.raises(UserError, match="has reasoning that the chat template leaves out"):
        corpus_of_rows(tmp_path, conversations(3), ending).stream(stage(512), 0)
    endless = with_template(tmp_path, "{% for m in messages %}{{ m.content }} {% endfor %}")
    with pytest.raises(UserError, match=r"line 1: .*never learn to stop"):
        corpus_of_rows(tmp_path, simple(3), endless)


LONG = {"messages": [user("x" * 100), assistant("blind")]}


def test_a_few_conversations_that_are_longer_than_a_row_are_skipped_and_counted(tmp_path):
    corpus = corpus_of_rows(tmp_path, [*simple(30), LONG])
    stream = corpus.stream(stage(64), 0)
    text = "".join(corpus.tokenizer.decode(stream.sequence(index).tokens) for index in range(40))
    assert "blind" not in text and len(set(re.findall(r"Q\d+", text))) == 30
    assert "skipped: 1 longer than a sequence" in stream.describe()[0]


def test_more_of_them_are_refused_with_a_length_that_is_enough(tmp_path):
    corpus = corpus_of_rows(tmp_path, [*simple(9), LONG])
    with pytest.raises(UserError, match=r"1 of the 10 conversations .* longer than a sequence of 64") as refusal:
        corpus.stream(stage(64), 0)
    enough = int(re.search(r"stages.stage.seq_len to (\d+)", str(refusal.value))[1])
    assert enough == corpus.indexes["main"].train.longest
    assert "skipped: 0 longer" in corpus.stream(stage(enough), 0).describe()[0]


def test_no_held_out_answer_is_scored_without_its_question(tmp_path):
    rows = [{"messages": [user(f"{number}" * 100), assistant("blind")]} for number in range(8)]
    held_out = corpus_of_rows(tmp_path, rows, val_fraction=0.5).held_out_sequences(64, 100, ["main"])
    assert held_out and all((row.labels < 0).all() for row in held_out)


def test_the_turns_of_a_conversation_are_held_out_together_and_know_their_row(tmp_path):
    turns = [[user(f"Q{number}."), assistant("A"), user("R"), assistant("B")] for number in range(20)]
    corpus = corpus_of_rows(tmp_path, [{"messages": []}, *({"messages": each} for each in turns)], val_fraction=0.3)
    trained, held_out = (re.findall(r"Q\d+", "".join(shown(corpus, side))) for side in ("train", "held_out"))
    assert held_out and set(trained).isdisjoint(held_out) and len(trained) + len(held_out) == 40
    index = corpus.indexes["main"]
    assert index.skipped == 1
    starts = [index.train.start(number) for number in range(len(index.train))]
    origins = find_document_origins(
        index, DataPreparer(corpus.data, lambda line: None).shard_inputs("main", index), starts
    )
    for start in starts:
        text = corpus.tokenizer.decode(np.invert(index.train.store.read(start, 12)))
        assert origins[start][1] == int(re.search(r"Q(\d+)", text)[1]) + 2


def test_a_run_that_began_under_the_first_reader_keeps_its_rows(tmp_path):
    """The figures are those of the release that had that reader."""
    rows = [row | {"images": ["a.png"]} for row in [*conversations(12), WITH_TOOLS]]
    stream = corpus_of_rows(tmp_path, rows, reader_version=1).stream(stage(96), 0)
    content = b"".join(row.tokens.tobytes() + row.labels.tobytes() for row in map(stream.sequence, range(60)))
    assert stream.fingerprint == "93efc4c731b9d4a452e9cb55"
    assert hashlib.sha256(content).hexdigest().startswith("54bfa2d754865642")
