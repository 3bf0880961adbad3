"""`gptoss compare`."""

from pathlib import Path

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_subfolder
from gptoss_train.config.commands import CompareConfig
from gptoss_train.errors import UserError


def main(arguments: list[str]) -> None:
    def job(config: CompareConfig) -> None:
        from gptoss_train.run.download import fetch_run_records
        from gptoss_train.tools.compare import format_comparison, read_runs

        runs = read_runs([fetch_run_records(source) for source in config.sources])
        terminal.write(format_comparison(runs) + "\n")

        from gptoss_train.tools.compare_charts import draw_comparison

        out = Path(config.out).expanduser() / sweep_subfolder(arguments)
        try:
            terminal.write("\n".join(map(str, draw_comparison(runs, out))))
        except OSError as error:
            raise UserError(f"The pictures cannot be written to out={out}: {error}. Choose another folder.") from None

    run_app("compare", CompareConfig, job, arguments)
