"""The settings of each command besides `train`.

Everything that `gptoss prepare` takes: the settings of `train`, and this task's place in a job array.

Everything that `gptoss inspect` takes: a step, and a run or the settings of `train`.

Everything that `gptoss plan` takes: the settings of `train`, and the hardware to plan for.

Everything that `gptoss bench` takes: the settings of `plan`, and how much to measure.

The settings of `gptoss eval`.

The settings of `gptoss generate`.

The settings of `gptoss export`.

The settings of `gptoss plot`.

The settings of `gptoss compare`.
"""

import math
from dataclasses import dataclass, field

from gptoss_train.config import limits
from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.config.limits import ROW_TOKENS
from gptoss_train.config.model import RopeScaling
from gptoss_train.config.parallelism import AttentionConfig, MachineConfig
from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import check_choice, require_at_most, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_local_path, check_no_credentials


@dataclass(kw_only=True)
class ArrayConfig:
    task: int | None = None  # from 0
    tasks: int | None = None


@dataclass(kw_only=True)
class PrepareConfig(TrainConfig):
    array: ArrayConfig = field(default_factory=ArrayConfig)
    out: str | None = None  # a folder that stands alone, for data=tokens
    verify: bool = False  # read all prepared data against its checksums

    def check(self) -> None:
        super().check()
        check_local_path("out", self.out, "Write the folder here, and then copy it to the store.")
        if self.out == "":
            raise UserError("out is empty. Name the folder to write, or drop the setting.")
        task, tasks = self.array.task, self.array.tasks
        if (task, tasks) != (None, None) and (task is None or tasks is None or not 0 <= task < tasks):
            raise UserError(
                f"array.task={task} and array.tasks={tasks} do not name a task. Set both, and count from 0: "
                "with sbatch --array=0-7, array.task=$SLURM_ARRAY_TASK_ID array.tasks=8."
            )


@dataclass(kw_only=True)
class InspectConfig(TrainConfig):
    source: str | None = None  # a run, whose settings are then used; unset: those given here
    step: int = 1
    characters: int | None = None  # the most to print of each document; 0 lists them without their text

    def check(self) -> None:
        """With a source, the settings are checked once they are merged with its own."""
        if self.source is None:
            super().check()
        check_no_credentials("source", self.source)
        if self.step < 1:
            raise UserError(f"step={self.step} must be 1 or more.")
        if self.characters is not None and self.characters < 0:
            raise UserError(f"characters={self.characters} must be 0 or more.")


@dataclass(kw_only=True)
class ClusterConfig:
    gpus: int | None = None  # unset: the N of an experiment named ..._Nxh100, or else 8, or 1 on a CPU
    gpu: str | None = None  # unset: h100, or the GPU in the experiment's name, or cpu with device=cpu
    gpus_per_node: int = 8
    gpu_memory_gib: float | None = None  # unset: that GPU's
    host_memory_gib: float | None = None  # of a node; unset: 128 for each GPU, or this machine's with gpu=cpu
    tflops: float | None = None  # one device's rated matmul speed in bf16; unset: that GPU's
    memory_gb_per_second: float | None = None  # one device's rated memory speed; unset: that GPU's
    link_gbps: float | None = None  # within a node, in gigabits a second for each GPU; unset: that GPU's
    network_gbps: float = 400.0  # between nodes, in gigabits a second for each GPU
    efficiency: float | None = None  # the share of the rated FLOP/s that kernels reach; unset: one for each kind
    expert_imbalance: float | None = None  # the busiest rank's expert rows over the mean; unset: by the router
    days: float | None = None  # given, the plan also says what they would train
    price_per_gpu_hour: float | None = None  # given, it also gives the cost, in the same currency

    def check(self) -> None:
        require_positive(
            "cluster", self, "gpus", "gpus_per_node", "gpu_memory_gib", "host_memory_gib", "network_gbps", "efficiency"
        )
        require_positive("cluster", self, "tflops", "memory_gb_per_second", "link_gbps", "days", "price_per_gpu_hour")
        require_at_most("cluster", self, limits.RANKS, "gpus", "gpus_per_node")
        require_range("cluster", self, 0, 1, "efficiency")
        require_range("cluster", self, 0, 36_500, "days")
        require_range("cluster", self, 1, math.inf, "expert_imbalance")


@dataclass(kw_only=True)
class PlanConfig(TrainConfig):
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    out: str | None = None  # a JSON file for the results

    def check(self) -> None:
        super().check()
        self.cluster.check()
        if self.out == "":
            raise UserError("out is empty. Name a file, as in out=result.json, or drop the setting.")
        check_local_path("out", self.out)


@dataclass(kw_only=True)
class TrialConfig:
    layouts: int = 0  # also try this many of the planner's best layouts
    fit: bool = False  # if the configured layout cannot run here, take the planner's, on as many layers as fit
    steps: int = 3  # each stage is timed at least this often
    seconds: float = 3.0  # and for at least this long
    micro_batches: int = 4  # a step with more is timed with this many and with one, and scaled
    timeout_minutes: float = 20.0  # for one layout

    def check(self) -> None:
        require_range("bench", self, 0, math.inf, "layouts", "seconds")
        require_positive("bench", self, "steps", "timeout_minutes")
        require_at_most("bench", self, limits.BATCH_ROWS, "steps", "micro_batches")
        require_range("bench", self, 2, math.inf, "micro_batches")


@dataclass(kw_only=True)
class BenchConfig(PlanConfig):
    bench: TrialConfig = field(default_factory=TrialConfig)

    def timed_stages(self, start: RopeScaling | None) -> list[Stage]:
        """Those that `train` would run."""
        stages = self.resolved_stages(start)
        return stages[: list(self.stages).index(self.run.until) + 1] if self.run.until else stages

    def check(self) -> None:
        super().check()
        self.bench.check()


@dataclass(kw_only=True)
class EvalCommandConfig(MachineConfig):
    source: str | None = None
    out: str | None = None  # a JSON file; unset: the results are only printed
    seq_len: int | None = None  # unset: the longest that the source was trained on
    yarn_factor: float | None = None  # unset: the source's
    held_out: list[str] = field(default_factory=list)  # names of data sources; empty: those of the source's stage
    eval: EvalSuiteConfig = field(default_factory=EvalSuiteConfig)
    data: DataConfig = field(default_factory=DataConfig)  # naming no text: the run's own
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)  # with no name: the source's own

    def check(self) -> None:
        """`data` is checked later, once it is merged with the run's."""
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
        if self.seq_len is not None and not 2 <= self.seq_len <= ROW_TOKENS:
            raise UserError(f"seq_len={self.seq_len} must be 2 or more, and at most {ROW_TOKENS:,}.")
        check_yarn_factor(self.yarn_factor)


def check_yarn_factor(factor: float | None) -> None:
    if factor is not None and not 1 <= factor < math.inf:
        raise UserError(f"yarn_factor={factor} must be 1 or more. 1 is plain RoPE.")


@dataclass(kw_only=True)
class GenerateConfig:
    source: str | None = None
    prompt: str = ""  # empty: the model begins a document of its own
    prompt_file: str | None = None  # UTF-8 text, in place of `prompt`
    max_tokens: int = 128
    temperature: float = 0.8  # 0 is greedy
    top_p: float = 0.95
    seed: int = 0
    ignore_eos: bool = False  # go on past the end of a document
    yarn_factor: float | None = None  # unset: the source's
    device: str = "auto"
    precision: str = "auto"
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)  # with no name: the source's own
    message: str = ""  # a user's, which the model answers; in place of `prompt`
    system: str = ""  # instructions that go before the message
    attention: AttentionConfig = field(default_factory=AttentionConfig)

    def check(self) -> None:
        if not self.source:
            raise UserError("source is not set. Name the weights to sample, as in source=runs/tiny-quickstart.")
        if not 1 <= self.max_tokens <= ROW_TOKENS:
            raise UserError(f"max_tokens={self.max_tokens} must be 1 or more, and at most {ROW_TOKENS:,}.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature={self.temperature} must be 0 or more. 0 is greedy.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} must be above 0 and at most 1. For greedy text use temperature=0.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"seed={self.seed} must be 0 or more, and below 2^63.")
        check_yarn_factor(self.yarn_factor)
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_choice("precision", self.precision, ("auto", "bf16", "fp32"))
        self.attention.check()
        self.tokenizer.check()
        check_local_path("prompt_file", self.prompt_file)


@dataclass(kw_only=True)
class ExportConfig:
    source: str | None = None
    out: str | None = None
    format: str = "hf"  # hf, hf_mxfp4, original, gguf or gguf_mxfp4
    precision: str = "auto"  # of all that is not MXFP4; auto: bf16 beside MXFP4, or else lossless
    shard_gib: float = 4.0  # the most that one file holds, unless a single tensor is larger
    overwrite: bool = False
    average_with: list[str] = field(default_factory=list)  # further sources, which count as much as the first

    @property
    def is_mxfp4(self) -> bool:
        return self.format not in ("hf", "gguf")

    @property
    def is_gguf(self) -> bool:
        return self.format.startswith("gguf")

    def check(self) -> None:
        if not self.source:
            raise UserError("source is not set. Name the weights to export, as in source=runs/tiny-quickstart.")
        if not self.out:
            raise UserError("out is not set. Name the folder to write, as in out=exported.")
        check_no_credentials("source", self.source, *self.average_with)
        check_local_path("out", self.out, "Export to a folder, and then copy that to the store.")
        if not all(self.average_with):
            raise UserError("average_with has an empty name. Write 'average_with=[runs/b,runs/c]'.")
        check_choice("format", self.format, ("hf", "hf_mxfp4", "original", "gguf", "gguf_mxfp4"))
        check_choice("precision", self.precision, ("auto", "bf16", "fp32"))
        if not self.shard_gib > 0:
            raise UserError(f"shard_gib={self.shard_gib} must be greater than 0.")


@dataclass(kw_only=True)
class PlotConfig:
    source: str | None = None  # a run folder, or a JSON file that `eval` wrote
    out: str | None = None  # a folder; unset: RUN/plots, or NAME-plots beside NAME.json

    def check(self) -> None:
        if not self.source:
            raise UserError("source is not set. Name the run to draw, as in source=runs/tiny-quickstart.")
        check_local_path("out", self.out)


@dataclass(kw_only=True)
class CompareConfig:
    sources: list[str] = field(default_factory=list)  # run folders, or folders of runs such as a sweep's
    out: str = "comparison"  # the folder for the pictures

    def check(self) -> None:
        if not self.sources or not all(self.sources):
            raise UserError("sources names no run. Write 'sources=[runs/a,runs/b]', or 'sources=[FOLDER]' for a sweep.")
        if not self.out:
            raise UserError("out is empty. Name the folder for the pictures, as in out=comparison.")
        check_local_path("out", self.out)
