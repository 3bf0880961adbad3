"""Reads a Hugging Face tokenizer from disk, without depending on transformers.

tokenizer.json holds the vocabulary and the merges. *Sidecar files* in the same folder, such as tokenizer_config.json
and chat_template.jinja, add tokens, give special tokens their *roles* (`eos_token`, `pad_token` and so on), and hold
the chat templates. Where several files say the same thing, the precedence is that of transformers.

| File                                | What is read of it                                        |
| ----------------------------------- | --------------------------------------------------------- |
| tokenizer_config.json               | Added tokens, roles, chat templates, and our own keys     |
| special_tokens_map.json             | The roles that tokenizer_config.json lacks                |
| added_tokens.json                   | Added tokens, unless tokenizer_config.json lists them     |
| chat_template.jinja                 | The default chat template                                 |
| additional_chat_templates/*.jinja   | Further chat templates                                    |
| generation_config.json, config.json | The stop tokens, from `eos_token_id`                      |
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from gptoss_train.data.download_checks import HEAD_BYTES, check_not_placeholder
from gptoss_train.errors import UserError

END_OF_TEXT = "<|endoftext|>"
SPECIAL_TOKEN_ROLES = (
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "sep_token",
    "cls_token",
    "mask_token",
)

# The names of the two chat templates that transformers chooses by itself.
DEFAULT_TEMPLATE = "default"
TOOL_USE_TEMPLATE = "tool_use"

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
CHAT_TEMPLATES_FOLDER = "additional_chat_templates"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_ADDED_TOKENS_FILE = "added_tokens.json"
_MODEL_CONFIG_FILES = ("generation_config.json", "config.json")
SIDECAR_FILES = (
    TOKENIZER_CONFIG_FILE,
    _SPECIAL_TOKENS_FILE,
    _ADDED_TOKENS_FILE,
    CHAT_TEMPLATE_FILE,
    *_MODEL_CONFIG_FILES,
)
# The files of tokenizers that transformers calls slow. They must be converted first.
_SLOW_TOKENIZER_GLOBS = (
    "*.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)

# Keys of tokenizer_config.json. The first is transformers' own, and we add the others.
_CHAT_TEMPLATE_KEY = "chat_template"
_STOP_TOKENS_KEY = "stop_tokens"
_ADDED_TOKENS_KEY = "added_for_training"
SEPARATOR_KEY = "document_separator"
SPLIT_SPECIAL_TOKENS_KEY = "special_pieces_stay_text"

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerMetadata:
    """What a tokenizer's files say beyond its ids. Tokens are given as text, and all are in the vocabulary.

    Attributes:
        roles: The token for each of SPECIAL_TOKEN_ROLES that is defined.
        stops: The tokens at which generation stops.
        templates: The Jinja source of each chat template, by name.
        added: The special tokens that a run has appended to the vocabulary.
    """

    roles: dict[str, str] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)
    templates: dict[str, str] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)

    def to_tokenizer_config(self) -> dict[str, Any]:
        """Return the entries of tokenizer_config.json that hold this metadata."""
        config: dict[str, Any] = {
            **self.roles,
            _STOP_TOKENS_KEY: self.stops,
            _ADDED_TOKENS_KEY: self.added,
        }
        if list(self.templates) == [DEFAULT_TEMPLATE]:
            config[_CHAT_TEMPLATE_KEY] = self.templates[DEFAULT_TEMPLATE]
        elif self.templates:
            config[_CHAT_TEMPLATE_KEY] = [{"name": name, "template": text} for name, text in self.templates.items()]
        return config


@dataclass(frozen=True)
class TokenizerFiles:
    """The content of a tokenizer's files, as the arguments of `Tokenizer`."""

    backend: tokenizers.Tokenizer
    separator: str
    split_special_tokens: bool
    metadata: TokenizerMetadata


def read_tokenizer_files(path: Path, separator: str | None) -> TokenizerFiles:
    """Read a tokenizer from its folder or its tokenizer.json. `separator` overrides the one that the files name."""
    file = path if path.is_file() else path / TOKENIZER_FILE
    backend = _read_backend(file, given_path=path)
    config = _read_json_object(file.with_name(TOKENIZER_CONFIG_FILE))
    _add_sidecar_tokens(backend, file, config)

    # An older release saved no SPLIT_SPECIAL_TOKENS_KEY and did not split, and its runs must keep their ids.
    was_saved_by_us = SEPARATOR_KEY in config
    split_special_tokens = bool(config.get(SPLIT_SPECIAL_TOKENS_KEY, not was_saved_by_us))
    return TokenizerFiles(
        backend=backend,
        separator=_choose_separator(backend, file, config, requested=separator),
        split_special_tokens=split_special_tokens,
        metadata=_read_metadata(backend, file, config),
    )


def read_chat_template(path: Path) -> str:
    """Return the Jinja source in a template file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"The chat template {path} cannot be read as UTF-8 text: {error}") from None


def _read_backend(file: Path, given_path: Path) -> tokenizers.Tokenizer:
    """Parse tokenizer.json. If the folder has a slow tokenizer in its place, the error says how to convert that."""
    slow_file = _find_slow_tokenizer(file.parent)
    if not file.is_file():
        advice = _conversion_advice(slow_file) if slow_file else "Save a fast Hugging Face tokenizer there."
        raise UserError(f"{given_path} has no {TOKENIZER_FILE}. {advice}")

    content = _read_bytes(file)
    try:
        return tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        advice = _conversion_advice(file) if file == slow_file else "If its download was cut short, fetch it again."
        raise UserError(f"{file} is not a Hugging Face tokenizer: {error}. {advice}") from None


def _find_slow_tokenizer(folder: Path) -> Path | None:
    """Return a file of a tokenizer that transformers would have to convert, if the folder has one."""
    for pattern in _SLOW_TOKENIZER_GLOBS:
        for path in folder.glob(pattern):
            return path
    return None


def _conversion_advice(slow_file: Path) -> str:
    return f"Convert {slow_file.name} with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."


def _add_sidecar_tokens(
    backend: tokenizers.Tokenizer,
    file: Path,
    config: dict[str, Any],
) -> None:
    """Add the tokens that only a sidecar file lists. transformers adds them, so the weights were trained with them."""
    tokens_by_id = config.get("added_tokens_decoder")
    if tokens_by_id is None:
        ids_by_token = _read_json_object(file.with_name(_ADDED_TOKENS_FILE))
        tokens_by_id = {token_id: {"content": content} for content, token_id in ids_by_token.items()}
    try:
        entries = sorted((int(token_id), token["content"], token) for token_id, token in tokens_by_id.items())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"The added tokens that are listed beside {file} cannot be read. Save the tokenizer again."
        ) from None

    for token_id, content, token in entries:
        # An entry that would not get its listed id belongs to another tokenizer in the same folder.
        if backend.token_to_id(content) is None and token_id == backend.get_vocab_size():
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])


def _choose_separator(
    backend: tokenizers.Tokenizer,
    file: Path,
    config: dict[str, Any],
    requested: str | None,
) -> str:
    """Return the token that ends a document: the one that the user asked for, or else the usual one."""
    if requested:
        separator = _first_in_vocabulary(backend, requested)
    else:
        separator = _find_default_separator(backend, file, config)
    if separator:
        return separator

    special_tokens = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    raise UserError(
        f"{file} has no token {requested or END_OF_TEXT} with which to end a document. Set tokenizer.separator "
        f"to one of its tokens, quoted twice, as in \"tokenizer.separator='[SEP]'\". The special ones are: "
        f"{', '.join(special_tokens[:10]) or 'none'}."
    )


def _find_default_separator(
    backend: tokenizers.Tokenizer,
    file: Path,
    config: dict[str, Any],
) -> str | None:
    """Return the first of the usual end-of-document tokens that is in the vocabulary, if any is."""
    # gpt-oss ends a chat turn with its eos token and a document with <|endoftext|>, so the latter comes first.
    separator = _first_in_vocabulary(
        backend,
        config.get(SEPARATOR_KEY),
        END_OF_TEXT,
        config.get("eos_token"),
        config.get("sep_token"),
        "</s>",
    )
    if separator:
        return separator
    special_tokens = _read_json_object(file.with_name(_SPECIAL_TOKENS_FILE))
    return _first_in_vocabulary(
        backend,
        special_tokens.get("eos_token"),
        special_tokens.get("sep_token"),
        *_read_model_stop_tokens(backend, file),
    )


def _read_metadata(
    backend: tokenizers.Tokenizer,
    file: Path,
    config: dict[str, Any],
) -> TokenizerMetadata:
    """Collect the metadata from all sidecar files, without the tokens that the vocabulary lacks."""
    candidates = _read_json_object(file.with_name(_SPECIAL_TOKENS_FILE)) | config
    roles = {}
    for role in SPECIAL_TOKEN_ROLES:
        token = _first_in_vocabulary(backend, candidates.get(role))
        if token:
            roles[role] = token

    return TokenizerMetadata(
        roles=roles,
        stops=_read_model_stop_tokens(backend, file) or _known_tokens(backend, config.get(_STOP_TOKENS_KEY)),
        templates=_read_chat_templates(file, config),
        added=_known_tokens(backend, config.get(_ADDED_TOKENS_KEY)),
    )


def _read_model_stop_tokens(backend: tokenizers.Tokenizer, file: Path) -> list[str]:
    """Return the tokens in `eos_token_id` of the model that shares the tokenizer's folder."""
    for name in _MODEL_CONFIG_FILES:
        eos_ids = _read_json_object(file.with_name(name)).get("eos_token_id")
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        tokens = []
        for token_id in eos_ids:
            is_valid = isinstance(token_id, int) and 0 <= token_id < 2**32
            token = backend.id_to_token(token_id) if is_valid else None
            if token:
                tokens.append(token)
        if tokens:
            return tokens
    return []


def _read_chat_templates(file: Path, config: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates by name. Template files win over tokenizer_config.json, as in transformers."""
    paths = {DEFAULT_TEMPLATE: file.with_name(CHAT_TEMPLATE_FILE)}
    for path in sorted(file.parent.glob(f"{CHAT_TEMPLATES_FOLDER}/[!.]*.jinja")):
        paths[path.stem] = path
    templates = {name: read_chat_template(path) for name, path in paths.items() if path.is_file()}
    if templates:
        return templates

    configured = config.get(_CHAT_TEMPLATE_KEY) or {}
    if isinstance(configured, str):
        return {DEFAULT_TEMPLATE: configured}
    try:
        if isinstance(configured, list):
            return {entry["name"]: entry["template"] for entry in configured}
        return dict(configured)
    except (KeyError, TypeError):
        config_file = file.with_name(TOKENIZER_CONFIG_FILE)
        raise UserError(f"The {_CHAT_TEMPLATE_KEY} in {config_file} cannot be read. Make it text.") from None


def _known_tokens(backend: tokenizers.Tokenizer, tokens: Any) -> list[str]:
    """Return the items of a list that are in the vocabulary. Anything but a list counts as empty."""
    if not isinstance(tokens, list):
        return []
    return [token for token in tokens if _first_in_vocabulary(backend, token)]


def _first_in_vocabulary(backend: tokenizers.Tokenizer, *candidates: Any) -> str | None:
    """Return the first candidate that is a token. Each is a string, a serialized `AddedToken`, or None."""
    for candidate in candidates:
        token = candidate.get("content") if isinstance(candidate, dict) else candidate
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            return token
    return None


def _read_json_object(path: Path) -> dict[str, Any]:
    """Parse a sidecar file. A missing one counts as empty."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(_read_bytes(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fetch it again, or remove it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. Fetch it again, or remove it.")
    return content


def _read_bytes(path: Path) -> bytes:
    """Read a whole file, and refuse one that is only the placeholder of a failed download."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    check_not_placeholder(str(path), content[:HEAD_BYTES])
    return content
