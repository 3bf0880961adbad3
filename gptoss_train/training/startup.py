"""Everything that is settled before the engine is built, with the cheap refusals first."""

from dataclasses import dataclass, replace

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import check_layout
from gptoss_train.config.stages import Stage
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.hub import is_hub_id
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.pipeline import check_sources, check_workload
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.slices import DataDemand, slices_to_json
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import check_shared_folder
from gptoss_train.engine.machine import Machine
from gptoss_train.evaluation.tasks.task_suite import TaskSuite, load_task_registry
from gptoss_train.loading.resolve import describe_source
from gptoss_train.loading.sources import ModelSource, open_source_collective
from gptoss_train.metrics.console import Console
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.spec import RestatedWeights, with_room_for
from gptoss_train.model.weights import RandomWeights, Weights
from gptoss_train.planning.search import memory_fit_warnings
from gptoss_train.remote.urls import is_url, normalize_location
from gptoss_train.resilience.divergence import DivergenceDetector
from gptoss_train.run.directory import DAMAGED_SUFFIX, UNFINISHED_SUFFIX, RunDir, set_aside
from gptoss_train.run.history import History
from gptoss_train.run.journal import read_records, replaced_ranges
from gptoss_train.run.resume import (
    ResumeOrigin,
    check_data_unchanged,
    check_optimizer_state,
    check_settings_unchanged,
    find_resume_point,
)
from gptoss_train.run.selection import find_weight_fault
from gptoss_train.run.state import TrainState
from gptoss_train.run.stored_settings import save_amendment, settings_to_yaml
from gptoss_train.training.checkpoint_lookup import open_parent
from gptoss_train.training.checks import check_extensions, check_schedules, doubtful_settings
from gptoss_train.training.corpus import prepare_data, used_sources, uses_cache
from gptoss_train.training.data_start import first_start
from gptoss_train.training.imported import check_tokenizer, describe_misfit, model_to_train
from gptoss_train.training.interface import Result
from gptoss_train.training.resume_checks import check_applies, confirmed, describe_kept
from gptoss_train.training.settings import LaunchRequest, LaunchSettings


@dataclass(frozen=True)
class PreparedRun:
    config: TrainConfig
    machine: Machine
    folder: RunDir
    weights: Weights  # what this launch begins from
    resumed: Checkpoint | None
    branches: bool  # whether that is the parent's
    start: RopeScaling | None  # of `init_from`'s weights
    stages: list[Stage]
    progress: TrainState
    history: History
    corpus: Corpus
    streams: dict[str, SequenceStream]  # of the stages that this launch may train
    tasks: TaskSuite | None
    quantize: str | None  # with which `weights` were last trained


def prepare_run(
    machine: Machine,
    folder: RunDir,
    console: Console,
    settings: LaunchSettings,
    tasks: TaskSuite | None,
    verified: Checkpoint | None,
) -> PreparedRun | Result:
    """A result if the run has nothing left to do. The folder does not change until every check has passed.

    `tasks` are those of the attempt that was rolled back, whose data may since have gone out of reach.
    `verified` is the folder's newest checkpoint, if its checksums have just been checked.
    """
    config, stated, peers = settings.config, settings.request.stated, machine.mesh.peers
    origin = ResumeOrigin(config.run.dir, is_parent=False)
    resumed, damaged = (verified, {}) if verified else find_resume_point(folder, peers)
    if resumed is None and machine.on_gpu:
        peers.run_on_rank0(lambda: _check_before_weights(settings.request, peers.size, console))
    if resumed is None and config.resume_from is not None:
        resumed = open_parent(config.resume_from, config.data.cache, peers)
        origin = ResumeOrigin(config.resume_from, is_parent=True)
    if resumed:
        settings = confirmed(settings, resumed, origin.is_parent, peers)
        config = settings.config
        machine = replace(machine, config=config)
    preparation, cache = DataPreparer(config.data, console.info, machine.on_gpu), config.data.cache
    stored = resumed.manifest.training if resumed else {}
    progress = TrainState.stored(stored.get("progress", {}))
    progress.replaced = peers.broadcast(replaced_ranges(progress.replaced, folder.rollbacks) if peers.rank == 0 else [])
    past = History.stored(stored["history"], stored["start"]) if stored else None
    if past and origin.is_parent:
        past.settings["resume_from"] = normalize_location(origin.path)  # the parent may be a branch too
    source = resumed or _open_init_from(config, stated, machine, console, preparation)
    model = source.config if source else config.model
    if source and not resumed:
        model = peers.run_on_all_ranks(lambda: model_to_train(config, stated, source.config, source.rope))
        if misfit := describe_misfit(config, source.rope):
            console.warn(misfit)
    start = source.rope if source else None
    if stored:
        start = RopeScaling(**stored["start"]) if stored["start"] else None

    first_defaults = past is not None and past.has_first_defaults
    stages = config.resolved_stages(start, model, whole_bounds=not first_defaults)
    stages = [past.keep_warmup(each) if past and each.name == progress.stage else each for each in stages]
    history = replace(History.from_config(config, stages, {}, past), run_settings=settings_to_yaml(settings.to_store))
    changes = peers.run_on_all_ranks(lambda: check_settings_unchanged(past, history, progress, origin)) if past else []
    is_suspect = peers.broadcast(bool(resumed and config.guard.divergence_margin and find_weight_fault(resumed)))
    # A higher learning rate may rightly bring a higher loss.
    if origin.is_parent or (changes and not progress.losses.score and not is_suspect):
        progress.losses = DivergenceDetector(progress.step)
    remaining = _remaining(stages, progress)
    done, finished = peers.broadcast(_nothing_to_do(config, remaining, progress, folder, origin, is_suspect))
    has_steps = not done and (len(remaining) > 1 or progress.stage_step < remaining[0].steps)
    if resumed:
        peers.run_on_all_ranks(lambda: check_applies(settings, changes, resumed, origin, has_steps, done))
    as_it_is = Result(finished, resumed.folder if resumed else None, progress.step, folder.path)

    def keep_settings() -> None:
        """A launch that takes no step saves no checkpoint, which would have its settings."""
        ends_here = config.run.until == remaining[0].name and progress.stage_step == remaining[0].steps
        if resumed and not origin.is_parent and settings.are_new(finished) and (ends_here or not has_steps):
            save_amendment(folder, resumed.manifest, settings.to_store)

    if past and done and not past.changes(history, "data"):
        peers.run_on_rank0(keep_settings)
        console.info(done)
        return as_it_is

    def is_new(key: str) -> bool:
        return past is None or past.settings_under(key) != history.settings_under(key)

    peers.run_on_all_ranks(lambda: check_schedules(config, remaining, is_new))
    widening = config.optimizer.width_mult(config.model)
    weights: Weights = source or RandomWeights(config.model, stages[0].rope, config.seed, widening)
    if model != weights.config:
        weights = RestatedWeights(weights, model)
    peers.run_on_rank0(lambda: _check_layout_and_paths(config, weights.config, remaining, peers.size, preparation))
    catalogue = None if tasks else load_task_registry(config.eval, peers)
    if resumed:
        peers.run_on_all_ranks(lambda: check_optimizer_state(resumed, config))
    demand = DataDemand.from_checkpoint(stages, stored) if stored else DataDemand(stages)
    if peers.broadcast(peers.rank == 0 and uses_cache(config, remaining, preparation, demand)):
        check_shared_folder("data.cache_dir", cache, peers)
    machine.verify_attention(weights.config)
    console.info(f"{ModelCounts.of(weights.config, config.freeze).describe()}, on {machine.describe()}")
    if machine.attention.warning:
        console.warn(machine.attention.warning)
    hardware = peers.size, machine.capacity_bytes, machine.on_gpu
    for warning in memory_fit_warnings(config, weights.config, remaining, *hardware, first_defaults):
        console.warn(warning)
    for warning in doubtful_settings(config, weights.config, remaining):
        console.warn(warning)
    vocab_size = weights.config.vocab_size
    corpus, streams = prepare_data(config, source, resumed, vocab_size, remaining, peers, preparation, demand)
    peers.run_on_all_ranks(lambda: check_extensions(stages, start, streams, is_new))
    history.settings["slices"] = slices_to_json(corpus.slices)
    history = replace(history, streams={name: stream.fingerprint for name, stream in streams.items()})
    if past:
        peers.run_on_all_ranks(lambda: check_data_unchanged(past, history, progress, origin))
        if done:
            peers.run_on_rank0(keep_settings)
            console.info(done)
            return as_it_is
    if config.eval.tasks and not tasks:
        seq_lens = [stage.seq_len for stage in stages]  # also the finished ones, or a resume could be refused
        tasks = TaskSuite(config.eval, catalogue, corpus.tokenizer, seq_lens, peers, console.info)

    def begin() -> None:
        folder.prepare(replace(config, model=weights.config) if config.init_from else config)
        keep_settings()
        console.log_to(folder.logs / "train.log")
        for fault, kept in zip(damaged.values(), set_aside(damaged, DAMAGED_SUFFIX), strict=True):
            console.warn(f"{fault}. It is skipped, and kept as {kept.name}.")
        for draft in sorted(folder.checkpoints.glob(f"step-*{UNFINISHED_SUFFIX}*")):
            console.warn(f"{draft} is a save that never finished. It is skipped.")

    peers.run_on_all_ranks(lambda: begin() if peers.rank == 0 else None)
    if resumed:
        console.info(
            f"{'Branching' if origin.is_parent else 'Resuming'} from {resumed.folder}, after step {progress.step}."
        )
    if settings.kept:
        console.info(describe_kept(settings))
    for change in changes:
        console.info(f"Changed from step {progress.step + 1} on: {change}")
    if (first := remaining[0]).warmup_steps is None and first.warmup_length < round(first.warmup * first.steps):
        console.info(
            f"Stage {first.name} keeps the {first.warmup_length:,} step(s) of warm-up that it began with. "
            f"stages.{first.name}.warmup_steps would change that."
        )
    quantize = source.manifest.quantize if isinstance(source, Checkpoint) else None if source else stages[0].quantize
    weights = _with_added_tokens(weights, source, corpus.tokenizer, config, console)
    return PreparedRun(
        config, machine, folder, weights, resumed, origin.is_parent, start, stages, progress, history, corpus, streams,
        tasks, quantize,
    )  # fmt: skip


def _with_added_tokens(
    weights: Weights, source: ModelSource | None, tokenizer: Tokenizer, config: TrainConfig, console: Console
) -> Weights:
    known = source.tokenizer.size if source and source.tokenizer else tokenizer.base_size
    grown = with_room_for(tokenizer.size, weights, config.seed)
    if new := tokenizer.ids_to_tokens(range(known, tokenizer.size)):
        rows = f" The vocabulary grows from {weights.config.vocab_size:,} to {grown.config.vocab_size:,}."
        console.info(
            f"New special tokens: {' '.join(new[:16])}{' ...' * (len(new) > 16)}.{rows * (grown is not weights)}"
        )
    return grown


def _check_layout_and_paths(
    config: TrainConfig, model: ModelConfig, stages: list[Stage], ranks: int, preparation: DataPreparer
) -> None:
    config.check_freeze(model)
    check_layout(model, stages, config.parallel.expert, config.parallel.sequence, ranks)
    check_sources(preparation, used_sources(config, stages, preparation))


def _check_before_weights(request: LaunchRequest, ranks: int, console: Console) -> None:
    """Send a long preparation to CPUs before a tokenizer is trained, or any weights are downloaded or read."""
    start = first_start(request, with_weights=False)
    preparation = DataPreparer(start.config.data, console.info, True)
    _check_layout_and_paths(start.config, start.model, start.remaining, ranks, preparation)
    names = used_sources(start.config, start.remaining, preparation)
    check_workload(preparation, start.tokenizer, start.model.vocab_size, names, start.demand)


def _open_init_from(
    config: TrainConfig, stated: StatedKeys, machine: Machine, console: Console, preparation: DataPreparer
) -> ModelSource | None:
    if (name := config.init_from) is None:
        return None
    peers = machine.mesh.peers

    def check_before_downloading() -> None:
        if (is_hub_id(name) or is_url(name)) and (described := describe_source(name)):
            model, rope = model_to_train(config, stated, *described), described[1]
            _check_layout_and_paths(config, model, config.resolved_stages(rope), peers.size, preparation)

    peers.run_on_rank0(check_before_downloading)
    source = open_source_collective(name, config.data.cache, peers, machine.device)
    peers.run_on_rank0(lambda: check_tokenizer(config, stated, source, preparation))
    where = source.folder if isinstance(source, Checkpoint) else name
    console.info(f"Starting from {where}. The weights bring their architecture, RoPE and tokenizer.")
    return source


def _remaining(stages: list[Stage], progress: TrainState) -> list[Stage]:
    """From the current stage on. That one may have no steps left."""
    names = [stage.name for stage in stages]
    return stages[names.index(progress.stage) :] if progress.stage else stages


def _nothing_to_do(
    config: TrainConfig,
    remaining: list[Stage],
    progress: TrainState,
    folder: RunDir,
    origin: ResumeOrigin,
    is_suspect: bool,
) -> tuple[str, bool]:
    """Why, if there is nothing, and whether that is because the run is finished."""
    current, until, stop_at = remaining[0], config.run.until, config.run.stop_at_step
    where = f"resume_from={origin.path}" if origin.is_parent else f"The run in {folder.path}"
    ends = (record["step"] for record in read_records(folder.evaluations) if record["moment"] == "end")
    # A run may have been stopped between a stage's last save and its evaluation.
    at_end = progress.stage_step == current.steps and (not config.eval.is_enabled or progress.step in ends)
    at_end = at_end and not is_suspect  # the guard has yet to judge those weights
    if at_end and len(remaining) == 1:
        way_on = "To go on, lengthen its last stage or add one."
        return f"{where} is already finished, at step {progress.step}. {way_on}", True
    if until and (until not in [stage.name for stage in remaining] or (at_end and until == current.name)):
        return f"{where} has already finished run.until={until}. Drop that setting to go on.", False
    if stop_at and progress.step >= stop_at:
        return f"{where} has already reached run.stop_at_step={stop_at}. Raise or drop that setting to go on.", False
    return "", False
