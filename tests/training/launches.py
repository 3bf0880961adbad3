"""What several files of training tests share: launches, the settings that they leave, and exports."""

import contextlib
import json
from unittest import mock

import yaml

from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.tree import flatten
from gptoss_train.data.preparation.shard_builder import ShardBuilder
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.tools.export import export
from tests.support.runs import command


def launch(run, *overrides, name="train", count=1, fault=None):
    """Runs a command that has nothing but the run's folder and these overrides."""
    arguments = [f"run.dir='{run.dir}'", *overrides]
    fault = fault and [fault.__module__, fault.__name__]
    return run.ranks(count, command, name=name, arguments=arguments, fault=fault)[0]


def goes_on(run, *overrides, **options):
    result = launch(run, *overrides, **options)
    assert result["error"] is None
    return result["out"]


def settings_of(run):
    return dict(flatten(yaml.safe_load((run.dir / "config.yaml").read_text())))


def stages_of(run):
    return list(yaml.safe_load((run.dir / "config.yaml").read_text())["stages"])


@contextlib.contextmanager
def small_slices(may_tokenize=True, rows=None):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("gptoss_train.data.slices.MIN_SLICE_TOKENS", 600))
        if not may_tokenize:
            stack.enter_context(mock.patch.object(ShardBuilder, "_fill", side_effect=AssertionError("tokenized")))
        if rows:
            stack.enter_context(recording_rows(rows))
        yield


@contextlib.contextmanager
def recording_rows(path):
    def row(self, index, original=SequenceStream.sequence):
        found = original(self, index)
        with open(path, "a") as file:  # noqa: PTH123
            print(json.dumps([found.entry, found.tokens.tolist(), found.labels.tolist(), found.lengths]), file=file)
        return found

    with mock.patch.object(SequenceStream, "sequence", row):
        yield


SCORED = ["eval.tokens=512", "eval.retrieval.tasks=[]"]


def exported(source, out, format="hf", precision="auto"):
    export(
        ExportConfig(source=str(source), out=str(out), format=format, precision=precision),
        lambda _: None,
    )
    return out


LAYOUTS = [
    (2, ["parallel.zero_stage=1", "parallel.expert=2"]),
    (4, ["parallel.zero_stage=3", "parallel.expert=2", "memory.recompute=true"]),
    (2, ["parallel.zero_stage=2", "memory.offload_optimizer=true"]),
    (1, ["parallel.zero_stage=3"]),
]
