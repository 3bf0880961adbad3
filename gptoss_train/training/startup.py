"""Start-up before the model is built: finding the checkpoint, checking the settings, and preparing the data.

`prepare_run` lists the steps, with the cheap checks first. Those that concern the data are in `data_setup.py`. A launch
is one invocation of `gptoss train`, a stage is a training phase, and a branch is a run that begins from the checkpoint
of another run, its parent (`resume_from`).

The run folder does not change until every check has passed. All ranks call each function here, unless its docstring
says otherwise.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from gptoss_train.checkpoint.frozen import FrozenWeights
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import check_layout
from gptoss_train.config.stages import Stage, check_ramps_fit
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.download import is_hub_id
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.pipeline import check_sources, check_workload
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers, check_shared_folder
from gptoss_train.engine.machine import Machine
from gptoss_train.errors import mark_on_every_rank
from gptoss_train.evaluation.tasks.task_suite import TaskSuite, load_task_registry
from gptoss_train.loading.inference import refuse_non_finite
from gptoss_train.loading.merged import includes_experts, list_merged_in_run
from gptoss_train.loading.resolve import Fetch, ResolvedModel, describe_source, resolve_model
from gptoss_train.loading.sources import generation_defaults
from gptoss_train.loading.teacher import check_teacher_vocabulary
from gptoss_train.metrics.console import Console
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.spec import ModelSpec
from gptoss_train.planning.hardware import physical_memory_bytes
from gptoss_train.planning.search import memory_fit_warnings
from gptoss_train.remote.urls import is_url, normalize_location
from gptoss_train.run.directory import DAMAGED_SUFFIX, RunDir, set_aside
from gptoss_train.run.frozen_files import store_frozen_weights
from gptoss_train.run.frozen_repair import verify_and_repair
from gptoss_train.run.resume import (
    ResumeOrigin,
    check_optimizer_state,
    find_resume_point,
    read_amendment,
    settings_to_yaml,
)
from gptoss_train.run.selection import SavedManifest
from gptoss_train.run.state import History, RunState, TrainState
from gptoss_train.terminal import get_logger
from gptoss_train.training import checks
from gptoss_train.training.agenda import (
    Agenda,
    StartPoint,
    announce_resume,
    check_resume,
    end_without_training,
    make_agenda,
    store_settings_if_no_save_follows,
)
from gptoss_train.training.checkpoint_lookup import open_parent
from gptoss_train.training.data_setup import check_data, list_used_sources, prepare_data, reads_from_cache
from gptoss_train.training.data_start import find_first_start
from gptoss_train.training.distillation import open_run_teacher, record_teacher
from gptoss_train.training.settings import LaunchRequest, LaunchSettings, RestartLaunch, settings_for_resume

logger = get_logger(__name__)

_MAX_NEW_TOKENS_SHOWN = 16


@dataclass(frozen=True)
class PreparedRun:
    """All that a `Trainer` is built from.

    Attributes:
        spec: The model and the weights to begin from, with the RoPE and quantization they were last trained with.
        frozen: The frozen ones among those weights, as the run folder stores them.
        resumed: The checkpoint that has those weights and the optimizer's state, or None for a new run.
        is_branch: Whether that checkpoint belongs to the parent run, and not to this one.
        init_rope: The RoPE that the weights of `init_from` came with.
        stages: All of the recipe's stages, including the finished ones.
        state: The run's counters. The trainer advances this very object.
        history: The settings and the data that the run's checkpoints record.
        streams: The training sequences of the current stage and of each later one, by the stage's name.
        tasks: The evaluation tasks of eval.tasks, or None without any.
        teacher: The model that the run distills from, if any step that is left does.
    """

    config: TrainConfig
    machine: Machine
    run_dir: RunDir
    spec: ModelSpec
    frozen: FrozenWeights
    resumed: Checkpoint | None
    is_branch: bool
    init_rope: RopeScaling | None
    stages: list[Stage]
    state: TrainState
    history: History
    corpus: Corpus
    streams: dict[str, SequenceStream]
    tasks: TaskSuite | None
    teacher: ModelSpec | None

    @property
    def current_stage(self) -> Stage:
        """The stage that the run is in."""
        return next(stage for stage in self.stages if stage.name == self.state.stage)

    def make_run_state(self) -> RunState:
        """Return what a checkpoint stores about the run. It refers to `state` itself, and so stays current."""
        return RunState(
            progress=self.state,
            history=self.history,
            init_rope=self.init_rope,
            generation=generation_defaults(self.spec.base),
            merged=sorted(list_merged_in_run(self.spec)),
            data_record=self.corpus.record.to_json() if self.corpus.record else None,
        )


def prepare_run(
    settings: LaunchSettings,
    machine: Machine,
    run_dir: RunDir,
    console: Console,
    verified: Checkpoint | None,
    tasks: TaskSuite | None,
) -> PreparedRun:
    """Find where the run starts, check its settings, prepare its data, and get its folder ready. Collective.

    Args:
        verified: The folder's newest checkpoint, if the checksums of its own files have just been checked.
        tasks: The evaluation tasks from before a rollback, which are not loaded again.

    Raises:
        NothingToTrain: If the run has nothing left to do.
        RestartLaunch: If the checkpoint has settings that the job should have been set up with.
    """
    start = _resolve_start(settings, machine, run_dir, console, verified)
    config = start.config
    agenda = make_agenda(start)
    if start.checkpoint:
        start.peers.run_on_all_ranks(lambda: check_resume(start, agenda))
    # A launch with nothing to do ends here, unless its data settings have changed. Different data is an error even
    # then, and only preparing it shows whether its content differs.
    if agenda.idle_reason and start.past and not start.past.changes(agenda.history, "data"):
        end_without_training(start, agenda, console)

    _check_schedules_and_layout(start, agenda)
    registry = None if tasks else load_task_registry(config.eval, start.peers)
    demand = DataDemand.from_checkpoint(agenda.stages, start.stored) if start.stored else DataDemand(agenda.stages)
    teacher = open_run_teacher(start, agenda, console)
    _check_machine_and_warn(start, agenda, demand, teacher.spec if teacher else None, console)

    corpus, streams = prepare_data(start, agenda.remaining, demand)
    if teacher:
        start.peers.run_on_all_ranks(lambda: check_teacher_vocabulary(teacher, start.model.spec, corpus.tokenizer))
    history = record_teacher(check_data(start, agenda, corpus, streams), teacher, start.past)
    if agenda.idle_reason and start.past:
        end_without_training(start, agenda, console)
    if config.eval.tasks and not tasks:
        # The finished stages count too, or a resume could be refused where the first launch was not.
        seq_lens = [stage.seq_len for stage in agenda.stages]
        tasks = TaskSuite(
            config=config.eval,
            registry=registry,
            tokenizer=corpus.tokenizer,
            seq_lens=seq_lens,
            peers=start.peers,
            info=console.info,
        )

    start.peers.run_on_all_ranks(lambda: _set_up_run_dir(start, agenda, console))
    announce_resume(start, agenda, console)
    spec = _add_new_tokens(start.model, corpus.tokenizer, console)
    frozen = store_frozen_weights(
        spec=refuse_non_finite(spec),
        is_resumed=start.checkpoint is not None,
        run_dir=run_dir,
        peers=start.peers,
        info=console.info,
    )
    return PreparedRun(
        config=config,
        machine=start.machine,
        run_dir=run_dir,
        spec=spec,
        frozen=frozen,
        resumed=start.checkpoint,
        is_branch=start.origin.is_parent,
        init_rope=start.init_rope,
        stages=agenda.stages,
        state=start.state,
        history=history,
        corpus=corpus,
        streams=streams,
        tasks=tasks,
        teacher=teacher.spec if teacher else None,
    )


# Where the launch starts


def _resolve_start(
    settings: LaunchSettings,
    machine: Machine,
    run_dir: RunDir,
    console: Console,
    verified: Checkpoint | None,
) -> StartPoint:
    """Find and open the checkpoint or the weights that the launch starts from."""
    config = settings.config
    peers = machine.mesh.peers
    origin = ResumeOrigin(config.run.dir, is_parent=False)
    checkpoint = verified
    damaged: dict[Path, str] = {}
    if checkpoint is None:
        checkpoint, damaged = find_resume_point(run_dir, peers)
    if checkpoint is None and machine.on_gpu:
        peers.run_on_rank0(lambda: _check_data_workload(settings.request, peers.size, console))
    if checkpoint is None and config.resume_from is not None:
        checkpoint = open_parent(config.resume_from, config.data.cache, peers)
        origin = ResumeOrigin(config.resume_from, is_parent=True)

    stored = None
    if checkpoint:
        stored = RunState.from_manifest(checkpoint.manifest)
        assert stored is not None, "a checkpoint that is resumed was written by a run"
        settings = _refresh_settings(
            settings=settings,
            checkpoint=checkpoint,
            stored=stored,
            is_branch=origin.is_parent,
            peers=peers,
        )
        config = settings.config
        machine = replace(machine, config=config)
        if origin.is_parent:
            # The parent may be a branch too, with a `resume_from` of its own.
            stored.settings["resume_from"] = normalize_location(origin.path)

    if checkpoint and not origin.is_parent:
        verify_and_repair(
            checkpoint=checkpoint,
            run_dir=run_dir,
            url=config.checkpoint.upload,
            open_start=lambda: resolve_model(config, stated=None).spec,
            peers=peers,
            info=console.info,
        )

    # Rollbacks since the checkpoint are recorded only in the run folder.
    state = stored.progress if stored else TrainState()
    state.replaced = peers.broadcast(run_dir.replaced_ranges(state.replaced) if peers.rank == 0 else [])

    preparer = DataPreparer(config.data, console.info, machine.on_gpu)
    if checkpoint:
        model = resolve_model(config, stated=None, resumed=checkpoint, peers=peers, device=machine.device)
    else:
        model = _open_init_from(settings, machine, preparer, console)
    return StartPoint(
        settings=settings,
        machine=machine,
        run_dir=run_dir,
        origin=origin,
        checkpoint=checkpoint,
        stored=stored,
        damaged=damaged,
        state=state,
        model=model,
        preparer=preparer,
    )


def _check_data_workload(request: LaunchRequest, world_size: int, console: Console) -> None:
    """Refuse to tokenize data for a long time while the job's GPUs sit idle. Only rank 0 calls it.

    It comes before any tokenizer is trained or any weights are downloaded.
    """
    start = find_first_start(request, with_weights=False)
    preparer = DataPreparer(start.config.data, console.info, holds_gpus=True)
    _check_layout_and_sources(
        config=start.config,
        model=start.model,
        stages=start.remaining,
        world_size=world_size,
        preparer=preparer,
    )
    names = list_used_sources(start.config, start.remaining, preparer)
    check_workload(preparer, start.tokenizer, start.model.vocab_size, names, start.demand)


def _refresh_settings(
    settings: LaunchSettings,
    checkpoint: Checkpoint,
    stored: RunState,
    is_branch: bool,
    peers: Peers,
) -> LaunchSettings:
    """Return `settings`, or resolve them again if they are stale, which means that they predate the checkpoint.

    That happens when the checkpoint has only just been downloaded, or when a parent that is still running has saved.

    Raises:
        RestartLaunch: If the new settings differ in any that the job has already been set up with.
    """
    saved = SavedManifest(checkpoint.folder, checkpoint.manifest)
    is_from_this_launch = stored.history.run_settings == settings_to_yaml(settings.to_store)
    if is_branch:
        is_stale = stored.step != settings.step and not is_from_this_launch
    elif stored.step == settings.step:
        is_stale = read_amendment(saved) != settings.amendment
    else:
        # After a rollback the checkpoint is older than the settings, which then still hold.
        is_stale = stored.step > settings.step and not is_from_this_launch
    (is_stale_anywhere,) = peers.max([is_stale])
    if not is_stale_anywhere:
        return settings

    refreshed = peers.run_on_all_ranks(lambda: settings_for_resume(saved, settings.request, is_branch))
    (needs_restart,) = peers.max([_list_setup_settings(refreshed.config) != _list_setup_settings(settings.config)])
    if needs_restart:
        raise mark_on_every_rank(RestartLaunch(refreshed))
    return refreshed


def _list_setup_settings(config: TrainConfig) -> list[object]:
    """Return the settings that the job is set up with before it opens its checkpoint. Changing one takes a restart."""
    return [
        config.parallel.timeout_minutes,
        config.parallel.frozen_minutes,
        config.precision,
        config.attention,
        config.compile,
        config.memory.offload_optimizer,
        config.checkpoint.upload,
        config.checkpoint.upload_keep,
        config.callbacks,
        config.loss.terms,
    ]


def _open_init_from(
    settings: LaunchSettings,
    machine: Machine,
    preparer: DataPreparer,
    console: Console,
) -> ResolvedModel:
    """Resolve a new run's model. If it has `init_from`, open those weights, and check that the settings suit them."""
    config = settings.config
    stated = settings.request.stated
    peers = machine.mesh.peers
    if config.init_from is None:
        return resolve_model(config, stated)

    peers.run_on_rank0(lambda: _check_before_download(settings, peers.size, preparer))
    model = resolve_model(config, stated, peers=peers, device=machine.device)
    source = model.source
    assert source is not None
    peers.run_on_rank0(lambda: checks.check_stated_tokenizer(config, stated, source, preparer))
    location = source.folder if isinstance(source, Checkpoint) else config.init_from
    console.info(f"Starting from {location}. The weights bring their architecture, RoPE and tokenizer.")
    adapters_note = checks.describe_stored_adapters(model.spec)
    if adapters_note:
        console.info(adapters_note)
    if includes_experts(model.spec, list_merged_in_run(model.spec)):
        logger.warning(
            "The experts hold merged adapters, which rounding to MXFP4 may undo. An export refuses to round them, "
            "unless the run ends with a stage that trains them with quantize=mxfp4."
        )

    peers.run_on_all_ranks(lambda: checks.check_recipe_suits_weights(config, stated, model.spec))
    mismatch = checks.describe_experiment_mismatch(config, source.rope)
    if mismatch:
        logger.warning(mismatch)
    return model


def _check_before_download(settings: LaunchSettings, world_size: int, preparer: DataPreparer) -> None:
    """Check the run against the architecture of remote weights, before downloading them. Only rank 0 calls it."""
    config = settings.config
    name = str(config.init_from)
    is_remote = is_hub_id(name) or is_url(name)
    if not is_remote or describe_source(name) is None:
        return
    model = resolve_model(config, settings.request.stated, fetch=Fetch.SETTINGS)
    checks.check_recipe_suits_weights(config, settings.request.stated, model.spec)
    stages = config.resolved_stages(model.start_rope)
    _check_layout_and_sources(
        config=config,
        model=model.spec.config,
        stages=stages,
        world_size=world_size,
        preparer=preparer,
    )


# Checks of the settings and the machine


def _check_schedules_and_layout(start: StartPoint, agenda: Agenda) -> None:
    """Refuse an impossible warm-up, ramp or QK-clip, parallel degrees unfit for the model, and missing sources."""
    config = start.config
    peers = start.peers

    def check_schedules() -> None:
        # The current stage may be cut short. A later one is checked whichever of its settings is new.
        for stage in agenda.remaining[:1]:
            check_ramps_fit(stage, agenda.is_new)
        for stage in agenda.remaining[1:]:
            if agenda.is_new(f"stages.{stage.name}"):
                check_ramps_fit(stage)
        checks.check_qk_clip(config, agenda.remaining, agenda.is_new)

    peers.run_on_all_ranks(check_schedules)
    model = start.model.spec.config
    peers.run_on_rank0(
        lambda: _check_layout_and_sources(
            config=config,
            model=model,
            stages=agenda.remaining,
            world_size=peers.size,
            preparer=start.preparer,
        )
    )


def _check_layout_and_sources(
    config: TrainConfig,
    model: ModelConfig,
    stages: list[Stage],
    world_size: int,
    preparer: DataPreparer,
) -> None:
    """Check `freeze` and the parallel degrees against the model, and check the data sources. Only rank 0 calls it."""
    config.check_freeze(model)
    check_layout(model, stages, config.parallel, world_size)
    check_sources(preparer, list_used_sources(config, stages, preparer))


def _check_machine_and_warn(
    start: StartPoint,
    agenda: Agenda,
    demand: DataDemand | None,
    teacher: ModelSpec | None,
    console: Console,
) -> None:
    """Check the checkpoint's optimizer state, that all ranks see the data cache, and that the attention kernel works.

    Then describe the model and the machine, and warn of doubtful settings and of stages that may not fit in memory.
    """
    config = start.config
    machine = start.machine
    peers = start.peers
    spec = start.model.spec
    checkpoint = start.checkpoint
    if checkpoint:
        peers.run_on_all_ranks(lambda: check_optimizer_state(checkpoint, config, spec))
    if peers.broadcast(peers.rank == 0 and reads_from_cache(start, agenda.remaining, demand)):
        check_shared_folder("data.cache_dir", config.data.cache, peers)
    machine.verify_attention(spec.config)

    console.info(f"{ModelCounts.of(spec).describe()}, on {machine.describe()}")
    if machine.attention.warning:
        logger.warning(machine.attention.warning)
    memory_warnings = memory_fit_warnings(
        config=config,
        model=spec,
        stages=agenda.remaining,
        ranks=peers.size,
        capacity_bytes=machine.capacity_bytes,
        on_gpu=machine.on_gpu,
        first_defaults=start.has_first_defaults,
        host_bytes=physical_memory_bytes() / machine.mesh.local_size,
        teacher=teacher,
    )
    for warning in (*memory_warnings, *checks.list_settings_warnings(config, spec, agenda.remaining)):
        logger.warning(warning)


# The vocabulary


def _add_new_tokens(model: ResolvedModel, tokenizer: Tokenizer, console: Console) -> ModelSpec:
    """Return the model with room for all of the tokenizer's tokens, and name those that its weights have not seen."""
    known_tokens = tokenizer.base_size
    if model.source and model.source.tokenizer:
        known_tokens = model.source.tokenizer.size
    spec = model.spec.with_vocabulary(tokenizer.size)

    new_tokens = tokenizer.ids_to_tokens(range(known_tokens, tokenizer.size))
    if new_tokens:
        listed = " ".join(new_tokens[:_MAX_NEW_TOKENS_SHOWN])
        if len(new_tokens) > _MAX_NEW_TOKENS_SHOWN:
            listed += " ..."
        text = f"New special tokens: {listed}."
        if spec is not model.spec:
            text += f" The vocabulary grows from {model.spec.config.vocab_size:,} to {spec.config.vocab_size:,}."
        console.info(text)
    return spec


# The run folder


def _set_up_run_dir(start: StartPoint, agenda: Agenda, console: Console) -> None:
    """On rank 0, write the run's settings, open its log file, and rename its damaged checkpoints out of the way."""
    if start.peers.rank != 0:
        return
    run_dir = start.run_dir
    config = start.config
    if config.init_from:
        config = replace(config, model=start.model.spec.config)
    run_dir.prepare(config)
    store_settings_if_no_save_follows(start, agenda)
    console.open_log(run_dir.log_file)

    renamed = set_aside(start.damaged, DAMAGED_SUFFIX)
    for error, folder in zip(start.damaged.values(), renamed, strict=True):
        logger.warning(f"{error}. It is skipped, and kept as {folder.name}.")
    for folder in run_dir.unfinished_checkpoints():
        logger.warning(f"{folder} is a save that never finished. It is skipped.")
