"""Tiny runs of the real `train` command, on the ranks of tests/support/ranks.py or in processes of their own."""

import contextlib
import hashlib
import importlib
import io
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.cli.main import run_command
from gptoss_train.errors import UserError
from gptoss_train.launcher import get_rank_info
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.terminal import redirect_warnings

GPTOSS = [sys.executable, "-m", "gptoss_train"]


def thorough(*values, **options):
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


# Steps 1-4 pretrain, and steps 5-7 extend.
TINY = {
    "model.vocab_size": 300, "model.hidden_size": 24, "model.intermediate_size": 16, "model.num_hidden_layers": 2,
    "model.head_dim": 8, "model.sliding_window": 16, "model.initializer_range": 0.05,
    "stages.pretrain.warmup": 0.05, "stages.pretrain.final_lr_ratio": 0.1, "stages.extend.final_lr_ratio": 0.1,
    "stages.pretrain.seq_len": 32, "stages.pretrain.batch_tokens": 128, "stages.pretrain.steps": 4,
    "stages.pretrain.lr": 1e-4, "stages.extend.seq_len": 128, "stages.extend.batch_tokens": 256,
    "stages.extend.steps": 3, "stages.extend.lr": 1e-4,
    "eval.tokens": 0, "run.sample_tokens": 0, "wandb.mode": "disabled", "checkpoint.keep": 99,
}  # fmt: skip
BLOCKS = ["model.hidden_size=32", "model.intermediate_size=32"]  # the least that MXFP4 can hold


def write_corpus(path, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aeinorst", k=rng.randint(2, 6))) for _ in range(60)]
    texts = (" ".join(rng.choices(words, k=rng.choice([4, 20, 150]))) for _ in range(120))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def command(name, arguments, fault=None):
    """Runs on each rank. `fault` is the module and name of a context manager to run inside, then its arguments."""
    out, error = io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.ExitStack() as stack:
        if not any("hydra." in each for each in arguments):
            # Hydra would compose the whole config a second time, only to look for hydra.mode in it.
            stack.enter_context(mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None))
        if name != "generate":  # whose output is its text alone
            stack.enter_context(redirect_warnings(lambda text: get_rank_info().rank or print(f"warning: {text}")))
        if fault:
            stack.enter_context(getattr(importlib.import_module(fault[0]), fault[1])(*fault[2:]))
        try:
            run_command(name, arguments)
        except UserError as refusal:
            error = str(refusal)
        except SystemExit as status:
            assert not status.code
    return {"out": out.getvalue(), "error": error}


@dataclass
class TinyRun:
    ranks: object
    corpus: Path
    dir: Path

    def arguments(self, *overrides):
        data = ["data=files", f"data.paths=['{self.corpus}']", f"data.cache_dir='{self.corpus.parent / 'cache'}'"]
        given = {override.split("=")[0] for override in overrides}
        if "init_from" in given and "init_from=null" not in overrides:  # the weights bring their own architecture
            given |= {key for key in TINY if key.startswith("model.")}
        base = [*data, *(f"{key}={value}" for key, value in TINY.items()), f"run.dir='{self.dir}'"]
        return [each for each in base if each.split("=")[0] not in given] + list(overrides)

    def attempt(self, *overrides, count=1, fault=None):
        """What rank 0 printed, and the refusal, which must be the same on every rank."""
        fault = fault and [fault[0].__module__, fault[0].__name__, *fault[1:]]
        first, *others = self.ranks(count, command, name="train", arguments=self.arguments(*overrides), fault=fault)
        assert all(other == {"out": "", "error": first["error"]} for other in others), others
        return first["out"], first["error"]

    def train(self, *overrides, **options):
        out, error = self.attempt(*overrides, **options)
        assert error is None, error
        return out

    def refusal(self, *overrides, **options):
        out, error = self.attempt(*overrides, **options)
        assert error is not None, out
        return error

    def checkpoint(self, step):
        return self.dir / "checkpoints" / f"step-{step:08d}"

    def saved_steps(self):
        return [int(path.name[5:]) for path in sorted((self.dir / "checkpoints").glob("step-" + "?" * 8))]

    def records(self, name="metrics"):
        return [json.loads(line) for line in (self.dir / f"{name}.jsonl").read_text().splitlines()]

    def curve(self):
        return [[row[key] for key in ("step", "stage", "loss", "grad_norm", "lr", "tokens")] for row in self.records()]

    def state(self, step):
        """The weights and the optimizer's state, as one flat tensor."""
        checkpoint = Checkpoint(self.checkpoint(step))
        sizes = {name: each.size for name, each in parameter_declarations(checkpoint.config).items()}
        parts = [checkpoint.read(name, 0, size) for name, size in sizes.items()]
        for kind in ("exp_avg", "exp_avg_sq", "momentum"):
            names = [name for name, kinds in checkpoint.manifest.optimizer_state.items() if kind in kinds]
            parts += [checkpoint.read(name, 0, sizes[name], kind) for name in names]
        return torch.cat(parts)

    def mean_gradients(self, step):
        """The optimizer's moving average of each parameter's gradient."""
        checkpoint = Checkpoint(self.checkpoint(step))
        declared = parameter_declarations(checkpoint.config)
        return {
            name: checkpoint.read(name, 0, declared[name].size, "momentum" if "momentum" in kinds else "exp_avg")
            for name, kinds in checkpoint.manifest.optimizer_state.items()
        }

    def snapshot(self):
        files = sorted(path for path in self.dir.rglob("*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest()) for path in files}
