"""`gptoss export`."""

from pathlib import Path

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_subfolder
from gptoss_train.config.commands import ExportConfig


def main(arguments: list[str]) -> None:
    def job(config: ExportConfig) -> None:
        from gptoss_train.tools.export import export

        config.out = str(Path(str(config.out), sweep_subfolder(arguments)))
        export(config, terminal.write)

    run_app("export", ExportConfig, job, arguments)
