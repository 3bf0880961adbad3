"""`gptoss plan`."""

import re
from typing import TYPE_CHECKING, TypeVar

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from gptoss_train import terminal
from gptoss_train.cli.app import load_model_preset, run_app, typed_keys
from gptoss_train.cli.provenance import CONF_DIR
from gptoss_train.cli.sweep import file_of_this_job
from gptoss_train.config.commands import PlanConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.resume import LaunchHardware, merge_resumed_settings
from gptoss_train.config.stated import NOTHING_STATED, StatedKeys, stated_settings
from gptoss_train.errors import UserError
from gptoss_train.outputs import check_result_file, write_result_file

if TYPE_CHECKING:
    from gptoss_train.loading.resolve import Architecture

C = TypeVar("C", bound=PlanConfig)

_LAYOUT_KEYS = ("parallel.expert", "parallel.sequence", ".sequence_parallel", ".micro_batch_tokens")


def layout_typed() -> bool:
    """Whether the command line of the running job, and not just a recipe, sets the layout."""
    return any(key.endswith(_LAYOUT_KEYS) for key in typed_keys())


def named_run(config: C, stated: StatedKeys, hardware: LaunchHardware | None) -> "tuple[C, Architecture] | None":
    """Return the settings and the model with which `train` would go on from the `run.dir` or `resume_from` given."""
    if "run.dir" not in stated and config.resume_from is None:
        return None
    from gptoss_train.loading.resolve import Architecture
    from gptoss_train.run.stored_settings import read_amendment, read_run_settings
    from gptoss_train.training.checkpoint_lookup import find_own_manifest, find_parent_manifest

    own = find_own_manifest(config, in_store=False) if "run.dir" in stated else None
    saved = own or find_parent_manifest(config, in_store=True)
    if saved is None or "history" not in saved[1].training:
        return None
    folder, manifest = saved
    stored = read_run_settings(saved, config, read_amendment(own) if own else None)
    unchanged, _ = merge_resumed_settings(stored, config, NOTHING_STATED, hardware, is_branch=own is None)
    merged, _ = merge_resumed_settings(stored, config, stated, hardware, is_branch=own is None)
    if merged.model != unchanged.model:
        raise UserError(f"{folder} has another model than this command's. Drop run.dir and resume_from, or model=.")
    merged.check()
    start = manifest.training["start"]
    origin = f"The model and the settings are those of {folder}, with what this command states."
    return merged, Architecture(manifest.model, RopeScaling(**start) if start else None, origin)


def _presets() -> dict[str, ModelConfig]:
    return {path.stem: load_model_preset(path.stem) for path in sorted(CONF_DIR.glob("model/*.yaml"))}


def main(arguments: list[str]) -> None:
    def job(config: PlanConfig) -> None:
        from gptoss_train.loading.resolve import find_architecture
        from gptoss_train.planning.hardware import CPU, DEVICES, Cluster
        from gptoss_train.planning.plan_report import make_plan_report

        stated = stated_settings(config)
        # `train` has no `cluster`, so an experiment that serves both commands gives its hardware in its name.
        experiment, cluster = HydraConfig.get().runtime.choices.get("experiment"), config.cluster
        if config.device == CPU:
            cluster.gpu = cluster.gpu or CPU
        if named := re.search(rf"_(\d+)x({'|'.join(DEVICES)})$", experiment or ""):
            cluster.gpus, cluster.gpu = cluster.gpus or int(named[1]), cluster.gpu or named[2]
        if config.out:
            config.out = file_of_this_job(config.out, arguments)
            check_result_file("plan", config.out)
        planned = Cluster.from_config(cluster)
        hardware = LaunchHardware(planned.ranks, "cuda" if planned.on_gpu else CPU)
        config, architecture = named_run(config, stated, hardware) or (config, find_architecture(config, stated))
        result = make_plan_report(config, architecture, layout_typed(), _presets())
        if config.out and result.record:
            write_result_file("plan", config.out, result.record)
        terminal.write(result.text)

    ConfigStore.instance().store("train_schema", PlanConfig)
    run_app("plan", PlanConfig, job, arguments)
