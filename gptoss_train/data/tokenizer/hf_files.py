"""What a tokenizer's files say beyond its ids: the roles of special tokens, where answers end, and the templates.

A Hugging Face tokenizer on disk: tokenizer.json, and what its companions add to it.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from gptoss_train.data.download_checks import HEAD_BYTES, check_head
from gptoss_train.errors import UserError

SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
TEMPLATE_KEY = "chat_template"  # of tokenizer_config.json
STOPS_KEY, ADDED_KEY = "stop_tokens", "added_for_training"  # our own there
DEFAULT_TEMPLATE, FOR_TOOLS = "default", "tool_use"  # the names of templates that transformers chooses by itself


@dataclass(frozen=True)
class TokenizerMetadata:
    """Tokens are spelt out, and the tokenizer has each of them."""

    roles: dict[str, str] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    templates: dict[str, str] = field(default_factory=dict)  # Jinja, by name
    added: list[str] = field(default_factory=list)  # the last special tokens, which a run has given it

    def to_settings(self) -> dict[str, Any]:
        """For tokenizer_config.json."""
        settings: dict[str, Any] = {**self.roles, STOPS_KEY: self.stops, ADDED_KEY: self.added}
        if list(self.templates) == [DEFAULT_TEMPLATE]:
            settings[TEMPLATE_KEY] = self.templates[DEFAULT_TEMPLATE]
        elif self.templates:
            settings[TEMPLATE_KEY] = [{"name": name, "template": text} for name, text in self.templates.items()]
        return settings


END_OF_TEXT = "<|endoftext|>"
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
SPELLS_OUT = "special_pieces_stay_text"  # a key of CONFIG_FILE
_SPECIAL_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
_MODEL_SETTINGS = ("generation_config.json", "config.json")
CHAT_TEMPLATE_FILE, CHAT_TEMPLATES_FOLDER = "chat_template.jinja", "additional_chat_templates"
COMPANIONS = (TOKENIZER_CONFIG_FILE, _SPECIAL_FILE, _ADDED_FILE, CHAT_TEMPLATE_FILE, *_MODEL_SETTINGS)
_SLOW_FILES = ("*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(path: Path, separator: str | None) -> tuple[tokenizers.Tokenizer, str, bool, TokenizerMetadata]:
    """What `Tokenizer` takes, from a folder or a file. `separator` overrides the one that the files name."""
    file = path if path.is_file() else path / TOKENIZER_FILE
    slow = next((found for pattern in _SLOW_FILES for found in file.parent.glob(pattern)), None)
    convert = slow and (
        f" Convert {slow.name} with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
    )
    if not file.is_file():
        raise UserError(f"{path} has no {TOKENIZER_FILE}.{convert or ' Save a fast Hugging Face tokenizer there.'}")
    content = _read(file)
    try:
        backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        advice = convert if file == slow else " If its download was cut short, fetch it again."
        raise UserError(f"{file} is not a Hugging Face tokenizer: {error}.{advice}") from None
    config = _settings(file.with_name(TOKENIZER_CONFIG_FILE))
    _add_listed_tokens(backend, file, config)
    is_ours = "document_separator" in config  # our older saves have that key, and not SPELLS_OUT
    spells_out = bool(config.get(SPELLS_OUT, not is_ours))
    return backend, _separator(backend, file, config, separator), spells_out, _conventions(backend, file, config)


def _conventions(backend: tokenizers.Tokenizer, file: Path, config: dict[str, Any]) -> TokenizerMetadata:
    named = _settings(file.with_name(_SPECIAL_FILE)) | config
    roles = {role: token for role in SPECIAL_TOKEN_ROLES if (token := _first_known(backend, named.get(role)))}
    lists = (each if isinstance(each := config.get(key), list) else [] for key in (STOPS_KEY, ADDED_KEY))
    stops, added = ([token for token in each if _first_known(backend, token)] for each in lists)
    return TokenizerMetadata(roles, _model_stops(backend, file) or stops, _templates(file, config), added)


def _model_stops(backend: tokenizers.Tokenizer, file: Path) -> list[str]:
    """Those of the model that lies beside it."""
    for name in _MODEL_SETTINGS:
        given = _settings(file.with_name(name)).get("eos_token_id")
        ids = (each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int))
        if stops := [token for each in ids if 0 <= each < 2**32 and (token := backend.id_to_token(each))]:
            return stops
    return []


def _templates(file: Path, config: dict[str, Any]) -> dict[str, str]:
    """Files of their own win over the settings, as in transformers."""
    paths = {DEFAULT_TEMPLATE: file.with_name(CHAT_TEMPLATE_FILE)}
    paths |= {path.stem: path for path in sorted(file.parent.glob(f"{CHAT_TEMPLATES_FOLDER}/[!.]*.jinja"))}
    if found := {name: read_template(path) for name, path in paths.items() if path.is_file()}:
        return found
    given = config.get(TEMPLATE_KEY) or {}
    try:
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return {DEFAULT_TEMPLATE: given} if isinstance(given, str) else dict(given)
    except (KeyError, TypeError):
        raise UserError(
            f"The {TEMPLATE_KEY} in {file.with_name(TOKENIZER_CONFIG_FILE)} cannot be read. Make it text."
        ) from None


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"The chat template {path} cannot be read as UTF-8 text: {error}") from None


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


def _first_known(backend: tokenizers.Tokenizer, *candidates: Any) -> str | None:
    spellings = (each.get("content") if isinstance(each, dict) else each for each in candidates)
    return next((each for each in spellings if isinstance(each, str) and backend.token_to_id(each) is not None), None)


def _separator(backend: tokenizers.Tokenizer, file: Path, config: dict[str, Any], named: str | None) -> str:
    def from_other_companions() -> str | None:
        special = _settings(file.with_name(_SPECIAL_FILE))
        return _first_known(backend, special.get("eos_token"), special.get("sep_token"), *_model_stops(backend, file))

    # gpt-oss ends a chat turn with its eos token and a document with <|endoftext|>, so that one comes first.
    usual = (config.get("document_separator"), END_OF_TEXT, config.get("eos_token"), config.get("sep_token"), "</s>")
    if found := _first_known(backend, named) if named else _first_known(backend, *usual) or from_other_companions():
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
