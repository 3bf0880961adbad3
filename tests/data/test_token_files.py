import gzip
import json
import lzma
import random
import shutil
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.preparation import pretokenized as scan
from gptoss_train.data.preparation import shard_builder as encode
from gptoss_train.data.sources import token_arrays as arrays
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TokenizerMetadata
from gptoss_train.errors import UserError
from tests.data import peer_files
from tests.data.corpora import files, prepare, prose, stage, stored, write_jsonl

TOKENIZER, PEERS = peer_files.tokenizer(), peer_files.FIXTURES / "peers"
END = TOKENIZER.separator


def tokens(folder, *paths, report=None, **settings):
    return prepare(files(folder, *paths, kind="tokens", **settings), TOKENIZER, report=report)


def everything(corpus):
    """What training and evaluation would see."""
    streams = [corpus.stream(each, 3) for each in (stage(16), stage(64, 16))]
    rows = [stream.sequence(index) for stream in streams for index in range(40)] + corpus.held_out_sequences(
        16, 99, ["main"]
    )
    return [stream.fingerprint for stream in streams], [(r.tokens.tolist(), r.labels.tolist(), r.lengths) for r in rows]


def as_text(folder, texts, **settings):
    return everything(prepare(files(folder / "text", write_jsonl(folder / "text.jsonl", texts), **settings), TOKENIZER))


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ("megatron_eod", None),
        ("megatron_eod.bin", None),
        ("megatron_eod.*", "uint16"),
        ("megatron_sentences.idx", None),
        ("datatrove", None),
        ("dolma", "uint16"),
    ],
)
def test_files_of_the_peers_own_writers_train_as_their_text_does(tmp_path, path, dtype):
    assert everything(tokens(tmp_path, PEERS / path, dtype=dtype)) == as_text(tmp_path, peer_files.TEXTS)
    assert not list(tmp_path.glob("cache/shards/*/tokens.bin"))  # they are used in place


def megatron(path, documents, rng):
    cuts = [sorted(rng.choices(range(len(ids) + 1), k=rng.randint(0, 2))) for ids in documents]
    lengths = np.concatenate([np.diff([0, *at, len(ids)]) for ids, at in zip(documents, cuts, strict=True)])
    firsts = np.cumsum([0, *(len(at) + 1 for at in cuts)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(firsts))
    columns = (lengths.astype("<i4"), (lengths.cumsum() - lengths) * 4, firsts)
    path.with_suffix(".idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    np.array(flat(documents), "<i4").tofile(path.with_suffix(".bin"))


def flat(documents):
    return [token for ids in documents for token in ids]


def write(form, folder, documents, rng):
    """Where the form allows it, some documents end in the separator and others do not."""
    folder.mkdir()
    closed, mixed = [[*ids, END] for ids in documents], [ids + [END] * rng.randint(0, 1) for ids in documents]
    if form == "llm.c":  # it puts the separator first
        ids = np.array(flat([END, *ids] for ids in documents), rng.choice(["<u2", "<u4"]))
        magic = (20240520, 1) if ids.itemsize == 2 else (20240801, 7)
        (folder / "a.bin").write_bytes(struct.pack("<3i", *magic, len(ids)).ljust(1024, b"\0") + ids.tobytes())
    elif form == "lit-gpt":  # it fills its last chunk with separators
        ids = np.array(flat(closed) + [END] * 9000, "<u2")
        (folder / "a.bin").write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes())
    elif form == "padded":
        rows = [[END] * rng.choice([0, 2, 5]) + ids + [END] * rng.choice([0, 1, 2, 700]) for ids in documents]
        pq.write_table(pa.table({"input_ids": rows}), folder / "a.parquet")
    elif form == "megatron":
        megatron(folder / "a", mixed, rng)
    elif form == "datatrove":
        np.array(flat(mixed), "<u4").tofile(folder / "a.ds")
        np.cumsum([len(ids) for ids in mixed]).astype("<u8").tofile(folder / "a.ds.index")
    elif form == "npy":
        np.save(folder / "a.npy", np.array(flat(closed)[:-1], rng.choice(["<u2", ">u2", "<i4", "<i8"])))
    elif form == "raw":
        np.array([END, *flat(closed)], "<u2").tofile(folder / "a.bin")
    elif form == "jsonl":
        longest = max(map(len, mixed))
        rows = (
            {
                "input_ids": [7] * (longest - len(ids)) + ids,
                "attention_mask": [0] * (longest - len(ids)) + [1] * len(ids),
            }
            for ids in mixed
        )
        (folder / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        (folder / "tokenizer.json").write_text("{}")
    elif form == "parquet":
        pq.write_table(pa.table({"input_ids": [*mixed, None]}), folder / "a.parquet", row_group_size=7)
    else:
        table = pa.table({"input_ids": pa.array(mixed, pa.large_list(pa.int32()))})
        with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    if form == "npy" and len(documents) == 1:
        return {"allow_unclosed": True}
    return {"dtype": "uint16"} if form == "raw" else {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "form", ["megatron", "datatrove", "npy", "raw", "jsonl", "parquet", "arrow", "llm.c", "lit-gpt", "padded"]
)
def test_any_documents_in_any_form_train_as_their_text_does(tmp_path, monkeypatch, form, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(scan, "SPAN_TOKENS", rng.choice([5, 100, 10**6]))
    monkeypatch.setattr(arrays, "INDEX_CHUNK", rng.choice([1, 3, 1000]))
    texts = [["", " \n", *prose(50, seed), " indented", "twice", "twice"], prose(1, words=(900, 900)), prose(30)][seed]
    settings = [{}, {"val_fraction": 0.2}, {"max_tokens": 900}][seed]
    own = write(form, tmp_path / "ids", TOKENIZER.encode_batch(texts), rng)
    assert everything(tokens(tmp_path, tmp_path / "ids", **own, **settings)) == as_text(tmp_path, texts, **settings)


@pytest.mark.parametrize("form", ["megatron", "raw"])
def test_a_binary_file_is_read_only_as_far_as_the_cap_and_goes_on_from_there(tmp_path, monkeypatch, form):
    monkeypatch.setattr(scan, "SPAN_TOKENS", 300)
    texts = [text for each in prose(200) for text in (each, "")]
    own = write(form, tmp_path / "ids", TOKENIZER.encode_batch(texts), random.Random(0))
    capped = tokens(tmp_path, tmp_path / "ids", max_tokens=5000, **own)
    assert capped.indexes["main"].shards[0].span < 5300
    assert everything(tokens(tmp_path, tmp_path / "ids", **own)) == as_text(tmp_path, texts)
    assert everything(capped) == as_text(tmp_path, texts, max_tokens=5000)


def test_a_moved_file_is_not_worked_on_again_and_one_that_only_looks_alike_is(tmp_path, monkeypatch):
    monkeypatch.setattr("gptoss_train.data.sources.token_source._END_BYTES", 8)
    ids, lines = np.array(flat([*ids, END] for ids in TOKENIZER.encode_batch(prose(50))), "<u2"), []
    np.save(tmp_path / "a.npy", ids)
    first = everything(tokens(tmp_path, tmp_path / "a.npy"))
    assert everything(tokens(tmp_path, (tmp_path / "a.npy").rename(tmp_path / "b.npy"), report=lines.append)) == first
    assert not lines
    ids[500] = TOKENIZER.encode("#")[0]
    np.save(tmp_path / "c.npy", ids)
    assert any("#" in text for text in stored(tokens(tmp_path, tmp_path / "c.npy", val_fraction=0)))


def test_tables_and_binary_files_share_a_source_with_its_own_held_out_files(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "GROUP_BYTES", 10**9)
    for number, form in enumerate(["parquet", "npy", "jsonl", "megatron"]):
        write(form, tmp_path / str(number), TOKENIZER.encode_batch(prose(5, number)), random.Random(0))
    corpus = tokens(tmp_path, tmp_path / "[0-2]", val_paths=[str(tmp_path / "3" / "a")])
    assert stored(corpus) == sorted(prose(5, 0) + prose(5, 1) + prose(5, 2))
    assert stored(corpus, "held_out") == sorted(prose(5, 3))


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def saved(array, name="a.npy"):
    return lambda folder: np.save(folder / name, array) if name.endswith("npy") else array.tofile(folder / name)


def written(name, content):
    return lambda folder: (folder / name).write_text(content)


SOME = np.array([5, 9, 200, END] * 20)
FAULTS = [
    ("megatron_eod", None, cut("megatron_eod.bin", 1000), r"megatron_eod\.bin is truncated"),
    ("megatron_eod", None, cut("megatron_eod.idx", 600), r"megatron_eod\.idx is truncated"),
    ("megatron_eod", None, cut("megatron_eod.idx", 0), r"megatron_eod\.idx is truncated"),
    (
        "megatron_eod",
        None,
        lambda folder: (folder / "megatron_eod.bin").unlink(),
        r"megatron_eod\.bin, which is missing",
    ),
    ("megatron_eod", None, lambda folder: (folder / "megatron_eod.idx").unlink(), r"megatron_eod\.idx is missing"),
    ("megatron_eod", "uint32", lambda _: None, r"megatron_eod\.bin holds uint16.*data\.dtype=uint32"),
    ("datatrove", None, cut("datatrove/000_merged.ds", 746), r"000_merged\.ds is truncated"),
    ("datatrove", None, cut("datatrove/000_merged.ds.index", 80), r"000_merged\.ds\.index is truncated"),
    ("dolma", None, lambda _: None, r"part-0-00000\.npy does not tell the type.*data\.dtype"),
    ("dolma", "uint32", lambda _: None, r"part-0-00000\.npy has the id \d+, outside.*data\.dtype=uint32"),
    ("dolma", "uint16", cut("dolma/part-0-00000.npy", 1001), r"part-0-00000\.npy has 1,001 bytes.*truncated"),
    ("dolma", "uint16", cut("dolma/part-0-00000.npy", 0), r"part-0-00000\.npy is empty"),
    ("a.bin", "uint16", saved(SOME.astype("<u4"), "a.bin"), r"a\.bin holds uint32 ids.*data\.dtype=uint32"),
    ("a.ids", "int32", saved(SOME.astype("<i8"), "a.ids"), r"a\.ids holds int64 ids"),
    ("a.npy", None, saved(SOME + 100), r"a\.npy has the id 300, outside the tokenizer's vocabulary of 300"),
    ("a.npy", None, saved(SOME - 100), r"a\.npy has the id -100"),
    ("a.npy", None, saved(SOME / 2), r"a\.npy is an array of float64"),
    ("a.npy", None, saved(SOME.reshape(4, -1)), r"a\.npy is an array of int64 with the shape \(4, 20\)"),
    ("a.npy", None, saved(np.array([[1], [1, 2]], object)), r"a\.npy is an array of object"),
    ("a.npy", None, lambda folder: [saved(SOME)(folder), cut("a.npy", 400)(folder)], r"a\.npy is truncated"),
    ("a.npy", None, saved(np.ones(5000, int)), r"a\.npy has a document of more than 1,000 tokens.*no separator"),
    ("a.bin", "uint16", written("a.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:0"), "Git LFS"),
    ("a.jsonl", None, written("a.jsonl", '{"input_ids": [1]}\n{"input_ids": [999]}'), "line 2 has the id 999"),
    ("a.jsonl", None, written("a.jsonl", '{"input_ids": [[1], [2, 3]]}'), "line 1: 'input_ids' is not a flat list"),
    ("a.jsonl", None, written("a.jsonl", '{"input_ids": "1 2"}'), "line 1: 'input_ids' is not a flat list"),
    ("a.jsonl", None, written("a.jsonl", '{"text": "tide"}'), "has no field 'input_ids'.*set data=files"),
    ("a.parquet", None, lambda folder: pq.write_table(pa.table({"input_ids": [1]}), folder / "a.parquet"), "row 1"),
]


@pytest.mark.parametrize(
    ("path", "dtype", "spoil", "message"), FAULTS, ids=[f"{n}-{f[0]}" for n, f in enumerate(FAULTS)]
)
def test_a_faulty_file_of_ids_is_named(tmp_path, path, dtype, spoil, message):
    spoil(folder := shutil.copytree(PEERS, tmp_path / "ids"))
    with pytest.raises(UserError, match=message):
        tokens(tmp_path, folder / path, dtype=dtype, max_document_mb=0.001)


def with_late_separator():
    """A tokenizer whose id 0 is an ordinary token, as most have. Its separator is 10, and its padding 11."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(9)} | {"a": 9}, "w1"))
    backend.add_special_tokens(["<|endoftext|>", "<pad>"])
    return Tokenizer(backend, metadata=TokenizerMetadata(roles={"pad_token": "<pad>"}))


@pytest.mark.parametrize(
    ("ids", "fault"),
    [
        ([5, 6, 7], "is the whole file, which has no separator"),
        ([5, 10, 6, 7], "may be truncated"),
        ([5, 10, 6, *[0] * 1100, 6, 10], "zeros in a row"),
    ],
)
def test_a_damaged_raw_file_is_refused_even_if_a_run_that_has_begun_has_put_it_in_the_cache(tmp_path, ids, fault):
    np.array(ids, "<u2").tofile(tmp_path / "a.bin")
    data, lines = files(tmp_path, tmp_path / "a.bin", kind="tokens", dtype="uint16", val_fraction=0), []
    with pytest.raises(UserError, match=rf"a\.bin .*{fault}"):
        prepare(data, with_late_separator())
    begun = prepare(replace(data, reader_version=1), with_late_separator(), report=lines.append)
    assert begun.indexes["main"].train.tokens == len(ids) + (ids[-1] != 10)
    assert any(line.startswith("warning") and fault in line for line in lines), lines
    with pytest.raises(UserError, match=fault):
        prepare(data, with_late_separator())


def test_a_hole_is_refused_where_zero_is_the_separator(tmp_path):
    np.array([5, 6, END, 7, *[END] * 9000, 8, END], "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match="zeros in a row"):
        tokens(tmp_path, tmp_path / "a.bin", dtype="uint16")


def test_shards_of_one_size_may_end_within_a_document(tmp_path):
    for name, ids in {"a.bin": [5, 6, END, 7, 8], "b.bin": [9, 11, 12, 13, END]}.items():
        np.array(ids, "<u2").tofile(tmp_path / name)
    assert len(tokens(tmp_path, tmp_path / "*.bin", dtype="uint16", val_fraction=0).indexes["main"].train) == 3


def test_padding_in_a_binary_file_is_not_trained_on(tmp_path):
    np.array([2, 3, 10, 11, 11, 4, 5, 10, 11, 6, 7, 10, 11, 11], "<u2").tofile(tmp_path / "a.bin")
    data = files(tmp_path, tmp_path / "a.bin", kind="tokens", dtype="uint16", val_fraction=0)
    assert stored(prepare(data, with_late_separator())) == ["w2 w3", "w4 w5", "w6 w7"]


def sampled_chunk(between=b""):
    """As litdata writes one. MDS puts its settings `between` the offsets and the samples."""
    samples = [SOME[:4].astype("<u2").tobytes()] * 3
    offsets = np.cumsum([4 * 5 + len(between), *map(len, samples)]).astype("<u4")
    return struct.pack("<I", 3) + offsets.tobytes() + between + b"".join(samples)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (sampled_chunk(), "a chunk of litdata"),
        (sampled_chunk(b"{}"), "a shard of MosaicML's MDS"),
        (struct.pack("<3i", 20240522, 1, 4).ljust(1032, b"\0"), "a file of llm.c that does not hold text"),
        (struct.pack("<3i", 20240520, 1, 400).ljust(1032, b"\0"), "is truncated"),
        (struct.pack("<Q", 2) + b'{"a": 1}' + bytes(8), "a safetensors file"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P.", "a file of torch.save"),
        (b"\x80\x04\x95\x09" + bytes(7) + b"]\x94(K\x05K\x06e.", "a pickle"),
        (lzma.compress(SOME.tobytes()), "an archive"),
        (b"Once upon a time. " * 10, "holds text, not ids"),
        (bytes([1, 0, 1, 1] * 40), "as a loss mask does"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_that_are_not_ids_are_refused_for_what_they_are(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.bin .*{message}"):
        tokens(tmp_path, tmp_path / "a.bin", dtype="uint16")


def test_ids_need_their_tokenizer(tmp_path):
    with pytest.raises(UserError, match=r"megatron_eod holds ids.*tokenizer=hf"):
        prepare(files(tmp_path, PEERS / "megatron_eod", kind="tokens"), TokenizerConfig())


def test_the_same_text_is_held_out_though_ids_take_other_room_than_their_text(tmp_path, monkeypatch):
    texts = prose(300)
    monkeypatch.setattr("gptoss_train.data.preparation.holdout.SURVEY_BYTES", 1.3 * sum(map(len, texts)))
    (tmp_path / "ids").mkdir()
    for name, part, dtype in (("a", texts[:200], "<u2"), ("b", texts[200:], "<i8")):
        np.save(tmp_path / "ids" / name, np.array(flat([*ids, END] for ids in TOKENIZER.encode_batch(part)), dtype))
    assert everything(tokens(tmp_path, tmp_path / "ids")) == as_text(tmp_path, texts)
