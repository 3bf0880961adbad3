"""Makes tests/fixtures/peers with the writers of Megatron, datatrove and Dolma, which must be installed.

python -m tests.data.peer_files tests/fixtures/peers

The files that are kept came from megatron-core 0.16.1, datatrove 0.10.1 and dolma 1.2.1.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from gptoss_train.data.tokenizer.core import Tokenizer
from tests.data.corpora import prose

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = [*prose(30, words=(5, 12)), "Снег 緑茶 👩‍💻"]


def tokenizer():
    return Tokenizer.load(FIXTURES / "prepared_v2")


def write(out):
    import torch
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
    from dolma.tokenizer.data_types import TokenizerOutput
    from dolma.tokenizer.memmap_writer import MemmapWriter
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents, end = tokenizer().encode_batch(TEXTS), [tokenizer().separator]
    for name, dtype, closing in (("megatron_eod", np.uint16, end), ("megatron_sentences", np.int32, [])):
        builder = IndexedDatasetBuilder(str(out / f"{name}.bin"), dtype)
        for ids in documents:
            for sequence in [ids + closing] if closing else [ids[:3], ids[3:]]:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(str(out / f"{name}.idx"))

    file = str(FIXTURES / "prepared_v2" / "tokenizer.json")
    with tempfile.TemporaryDirectory() as scratch:
        step = DocumentTokenizer(scratch, tokenizer_name_or_path=file, eos_token="<|endoftext|>", seed=0)
        step.run(Document(text, json.dumps(number)) for number, text in enumerate(TEXTS))
        for path in Path(scratch).glob("*.metadata"):
            path.write_text(path.read_text().replace(file, "tokenizer.json"))
        DocumentTokenizerMerger(scratch, str(out / "datatrove"), "merged", seed=0).run()

    with MemmapWriter(str(out / "dolma" / "part-0-00000"), np.dtype("uint16"), 10_000) as writer:
        for number, ids in enumerate(documents):
            writer.write(TokenizerOutput.from_tokens(id=str(number), src="texts", loc=number, tokens=ids + end))


if __name__ == "__main__":
    for folder in ("datatrove", "dolma"):
        Path(sys.argv[1], folder).mkdir(parents=True, exist_ok=True)
    write(Path(sys.argv[1]))
