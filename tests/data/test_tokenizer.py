import json

import pytest
import tokenizers

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.tokenizer.core import Tokenizer, train_bpe
from gptoss_train.errors import UserError
from tests.data.corpora import files, prepare, prose, stored, write_jsonl

TEXT = "  The tide , isn't Снег 緑茶 👩‍💻\n\tend .\n"
GPT2 = TokenizerConfig(kind="hf", name="openai-community/gpt2")


@pytest.fixture(scope="module")
def bpe():
    return train_bpe(prose(200), 320)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    data = files(folder, write_jsonl(folder / "a.jsonl", ["Hello world", TEXT]), val_fraction=0)
    try:
        return prepare(data, GPT2, 50304)
    except UserError as error:
        if "the Hub gave no" not in str(error):
            raise
        pytest.skip("the gpt2 tokenizer cannot be downloaded")


def test_any_text_survives_and_its_bytes_add_up(bpe):
    ids = bpe.encode(TEXT)
    assert bpe.decode(ids) == TEXT
    assert bpe.token_byte_lengths()[[*ids, bpe.separator]].sum() == len(TEXT.encode())


def test_the_spelling_of_the_separator_stays_text(bpe, tmp_path):
    bpe.save(tmp_path)
    for tokenizer in (bpe, Tokenizer.load(tmp_path)):
        ids = tokenizer.encode("a<|endoftext|>b")
        assert tokenizer.separator not in ids
        assert tokenizer.decode(ids) == "a<|endoftext|>b"


def test_the_fingerprint_follows_the_ids_and_nothing_else(bpe, tmp_path):
    bpe.save(tmp_path)
    assert Tokenizer.load(tmp_path).fingerprint == bpe.fingerprint == train_bpe(prose(200)[::-1], 320).fingerprint
    assert train_bpe(prose(200), 319).fingerprint != bpe.fingerprint


def test_transformers_loads_a_saved_tokenizer_with_the_same_ids(bpe, tmp_path):
    from transformers import AutoTokenizer

    bpe.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXT)["input_ids"] == bpe.encode(TEXT)
    assert theirs.decode(bpe.encode(TEXT)) == TEXT
    assert (theirs.eos_token_id, len(theirs)) == (bpe.separator, bpe.size)
    theirs.save_pretrained(tmp_path / "again")
    assert Tokenizer.load(tmp_path / "again").fingerprint == bpe.fingerprint


def test_gpt2_gives_its_published_ids(gpt2):
    tokenizer = gpt2.tokenizer
    assert (tokenizer.encode("Hello world"), tokenizer.separator, tokenizer.size) == ([15496, 995], 50256, 50257)
    assert 50256 not in tokenizer.encode("<|endoftext|>")
    assert tokenizer.token_byte_lengths()[tokenizer.encode(TEXT)].sum() == len(TEXT.encode())
    assert stored(gpt2) == sorted(["Hello world", TEXT])


def test_a_tokenizer_larger_than_the_vocabulary_is_refused_before_tokenizing(bpe, tmp_path):
    data = files(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["x"]))
    bpe.save(tmp_path)
    with pytest.raises(UserError, match=r"320 tokens, more than model\.vocab_size=300\. Set model\.vocab_size=384"):
        prepare(data, TokenizerConfig(kind="hf", name=str(tmp_path)), 300)
    with pytest.raises(UserError, match=r"embedding of the weights .* only 300\. Put back the tokenizer"):
        prepare(data, bpe, 300)
    assert not (tmp_path / "cache" / "shards").exists()


def test_a_vocabulary_too_small_for_every_byte_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"model\.vocab_size=256 is too small"):
        prepare(files(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["x"])), TokenizerConfig(), 256)


def word_tokenizer(folder, special, **config):
    """Its ids pass 2^16, it marks spaces as SentencePiece does, and its file asks for truncation and a BOS."""
    vocabulary = {token: 70_000 + n for n, token in enumerate(["?", "▁a", "▁море", *special])}
    vocabulary |= {f"unused{n}": n for n in range(70_000)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.add_special_tokens(special)
    backend.post_processor = tokenizers.processors.TemplateProcessing("? $A", special_tokens=[("?", 70_000)])
    backend.enable_truncation(2)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_documents_end_with_endoftext_even_where_eos_is_another_token(tmp_path):
    word_tokenizer(tmp_path, ["<|endoftext|>", "<|return|>"], eos_token="<|return|>")
    assert Tokenizer.load(tmp_path).separator == 70_003
    Tokenizer.load(tmp_path, "<|return|>").save(tmp_path / "chosen")
    assert Tokenizer.load(tmp_path / "chosen").separator == 70_004


def test_a_foreign_tokenizer_adds_and_cuts_nothing_and_keeps_large_ids(tmp_path):
    word_tokenizer(tmp_path, ["<eos>"], eos_token={"content": "<eos>"})
    data = files(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["a море a"]), val_fraction=0)
    corpus = prepare(data, TokenizerConfig(kind="hf", name=str(tmp_path / "tokenizer.json")), 70_004)
    assert corpus.indexes["main"].train.store.read(0, 4).tolist() == [70_001, 70_002, 70_001, 70_003]
    assert corpus.tokenizer.token_byte_lengths()[70_001:].tolist() == [2, 9, 0]


def test_a_tokenizer_with_no_separator_asks_for_one(tmp_path):
    word_tokenizer(tmp_path, ["[END]"])
    with pytest.raises(UserError, match=r"Set tokenizer\.separator.*\[END\]"):
        Tokenizer.load(tmp_path)
