"""`gptoss reshape`: write starting weights of another shape, as a Hugging Face folder.

The changes come in this order: the windows and the clamp, the experts, and the layers. The package `reshaping` has each
of them, and the folder is written as an export is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from gptoss_train import terminal
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.config.reshape import ReshapeConfig
from gptoss_train.convert import huggingface
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.convert.dense import DenseModel
from gptoss_train.convert.dense_config import WIDE_SWIGLU_LIMIT
from gptoss_train.convert.merge_record import record_merged
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.tensor_mapping import map_tensors
from gptoss_train.convert.unbiased import RoundToBf16Unbiased
from gptoss_train.convert.writer import WeightWriter, choose_lossless_dtypes, is_exact_in_mxfp4
from gptoss_train.engine.machine import Machine, set_up_machine
from gptoss_train.errors import UserError
from gptoss_train.formatting import GIB
from gptoss_train.launcher import get_rank_info
from gptoss_train.loading.inference import inference_spec, quantized_dtype, refuse_non_finite
from gptoss_train.loading.merged import list_merged_matrices
from gptoss_train.loading.sources import ModelSource
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.spec import ModelSpec, Reconfigure
from gptoss_train.model.weights import Weights
from gptoss_train.reshaping.calibration import FitPlan, fit_model
from gptoss_train.reshaping.experts import CopiedExperts, SelectedExperts
from gptoss_train.reshaping.layers import DeeperWeights
from gptoss_train.reshaping.layerwise import LayerwiseModel
from gptoss_train.reshaping.ranking import choose_best_experts, measure_expert_use
from gptoss_train.reshaping.shape import change_attention_and_clamp, choose_target, describe_changes
from gptoss_train.reshaping.source import open_gpt_oss_or_dense
from gptoss_train.reshaping.text import ReshapeText, read_text
from gptoss_train.run.directory import RunDir, list_checkpoints
from gptoss_train.tools.export_folder import ExportFolder
from gptoss_train.tools.export_sidecars import load_tokenizer_if_readable, write_config_and_sidecars


def reshape(settings: ReshapeConfig, report: Callable[[str], None] = terminal.write) -> None:
    """Reshape `settings.source` into `settings.out`, and tell `report` of the progress and of what has changed."""
    settings.check()
    if get_rank_info().size > 1:
        raise UserError("`gptoss reshape` runs in one process. Start it without torchrun.")
    destination = ExportFolder(ExportConfig(source=settings.source, out=settings.out, overwrite=settings.overwrite))
    destination.check()
    if RunDir(destination.path).identity_file.exists() or list_checkpoints(destination.path):
        raise UserError(
            f"out={destination.path} is a run folder, so init_from would take its checkpoints. Name another."
        )
    source = open_gpt_oss_or_dense(
        str(settings.source),
        settings.data.cache,
        check=lambda config, is_dense: _check_shape(config, settings, is_dense),
    )
    destination.check_spares_base(source)

    job = _prepare(source, settings, report)
    if job.text.held_out:
        # The source is scored first, so that a device that cannot run it is found before anything is written.
        loss_before = job.score("the source", job.original)
    reshaped = job.make_weights()
    try:
        job.write(reshaped, destination)
    except OSError as error:
        raise UserError(f"Writing out={destination.path} failed: {error}") from None
    if job.text.held_out:
        loss_after = job.score("the result", PublishedModel(destination.path))
        tokens = sum(int((sequence.labels >= 0).sum()) for sequence in job.text.held_out)
        report(f"The held-out loss on {tokens:,} tokens is {loss_before:.4f} before, and {loss_after:.4f} after.")


def _check_shape(source: ModelConfig, settings: ReshapeConfig, is_dense: bool) -> ModelConfig:
    """Return the architecture that is asked for. Refuse it if it is impossible, or needs text and has none."""
    target = choose_target(source, settings.model, is_dense)
    if target.num_local_experts < source.num_local_experts and not settings.data.named_sources:
        raise UserError(
            f"model.num_local_experts={target.num_local_experts} cuts some of the source's {source.num_local_experts} "
            "experts, which are ranked on your text. Name it, as in data=files 'data.paths=[books]'."
        )
    return target


@dataclass(frozen=True)
class _Job:
    """A reshaping whose settings have passed every check.

    Attributes:
        original: The source's function, in the parameters of gpt-oss as published.
        reconfigured: Its architecture with the new windows and the new clamp.
        target: The architecture with all the changes.
    """

    source: ModelSource
    original: ModelSpec
    reconfigured: ModelConfig
    target: ModelConfig
    fit_plan: FitPlan
    text: ReshapeText
    settings: ReshapeConfig
    report: Callable[[str], None]

    @cached_property
    def machine(self) -> Machine:
        """The device that the model runs on. Without text, none is ever set up."""
        machine = set_up_machine(MachineConfig(device=self.settings.device, compile=False))
        machine.verify_attention(self.original.config)
        return machine

    def make_weights(self) -> ModelSpec:
        """Return the reshaped model, after running the source on the text wherever that decides anything."""
        spec = self._fit(self.original).with_transforms(Reconfigure(self.reconfigured))
        spec = ModelSpec(self._change_experts(spec))
        return ModelSpec(DeeperWeights(spec, self.target.num_hidden_layers))

    def write(self, reshaped: ModelSpec, destination: ExportFolder) -> None:
        """Write the model with the source's tokenizer, chat templates and sampling defaults."""
        weights = ExportableWeights(refuse_non_finite(reshaped), "hf")
        tokenizer = load_tokenizer_if_readable(self.source, self.report)
        for note in weights.serving_notes(tokenizer):
            self.report(f"note: {note}")
        writer = self._make_writer(weights)

        # A layer may have moved, so the record goes by the names within a layer.
        merged_kinds = {_name_in_layer(name) for name in list_merged_matrices(self.source)}
        unpacked = {mapping.parameter for mapping in writer.mappings if not mapping.packed}
        merged = {name for name in unpacked if _name_in_layer(name) in merged_kinds}
        with destination.staging(writer.total_bytes) as staging:
            write_config_and_sidecars(staging, self.source, tokenizer, writer, is_original=False)
            if isinstance(self.source, DenseModel):
                self.source.pin_tokenizer_class(staging)
            writer.write(
                staging,
                shard_bytes=self.settings.shard_gib * GIB,
                with_index=True,
                metadata=destination.record_sidecars(staging) | record_merged(merged),
                report=self.report,
            )
        self.report(f"Wrote {destination.path} ({writer.describe()}). Train it with init_from={destination.path}")

    def score(self, name: str, weights: Weights) -> float:
        """Return a model's loss on the held-out text."""
        progress = self._make_progress(f"Scoring {name}")
        return LayerwiseModel(weights, self.text.held_out, self.machine, progress).compute_loss()

    def _fit(self, spec: ModelSpec) -> ModelSpec:
        """Fit a model that was dense to its new window and clamp, if there is text."""
        if self.fit_plan and not self.text.training:
            self.report("note: with data=, the weights are fitted to the window and the clamp, and lose far less.")
            return spec
        if spec.config.swiglu_limit == WIDE_SWIGLU_LIMIT != self.target.swiglu_limit and not self.fit_plan.limit:
            self.report("note: these experts cannot be fitted to the clamp. Starting from the dense model loses less.")
        if not self.fit_plan:
            return spec
        progress = self._make_progress("Fitting to the window and the clamp")
        return fit_model(spec, self.fit_plan, self.text.training, self.machine, progress)

    def _change_experts(self, spec: ModelSpec) -> Weights:
        """Cut or copy the experts."""
        config = spec.config
        experts = self.target.num_local_experts
        top = self.target.num_experts_per_tok
        if experts > config.num_local_experts:
            return CopiedExperts(spec, experts, top, self.settings.seed)
        if experts == config.num_local_experts:
            return SelectedExperts(spec, [range(experts)] * config.num_hidden_layers, top)

        use = measure_expert_use(spec, self.text.training, self.machine, self._make_progress("Ranking the experts"))
        kept = choose_best_experts(use.contributions, experts)
        for layer, layer_experts in enumerate(kept):
            share = use.counts[layer, layer_experts].sum() / use.counts[layer].sum()
            names = " ".join(map(str, layer_experts))
            self.report(f"  Layer {layer} keeps the experts that had {share:.0%} of the choices: {names}")
        return SelectedExperts(spec, kept, top)

    def _make_writer(self, weights: ExportableWeights) -> WeightWriter:
        """Return a writer that keeps the experts in MXFP4 if the source has them so, and if that changes no value."""
        mappings = map_tensors(weights.config, huggingface.TENSOR_NAMES)
        was_rounded = bool(weights.packed) or quantized_dtype(self.source) is not None
        # transformers' MXFP4 experts ignore `swiglu_alpha`.
        may_pack = was_rounded and weights.config.swiglu_alpha == ModelConfig.swiglu_alpha
        self.report("Finding the smallest types that hold the values")
        if may_pack and is_exact_in_mxfp4(weights, mappings):
            mappings = [mapping.as_packed() for mapping in mappings]
        elif may_pack:
            self.report(
                "note: MXFP4 cannot hold these copies of the experts, so they are unpacked. 2, 4 or 8 would fit."
            )

        precision = self.settings.precision
        if precision != "auto":
            return WeightWriter(weights, mappings, torch.bfloat16 if precision == "bf16" else torch.float32)
        unpacked = [mapping for mapping in mappings if not mapping.packed]
        return WeightWriter(weights, mappings, *choose_lossless_dtypes(weights, unpacked))

    def _make_progress(self, task: str) -> Callable[[str], None]:
        """Announce a pass of the model, and return a function that reports how far it has come."""
        self.report(f"{task}, on {self.machine.describe()}")
        return terminal.throttle(lambda place: self.report(f"  {place}"))


def _prepare(source: ModelSource, settings: ReshapeConfig, report: Callable[[str], None]) -> _Job:
    """Check the shape, say what will change, and read the text."""
    is_dense = isinstance(source, DenseModel)
    merged = merge_adapters(inference_spec(source))
    if settings.precision == "bf16":
        merged = merged.with_transforms(RoundToBf16Unbiased(list_merged_matrices(source)))
    exportable = ExportableWeights(merged, "hf")
    config = exportable.config
    target = _check_shape(config, settings, is_dense)

    report(f"Reshaping {'the dense model ' if is_dense else ''}{settings.source}:")
    for line in describe_changes(source.config, target):
        report(line)
    if settings.precision == "bf16":
        report("note: precision=bf16 also rounds each value that bf16 cannot hold, which moves the logits a little.")
    for note in exportable.notes:
        report(f"note: {note}")

    reconfigured = change_attention_and_clamp(config, settings.model, is_dense)
    original = ModelSpec(exportable)
    fit_plan = FitPlan.of(original, reconfigured)
    is_pruned = target.num_local_experts < config.num_local_experts
    text = read_text(source, settings, needs_training_text=is_pruned or bool(fit_plan), report=report)
    longest = max((max(sequence.lengths, default=0) for sequence in text.training), default=math.inf)
    if any(longest <= window for window in fit_plan.windows.values()):
        report(
            f"note: no sink is fitted, and the losses cannot show the window, since no text is longer than {longest} "
            "tokens. Give longer documents, and a text.seq_len well above the window."
        )
        fit_plan = replace(fit_plan, windows={})
    return _Job(source, original, reconfigured, target, fit_plan, text, settings, report)


def _name_in_layer(name: str) -> str:
    """Return a parameter's name without its "layers.N."."""
    return name.split(".", 2)[-1] if name.startswith("layers.") else name
