"""What does MXFP4 cost a trained model, and what does an export cost the machine?

    python -m benchmarks.experiments.quantization SOURCE HELD_OUT.txt... [--tokens 131072] [--seq-len 256]
        [--device cpu]
    python -m benchmarks.experiments.quantization --memory [--shard-gib 0.5] [--scratch FOLDER]

The first form scores the same sequences with each set of weights, so the error bar is that of the paired differences.
The second exports a random model with the release's expert size, each time in a process of its own. It needs Linux.
"""

import argparse
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.convert import huggingface
from gptoss_train.convert.model_files import CONFIG_FILE, write_json
from gptoss_train.convert.tensor_mapping import map_tensors
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.data.tokenizer.core import train_bpe
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.weights import RandomWeights, parameter_declarations
from gptoss_train.tools.export import export

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Each gives a block's exponent from its largest magnitude.
MAX_BASED: dict[str, Callable[[Tensor], Tensor]] = {
    "floor(log2 max) - 2": lambda largest: largest.log2().floor() - 2,
    "ceil(log2(max / 6))": lambda largest: (largest / 6).log2().ceil(),
}
MEMORY_MODEL = ModelConfig(vocab_size=16_384, num_hidden_layers=4, num_local_experts=4)


def expert_matrices(model: GptOss) -> list[Tensor]:
    """Return every expert's [in, out] matrices, as views of the model's parameters."""
    return [matrix for parameter in model.parameters() if parameter.ndim == 3 for matrix in parameter]


def quantize_by_max(matrix: Tensor, exponent: Callable[[Tensor], Tensor]) -> Tensor:
    """Round an [in, out] matrix to MXFP4, with the scales that `exponent` picks."""
    blocks = matrix.unflatten(0, (-1, 32))
    grid = GRID.to(matrix.device)
    scale = exponent(blocks.abs().amax(1, keepdim=True)).clamp(-127, 127).exp2()
    nearest = grid[torch.bucketize(blocks.abs() / scale, (grid[1:] + grid[:-1]) / 2)]
    return (nearest * scale).copysign(blocks).flatten(0, 1)


def sequence_losses(model: GptOss, sequences: Tensor) -> Tensor:
    """Return the mean loss of each sequence, given [sequences, seq_len + 1] tokens."""
    return torch.stack(
        [F.cross_entropy(model(sequence[None, :-1])[0], sequence[1:]) for sequence in sequences]
    ).double()


@torch.no_grad()
def report_loss(args: argparse.Namespace, scratch: Path) -> None:
    """Print the held-out loss in bf16 and under each way to choose MXFP4's scales, beside the exact weights'."""
    source = open_source(args.source)
    if source.tokenizer is None:
        raise SystemExit(f"{args.source} has no tokenizer.")
    length = args.seq_len or source.rope.original_length
    texts = [path.read_text(encoding="utf-8-sig") for path in args.held_out]
    tokens = torch.tensor([token for ids in source.tokenizer.encode_batch(texts) for token in ids])
    sequences = tokens.unfold(0, length + 1, length)
    sequences = sequences[:: math.ceil(len(sequences) * length / args.tokens)].to(args.device)
    exact = load_model(args.source, args.device)
    base = sequence_losses(exact, sequences)
    matrices = expert_matrices(exact)
    print(f"{len(sequences)} sequences of {length} tokens. Unquantized loss: {base.mean():.4f} nats\n")
    print("| Weights | Experts' relative error | Loss | Rise | Standard error |\n| --- | --- | --- | --- | --- |")

    def report(label: str, model: GptOss) -> None:
        squares = sum((a - b).square().sum() for a, b in zip(expert_matrices(model), matrices, strict=True))
        error = math.sqrt(squares / sum(matrix.square().sum() for matrix in matrices))
        losses = sequence_losses(model, sequences)
        rise = (losses - base).mean()
        spread = (losses - base).std() / math.sqrt(len(sequences))
        print(f"| {label} | {error:.2%} | {losses.mean():.4f} | {rise:+.4f} | {spread:.4f} |")

    export(ExportConfig(source=args.source, out=str(scratch / "bf16"), precision="bf16"), lambda _: None)
    report("bf16", load_model(scratch / "bf16", args.device))
    export(ExportConfig(source=args.source, out=str(scratch / "mxfp4"), format="hf_mxfp4"), lambda _: None)
    model = load_model(scratch / "mxfp4", args.device)
    report("MXFP4, least-error scales", model)
    for label, exponent in MAX_BASED.items():
        for target, matrix in zip(expert_matrices(model), matrices, strict=True):
            target.copy_(quantize_by_max(matrix, exponent))
        report(f"MXFP4, exponent {label}", model)


def resident_bytes(field: str) -> int:
    """Return a size from /proc/self/status. Unlike ru_maxrss, it does not start from the parent process's."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measured_export(settings: ExportConfig) -> tuple[float, int]:
    """Export, and return the CPU seconds and the peak of resident memory above what the libraries take."""
    before = resident_bytes("VmRSS")
    began = time.process_time()
    export(settings, lambda _: None)
    return time.process_time() - began, resident_bytes("VmHWM") - before


def report_memory(args: argparse.Namespace, scratch: Path) -> None:
    """Print the size, the memory and the time of four exports of a random model."""
    weights = RandomWeights(MEMORY_MODEL, RopeScaling(4096, 4096), 0)
    source = scratch / "source"
    source.mkdir()
    write_json(source / CONFIG_FILE, huggingface.write_config(weights.config, weights.rope, packed=False))
    writer = WeightWriter(weights, map_tensors(weights.config, huggingface.TENSOR_NAMES), torch.float32)
    writer.write(source, shard_bytes=2**32, with_index=True, metadata={}, report=print)
    train_bpe(["GGUF needs a tokenizer. " * 2], 300).save(source)
    count = sum(declared.size for declared in parameter_declarations(weights.config).values())
    print(f"{count:,} parameters, {torch.get_num_threads()} threads, shard_gib={args.shard_gib}\n")
    print("| Export | Written | Largest shard | Peak memory | CPU seconds |\n| --- | --- | --- | --- | --- |")
    for name, format in (("source", "hf"), ("source", "hf_mxfp4"), ("hf_mxfp4", "hf"), ("hf_mxfp4", "gguf")):
        out = scratch / (format if name == "source" else f"{name}-{format}")
        settings = ExportConfig(source=str(scratch / name), out=str(out), format=format, shard_gib=args.shard_gib)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(measured_export, settings).result()
        sizes = [path.stat().st_size for path in out.iterdir() if path.suffix in (".safetensors", ".gguf")]
        amounts = " | ".join(f"{size / 2**20:,.0f} MiB" for size in (sum(sizes), max(sizes), peak))
        print(f"| {'fp32' if name == 'source' else name} to {format} | {amounts} | {seconds:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?")
    parser.add_argument("held_out", nargs="*", type=Path)
    parser.add_argument("--tokens", type=int, default=131_072, help="the most to score, spread evenly over the text")
    parser.add_argument("--seq-len", type=int, help="default: the pretrained length")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--shard-gib", type=float, default=0.5)
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    if not args.memory and not args.held_out:
        parser.error("give a source and held-out text, or --memory")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        report = report_memory if args.memory else report_loss
        report(args, Path(scratch))


if __name__ == "__main__":
    main()
