import gzip
import json
import random
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.preparation import encode, scan
from gptoss_train.data.sources import arrays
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
    rows = [stream.row(index) for stream in streams for index in range(40)] + corpus.held_out(16, 99, ["main"])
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
    if form == "megatron":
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
    return {"dtype": "uint16"} if form == "raw" else {}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["megatron", "datatrove", "npy", "raw", "jsonl", "parquet", "arrow"])
def test_any_documents_in_any_form_train_as_their_text_does(tmp_path, monkeypatch, form, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(scan, "SPAN_IDS", rng.choice([5, 100, 10**6]))
    monkeypatch.setattr(arrays, "INDEX_CHUNK", rng.choice([1, 3, 1000]))
    texts = [["", " \n", *prose(50, seed), " indented", "twice", "twice"], prose(1, words=(900, 900)), prose(30)][seed]
    settings = [{}, {"val_fraction": 0.2}, {"max_tokens": 900}][seed]
    own = write(form, tmp_path / "ids", TOKENIZER.encode_batch(texts), rng)
    assert everything(tokens(tmp_path, tmp_path / "ids", **own, **settings)) == as_text(tmp_path, texts, **settings)


@pytest.mark.parametrize("form", ["megatron", "raw"])
def test_a_binary_file_is_read_only_as_far_as_the_cap_and_goes_on_from_there(tmp_path, monkeypatch, form):
    monkeypatch.setattr(scan, "SPAN_IDS", 300)
    texts = [text for each in prose(200) for text in (each, "")]
    own = write(form, tmp_path / "ids", TOKENIZER.encode_batch(texts), random.Random(0))
    capped = tokens(tmp_path, tmp_path / "ids", max_tokens=5000, **own)
    assert capped.indexes["main"].shards[0].span < 5300
    assert everything(tokens(tmp_path, tmp_path / "ids", **own)) == as_text(tmp_path, texts)
    assert everything(capped) == as_text(tmp_path, texts, max_tokens=5000)


def test_a_moved_file_is_not_worked_on_again_and_one_that_only_looks_alike_is(tmp_path, monkeypatch):
    monkeypatch.setattr("gptoss_train.data.sources.tokens._END_BYTES", 8)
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


@pytest.mark.parametrize(
    ("ids", "warning"),
    [
        ([5, 6, 7], "is the whole file, which has no separator"),
        ([5, END, 6, 7], "may be truncated"),
        ([5, *[0] * 9000, 6, END], "thousands of zeros"),
    ],
)
def test_a_raw_file_that_may_be_faulty_is_warned_of(tmp_path, ids, warning):
    np.array(ids, "<u2").tofile(tmp_path / "a.bin")
    tokens(tmp_path, tmp_path / "a.bin", dtype="uint16", val_fraction=0, report=(lines := []).append)
    assert any(line.startswith("warning") and "a.bin" in line and warning in line for line in lines), lines


def test_ids_need_their_tokenizer(tmp_path):
    with pytest.raises(UserError, match=r"megatron_eod holds ids.*tokenizer=hf"):
        prepare(files(tmp_path, PEERS / "megatron_eod", kind="tokens"), TokenizerConfig())


def test_rows_that_end_in_padding_are_warned_of(tmp_path):
    pq.write_table(pa.table({"input_ids": [[5, 6, END], [7, END, END, END]]}), tmp_path / "a.parquet")
    tokens(tmp_path, tmp_path / "a.parquet", val_fraction=0, report=(lines := []).append)
    assert any("a.parquet" in line and "ends in padding" in line for line in lines), lines


def test_the_same_text_is_held_out_though_ids_take_other_room_than_their_text(tmp_path, monkeypatch):
    texts = prose(300)
    monkeypatch.setattr("gptoss_train.data.preparation.holdout.SURVEY_BYTES", 1.3 * sum(map(len, texts)))
    (tmp_path / "ids").mkdir()
    for name, part, dtype in (("a", texts[:200], "<u2"), ("b", texts[200:], "<i8")):
        np.save(tmp_path / "ids" / name, np.array(flat([*ids, END] for ids in TOKENIZER.encode_batch(part)), dtype))
    assert everything(tokens(tmp_path, tmp_path / "ids")) == as_text(tmp_path, texts)
