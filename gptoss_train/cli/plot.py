"""`gptoss plot`."""

from pathlib import Path

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_subfolder
from gptoss_train.config.commands import PlotConfig
from gptoss_train.errors import UserError


def main(arguments: list[str]) -> None:
    def job(config: PlotConfig) -> None:
        from gptoss_train.run.download import fetch_run_records
        from gptoss_train.tools.plots import default_plot_dir, draw_result, draw_run

        source = fetch_run_records(str(config.source))
        if not source.exists():
            raise UserError(f"source={source} does not exist. Give a run folder, or a JSON file that `eval` wrote.")
        draw, out = (draw_run, source / "plots") if source.is_dir() else (draw_result, default_plot_dir(source))
        if config.out:
            out = Path(config.out).expanduser() / sweep_subfolder(arguments)
        try:
            pictures = draw(source, out)
        except OSError as error:
            raise UserError(f"{source} cannot be drawn into out={out}: {error}. Choose another folder.") from None
        terminal.write("\n".join(map(str, pictures)))

    run_app("plot", PlotConfig, job, arguments)
