"""Bits per byte counts the bytes of the text, whatever the tokenizer makes of them."""

import math
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.evaluation.evaluator import evaluate
from tests.data.corpora import byte_tokenizer, files, prepare, write_jsonl
from tests.evaluation.scorers import BY_POSITION, NO_RETRIEVAL

# Each begins with `a`, a token of one byte that is never predicted.
TEXTS = [f"a {'λέξη ' * number}b{'   ' * number}c {'ab' * number}" for number in range(1, 41)]


def latin_only(adds_space=False):
    backend = tokenizers.Tokenizer(
        models.BPE(
            dict(zip(["<|endoftext|>", "[?]", "▁a", *"abc▁"], range(7), strict=True)),
            [("▁", "a")],
            unk_token="[?]",
            fuse_unk=True,
        )
    )
    backend.add_special_tokens(["<|endoftext|>", "[?]"])
    scheme = "always" if adds_space else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return Tokenizer(backend)


def one_space():
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend.to_str())
    backend.normalizer = normalizers.Replace(tokenizers.Regex(" +"), " ")
    return Tokenizer(backend)


def scores(data, tokenizer):
    return evaluate(BY_POSITION, prepare(data, tokenizer), ["main"], 128, NO_RETRIEVAL, 128)


def scored_bytes(texts):
    return sum(len(text.encode()) - 1 for text in texts)


@pytest.mark.parametrize("make", [byte_tokenizer, latin_only, lambda: latin_only(adds_space=True), one_space])
def test_named_held_out_files_count_all_their_bytes(tmp_path, make):
    train, val = write_jsonl(tmp_path / "train.jsonl", ["abc"]), write_jsonl(tmp_path / "val.jsonl", TEXTS)
    got = scores(files(tmp_path, train, val_paths=[val]), make())
    assert got.bytes == got.sources["main"].bytes == scored_bytes(TEXTS)
    assert got.bits_per_byte == pytest.approx(got.loss * got.tokens / math.log(2) / scored_bytes(TEXTS))


def test_a_prepared_folder_of_format_4_keeps_the_count():
    folder = Path(__file__).parents[1] / "fixtures/prepared_v4"  # `latin_only`, with TEXTS[:3] held out
    assert scores(DataConfig(kind="tokens", paths=[str(folder)]), TokenizerConfig()).bytes == scored_bytes(TEXTS[:3])


def test_a_held_out_share_counts_the_bytes_of_its_own_documents(tmp_path):
    data = files(tmp_path, write_jsonl(tmp_path / "all.jsonl", TEXTS), val_fraction=0.3)
    assert scores(data, latin_only()).bytes == scores(data, byte_tokenizer()).bytes


def test_ids_with_unknown_tokens_have_a_loss_and_no_bits_per_byte(tmp_path):
    tokenizer = latin_only()
    rows = tmp_path / "ids.jsonl"
    rows.write_text("".join(f'{{"input_ids": {tokenizer.encode(text)}}}\n' for text in TEXTS))
    got = scores(files(tmp_path, rows, kind="tokens", val_fraction=0.3), tokenizer)
    assert math.isfinite(got.loss)
    assert math.isnan(got.bits_per_byte)
