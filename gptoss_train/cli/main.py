"""`gptoss COMMAND ...`. This module imports nothing heavy, so that `--help` answers at once."""

import gc
import importlib
import os
import sys
import time
import traceback
from typing import NoReturn

from gptoss_train import terminal
from gptoss_train.cli.completion import asks_for_completion, complete
from gptoss_train.errors import AllRanksError, UserError, exit_status
from gptoss_train.launcher import forbid_restart, get_rank_info, without_launcher_flags

COMMANDS = {
    "train": "Run a recipe's stages in order. The same command resumes.",
    "prepare": "Tokenize a corpus ahead of time. out=FOLDER writes it so that it stands alone.",
    "inspect": "Print the documents of step=N, for source=RUN or for train's settings.",
    "plan": "Estimate memory, traffic and time, and find the best layout.",
    "bench": "Measure this hardware and time real steps, beside the plan. It needs no data.",
    "eval": "Score source=MODEL: held-out loss, retrieval, standard tasks, RULER.",
    "generate": "Sample text from source=MODEL, after prompt=TEXT.",
    "export": "Write source=MODEL to out=FOLDER for other tools.",
    "plot": "Draw the curves of source=RUN as PNG files.",
    "compare": "Put sources=[RUN,RUN], or a sweep's folder, side by side: settings, results and curves.",
}

USAGE = "\n".join(
    [
        "usage: gptoss COMMAND [key=value ...]",
        "",
        "Pretrain a gpt-oss model and extend its context.",
        "",
        *(f"  {name:<10}{job}" for name, job in COMMANDS.items()),
        "",
        "`gptoss COMMAND --help` lists a command's settings.",
    ]
)


def main() -> None:
    terminal.take_over_process()
    command, *arguments = without_launcher_flags(sys.argv[1:]) or ["--help"]
    if command in ("-h", "--help"):
        terminal.write(USAGE)
        return
    if command == "--version":
        terminal.write(importlib.import_module("importlib.metadata").version("gptoss-train"))
        return
    if asks_for_completion([command, *arguments]):
        complete([command, *arguments], COMMANDS)
        return
    try:
        if command not in COMMANDS:
            raise AllRanksError(f"'{command}' is not a command. Use one of: {', '.join(COMMANDS)}.")
        if {"-h", "--help"} & set(arguments):
            terminal.write(f"gptoss {command}: {COMMANDS[command]}\n")
        importlib.import_module(f"gptoss_train.cli.{command}").main(arguments)
    except KeyboardInterrupt as interrupt:
        _exit(exit_status(interrupt))
    except Exception as error:
        if isinstance(error, UserError) and error.no_restart:
            forbid_restart(error.no_restart)
        if isinstance(error, AllRanksError) and not get_rank_info().is_node_reporter:
            time.sleep(10)  # torchrun ends every rank as soon as one exits, so the one that reports goes first
        else:
            show_error(error)
        _exit(exit_status(error))
    finally:
        gc.freeze()  # or Python spends a second at exit, collecting torch's modules


def run_command(command: str, arguments: list[str]) -> None:
    """Run `gptoss COMMAND ARGUMENTS` in this process, and let its errors out."""
    importlib.import_module(f"gptoss_train.cli.{command}").main(arguments)


def show_error(error: BaseException) -> None:
    if isinstance(error, UserError):
        terminal.write_error(str(error))
    else:
        terminal.write_stderr("".join(traceback.format_exception(error)).rstrip())


def _exit(status: int) -> NoReturn:
    if get_rank_info().size > 1:
        # An orderly exit would wait for threads and process groups that are waiting for other ranks.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(int(status))
