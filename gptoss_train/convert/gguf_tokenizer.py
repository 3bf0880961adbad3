"""Describing a tokenizer in GGUF's metadata, and finding where llama.cpp would still tokenize differently.

A GGUF file holds a vocabulary and its merges, but no pre-tokenizer: it only names one that llama.cpp has built in.
An export is refused if llama.cpp would get every prompt or answer wrong. If a difference is rare or has a remedy, the
user gets a note instead.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Sequence, Split

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE, SPECIAL_TOKEN_ROLES
from gptoss_train.errors import UserError

# llama.cpp stops at these tokens, whatever the file says.
_BUILT_IN_STOP_TOKENS = {
    "<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|end|>", "<|im_end|>",
    "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]",
    "<turn|>", "<|tool_response>",
}  # fmt: skip

# These are GGUF's codes for the types of token.
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5

# These are the split patterns of llama.cpp's built-in pre-tokenizers, and the parts that they share.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPLIT_PATTERNS = {
    "gpt-4o": (
        rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
        rf"\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}"
    ),
    "llama-bpe": rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}",
    "qwen2": rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}",
}

# One pre-tokenizer can be written in many ways, so two are compared by how they split this text.
_PROBE_TEXT = (
    "It's WE'LL camelCaseHTTPServer x_y(z) 1234567 a1b 3.14,\n/b;\r\n\r\n  two   three \t\n\n    if  (!x)... "
    "Ünï e\u0301te\u0301 Жук 漢字かな한글 नमस्ते ٣٤٥٦ ½ 🙂🙂 \u00a0«a» -- $5 'q' "
)


@dataclass(frozen=True)
class GgufTokenizer:
    """A tokenizer in GGUF's terms."""

    fields: dict[str, Any]
    """GGUF's keys, each with a bool, an int, a string or a list."""

    notes: list[str]
    """Sentences for the user on what those keys cannot express."""


def describe_tokenizer(tokenizer: Tokenizer | None, vocab_size: int) -> GgufTokenizer:
    """Translate a tokenizer into GGUF's keys, padded to `vocab_size`. Refuse one that llama.cpp cannot reproduce."""
    if tokenizer is None:
        raise UserError("A GGUF file holds its tokenizer, and the source has none. Put its tokenizer.json beside it.")
    tokenizer_json = json.loads(tokenizer.backend.to_str())
    pre_tokenizer = _find_built_in_pre_tokenizer(tokenizer, tokenizer_json)
    tokens, token_types = _list_vocabulary(tokenizer, vocab_size)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer_json["model"]["merges"]]

    stop_ids = _assign_stop_roles(tokenizer)
    role_ids = {
        # A BOS token must be named, or else llama.cpp would assume the id that another model uses.
        "bos": tokenizer.role_ids.get("bos_token", tokenizer.separator),
        "padding": tokenizer.role_ids["pad_token"],
        **stop_ids,
    }

    fields = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": token_types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.add_bos_token": False,
    }
    for role, token_id in role_ids.items():
        fields[f"tokenizer.ggml.{role}_token_id"] = token_id
    fields |= _template_fields(tokenizer, role_ids)

    notes = [
        *_tokenization_notes(tokenizer, tokenizer_json, pre_tokenizer),
        *_stop_notes(tokenizer, stop_ids.values()),
    ]
    return GgufTokenizer(fields, notes)


def _list_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> tuple[list[str], list[int]]:
    """Return the text and the GGUF type of every id. An id that the tokenizer does not have gets a placeholder."""
    added_tokens = tokenizer.backend.get_added_tokens_decoder()
    tokens = []
    token_types = []
    for token_id in range(vocab_size):
        token = tokenizer.backend.id_to_token(token_id)
        tokens.append(token or f"[PAD{token_id}]")
        if token_id in added_tokens:
            token_types.append(_CONTROL if added_tokens[token_id].special else _USER_DEFINED)
        else:
            token_types.append(_NORMAL if token else _UNUSED)
    return tokens, token_types


def _assign_stop_roles(tokenizer: Tokenizer) -> dict[str, int]:
    """Assign the tokenizer's stop tokens to the three roles that GGUF has for them.

    The first stop token is `eos`. llama.cpp stops at some tokens anyway, so `eot` and `eom` are spent on the others.
    """
    first, *others = tokenizer.stop_ids
    others.sort(key=lambda token_id: tokenizer.backend.id_to_token(token_id) in _BUILT_IN_STOP_TOKENS)
    return dict(zip(("eos", "eot", "eom"), (first, *others), strict=False))


def _template_fields(tokenizer: Tokenizer, role_ids: dict[str, int]) -> dict[str, Any]:
    """Return GGUF's keys for the chat templates: one for each template, and a list of the named ones."""
    fields: dict[str, Any] = {}
    other_names = []
    for name, template in tokenizer.metadata.templates.items():
        key = "tokenizer.chat_template"
        if name != DEFAULT_TEMPLATE:
            key += f".{name}"
            other_names.append(name)
        fields[key] = _define_special_tokens(template, tokenizer, role_ids)
    if other_names:
        fields["tokenizer.chat_templates"] = other_names
    return fields


def _define_special_tokens(template: str, tokenizer: Tokenizer, role_ids: dict[str, int]) -> str:
    """Prefix a chat template with definitions of the variables, such as `pad_token`, that llama.cpp would get wrong.

    llama.cpp gives a template only `bos_token` and `eos_token`, and takes those from the file's ids.
    """
    given_by_llama_cpp = {
        "bos_token": tokenizer.backend.id_to_token(role_ids["bos"]),
        "eos_token": tokenizer.backend.id_to_token(role_ids["eos"]),
    }
    definitions = ""
    for variable in SPECIAL_TOKEN_ROLES:
        token = tokenizer.metadata.roles.get(variable, "")
        is_used = re.search(rf"\b{variable}\b", template)
        if is_used and token != given_by_llama_cpp.get(variable, ""):
            definitions += f"{{% set {variable} = {json.dumps(token, ensure_ascii=False)} %}}"
    if not definitions:
        return template
    # The empty expression keeps the last tag from swallowing a line break at the template's start.
    return definitions + '{{ "" }}' + template


def _find_built_in_pre_tokenizer(tokenizer: Tokenizer, tokenizer_json: dict[str, Any]) -> str:
    """Return the name of llama.cpp's pre-tokenizer that splits text as this tokenizer does, or refuse."""

    def unsupported(reason: str) -> UserError:
        return UserError(f"llama.cpp would tokenize differently from this tokenizer: {reason}. Use format=hf.")

    model = tokenizer_json["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise unsupported("it is not a plain BPE")
    if not model["merges"]:
        raise unsupported("it has no merges")
    other_normalizers = _normalizer_types(tokenizer_json) - {"NFC"}
    if other_normalizers:
        raise unsupported(f"it has the normalizer {min(other_normalizers)}")

    built_in = _built_in_pre_tokenizers()
    if tokenizer.backend.pre_tokenizer:
        words = _split(tokenizer.backend.pre_tokenizer, _PROBE_TEXT)
        for name, pre_tokenizer in built_in.items():
            if words == _split(pre_tokenizer, _PROBE_TEXT):
                return name
    raise unsupported(f"it splits text like none of {', '.join(built_in)}")


def _built_in_pre_tokenizers() -> dict[str, PreTokenizer]:
    """Rebuild, with the tokenizers library, those of llama.cpp's pre-tokenizers that an export can name."""
    gpt2 = ByteLevel(add_prefix_space=False)
    pre_tokenizers = {
        "gpt-2": gpt2,
        "smollm": Sequence([Digits(individual_digits=True), gpt2]),
    }
    map_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    for name, pattern in _SPLIT_PATTERNS.items():
        pre_tokenizers[name] = Sequence([Split(Regex(pattern), "isolated"), map_bytes])
    return pre_tokenizers


def _split(pre_tokenizer: PreTokenizer, text: str) -> list[str]:
    return [word for word, _offsets in pre_tokenizer.pre_tokenize_str(text)]


def _normalizer_types(tokenizer_json: dict[str, Any]) -> set[str]:
    """Return the types of the tokenizer's normalizers, of which it has none, one or a sequence."""
    normalizer = tokenizer_json["normalizer"]
    if not normalizer:
        return set()
    return {step["type"] for step in normalizer.get("normalizers", [normalizer])}


def _tokenization_notes(tokenizer: Tokenizer, tokenizer_json: dict[str, Any], pre_tokenizer: str) -> Iterator[str]:
    """Yield a note on each kind of text to which llama.cpp would give other ids. Refuse if every prompt has it."""
    if "NFC" in _normalizer_types(tokenizer_json):
        yield "llama.cpp does not normalise text to NFC, as this tokenizer does. Give it text in that form."

    ignored_options = ("lstrip", "rstrip", "single_word")
    affected_tokens = []
    for token in tokenizer_json["added_tokens"]:
        if any(token[option] for option in ignored_options):
            affected_tokens.append(token["content"])
    if affected_tokens:
        cause = f"llama.cpp ignores the options {', '.join(ignored_options)}, so it tokenizes text around"
        for token in affected_tokens:
            if _is_in_a_template(token, tokenizer):
                raise UserError(f"{cause} {token} differently, and the chat template writes that. Use format=hf.")
        yield f"{cause} {affected_tokens[0]} differently."

    # With `ignore_merges`, a word that is in the vocabulary is taken whole. llama.cpp ties that to the pre-tokenizer.
    ignores_merges = bool(tokenizer_json["model"].get("ignore_merges"))
    if ignores_merges != (pre_tokenizer == "llama-bpe"):
        words = _find_words_unreachable_by_merges(tokenizer, tokenizer_json)
        if words:
            yield (
                f"llama.cpp cannot be told this tokenizer's ignore_merges, so it tokenizes {len(words):,} word(s) "
                f"differently, such as {words[0]!r}."
            )


def _find_words_unreachable_by_merges(tokenizer: Tokenizer, tokenizer_json: dict[str, Any]) -> list[str]:
    """List the words that have a token of their own, but that the merges alone would split, in the order of ids."""
    model = tokenizer_json["model"]
    merging_json = tokenizer_json | {"model": model | {"ignore_merges": False}}
    merging = tokenizers.Tokenizer.from_str(json.dumps(merging_json))
    added_tokens = tokenizer.backend.get_added_tokens_decoder()

    words = []
    for token in sorted(model["vocab"], key=model["vocab"].get):
        token_id = model["vocab"][token]
        if token_id in added_tokens or len(merging.model.tokenize(token)) <= 1:
            continue
        word = tokenizer.decode([token_id])
        # A token that the pre-tokenizer would cut in two never reaches the model whole.
        if _split(merging.pre_tokenizer, word) == [token]:
            words.append(word)
    return words


def _stop_notes(tokenizer: Tokenizer, stop_ids_in_file: Iterable[int]) -> Iterator[str]:
    """Yield a note if llama.cpp would miss a stop token, and refuse if it would stop in the middle of an answer."""
    our_stops = set(tokenizer.ids_to_tokens(tokenizer.stop_ids))
    llama_cpp_stops = {token for token in _BUILT_IN_STOP_TOKENS if tokenizer.backend.token_to_id(token) is not None}
    llama_cpp_stops.update(tokenizer.ids_to_tokens(stop_ids_in_file))
    # llama.cpp recognises the harmony format by these two tokens, and knows that <|end|> ends only a message there.
    if {"<|return|>", "<|call|>"} <= llama_cpp_stops:
        llama_cpp_stops.discard("<|end|>")

    missed = sorted(our_stops - llama_cpp_stops)
    if missed:
        yield f"llama.cpp will not stop at {', '.join(missed)}. Run it with --special, and give it that as a stop word."

    extra_stops = llama_cpp_stops - our_stops - set(tokenizer.ids_to_tokens([tokenizer.separator]))
    premature = sorted(token for token in extra_stops if _is_in_a_template(token, tokenizer))
    if premature:
        raise UserError(
            f"llama.cpp always stops at {', '.join(premature)}, which the chat template writes and which does not end "
            "this model's answers. Use format=hf. If it does end them, add its id to eos_token_id in the "
            "generation_config.json of that export, and convert that."
        )


def _is_in_a_template(token: str, tokenizer: Tokenizer) -> bool:
    return any(token in template for template in tokenizer.metadata.templates.values())
