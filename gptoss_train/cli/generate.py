"""`gptoss generate`."""

import itertools
import logging
import re
import sys
from pathlib import Path

from gptoss_train import terminal
from gptoss_train.cli.app import run_app
from gptoss_train.config.commands import GenerateConfig
from gptoss_train.errors import UserError, as_user_error
from gptoss_train.remote.urls import is_url

logger = logging.getLogger(__name__)

_TEXT = re.compile(r"\+{0,2}(prompt|message|system)=(.*)", re.DOTALL)


def main(arguments: list[str]) -> None:
    # Hydra would refuse ordinary sentences, and expand ${...} in them.
    texts = {found[1]: found[2] for argument in arguments if (found := _TEXT.match(argument))}

    def job(config: GenerateConfig) -> None:
        vars(config).update(texts)
        _check_texts(config)
        _generate(config, _read_prompt(config))

    run_app("generate", GenerateConfig, job, [argument for argument in arguments if not _TEXT.match(argument)])


def _check_texts(config: GenerateConfig) -> None:
    if len(given := [key for key in ("prompt", "prompt_file", "message") if getattr(config, key)]) > 1:
        raise UserError(f"Both {given[0]} and {given[1]} are set. Give one of them.")
    if config.system and not config.message:
        raise UserError("system goes before a message, and there is none. Add message=...")
    for key in ("prompt", "message", "system"):
        with as_user_error(f"{key} cannot be read as UTF-8 text: "):
            getattr(config, key).encode()


def _read_prompt(config: GenerateConfig) -> str:
    if not config.prompt_file:
        return config.prompt
    with as_user_error(f"prompt_file={config.prompt_file} cannot be read as UTF-8 text: "):
        return Path(config.prompt_file).expanduser().read_text(encoding="utf-8-sig")


def _generate(config: GenerateConfig, text: str) -> None:
    from gptoss_train.convert.hub import is_hub_id
    from gptoss_train.engine.machine import choose_attention, set_up_device
    from gptoss_train.engine.scoring import check_memory_to_generate
    from gptoss_train.evaluation.generation import encode_chat_prompt, generate, stream_chat_answer, stream_text
    from gptoss_train.evaluation.inference_settings import choose_rope, choose_tokenizer, context_length_warning
    from gptoss_train.kernels.attention.selection import verify_backend
    from gptoss_train.loading.inference import inference_spec
    from gptoss_train.loading.resolve import describe_source
    from gptoss_train.loading.sources import open_source
    from gptoss_train.model.spec import build_model

    name = str(config.source)
    device, dtype = set_up_device(config.device, config.precision)
    attention = choose_attention(config.attention.backend, device, dtype)
    if (is_hub_id(name) or is_url(name)) and (described := describe_source(name)):  # before the download
        check_memory_to_generate(described[0], config.max_tokens, device, dtype)
    source = open_source(name, device=device)
    tokenizer = choose_tokenizer(source, config.tokenizer)
    prompt = encode_chat_prompt(tokenizer, config.message, config.system) if config.message else tokenizer.encode(text)
    prompt = prompt or [tokenizer.separator]
    length = len(prompt) + config.max_tokens
    check_memory_to_generate(source.config, length, device, dtype)
    verify_backend(attention.backend, source.config, device, dtype)
    for warning in filter(None, (attention.warning, context_length_warning(source, config.yarn_factor, length))):
        logger.warning(warning)

    model = build_model(inference_spec(source, device=device), device, dtype).eval()
    rope = choose_rope(source, config.yarn_factor)
    stops = () if config.ignore_eos else tokenizer.stop_ids
    sampling = config.temperature, config.top_p, config.seed
    tokens = generate(model, prompt, config.max_tokens, *sampling, tokenizer.size, stops, rope, attention.backend)
    pieces = zip(itertools.repeat(True), stream_text(tokenizer, prompt, tokens))
    terminal.write_content(config.prompt, sys.stdout)
    for is_result, piece in stream_chat_answer(tokenizer, prompt, tokens) if config.message else pieces:
        if not terminal.write_content(piece, sys.stdout if is_result else sys.stderr):
            return
    terminal.write_content("\n", sys.stdout)
