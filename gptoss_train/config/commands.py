"""The settings of each command besides `train`.

`prepare`, `inspect`, `plan` and `bench` take all the settings of `train` and a few more, so that the same overrides
mean the same run in each. The other commands work on weights or on run folders, and have settings of their own.
"""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt, Interval, Le

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.parallelism import AttentionConfig, DeviceName, MachineConfig, Precision
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import (
    FINITE,
    MAX_BATCH_SIZE,
    MAX_SEQ_LEN,
    Hint,
    NonNegativeFloat,
    NonNegativeInt,
    OneOf,
    PositiveFloat,
    RankCount,
    Seed,
    SequenceLength,
    YarnFactor,
    check_fields,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_local_path, check_no_credentials


@dataclass(kw_only=True)
class ArrayConfig:
    """Which task of a job array, such as Slurm's, this process is. Each task tokenizes a part of the data."""

    task: int | None = None
    """This task's number, counted from 0."""
    tasks: int | None = None
    """The number of tasks."""

    def check(self) -> None:
        """Refuse unless both fields are unset, or together name one task."""
        if self.task is None and self.tasks is None:
            return
        if self.task is None or self.tasks is None or not 0 <= self.task < self.tasks:
            raise UserError(
                f"array.task={self.task} and array.tasks={self.tasks} do not name a task. Set both, and count from 0: "
                "with sbatch --array=0-7, array.task=$SLURM_ARRAY_TASK_ID array.tasks=8."
            )


@dataclass(kw_only=True)
class PrepareConfig(TrainConfig):
    """The settings of `gptoss prepare`."""

    array: ArrayConfig = field(default_factory=ArrayConfig)
    out: str | None = None
    """A new or empty folder for a self-contained copy of the prepared data, which `data=tokens` can train on."""
    verify: bool = False
    """Whether to read all the prepared data and verify its checksums."""

    def check(self) -> None:
        """Refuse what `train` would, and a bad `out` or `array`."""
        super().check()
        check_local_path("out", self.out, "Write the folder here, and then copy it to the store.")
        if self.out == "":
            raise UserError("out is empty. Name the folder to write, or drop the setting.")
        self.array.check()


@dataclass(kw_only=True)
class InspectConfig(TrainConfig):
    """The settings of `gptoss inspect`."""

    source: str | None = None
    """A run folder, whose stored settings are then used. Of the settings of `train`, only `data` keys may be given with
    it, to say where the run's data has moved. If unset, the settings are those that `train` would take from this
    command line."""
    step: Annotated[int, Ge(1)] = 1
    """The step whose batch is printed, counted from 1 across the stages."""
    characters: NonNegativeInt | None = None
    """The most characters to print of each document. 0 lists the documents without their text."""

    def check(self) -> None:
        """Refuse bad settings. With a source, those of `train` are checked later, once merged with the run's."""
        if self.source is None:
            super().check()
        check_no_credentials("source", self.source)
        check_fields(self, only=["step", "characters"])


@dataclass(kw_only=True)
class ClusterConfig:
    """The hardware to plan for. `gptoss bench` finds the ranks, the nodes, the GPU and the memory sizes by itself."""

    gpus: RankCount | None = None
    """The number of ranks in all. If unset, it is the N of an experiment named `..._Nxh100`, or else 8, or 1 on a
    CPU or for the experiments for one GPU. `bench` counts the ranks that it runs on."""
    gpu: str | None = None
    """The kind of GPU: `h100`, `h100_pcie`, `h100_nvl`, `h200`, `h200_nvl`, `b200`, `gb200`, `b300`, `a100`,
    `a100_40gb`, `l40s`, `rtx_4090` or `cpu`. If unset, it is `cpu` with `device=cpu`, or the GPU that the experiment
    is made for, or else `h100`. `bench` detects the GPU."""
    gpus_per_node: RankCount = 8
    """The number of GPUs that share NVLink. For a GB200 rack, give the number in the rack."""
    gpu_memory_gib: PositiveFloat | None = None
    """The memory of one GPU. If unset, it is that of `cluster.gpu`. For a GPU that is not listed, name the nearest
    and set this."""
    host_memory_gib: PositiveFloat | None = None
    """The host memory of one node. If unset, it is 128 for each GPU, or this machine's with `cluster.gpu=cpu`."""
    tflops: PositiveFloat | None = None
    """One device's rated matmul speed in bf16. If unset, it is that of `cluster.gpu`."""
    memory_gb_per_second: PositiveFloat | None = None
    """One device's rated memory bandwidth. If unset, it is that of `cluster.gpu`."""
    link_gbps: PositiveFloat | None = None
    """The bandwidth within a node, in gigabits a second for each GPU. If unset, it is that of `cluster.gpu`."""
    network_gbps: PositiveFloat = 400.0
    """The bandwidth between nodes, in gigabits a second for each GPU."""
    efficiency: Annotated[float, Interval(gt=0, le=1)] | None = None
    """The share of the rated FLOP/s that all matmuls and attention reach. If unset, each kernel has its own share on
    each GPU."""
    expert_imbalance: Annotated[float, Ge(1), FINITE] | None = None
    """Under expert parallelism, the tokens routed to the busiest rank divided by the mean. If unset, it is 1.25, or
    more for a router that is expected to be uneven."""
    days: Annotated[float, Gt(0), Le(36_500)] | None = None
    """A budget of days. If it is set, the plan also says how many tokens they would train."""
    price_per_gpu_hour: PositiveFloat | None = None
    """The price of a GPU hour. If it is set, the plan also gives each layout's cost, in the same currency."""


@dataclass(kw_only=True)
class PlanConfig(TrainConfig):
    """The settings of `gptoss plan`."""

    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    out: str | None = None
    """A JSON file for the results. In a sweep, each job adds its overrides to the file's name."""

    def check(self) -> None:
        """Refuse what `train` would, and a bad `cluster` or `out`."""
        super().check()
        check_fields(self.cluster, "cluster")
        if self.out == "":
            raise UserError("out is empty. Name a file, as in out=result.json, or drop the setting.")
        check_local_path("out", self.out)


@dataclass(kw_only=True)
class TrialConfig:
    """How much `gptoss bench` measures."""

    layouts: NonNegativeInt = 0
    """The number of the planner's best layouts (ZeRO stage, parallel degrees and micro-batch size) to try, besides the
    configured one."""
    fit: bool = False
    """Whether to take the planner's best layout if the configured one cannot run on these ranks, or is not expected to
    fit. If the model is too large as well, as many of its layers as fit are timed."""
    steps: Annotated[int, Gt(0), Le(MAX_BATCH_SIZE)] = 3
    """The fewest steps for which each stage is timed."""
    seconds: NonNegativeFloat = 3.0
    """The shortest time for which each stage is timed."""
    micro_batches: Annotated[int, Ge(2), Le(MAX_BATCH_SIZE)] = 4
    """The most micro-batches in a timed step. A larger step's time is extrapolated from steps with this many
    micro-batches and with one."""
    timeout_minutes: PositiveFloat = 20.0
    """The time limit for one layout."""


@dataclass(kw_only=True)
class BenchConfig(PlanConfig):
    """The settings of `gptoss bench`."""

    bench: TrialConfig = field(default_factory=TrialConfig)

    def timed_stages(self, start: RopeScaling | None) -> list[Stage]:
        """Return the stages that `train` would run, up to `run.until`. `start` is the RoPE scaling of `init_from`."""
        stages = self.resolved_stages(start)
        if not self.run.until:
            return stages
        last = list(self.stages).index(self.run.until)
        return stages[: last + 1]

    def check(self) -> None:
        """Refuse what `plan` would, and a bad `bench`."""
        super().check()
        check_fields(self.bench, "bench")


@dataclass(kw_only=True)
class EvalCommandConfig(MachineConfig):
    """The settings of `gptoss eval`."""

    source: str | None = None
    """The weights to score, which must be given: a run folder, a checkpoint, a Hugging Face folder or Hub id, a
    peft adapter, or a folder in OpenAI's original format. A folder may be in an object store."""
    out: str | None = None
    """A JSON file for the results, which are always printed. A sweep puts each job's file in a subfolder."""
    seq_len: SequenceLength | None = None
    """The number of tokens in a sequence. A longer document is cut into several. If unset, it is the longest length
    that the source was trained on."""
    yarn_factor: YarnFactor | None = None
    """YaRN's scale, where 1 is plain RoPE. If unset, it is the source's. YaRN's original length stays the pretrained
    one. Weights with plain RoPE get the betas that a context extension would give them."""
    held_out: list[str] = field(default_factory=list)
    """The names of the data sources to score, such as `[main,long]`. If empty, they are those of the stage that the
    weights come from."""
    eval: EvalSuiteConfig = field(default_factory=EvalSuiteConfig)
    data: DataConfig = field(default_factory=DataConfig)
    """The text to score, with the keys of `train`. If it names no text, the run's own held-out text is scored."""
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    """The tokenizer for weights that came without one, with the keys of `train`."""

    def check(self) -> None:
        """Refuse bad settings. `data` is checked later, once it is merged with the run's."""
        if not self.source:
            raise UserError("source is not set. Name the weights to score, as in source=runs/tiny-quickstart.")
        check_no_credentials("source", self.source)
        check_local_path("out", self.out)
        check_local_path("data.cache_dir", self.data.cache_dir)
        super().check()
        self.eval.check()
        self.tokenizer.check()
        if not self.eval.is_enabled:
            raise UserError("eval.tokens=0 leaves nothing to measure. Raise it, or name some eval.tasks.")


@dataclass(kw_only=True)
class GenerateConfig:
    """The settings of `gptoss generate`."""

    source: str | None = None
    """The weights to sample from, which must be given. It takes the same forms as in `eval`."""
    prompt: str = ""
    """The text to continue. It needs no quoting for Hydra. If it is empty, the model begins a document."""
    prompt_file: str | None = None
    """A UTF-8 file in place of `prompt`, for a prompt that is too long for a command line. It is not echoed."""
    max_tokens: Annotated[int, Ge(1), Le(MAX_SEQ_LEN)] = 128
    """The most tokens to generate. The KV cache for the prompt and this many tokens is allocated at the start."""
    temperature: Annotated[float, Ge(0), FINITE, Hint("0 is greedy.")] = 0.8
    """The sampling temperature. 0 is greedy."""
    top_p: Annotated[float, Interval(gt=0, le=1), Hint("For greedy text use temperature=0.")] = 0.95
    """Nucleus sampling: sample from the smallest set of likeliest tokens whose probabilities add up to this."""
    seed: Seed = 0
    """The seed of the sampling. The same seed gives the same text."""
    ignore_eos: bool = False
    """Whether to go on past the tokens that end a document or an answer."""
    yarn_factor: YarnFactor | None = None
    """YaRN's scale, as in `eval`. If unset, it is the source's."""
    device: DeviceName = "auto"
    """The kind of device. Generation runs on a single one. `auto` takes a GPU if there is one."""
    precision: Precision = "auto"
    """The type to compute in. `auto` is bf16 on a GPU and fp32 on a CPU."""
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    """The tokenizer for weights that came without one, with the keys of `train`."""
    message: str = ""
    """A user's message for the model to answer, in place of `prompt`. It goes through the chat template. In gpt-oss's
    harmony format, only the answer goes to standard output, and the reasoning goes to standard error."""
    system: str = ""
    """Instructions that go before `message`."""
    attention: AttentionConfig = field(default_factory=AttentionConfig)

    def check(self) -> None:
        """Refuse a missing source, and values that are out of range."""
        if not self.source:
            raise UserError("source is not set. Name the weights to sample, as in source=runs/tiny-quickstart.")
        check_fields(self)
        check_fields(self.attention, "attention")
        self.tokenizer.check()
        check_local_path("prompt_file", self.prompt_file)


@dataclass(kw_only=True)
class MergeScoreConfig:
    """How `gptoss export` scores a merge of the experts' adapters into MXFP4. No other export is scored."""

    tokens: Annotated[int, Ge(1)] = 262_144
    """The most tokens that each of the three models is scored on, rounded up to whole sequences."""
    seq_len: SequenceLength | None = None
    """The number of tokens in a sequence. If unset, it is the longest length that the source was trained on."""
    device: DeviceName = "auto"
    """The kind of device. Scoring runs on a single one. `auto` takes a GPU if there is one."""


@dataclass(kw_only=True)
class ExportConfig:
    """The settings of `gptoss export`."""

    source: str | None = None
    """The weights to export, which must be given. It takes the same forms as in `eval`."""
    out: str | None = None
    """The local folder to write, which must be given."""
    format: Annotated[str, OneOf("hf", "hf_mxfp4", "original", "gguf", "gguf_mxfp4", "peft")] = "hf"
    """The format: Hugging Face's, OpenAI's original one, llama.cpp's, or with `peft` an adapter for a base. Every other
    format merges any adapters. `hf_mxfp4`, `original` and `gguf_mxfp4` quantize the experts to MXFP4."""
    precision: Precision = "auto"
    """The dtype of the tensors that are not in MXFP4. With `hf`, `gguf` and `peft`, `auto` loses nothing: it is bf16
    if every value fits, and otherwise fp32, with bf16 for each matrix that fits. With the other formats it is bf16, as
    in OpenAI's weights. After a quantized stage `auto` is always that stage's precision."""
    shard_gib: Annotated[float, Gt(0)] = 4.0
    """The largest size of one file, in GiB. A larger tensor gets a file to itself."""
    overwrite: bool = False
    """Whether `out` may hold files. An earlier export's model and tokenizer files are then replaced, and other files
    stay. The export is refused if you have added or edited a template, a tokenizer's file or `generation_config.json`
    there. A GGUF or peft export does not replace a model in another format, nor the reverse. The source, a checkpoint,
    and a model that another tool saved are never replaced."""
    average_with: list[str] = field(default_factory=list)
    """Further weights, in the forms of `source`. The export is then the unweighted mean of these and `source`."""
    base: str | None = None
    """The weights that the source's adapters were trained on, in the forms of `source`. `format=peft` names them, and
    holds all that differs from them. If unset, they are the run's `init_from`, or the base of an adapter."""
    score: MergeScoreConfig = field(default_factory=MergeScoreConfig)
    data: DataConfig = field(default_factory=DataConfig)
    """The text on which a merge into MXFP4 is scored, with the keys of `train`. If it names no text, that is the run's
    own held-out text."""

    @property
    def is_mxfp4(self) -> bool:
        """Whether the format stores the experts in MXFP4."""
        return self.format not in ("hf", "gguf", "peft")

    @property
    def is_gguf(self) -> bool:
        """Whether the format is one of llama.cpp's."""
        return self.format.startswith("gguf")

    def check(self) -> None:
        """Refuse a missing or misplaced path, and values that are out of range."""
        if not self.source:
            raise UserError("source is not set. Name the weights to export, as in source=runs/tiny-quickstart.")
        if not self.out:
            raise UserError("out is not set. Name the folder to write, as in out=exported.")
        check_no_credentials("source", self.source, *self.average_with)
        check_no_credentials("base", self.base)
        check_local_path("data.cache_dir", self.data.cache_dir)
        check_local_path("out", self.out, "Export to a folder, and then copy that to the store.")
        if not all(self.average_with):
            raise UserError("average_with has an empty name. Write 'average_with=[runs/b,runs/c]'.")
        if self.average_with and self.format == "peft":
            raise UserError(
                "format=peft cannot take average_with, since a mean of adapters is no adapter of their rank. "
                "Use format=hf or format=gguf."
            )
        check_fields(self)
        check_fields(self.score, "score")


@dataclass(kw_only=True)
class PlotConfig:
    """The settings of `gptoss plot`."""

    source: str | None = None
    """What to draw, which must be given: a run folder, or a JSON file that `eval` wrote."""
    out: str | None = None
    """The folder for the PNG files. If unset, it is `RUN/plots`, or `NAME-plots` beside `NAME.json`."""

    def check(self) -> None:
        """Refuse a missing source, and an `out` in an object store."""
        if not self.source:
            raise UserError("source is not set. Name the run to draw, as in source=runs/tiny-quickstart.")
        check_local_path("out", self.out)


@dataclass(kw_only=True)
class CompareConfig:
    """The settings of `gptoss compare`."""

    sources: list[str] = field(default_factory=list)
    """What to compare, which must be given: run folders, or folders of runs such as a sweep's."""
    out: str = "comparison"
    """The folder for the PNG files."""

    def check(self) -> None:
        """Refuse missing sources, and an `out` that is empty or in an object store."""
        if not self.sources or not all(self.sources):
            raise UserError("sources names no run. Write 'sources=[runs/a,runs/b]', or 'sources=[FOLDER]' for a sweep.")
        if not self.out:
            raise UserError("out is empty. Name the folder for the pictures, as in out=comparison.")
        check_local_path("out", self.out)
