"""The `gptoss` program: it picks the command, reports its error, and sets the exit status.

This module imports nothing heavy, not even Hydra, so that `gptoss --help` answers at once. It also does shell
completion, because Hydra completes the settings of one app and knows nothing of `gptoss COMMAND`.
"""

import contextlib
import gc
import importlib
import os
import re
import sys
import time
import traceback
from dataclasses import dataclass
from typing import NoReturn

from gptoss_train import terminal
from gptoss_train.errors import AllRanksError, UserError, exit_status
from gptoss_train.launcher import forbid_restart, get_rank_info, without_launcher_flags


@dataclass(frozen=True)
class Command:
    """One subcommand of `gptoss`."""

    module: str
    """The module of this package that has the function `NAME_command(arguments)`."""
    summary: str


COMMANDS = {
    "train": Command(
        module="train_commands",
        summary="Run a recipe's stages in order. The same command resumes.",
    ),
    "prepare": Command(
        module="train_commands",
        summary="Tokenize a corpus ahead of time. out=FOLDER writes a self-contained copy.",
    ),
    "inspect": Command(
        module="train_commands",
        summary="Print the documents of step=N, for source=RUN or for train's settings.",
    ),
    "plan": Command(
        module="plan_commands",
        summary="Estimate memory, traffic and time, and find the best layout.",
    ),
    "bench": Command(
        module="plan_commands",
        summary="Measure this hardware, time real steps, and compare with the plan. It needs no data.",
    ),
    "eval": Command(
        module="result_commands",
        summary="Score source=MODEL: held-out loss, retrieval, standard tasks, RULER.",
    ),
    "generate": Command(
        module="result_commands",
        summary="Sample text from source=MODEL, after prompt=TEXT.",
    ),
    "export": Command(
        module="result_commands",
        summary="Write source=MODEL to out=FOLDER for other tools.",
    ),
    "reshape": Command(
        module="result_commands",
        summary="Write source=MODEL to out=FOLDER with other experts or layers. It may be a dense model.",
    ),
    "plot": Command(
        module="result_commands",
        summary="Draw the curves of source=RUN as PNG files.",
    ),
    "compare": Command(
        module="result_commands",
        summary="Put sources=[RUN,RUN], or a sweep's folder, side by side: settings, results and curves.",
    ),
}

_HELP_FLAGS = ("-h", "--help")
_COMPLETION_FLAGS = ("-sc", "--shell-completion")

# A line that is being completed, once it has the program and a whole command. The groups are the command and the rest.
_LINE_WITH_COMMAND = re.compile(r"\s*\S+\s+(\S+)\s(.*)", re.DOTALL)

# torchrun ends every rank as soon as one exits, so the ranks that report nothing wait for the one that does.
_WAIT_FOR_REPORTER_SECONDS = 10


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    terminal.install_process_hooks()
    words = without_launcher_flags(sys.argv[1:]) or ["--help"]
    command, *arguments = words

    if command in _HELP_FLAGS:
        terminal.write(_format_usage())
    elif command == "--version":
        from importlib.metadata import version

        terminal.write(version("gptoss-train"))
    elif is_completion_request(words):
        _complete(words)
    else:
        _run_and_exit_on_error(command, arguments)


def run_command(command: str, arguments: list[str]) -> None:
    """Run `gptoss COMMAND ARGUMENTS` in this process, without catching its errors."""
    if command not in COMMANDS:
        raise AllRanksError(f"'{command}' is not a command. Use one of: {', '.join(COMMANDS)}.")
    module = importlib.import_module(f"gptoss_train.cli.{COMMANDS[command].module}")
    getattr(module, f"{command}_command")(arguments)


def show_error(error: BaseException) -> None:
    """Show a `UserError` as its message alone, and any other exception with its traceback."""
    if isinstance(error, UserError):
        terminal.write_error(str(error))
    else:
        terminal.write_stderr("".join(traceback.format_exception(error)).rstrip())


def is_completion_request(arguments: list[str]) -> bool:
    """Return whether the arguments ask to install shell completion, to remove it, or to complete a line."""
    return any(flag in arguments for flag in _COMPLETION_FLAGS)


def _format_usage() -> str:
    lines = ["usage: gptoss COMMAND [key=value ...]", "", "Pretrain a gpt-oss model and extend its context.", ""]
    lines += [f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()]
    lines += ["", "`gptoss COMMAND --help` lists a command's settings."]
    return "\n".join(lines)


def _run_and_exit_on_error(command: str, arguments: list[str]) -> None:
    """Run a command. If it fails, report that once on each node, and exit with the error's status."""
    try:
        if command in COMMANDS and any(flag in arguments for flag in _HELP_FLAGS):
            terminal.write(f"gptoss {command}: {COMMANDS[command].summary}\n")
        run_command(command, arguments)
    except KeyboardInterrupt as interrupt:
        _exit(exit_status(interrupt))
    except Exception as error:
        if isinstance(error, UserError) and error.no_restart:
            forbid_restart(error.no_restart)
        if isinstance(error, AllRanksError) and not get_rank_info().is_node_reporter:
            time.sleep(_WAIT_FOR_REPORTER_SECONDS)
        else:
            show_error(error)
        _exit(exit_status(error))
    finally:
        # Python would otherwise spend a second at exit on collecting torch's modules.
        gc.freeze()


def _exit(status: int) -> NoReturn:
    if get_rank_info().size > 1:
        # An orderly exit would wait for threads and process groups that are waiting for other ranks.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(int(status))


def _complete(words: list[str]) -> None:
    """Install or remove completion for all commands, or answer the shell's query about the line in COMP_LINE."""
    request = [word for word in words if word not in COMMANDS]
    if not any(word.startswith("query=") for word in request):
        # Hydra prints the same script for every command.
        run_command("train", request)
        return

    line = os.environ.get("COMP_LINE", "")
    cursor = int(os.environ.get("COMP_POINT") or len(line))
    line = line[:cursor]
    match = _LINE_WITH_COMMAND.fullmatch(line)
    if match is None:
        typed = "".join(line.split()[1:])
        terminal.write("\n".join(name for name in COMMANDS if name.startswith(typed)))
    elif match[1] in COMMANDS:
        _complete_setting(match[1], match[2], request)


def _complete_setting(command: str, typed: str, request: list[str]) -> None:
    """Let Hydra complete the last word of what is `typed` after a command, as if the command were the program."""
    from gptoss_train.cli.overrides import prepare_overrides

    *finished_words, last_word = typed.split(" ")
    # A line that is half typed may not compose.
    with contextlib.suppress(Exception):
        overrides = prepare_overrides([word for word in finished_words if word])
        os.environ["COMP_LINE"] = " ".join(["gptoss", *overrides, last_word])
        run_command(command, request)
