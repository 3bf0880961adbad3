"""`gptoss eval`."""

from pathlib import Path

from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_subfolder
from gptoss_train.config.commands import EvalCommandConfig
from gptoss_train.errors import AllRanksError, UserError


def main(arguments: list[str]) -> None:
    def job(config: EvalCommandConfig) -> None:
        from gptoss_train.engine.machine import set_up_machine
        from gptoss_train.evaluation.eval_command import run_evaluation
        from gptoss_train.metrics.console import Console
        from gptoss_train.tools.plots import default_plot_dir, draw_result

        if config.out:
            out = Path(config.out).expanduser()
            config.out = str(out.parent / sweep_subfolder(arguments) / out.name)
        machine = set_up_machine(config)
        peers = machine.mesh.peers
        console = Console(enabled=peers.rank == 0)
        console.info(f"Scoring {config.source} on {machine.describe()}")
        if machine.attention.warning:
            console.warn(machine.attention.warning)
        with console.capture_warnings():
            record = run_evaluation(config, machine, console.info)
        if config.out and record.get("tasks") and peers.rank == 0:
            try:
                for picture in draw_result(Path(config.out), default_plot_dir(Path(config.out))):
                    console.info(f"Wrote {picture}")
            except (OSError, UserError) as error:
                console.warn(f"The pictures could not be written: {error}")
        if errors := record.get("task_errors"):
            raise AllRanksError("\n".join(f"The task {task} failed: {error}" for task, error in errors.items()))

    run_app("eval", EvalCommandConfig, job, arguments)
