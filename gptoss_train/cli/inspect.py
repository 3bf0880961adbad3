"""`gptoss inspect`."""

import sys
from dataclasses import replace

from gptoss_train import terminal
from gptoss_train.cli.app import run_app, typed_keys
from gptoss_train.cli.prepare import starting_point
from gptoss_train.config.commands import InspectConfig
from gptoss_train.config.data import DataConfig
from gptoss_train.errors import UserError


def main(arguments: list[str]) -> None:
    run_app("inspect", InspectConfig, _inspect, arguments)


def _inspect(asked: InspectConfig) -> None:
    from gptoss_train.tools.inspection import describe_step, read_run

    if asked.source is None:
        lines = describe_step(starting_point(asked), asked.step, asked.characters, terminal.write_stderr)
    else:
        from gptoss_train.training.data_start import with_stored_stages

        run = read_run(asked.source)
        config = replace(run.config, data=_moved(run.config.data, asked.data, typed_keys()))
        config = with_stored_stages(config, list(run.checkpoints.values()))
        config.data.check()
        begun = run.starting_point(config) or starting_point(config, as_new_run=True)
        lines = describe_step(
            begun, asked.step, asked.characters, terminal.write_stderr, run.fingerprints(asked.step), run.replaced()
        )
    for line in lines:
        if not terminal.write_content(line + "\n", sys.stdout):
            return


def _moved(stored: DataConfig, typed: DataConfig, keys: set[str]) -> DataConfig:
    """The run's data, where the command line says that it is now."""
    keys -= {"source", "step", "characters"}
    if other := sorted(key for key in keys if key.split(".")[0] != "data"):
        raise UserError(f"{other[0]} has no effect beside source=, since the run's own settings are used. Drop one.")
    if "data" in keys:
        cache = typed.cache_dir if "data.cache_dir" in keys else stored.cache_dir
        sources = stored.sources | typed.sources
        return replace(typed, sources=sources, cache_dir=cache, reader_version=stored.reader_version)
    changes = {name: getattr(typed, name) for name in {key.split(".")[1] for key in keys}}
    return replace(replace(stored, **changes), sources=stored.sources | typed.sources)
