"""What a real tokenizer.json and its companions can hold."""

import json
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptoss_train.data.tokenizer.core import Tokenizer, train_bpe
from gptoss_train.data.tokenizer.decoded_text import FastDecoder
from gptoss_train.errors import UserError
from tests.data.corpora import files, prepare, prose, stored, write_jsonl


def byte_level(**options):
    backend = tokenizers.Tokenizer.from_str(
        train_bpe([*prose(99), "=" * 40 + "antidisestablishment"] * 9, 400).backend.to_str()
    )
    for name, value in options.items():
        setattr(backend, name, value)
    return backend


def sentencepiece(model):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.add_special_tokens(["<unk>", "</s>"])
    return Tokenizer(backend, "</s>")


def unigram():
    pieces = [("<unk>", 0), ("</s>", 0), *((piece, -4) for piece in ["▁the", *"▁<>/abcdefghijklmnopqrstuvwxyz"])]
    return sentencepiece(models.Unigram([*pieces, *((f"<0x{byte:02X}>", -9) for byte in range(256))], 0, True))


def bpe_that_merges_into_its_separator():
    pieces = ["<unk>", "</s>", "</", "s>", *"▁<>/abcdefghijklmnopqrstuvwxyz"]
    merges = [("<", "/"), ("s", ">"), ("</", "s>")]
    return sentencepiece(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>"))


@pytest.mark.parametrize("make", [unigram, bpe_that_merges_into_its_separator])
def test_a_separator_that_the_model_itself_knows_stays_text(make):
    tokenizer, text = make(), "was <s>ten</s> now six</s>"
    assert tokenizer.separator not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tokenizer(byte_level()),
        lambda: Tokenizer(byte_level(decoder=decoders.Sequence([decoders.ByteLevel()]))),
        unigram,
    ],
    ids=["byte level", "in a sequence", "sentencepiece"],
)
def test_ids_are_spelt_as_the_text_that_they_came_from(make):
    tokenizer, rng = make(), random.Random(0)
    parts = ["the", " tide", "\n", "緑", "👩‍💻", "=" * 33, "antidisestablishment", "\0", "é"]
    texts = ["".join(["a", *rng.choices(parts, k=rng.randint(0, 30))]) for _ in range(300)]
    documents = tokenizer.encode_batch(texts)
    ends = np.cumsum([len(ids) for ids in documents])
    spelt = FastDecoder(tokenizer).decode_ranges(np.concatenate(documents), np.append(0, ends[:-1]), ends)
    assert [bytes(each).decode() for each in spelt] == texts


def test_dropout_does_not_make_the_ids_random():
    backend, text = byte_level(), " ".join(prose(20))
    expected = backend.encode(text).ids
    backend.model.dropout = 0.5
    assert Tokenizer(backend).encode(text) == expected


def without_greek():
    backend = tokenizers.Tokenizer(models.BPE(unk_token="[?]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator(
        ["The tide"], trainers.BpeTrainer(special_tokens=["<|endoftext|>", "[?]"], show_progress=False)
    )
    return backend


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: byte_level(normalizer=normalizers.Lowercase()), "becomes 'the tide"),
        (without_greek, "becomes 'The tide [?]"),
        (lambda: byte_level(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), None),
    ],
)
def test_a_tokenizer_that_loses_text_is_warned_of_at_every_launch(tmp_path, make, loss):
    data, tokenizer = (
        files(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["The tide λέξη"]), val_fraction=0),
        Tokenizer(make()),
    )
    for lines in ([], []):
        assert stored(prepare(data, tokenizer, report=lines.append))
        assert [loss in line and "a.jsonl" in line for line in lines if "warning" in line] == [True] * bool(loss)


@pytest.fixture
def folder(tmp_path):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "<eos>": 1, "?": 2}, "?"))
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content", "separator"),
    [
        ("special_tokens_map.json", {"eos_token": {"content": "<eos>"}}, 1),
        ("generation_config.json", {"eos_token_id": [1, 2]}, 1),
        (
            "tokenizer_config.json",
            {"eos_token": "<new>", "added_tokens_decoder": {"3": {"content": "<new>", "special": True}}},
            3,
        ),
        ("added_tokens.json", {"<|endoftext|>": 3}, 3),
    ],
)
def test_what_only_a_companion_tells_is_used(folder, name, content, separator):
    (folder / name).write_text("\ufeff" + json.dumps(content))
    assert Tokenizer.load(folder).separator == separator


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"eos_', r"tokenizer_config\.json is not valid JSON"),
        ("tokenizer_config.json", "[]", r"tokenizer_config\.json must hold a JSON object"),
        ("tokenizer_config.json", '{"eos_token": ["a"], "added_tokens_decoder": 5}', "added tokens .* cannot be read"),
        ("tokenizer.json", '{"version": "1.0", "mod', r"tokenizer\.json is not a Hugging Face tokenizer.*cut short"),
        (
            "tokenizer.json",
            "version https://git-lfs.github.com/spec/v1\noid sha256:0",
            r"tokenizer\.json holds a Git LFS",
        ),
    ],
)
def test_a_faulty_file_of_a_tokenizer_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(folder)


def test_a_sentencepiece_model_alone_is_told_how_to_convert(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\xff")
    for path in (tmp_path, tmp_path / "tokenizer.model"):
        with pytest.raises(UserError, match=r"Convert tokenizer\.model with transformers"):
            Tokenizer.load(path)


def test_an_older_checkpoints_tokenizer_gives_the_ids_that_its_run_trained_on(tmp_path):
    (new := unigram()).save(tmp_path)
    assert Tokenizer.load(tmp_path).fingerprint == new.fingerprint
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"document_separator": "</s>"}))
    Tokenizer.load(tmp_path).save(tmp_path / "again")
    for old in (Tokenizer.load(tmp_path), Tokenizer.load(tmp_path / "again")):
        assert old.encode("a</s>") == new.backend.encode("a</s>").ids != new.encode("a</s>")
        assert old.fingerprint != new.fingerprint  # so that neither takes the other's shards
    assert Tokenizer(byte_level()).fingerprint == Tokenizer(byte_level(), split_special_tokens=False).fingerprint
