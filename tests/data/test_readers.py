import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import tracemalloc
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard

from gptoss_train.config.data import SourceConfig, TokenizerConfig
from gptoss_train.data.pipeline import check_sources
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sources.input_file import LocalFile
from gptoss_train.data.sources.text_reader import TextReader
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from tests.data.corpora import byte_tokenizer, files, prepare, stored, write_jsonl

SAMPLES = Path(__file__).parents[2] / "data" / "samples"
TEXTS = ["Plain.", 'Two\n\nlines, "quoted"', "Снег 緑茶 👩‍💻", "NA", "007", "2020-01-01", "a\u2028b\x85c", " indented"]
OTHERS = [1, "one", None, [1], {"a": 1}, 1.5, True, ""]
ROWS = [{"other": other, "text": text} for other, text in zip(OTHERS, TEXTS, strict=True)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = pa.table({"other": range(len(TEXTS)), "text": TEXTS})
HEADERS = pa.array([[("server", "x")]] * len(TEXTS), pa.map_(pa.string(), pa.string()))
ZSTD_ARROW = pa.ipc.IpcWriteOptions(compression="zstd")


def as_csv(delimiter=",", ending="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([ROWS[0], *(row.values() for row in ROWS)])
    return out.getvalue().replace("\n", ending)


def as_bytes(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def as_arrow(new):
    def write(sink):
        with new(sink, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return as_bytes(write)


def read(folder, name, content, **settings):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(files(folder, path, val_fraction=0, **settings))


FORMS = {
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "no final newline.ndjson": LINES.rstrip("\n"),
    "escaped.jsonl": "\n".join(map(json.dumps, ROWS)),
    "set [1]/UPPER [a].JSONL": LINES,
    "c4-train.00000-of-01024.json.gz": gzip.compress(LINES.encode()),
    "UPPER.JSONL.GZ": gzip.compress(("\ufeff" + LINES).encode()),
    "two frames.jsonl.zst": zstandard.compress(LINES.encode()[:99]) + zstandard.compress(LINES.encode()[99:]),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "packed.csv.bz2": bz2.compress(as_csv().encode()),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "one line.json": json.dumps(ROWS),
    "clean.csv": as_csv(),
    "excel.CSV": "\ufeff" + as_csv(ending="\r\n") + "\r\n",
    "tabs.tsv.gz": gzip.compress(as_csv("\t").encode()),
    "set [1]/Снег [a].PARQUET": as_bytes(lambda sink: pq.write_table(TABLE, sink, row_group_size=3)),
    "with a map.parquet": as_bytes(lambda sink: pq.write_table(TABLE.append_column("headers", HEADERS), sink)),
    "compressed.arrow": as_arrow(partial(pa.ipc.new_file, options=ZSTD_ARROW)),
    "set [1]/stream.arrow": as_arrow(pa.ipc.new_stream),
    "feather.ARROW": as_arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_documents(tmp_path, name):
    assert stored(read(tmp_path, name, FORMS[name])) == sorted(TEXTS)


@pytest.mark.parametrize("content", ["緑茶\n\ntwo", "\ufeff緑茶\r\n\r\ntwo\r\n", "\n\n緑茶\n\ntwo\n\n\n"])
def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, content):
    assert stored(read(tmp_path, "A book [2].TXT", content)) == ["緑茶\n\ntwo"]


def test_settings_name_the_encoding_the_field_and_the_delimiter(tmp_path):
    content = "id;body\n1;café, crème\n".encode("cp1252")
    corpus = read(tmp_path, "a.csv", content, encoding="cp1252", text_field="body", csv_delimiter=";")
    assert stored(corpus) == ["café, crème"]


def test_the_samples_hold_the_same_documents_in_every_format(tmp_path):
    expected = sorted(json.loads(line)["text"] for line in (SAMPLES / "notes.jsonl").read_bytes().splitlines())
    corpus = prepare(files(tmp_path, SAMPLES / "notes.*", val_fraction=0))
    assert stored(corpus) == sorted(expected * 5)


def test_null_and_empty_texts_are_skipped_and_counted(tmp_path):
    texts = [None, "one", "", " \n", "two", None]
    pq.write_table(pa.table({"text": texts}), tmp_path / "b.parquet")
    (tmp_path / "c.txt").touch()
    write_jsonl(tmp_path / "a.jsonl", texts)
    corpus = prepare(files(tmp_path, tmp_path, val_fraction=0))
    assert stored(corpus) == ["one", "one", "two", "two"]
    assert "9 null or empty row(s) skipped" in corpus.summary()[0]


NOISE = json.dumps({"text": random.Random(0).randbytes(300_000).hex()}).encode() + b"\n"
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
FAULTS = [
    ("a.jsonl", '{"id": 1, "body": "x"}', r"a\.jsonl, line 1 has no field 'text'.*'id', 'body'.*data\.text_field"),
    ("a.parquet", as_bytes(lambda sink: pq.write_table(pa.table({"body": ["x"]}), sink)), "Fields found: 'body'"),
    ("a.csv", "id;text\n1;x\n", r"delimiter of its header is ';'.*data\.csv_delimiter=';'"),
    ("a.csv", "id\ttext\n1\tx, y\n", r"delimiter of its header is '\\t'.*rename it to \.tsv"),
    ("a.csv", "sep=;\nid;text\n1;x\n", "names the delimiter, as Excel does"),
    ("a.csv", "id,Text\n1,x\n", r"its header, has no field 'text'.*data\.text_field=Text"),
    ("a.jsonl", '{"input_ids": [1]}', "To read 'input_ids', set data=tokens"),
    *((name, LFS, rf"{name} holds a Git LFS pointer") for name in ("a.txt", "a.jsonl.gz", "a.parquet", "a.csv")),
    ("a.txt", "/annex/objects/SHA256E-s9--5e.txt\n", "holds a git-annex pointer"),
    ("a.txt", '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "an object store's error message"),
    ("a.txt", "Entry not found", "a server's error message"),
    ("a.jsonl.zst", "<!DOCTYPE html><html>Sign in", "holds a web page"),
    ("a.txt", "The beginning" + "\0" * 4096, "run of zero bytes"),
    ("a.jsonl", '{"text": "x"}\n' + "\0" * 4096, "run of zero bytes"),
    ("a.jsonl", '{"text": "x"}\n\n{"text": "y\n', r"a\.jsonl, line 3 is not valid JSON"),
    ("a.json", '[\n{"text": "x"},\n{"text" "y"}\n]', r"a\.json, line 3 is not valid JSON"),
    ("a.jsonl", '{"text": "x"}\n"y"\n', "line 2 is not a JSON object"),
    ("a.jsonl", '{"text": "x"}\n{"text": ["y"]}\n', "line 2: 'text' holds list"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1 holds .*surrogate"),
    ("a.csv", 'id,text\n1,"x\ny"\n2,a, b\n', r"a\.csv, line 4 has 3 column"),
    ("a.csv", 'id,text\n1,x\n2,"y\n3,z\n', r"a\.csv, line 3 is not valid CSV"),
    ("a.txt", "café au lait".encode("cp1252"), r"a\.txt is not UTF-8 text.*data\.encoding"),
    ("a.txt", "plain".encode("utf-16-le"), r"a\.txt is not UTF-8 text"),
    ("a.jsonl", LINES.encode("utf-16"), r"a\.jsonl is not UTF-8 text.*data\.encoding"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], r"a\.jsonl\.gz cannot be read"),
    ("a.txt.zst", zstandard.compress(NOISE)[:-50_000], r"a\.txt\.zst cannot be read: Compressed file ended before"),
    ("a.jsonl.xz", lzma.compress(LINES.encode())[:-20], r"a\.jsonl\.xz cannot be read"),
    ("a.jsonl.xz", LINES, r"a\.jsonl\.xz cannot be read"),
    ("a.jsonl.bz2", bz2.compress(LINES.encode())[:-20], r"a\.jsonl\.bz2 cannot be read"),
    ("a.jsonl", '{"text": "x", "loss_weight": 2}', r"line 1: 'loss_weight' is 2.*ignore_fields=\[loss_weight\]"),
    ("a.jsonl", '{"text": "x", "metadata": {"no_loss_ranges": [[0, 1]]}}', "'no_loss_ranges' leaves some tokens out"),
    (
        "a.parquet",
        as_bytes(lambda sink: pq.write_table(pa.table({"text": ["x"], "labels": [[-100, 5]]}), sink)),
        "row 1: 'labels' leaves some tokens out.*data=tokens",
    ),
    ("a.jsonl.zst", LINES, r"a\.jsonl\.zst cannot be read"),
    ("a.parquet", "version https://git-lfs", r"a\.parquet cannot be read"),
    ("a.arrow", "not a table at all", r"a\.arrow cannot be read"),
    ("a.jsonl", '{"text": null}\n', "every row is null or empty"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[f"{n}-{f[0]}" for n, f in enumerate(FAULTS)])
def test_a_faulty_file_is_named_with_the_way_out(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_fault_met_while_training_the_tokenizer_keeps_its_message(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "x"}\n{"text"\n')
    with pytest.raises(UserError, match="line 2 is not valid JSON"):
        prepare(files(tmp_path, tmp_path / "a.jsonl", val_fraction=0), TokenizerConfig())


@pytest.mark.parametrize("size", [1001, 100_000])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("a.txt.gz", lambda text: gzip.compress(text.encode())),
        ("a.jsonl", '{{"text": "{}"}}'.format),
        ("a.csv", "text\n{}".format),
    ],
)
def test_a_document_past_the_limit_is_refused(tmp_path, name, wrap, size):
    assert stored(read(tmp_path, name, wrap("x" * 1000), max_document_mb=0.001)) == ["x" * 1000]
    with pytest.raises(UserError, match=r"data\.max_document_mb=0\.001"):
        read(tmp_path, name, wrap("x" * size), max_document_mb=0.001)


def test_a_huge_text_file_is_refused_without_being_read(tmp_path):
    (path := tmp_path / "dump.txt").touch()
    os.truncate(path, 2**36)
    with pytest.raises(UserError, match=r"dump\.txt is one document of more than data\.max_document_mb=16"):
        check_sources(DataPreparer(files(tmp_path, path), print), ["main"])


def test_folders_and_globs_find_each_file_once_and_leave_out_side_files(tmp_path):
    root = tmp_path / "my [texts]"
    for name in ("a.txt", "deep/b.txt", ".git/c.txt", "._a.txt", "README.md", "state.json", "cover.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "deep" / "loop").symlink_to(root)
    data, lines = files(root, root, root / "*.txt", root / "a.txt", val_fraction=0), []
    assert stored(prepare(data, report=lines.append)) == ["a.txt", "deep/b.txt"]
    assert any("ignored 1 file(s)" in line and "cover.png" in line for line in lines)
    assert stored(prepare(data)) == ["a.txt", "deep/b.txt"]  # the cache now lies inside the folder


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "data.paths is empty"),
        (["absent.txt"], "absent.txt does not exist"),
        (["*.jsonl"], r"\*\.jsonl does not exist"),
        (["pictures/a.png"], "unknown extension"),
        (["pictures"], "holds no file that can be read"),
    ],
)
def test_bad_paths_are_refused_before_any_work(tmp_path, monkeypatch, paths, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").touch()
    with pytest.raises(UserError, match=message):
        check_sources(DataPreparer(files(tmp_path, *paths), print), ["main"])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("pattern", ["", "*", "**/*.arrow"])
def test_a_saved_data_set_is_read_once_beside_its_map_caches(tmp_path, pattern):
    import datasets

    datasets.Dataset.from_dict({"text": ["tide", "moon"]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"size": len(row["text"])})
    assert len(list(tmp_path.glob("saved/*.arrow"))) == 2
    assert stored(prepare(files(tmp_path, tmp_path / "saved" / pattern, val_fraction=0))) == ["moon", "tide"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps([{"text": "tide"}] * 10_000), "one JSON value.* Convert it to JSON Lines"),
        ('{"text": "a"}\n{"text": "b", "id": ' + "1" * 5000 + "}", "line 2 cannot be read"),
    ],
    ids=["a large array on one line", "a huge number"],
)
def test_json_that_is_valid_but_too_large_is_explained(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=message):
        prepare(files(tmp_path, tmp_path / "a.json", max_document_mb=0.01))


def test_further_extensions_are_read_whole(tmp_path):
    for name, text in {"a.py": "import b", "lib/B.RS": "fn b() {}", "__init__.py": "", "a.pyc": "x"}.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    with pytest.raises(UserError, match=r"data\.extensions=\[\.py"):
        prepare(files(tmp_path, tmp_path / "code"))
    lines = []
    corpus = prepare(files(tmp_path, tmp_path / "code", extensions=[".py", "rs"], val_fraction=0), report=lines.append)
    assert stored(corpus) == ["fn b() {}", "import b"]
    assert not any("warning" in line for line in lines)


def test_chat_markers_stay_text_with_one_warning(tmp_path):
    texts, lines = ["plain", "<|im_start|>user", "<|start|>user<|message|>hi"], []
    corpus = prepare(files(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts), val_fraction=0), report=lines.append)
    (warning,) = (line for line in lines if line.startswith("warning"))
    assert re.search(r"Document 2 of .*a\.jsonl has the chat marker <\|im_start\|>.*data=chat", warning)
    assert stored(corpus) == sorted(texts)


def test_conversations_that_come_as_text_are_refused_if_the_tokenizer_has_their_markers(tmp_path):
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend.to_str())
    backend.add_special_tokens(["<|im_start|>"])
    path = write_jsonl(tmp_path / "a.jsonl", [f"<|im_start|>user {number}" for number in range(10)])
    with pytest.raises(UserError, match=r"a\.jsonl and those after it are conversations.*data=chat"):
        prepare(files(tmp_path, path, val_fraction=0), Tokenizer(backend))


def test_fields_that_only_sound_like_masks_and_weights_make_no_difference(tmp_path):
    row = {"text": "tide", "weight": 2.5, "loss": 3.1, "labels": ["sea"], "loss_mask": [1, 1], "sample_weight": 0.5}
    assert stored(read(tmp_path, "a.jsonl", json.dumps(row), ignore_fields=["sample_weight"])) == ["tide"]


def expanding(kind, path):
    """One document of 300 MB among small ones, in a few kB."""
    if kind == "jsonl.zst":
        with zstandard.open(path, "wb") as file:
            for part in (b'{"text": "', *[b"a" * 10**6] * 300):
                file.write(part)
        return
    table = pa.table({"text": ["tide"] * 500 + ["a" * 3 * 10**8]})
    if kind == "parquet":
        pq.write_table(table, path, compression="zstd", write_statistics=False, use_dictionary=False)
    else:
        with pa.ipc.new_stream(path, table.schema, options=ZSTD_ARROW) as writer:
            writer.write_table(table)


@pytest.mark.parametrize("kind", ["jsonl.zst", "parquet", "arrow"])
def test_a_file_that_expands_hugely_is_refused_before_the_memory_is_spent(tmp_path, kind):
    expanding(kind, path := tmp_path / f"a.{kind}")
    arrow_before = pa.default_memory_pool().total_bytes_allocated()
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=rf"a\.{kind}.*max_document_mb=1\b"):
            prepare(files(tmp_path, path, max_document_mb=1))
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
    assert pa.default_memory_pool().total_bytes_allocated() - arrow_before < 10**8


def test_an_arrow_file_with_a_hole_is_refused(tmp_path):
    table = pa.table({"text": [f"Document {number} " * 9 for number in range(6000)]})
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 2000)
    whole = sink.getvalue()
    second = whole.index(b"Document 1999 ") + 126  # where the first batch ends
    for start in (2000, 100_000, second + -second % 8):  # among the offsets, in the text, and between two batches
        with pytest.raises(UserError, match=rf"{start}\.arrow"):
            read(tmp_path, f"{start}.arrow", whole[:start] + bytes(8192) + whole[start + 8192 :])


@pytest.mark.parametrize("text", ["Entry not found, said the clerk.", "Access to model railways is restricted."])
def test_prose_that_begins_like_a_servers_message_is_text(tmp_path, text):
    assert stored(read(tmp_path, "a.txt", text)) == [text]


def test_a_zstd_file_may_have_the_largest_window(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    with zstandard.open(
        tmp_path / "a.txt.zst", "wb", cctx=zstandard.ZstdCompressor(compression_params=parameters)
    ) as file:
        file.write(b"tide")
    assert zstandard.get_frame_parameters((tmp_path / "a.txt.zst").read_bytes()).window_size == 2**31
    assert list(TextReader("data", SourceConfig()).read(LocalFile.at(str(tmp_path / "a.txt.zst")))) == [b"tide"]


def test_an_empty_zstd_file_has_no_rows_for_a_run_that_began_with_it(tmp_path):
    (tmp_path / "a.jsonl.zst").touch()
    reader = TextReader("data", SourceConfig(reader_version=1))
    assert list(reader.read(LocalFile.at(str(tmp_path / "a.jsonl.zst")))) == []
