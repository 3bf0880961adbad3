"""Does llama.cpp compute what we do from a GGUF export?

    python -m benchmarks.llama_cpp TEXT.txt SOURCE... [--rows 32] [--seq-len N]

It needs llama.cpp's programs on the PATH, as from `micromamba install -c conda-forge llama.cpp`.
Both sides score the second half of the same sequences. For a source with YaRN, ours are scored again with the bounds
of its ramp rounded, as llama.cpp rounds them. It fails if the ids differ, those of a chat prompt too, or an fp32
perplexity by more than 0.01%. Only a source whose export warns of those bounds is judged with them rounded.
llama.cpp gets no option for RoPE, unless the export's notes ask for one.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.experiments.trials import print_header, print_row
from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert.compatibility import llama_cpp_notes
from gptoss_train.evaluation.generation import encode_chat_prompt
from gptoss_train.loading.sources import open_source
from gptoss_train.model import rope
from gptoss_train.tools.export import export

AWKWARD = "It's WE'LL camelCase 1234567 Ünï Жук 漢字 🙂 <|endoftext|> \t\n\n    if  (!x)...  \\n  end"
SYSTEM = "Be brief."
MESSAGE = "How high is the sea in Brést?"
# GGUF's format and precision, and the format that holds the same values for us to score.
FILES = {"fp32": ("gguf", "fp32", "hf"), "bf16": ("gguf", "bf16", "hf"), "MXFP4": ("gguf_mxfp4", "fp32", "hf_mxfp4")}


def run_llama(program: str, model: Path, text: Path, *options: object) -> str:
    """Run one of llama.cpp's programs on a model and a text, and return its output."""
    command = [f"llama-{program}", "-m", model, "-f", text, "--no-escape", *map(str, options)]
    done = subprocess.run(command, capture_output=True, check=True)
    return (done.stdout if program == "tokenize" else done.stderr + done.stdout).decode(errors="replace")


def their_perplexity(model: Path, text: Path, sequences: Tensor, options: list[str]) -> float:
    """Return llama.cpp's perplexity on the start of the text, cut as `sequences` is."""
    count, length = sequences.shape
    in_fp32 = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    output = run_llama("perplexity", model, text, "-c", length, "-b", length, "--chunks", count, *in_fp32, *options)
    # It prints the figure after the last sequence and once more, and on a busy machine may exit between the two.
    match = re.search(rf"(?:\[{count}\]|Final estimate: PPL = )(\d+\.\d{{4}})", output)
    if not match:
        raise SystemExit(f"llama-perplexity gave no result. It ended with: {output[-500:]}")
    return float(match[1])


def their_chat_prompt(model: Path) -> list[int]:
    """Return the ids that llama.cpp makes of a chat prompt, with the template in the file."""
    command = ["llama-completion", "-m", model, "--jinja", "--single-turn", "--verbose-prompt", "-n", "1"]
    done = subprocess.run([*command, "-sys", SYSTEM, "-p", MESSAGE], capture_output=True, check=True)
    return [int(token) for token in re.findall(rb"(\d+) -> '", done.stderr)]


@torch.no_grad()
def our_perplexity(folder: Path, sequences: Tensor) -> float:
    """Return our model's perplexity on the second half of each sequence."""
    model = load_model(folder)
    half = sequences.shape[1] // 2
    losses = [F.cross_entropy(model(tokens[None])[0, half:-1], tokens[half + 1 :]) for tokens in sequences]
    return math.exp(sum(losses) / len(sequences))


def with_rounded_bounds() -> mock._patch:
    """Return a patch under which our model rounds YaRN's bounds outwards, as llama.cpp does."""

    def rounded(*arguments, exact=rope.yarn_bounds):
        low, high = exact(*arguments)
        return math.floor(low), math.ceil(high)

    return mock.patch.object(rope, "yarn_bounds", rounded)


def compare(name: str, content: str, count: int, seq_len: int | None, scratch: Path) -> bool:
    """Print a row for each kind of GGUF file of one source, and return whether llama.cpp agrees with us."""
    source = open_source(name)
    model = scratch / "gguf/model.gguf"
    text = scratch / "text.txt"
    text.write_bytes(content.encode())
    ids = source.tokenizer.encode(content)
    length = seq_len or source.rope.length
    sequences = torch.tensor(ids).unfold(0, length, length)[:count]
    notes = " ".join(llama_cpp_notes(source.config, source.rope))
    options = [word for pair in re.findall(r"(--yarn-beta-\w+) (\S*\d)", notes) for word in pair]

    agrees = True
    for label, (gguf_format, precision, hf_format) in FILES.items():
        for out, format in (("gguf", gguf_format), ("hf", hf_format)):
            export(
                ExportConfig(source=name, out=str(scratch / out), format=format, precision=precision, overwrite=True),
                lambda _: None,
            )
        their_ids = json.loads(run_llama("tokenize", model, text, "--ids", "--no-parse-special", "--log-disable"))
        same_ids = their_ids == ids
        if source.tokenizer.metadata.templates:
            same_ids &= their_chat_prompt(model) == encode_chat_prompt(source.tokenizer, MESSAGE, SYSTEM)

        theirs = their_perplexity(model, text, sequences, options)
        ours = our_perplexity(scratch / "hf", sequences)
        rounded = ours
        if source.rope.yarn_factor != 1:
            with with_rounded_bounds():
                rounded = our_perplexity(scratch / "hf", sequences)
        gaps = (f"{theirs / perplexity - 1:+.4%}" for perplexity in (ours, rounded))
        print_row(name, f"{source.rope.yarn_factor:g}", label, f"{len(ids):,}" if same_ids else "differ", theirs, *gaps)

        expected = rounded if "rounds YaRN's bounds" in notes else ours
        is_close = label != "fp32" or abs(theirs / expected - 1) < 1e-4
        agrees &= same_ids and is_close
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--rows", type=int, default=32, help="the sequences to score")
    parser.add_argument("--seq-len", type=int, help="default: the longest that a source was trained on")
    arguments = parser.parse_args()
    content = arguments.text.read_text(encoding="utf-8-sig") + AWKWARD
    print_header("Source", "YaRN", "File", "Equal ids", "Its perplexity", "Beside ours", "With rounded bounds")
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            compare(name, content, arguments.rows, arguments.seq_len, Path(scratch)) for name in arguments.sources
        ]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
