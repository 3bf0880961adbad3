"""The commands that act on what a run has made.

`eval`, `generate`, `export` and `reshape` take weights, which may also come from another tool. `plot` and `compare`
take metrics. In a sweep, each job's output goes into a subfolder with the job's name.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import sweep_job_name
from gptoss_train.config.commands import CompareConfig, EvalCommandConfig, ExportConfig, GenerateConfig, PlotConfig
from gptoss_train.config.reshape import ReshapeConfig
from gptoss_train.errors import AllRanksError, UserError, as_user_error
from gptoss_train.remote.urls import is_url
from gptoss_train.terminal import get_logger

if TYPE_CHECKING:
    from gptoss_train.data.tokenizer.core import Tokenizer
    from gptoss_train.metrics.console import Console

logger = get_logger(__name__)

_FREE_TEXT_ARGUMENT = re.compile(r"\+{0,2}(?P<key>prompt|message|system)=(?P<text>.*)", re.DOTALL)


def eval_command(arguments: list[str]) -> None:
    """Run `gptoss eval`."""
    run_app("eval", EvalCommandConfig, lambda config: _evaluate(config, arguments), arguments)


def generate_command(arguments: list[str]) -> None:
    """Run `gptoss generate`."""
    # The texts bypass Hydra, which would refuse ordinary sentences and would expand ${...} in them.
    texts = {}
    hydra_arguments = []
    for argument in arguments:
        match = _FREE_TEXT_ARGUMENT.match(argument)
        if match:
            texts[match["key"]] = match["text"]
        else:
            hydra_arguments.append(argument)

    def job(config: GenerateConfig) -> None:
        for key, text in texts.items():
            setattr(config, key, text)
        _check_texts(config)
        _generate(config, _read_prompt(config))

    run_app("generate", GenerateConfig, job, hydra_arguments)


def export_command(arguments: list[str]) -> None:
    """Run `gptoss export`."""
    run_app("export", ExportConfig, lambda config: _export(config, arguments), arguments)


def reshape_command(arguments: list[str]) -> None:
    """Run `gptoss reshape`."""
    run_app("reshape", ReshapeConfig, lambda config: _reshape(config, arguments), arguments)


def plot_command(arguments: list[str]) -> None:
    """Run `gptoss plot`."""
    run_app("plot", PlotConfig, lambda config: _plot(config, arguments), arguments)


def compare_command(arguments: list[str]) -> None:
    """Run `gptoss compare`."""
    run_app("compare", CompareConfig, lambda config: _compare(config, arguments), arguments)


def _evaluate(config: EvalCommandConfig, arguments: list[str]) -> None:
    """Score the weights, and print and write the results. All ranks must call it."""
    from gptoss_train.engine.machine import set_up_machine
    from gptoss_train.evaluation.eval_command import run_evaluation
    from gptoss_train.metrics.console import Console

    if config.out:
        out = Path(config.out).expanduser()
        config.out = str(out.parent / sweep_job_name(arguments) / out.name)

    machine = set_up_machine(config)
    is_rank0 = machine.mesh.peers.rank == 0
    console = Console(enabled=is_rank0)
    console.info(f"Scoring {config.source} on {machine.describe()}")
    if machine.attention.warning:
        console.warn(machine.attention.warning)
    with console.capture_warnings():
        record = run_evaluation(config, machine, console.info)

    if config.out and record.get("tasks") and is_rank0:
        _plot_task_results(Path(config.out), console)
    # A failed task is reported last, so that the other results are kept.
    task_errors = record.get("task_errors")
    if task_errors:
        lines = [f"The task {task} failed: {error}" for task, error in task_errors.items()]
        raise AllRanksError("\n".join(lines))


def _plot_task_results(result_file: Path, console: "Console") -> None:
    """Draw the results of `eval` beside their file. A failure is only a warning, since the results are written."""
    from gptoss_train.tools.plots import default_plot_dir, draw_result

    try:
        for path in draw_result(result_file, default_plot_dir(result_file)):
            console.info(f"Wrote {path}")
    except (OSError, UserError) as error:
        console.warn(f"The pictures could not be written: {error}")


def _check_texts(config: GenerateConfig) -> None:
    """Refuse texts that exclude each other, and bytes from the command line that are not UTF-8."""
    given = [key for key in ("prompt", "prompt_file", "message") if getattr(config, key)]
    if len(given) > 1:
        raise UserError(f"Both {given[0]} and {given[1]} are set. Give one of them.")
    if config.system and not config.message:
        raise UserError("system goes before a message, and there is none. Add message=...")
    for key in ("prompt", "message", "system"):
        with as_user_error(f"{key} cannot be read as UTF-8 text: "):
            getattr(config, key).encode()


def _read_prompt(config: GenerateConfig) -> str:
    """Return the text of `prompt_file` if it is set, and otherwise `prompt`."""
    if not config.prompt_file:
        return config.prompt
    with as_user_error(f"prompt_file={config.prompt_file} cannot be read as UTF-8 text: "):
        return Path(config.prompt_file).expanduser().read_text(encoding="utf-8-sig")


def _generate(config: GenerateConfig, prompt_text: str) -> None:
    """Load the model on one device, and print what it generates as it comes."""
    from gptoss_train.convert.download import is_hub_id
    from gptoss_train.engine.inference import fit_to_generate
    from gptoss_train.engine.machine import choose_attention, set_up_device
    from gptoss_train.evaluation.generation import encode_chat_prompt, generate
    from gptoss_train.evaluation.inference_settings import choose_rope, choose_tokenizer, context_length_warning
    from gptoss_train.kernels.attention.selection import verify_backend
    from gptoss_train.loading.inference import inference_spec
    from gptoss_train.loading.resolve import describe_source
    from gptoss_train.loading.sources import open_source
    from gptoss_train.model.spec import ModelSpec, build_model

    device, dtype = set_up_device(config.device, config.precision)
    attention = choose_attention(config.attention.backend, device, dtype)

    # A model that cannot fit is refused before its weights are downloaded.
    source_name = str(config.source)
    if is_hub_id(source_name) or is_url(source_name):
        description = describe_source(source_name)
        if description:
            fit_to_generate(ModelSpec(description), config.max_tokens, device, dtype)

    source = open_source(source_name, device=device)
    tokenizer = choose_tokenizer(source, config.tokenizer)
    if config.message:
        prompt = encode_chat_prompt(tokenizer, config.message, config.system)
    else:
        prompt = tokenizer.encode(prompt_text)
    # An empty prompt becomes the end-of-document token, after which the model begins a new document.
    prompt = prompt or [tokenizer.separator]

    length = len(prompt) + config.max_tokens
    spec = fit_to_generate(inference_spec(source, device=device), length, device, dtype)
    verify_backend(attention.backend, source.config, device, dtype)
    for warning in (attention.warning, context_length_warning(source, config.yarn_factor, length)):
        if warning:
            logger.warning(warning)

    model = build_model(spec, device, dtype).eval()
    tokens = generate(
        model,
        prompt,
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        top_p=config.top_p,
        seed=config.seed,
        vocab_limit=tokenizer.size,
        stops=() if config.ignore_eos else tokenizer.stop_ids,
        rope=choose_rope(source, config.yarn_factor),
        backend=attention.backend,
    )
    if config.message:
        _print_chat_answer(tokenizer, prompt, tokens)
    else:
        terminal.write_content(config.prompt, sys.stdout)
        _print_continuation(tokenizer, prompt, tokens)


def _print_continuation(tokenizer: "Tokenizer", prompt: list[int], tokens: Iterator[int]) -> None:
    """Print generated text piece by piece. Generation stops when nobody reads it."""
    from gptoss_train.evaluation.generation import stream_text

    for piece in stream_text(tokenizer, prompt, tokens):
        if not terminal.write_content(piece, sys.stdout):
            return
    terminal.write_content("\n", sys.stdout)


def _print_chat_answer(tokenizer: "Tokenizer", prompt: list[int], tokens: Iterator[int]) -> None:
    """Print a chat model's answer on standard output, and its reasoning on standard error."""
    from gptoss_train.evaluation.generation import stream_chat_answer

    for is_answer, piece in stream_chat_answer(tokenizer, prompt, tokens):
        if not terminal.write_content(piece, sys.stdout if is_answer else sys.stderr):
            return
    terminal.write_content("\n", sys.stdout)


def _export(config: ExportConfig, arguments: list[str]) -> None:
    """Write the weights in another tool's format."""
    from gptoss_train.tools.export import export

    config.out = str(Path(str(config.out), sweep_job_name(arguments)))
    export(config, terminal.write)


def _reshape(config: ReshapeConfig, arguments: list[str]) -> None:
    """Write starting weights of another shape."""
    from gptoss_train.tools.reshape import reshape

    config.out = str(Path(str(config.out), sweep_job_name(arguments)))
    reshape(config, terminal.write)


def _plot(config: PlotConfig, arguments: list[str]) -> None:
    """Draw a run's curves, or the results in a file of `eval`, and print the paths of the PNG files."""
    from gptoss_train.run.directory import RunDir
    from gptoss_train.run.download import fetch_run_records
    from gptoss_train.tools.plots import default_plot_dir, draw_result, draw_run

    source = fetch_run_records(str(config.source))
    if not source.exists():
        raise UserError(f"source={source} does not exist. Give a run folder, or a JSON file that `eval` wrote.")

    if config.out:
        out = Path(config.out).expanduser() / sweep_job_name(arguments)
    elif source.is_dir():
        out = RunDir(source).plots
    else:
        out = default_plot_dir(source)

    draw = draw_run if source.is_dir() else draw_result
    try:
        paths = draw(source, out)
    except OSError as error:
        raise UserError(f"{source} cannot be drawn into out={out}: {error}. Choose another folder.") from None
    terminal.write("\n".join(map(str, paths)))


def _compare(config: CompareConfig, arguments: list[str]) -> None:
    """Print the runs' settings and results side by side, and draw their curves together."""
    from gptoss_train.run.download import fetch_run_records
    from gptoss_train.tools.compare import format_comparison, read_runs

    runs = read_runs([fetch_run_records(source) for source in config.sources])
    terminal.write(format_comparison(runs) + "\n")

    # The tables are shown first, since importing matplotlib takes a while.
    from gptoss_train.tools.compare_charts import draw_comparison

    out = Path(config.out).expanduser() / sweep_job_name(arguments)
    try:
        terminal.write("\n".join(map(str, draw_comparison(runs, out))))
    except OSError as error:
        raise UserError(f"The pictures cannot be written to out={out}: {error}. Choose another folder.") from None
