import pytest
import torch

from gptoss_train.evaluation import generation
from gptoss_train.loading.inference import load_model
from gptoss_train.loading.sources import open_source
from tests.evaluation.conftest import call


def sampled(run, *arguments):
    return call("generate", [f"source={run.dir}", "max_tokens=8", *arguments])


@pytest.mark.parametrize(
    "prompt", ["Hello, world", 'It\'s "x=1"\n\tdef f(x):', "${oc.env:HOME} [red]北", "--help", "null"]
)
def test_any_prompt_is_plain_text_and_greedy_output_is_the_uncached_models(run, prompt):
    tokenizer, model = open_source(run.dir).tokenizer, load_model(run.dir)
    ids = tokenizer.encode(prompt)
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids]))[0, -1, : tokenizer.size].argmax()))
    assert sampled(run, f"prompt={prompt}", "temperature=0", "ignore_eos=true") == tokenizer.decode(ids) + "\n"


def test_a_prompt_file_as_windows_saves_it_gives_the_same_continuation_and_is_not_echoed(run, tmp_path):
    prompt = "the tide\nthe moon " * 20
    (file := tmp_path / "prompt.txt").write_bytes(prompt.replace("\n", "\r\n").encode("utf-8-sig"))
    assert prompt + sampled(run, f"prompt_file={file}") == sampled(run, f"prompt={prompt}")


def test_seeds_differ_and_no_prompt_is_needed(run):
    assert sampled(run, "seed=1") == sampled(run, "seed=1", "prompt=") != sampled(run, "seed=2")


def test_the_separator_ends_the_text_unless_it_is_ignored(run, monkeypatch):
    tokenizer = open_source(run.dir).tokenizer
    monkeypatch.setattr(generation, "sample_token", lambda *_: tokenizer.separator)
    assert sampled(run, "prompt=a") == "a\n"
    assert sampled(run, "prompt=a", "ignore_eos=true") == "a" + "<|endoftext|>" * 8 + "\n"


def test_going_past_the_trained_length_warns_apart_from_the_text(run, capsys):
    assert "warning" not in sampled(run, f"prompt={'#' * 504}")
    assert "add yarn_factor=8." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["temperature=-1"], "temperature=-1.0 must be"),
        (["top_p=0"], "top_p=0.0 must be"),
        (["max_tokens=0"], "max_tokens=0 must be"),
        (["prompt=a", "prompt_file=b"], "Give one of them"),
        (["prompt_file=nowhere.txt"], "prompt_file=nowhere.txt cannot be read"),
        (["prompt=caf\udce9"], "prompt cannot be read as UTF-8"),
        (["source=/nowhere"], "/nowhere does not exist"),
    ],
)
def test_bad_settings_are_refused_by_name(run, arguments, message):
    printed = sampled(run, *arguments)
    assert printed.startswith("error: ") and message in printed
