"""A Hugging Face tokenizer on disk: tokenizer.json, and what its companions add to it."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from gptoss_train.data.leftovers import HEAD_BYTES, check_head
from gptoss_train.errors import UserError

END_OF_TEXT = "<|endoftext|>"
MODEL_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
SPELLS_OUT = "special_pieces_stay_text"  # a key of CONFIG_FILE
_SPECIAL_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
_MODEL_SETTINGS = ("generation_config.json", "config.json")
COMPANIONS = (CONFIG_FILE, _SPECIAL_FILE, _ADDED_FILE, *_MODEL_SETTINGS)
_SLOW_FILES = ("*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(path: Path, separator: str | None) -> tuple[tokenizers.Tokenizer, str, bool]:
    """What `Tokenizer` takes, from a folder or a file. `separator` overrides the one that the files name."""
    file = path if path.is_file() else path / MODEL_FILE
    slow = next((found for pattern in _SLOW_FILES for found in file.parent.glob(pattern)), None)
    convert = slow and (
        f" Convert {slow.name} with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
    )
    if not file.is_file():
        raise UserError(f"{path} has no {MODEL_FILE}.{convert or ' Save a fast Hugging Face tokenizer there.'}")
    content = _read(file)
    try:
        backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        advice = convert if file == slow else " If its download was cut short, fetch it again."
        raise UserError(f"{file} is not a Hugging Face tokenizer: {error}.{advice}") from None
    config = _settings(file.with_name(CONFIG_FILE))
    _add_listed_tokens(backend, file, config)
    is_ours = "document_separator" in config  # our older saves have that key, and not SPELLS_OUT
    spells_out = bool(config.get(SPELLS_OUT, not is_ours))
    return backend, _separator(backend, file, config, separator), spells_out


def _add_listed_tokens(backend: tokenizers.Tokenizer, file: Path, config: dict[str, Any]) -> None:
    """transformers adds those that only a companion lists, and the weights were trained with them."""
    listed = config.get("added_tokens_decoder")
    if listed is None:
        listed = {number: {"content": text} for text, number in _settings(file.with_name(_ADDED_FILE)).items()}
    try:
        tokens = sorted((int(number), token["content"], token) for number, token in listed.items())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"The added tokens that are listed beside {file} cannot be read. Save the tokenizer again."
        ) from None
    for number, content, token in tokens:
        # An entry that disagrees with the tokenizer belongs to another one in the same folder.
        if backend.token_to_id(content) is None and number == backend.get_vocab_size():
            backend.add_tokens(
                [tokenizers.AddedToken(content, **{flag: token[flag] for flag in _FLAGS if flag in token})]
            )


def _separator(backend: tokenizers.Tokenizer, file: Path, config: dict[str, Any], named: str | None) -> str:
    def first_known(*candidates: Any) -> str | None:
        spellings = (each.get("content") if isinstance(each, dict) else each for each in candidates)
        return next(
            (each for each in spellings if isinstance(each, str) and backend.token_to_id(each) is not None), None
        )

    def from_other_companions() -> str | None:
        special = _settings(file.with_name(_SPECIAL_FILE))
        ids = (_settings(file.with_name(name)).get("eos_token_id") for name in _MODEL_SETTINGS)
        firsts = (each[0] if isinstance(each, list) and each else each for each in ids)
        spelt = (backend.id_to_token(each) for each in firsts if isinstance(each, int) and 0 <= each < 2**32)
        return first_known(special.get("eos_token"), special.get("sep_token"), *spelt)

    # gpt-oss ends a chat turn with its eos token and a document with <|endoftext|>, so that one comes first.
    usual = (config.get("document_separator"), END_OF_TEXT, config.get("eos_token"), config.get("sep_token"), "</s>")
    if found := first_known(named) if named else first_known(*usual) or from_other_companions():
        return found
    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    raise UserError(
        f"{file} has no token {named or END_OF_TEXT} with which to end a document. Set tokenizer.separator "
        f"to one of its tokens, quoted twice, as in \"tokenizer.separator='[SEP]'\". The special ones are: "
        f"{', '.join(special[:10]) or 'none'}."
    )


def _settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        settings = json.loads(_read(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fetch it again, or remove it.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object. Fetch it again, or remove it.")
    return settings


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    check_head(str(path), content[:HEAD_BYTES])
    return content
