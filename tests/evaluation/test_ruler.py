import contextlib
import json
import random
from functools import cache
from unittest import mock

import numpy as np
import pytest
from matplotlib.image import imread

from gptoss_train.data.chat import harmony
from gptoss_train.data.tokenizer.additions import with_chat_support
from gptoss_train.data.tokenizer.core import Tokenizer, train_bpe
from gptoss_train.data.tokenizer.hf_files import TokenizerMetadata
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_record import format_task_lines
from gptoss_train.evaluation.tasks import ruler
from tests.data.corpora import byte_tokenizer, prose
from tests.support.runs import TinyRun, command, thorough

NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again.\n"


@cache
def tokenizer():
    return train_bpe([*prose(50), *[NOISE] * 50], 400)


def exam(task, length, limit, tokenizer):
    from gptoss_train.evaluation.tasks.harness import TaskRunner
    from gptoss_train.evaluation.tasks.ruler_data import load_ruler

    loaded = load_ruler(task, length, tokenizer, limit)
    return TaskRunner(loaded, tokenizer, limit, 0), list(loaded["tasks"][task].eval_docs)


def test_the_tasks_are_those_of_the_harness():
    from lm_eval.tasks import TaskManager

    from gptoss_train.evaluation.tasks.harness import HARNESS_TASKS_DIR

    index = TaskManager(include_path=HARNESS_TASKS_DIR / "ruler", include_defaults=False).task_index
    assert sorted(ruler.TASKS) == sorted(index["ruler"].cfg["task"]) == sorted(index["longcxt"].tags)


@pytest.mark.parametrize("task", ruler.OFFLINE)
def test_offline_tasks_fill_their_length_and_score_right_answers_as_right(task):
    with mock.patch("socket.socket.connect", side_effect=AssertionError):
        built, documents = exam(task, 2048, 4, tokenizer())
    assert len(documents) == 4 and all(1024 < len(each.prompt) < 2200 for each in built.requests)
    assert exam(task, 2048, 1, tokenizer())[1] == documents[:1]
    answers = [" ".join(document["outputs"]) for document in documents[:3]] + ["?"]
    assert built.score(answers)[task]["2048,none"] == 0.75


@pytest.mark.parametrize(
    "task", ["niah_single_1", thorough("niah_multikey_3"), thorough("ruler_vt"), thorough("ruler_fwe")]
)
def test_the_texts_are_the_first_that_the_harness_makes_by_itself(task, tmp_path):
    from lm_eval.tasks import TaskManager

    from gptoss_train.evaluation.tasks.harness import HARNESS_TASKS_DIR

    # The harness alone never ends if its worked example needs over 500 tokens, so this tokenizer knows its words.
    fitting = train_bpe([each["input"] + each["gen_prefix"] for each in exam(task, 2048, 4, tokenizer())[1]], 600)
    _, ours = exam(task, 1024, 3, fitting)
    fitting.save(tmp_path)
    metadata = {"tokenizer": str(tmp_path), "max_seq_lengths": [1024]}
    manager = TaskManager(include_path=HARNESS_TASKS_DIR / "ruler", include_defaults=False, metadata=metadata)
    random.seed(0)
    np.random.seed(1234)
    theirs = manager.load([task])["tasks"][task].eval_docs
    assert len(theirs) > 400 and ours == list(theirs)[:3]


def test_under_harmony_a_text_leaves_room_for_the_template_and_is_answered_in_the_final_channel():
    from gptoss_train.evaluation.tasks.harness import TaskRunner
    from gptoss_train.evaluation.tasks.ruler_data import load_ruler

    preamble = "<|start|>system<|message|>" + "zq " * 150 + "<|end|>"
    conventions = TokenizerMetadata(templates={"default": preamble + harmony.template()})
    chat = Tokenizer(with_chat_support(tokenizer()).backend, metadata=conventions)
    loaded = load_ruler("niah_single_1", 2048, chat, 2, as_chat=True)
    for request in TaskRunner(loaded, chat, 2, 0, as_chat=True).requests:
        assert 1024 < len(request.prompt) <= 2048 - request.max_tokens + 100  # The answer's first words come on top.
        text = chat.decode(request.prompt)
        assert text.startswith(preamble + "<|start|>user<|message|>")
        assert "<|end|><|start|>assistant<|channel|>final<|message|>The special magic number" in text


def test_common_words_have_an_answer_where_the_harness_would_list_none():
    built, (document,) = exam("ruler_cwe", 4096, 1, tokenizer())
    assert len(document["outputs"]) == 10 and len(built.requests[0].prompt) < 4096


def test_a_prompt_that_cannot_fit_is_refused_where_the_harness_would_try_for_ever():
    with pytest.raises(UserError, match="its prompt does not fit"):
        exam("ruler_vt", 1024, 1, byte_tokenizer())


@pytest.mark.parametrize(
    ("first", "effective", "words"),
    [
        ([1, 0.9, 0.7, 1], 8192, "8,192 (threshold: 85.6; tasks run: 2 of 13)"),
        ([1, 1, 1, 1], 32_768, "32,768 or more"),
        ([0.712, 1, 1, 1], None, "under 4,096"),
        ([1, None, 1, 1], 4096, "4,096 or more"),
        ([None, 1, 1, 1], None, "unknown"),
    ],
)
def test_the_effective_length_is_the_last_before_the_mean_first_fails_to_pass(first, effective, words):
    lengths = [4096, 8192, 16_384, 32_768]
    found = ruler.summarize({"a": dict(zip(lengths, first, strict=True)), "b": dict.fromkeys(lengths, 1.0)})
    assert found["effective_length"] == effective
    assert f"Effective length: {words}" in list(format_task_lines({"ruler": found}))[-1]


def test_the_default_lengths_are_the_published_ones_and_the_models_own():
    assert ruler.default_lengths(131_072) == [4096, 8192, 16_384, 32_768, 65_536, 131_072]
    assert (ruler.default_lengths(10_000), ruler.default_lengths(2048)) == ([4096, 8192, 10_000], [2048])


@contextlib.contextmanager
def reading_model():
    """The real model generates, and then the needle is read out for it in texts under 1,024 tokens."""
    from gptoss_train.evaluation.tasks import task_suite as suite

    real = suite.answer_requests

    def answer(requests, decoder, tokenizer, **rest):
        pairs = zip(requests, real(requests, decoder, tokenizer, **rest), strict=True)
        return [tokenizer.decode(asked.prompt) if len(asked.prompt) < 1024 else text for asked, text in pairs]

    with mock.patch.object(suite, "answer_requests", answer):
        yield


@pytest.mark.thorough
def test_one_command_gives_the_table_the_picture_and_the_effective_length_on_sharded_weights(
    ranks, whole_run, tmp_path
):
    arguments = [
        f"source={whole_run.dir}", f"out={tmp_path}/r.json", "eval.tokens=0", "eval.tasks=[niah_single_1]",
        "seq_len=2048", "eval.ruler_lengths=[1024,2048]", "eval.task_limit=2", "parallel.zero_stage=3",
        "parallel.expert=2",
    ]  # fmt: skip
    out = ranks(2, command, name="eval", arguments=arguments, fault=[__name__, "reading_model"])[0]["out"]
    record = json.loads((tmp_path / "r.json").read_text())
    assert record["tasks"] == {"niah_single_1": {"1024,none": 1, "2048,none": 0}}
    assert record["ruler"]["effective_length"] == 1024
    assert "niah_single_1 100.0 0.0 mean 100.0 0.0 Effective length: 1,024 (threshold" in " ".join(out.split())
    assert imread(tmp_path / "r-plots/ruler.png").std() > 0.05


@contextlib.contextmanager
def hub_is_away():
    with mock.patch("datasets.load_dataset", side_effect=ConnectionError("no route")):
        yield


def test_a_download_that_fails_is_reported_at_the_start_with_the_way_around_it(ranks, corpus_file, tmp_path):
    long = "stages.extend.seq_len=1024", "stages.extend.batch_tokens=1024"
    refusal = TinyRun(ranks, corpus_file, tmp_path).refusal("eval.tasks=[ruler]", *long, fault=(hub_is_away,))
    assert refusal == (
        "RULER's niah_single_2 at 1,024 tokens cannot be used: ConnectionError: no route. It needs a download, and "
        "eval.tasks=[ruler_offline] does not."
    )
