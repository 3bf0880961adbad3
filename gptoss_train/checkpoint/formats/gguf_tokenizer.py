"""A tokenizer in GGUF's terms. The format holds no pre-tokenizer, only the name of one that llama.cpp has built in."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Sequence, Split

from gptoss_train.checkpoint.formats.gguf_notes import STOPS_BY_NAME, id_notes, stop_notes
from gptoss_train.data.conventions import DEFAULT, ROLES
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.errors import UserError

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _SIGNS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_PATTERNS = {
    "gpt-4o": rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}|"
    rf"{_SIGNS}[\r\n/]*|{_SPACES}",
    "llama-bpe": rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",
}
# One pre-tokenizer can be written in many ways, so they are compared by how they split this.
_PROBE = (
    "It's WE'LL camelCaseHTTPServer x_y(z) 1234567 a1b 3.14,\n/b;\r\n\r\n  two   three \t\n\n    if  (!x)... "
    "Ünï e\u0301te\u0301 Жук 漢字かな한글 नमस्ते ٣٤٥٦ ½ 🙂🙂 \u00a0«a» -- $5 'q' "
)


@dataclass(frozen=True)
class GgufTokenizer:
    fields: dict[str, Any]  # GGUF's keys, each with a flag, a whole number, a text or a list
    notes: list[str]  # on what they cannot express


def describe_tokenizer(tokenizer: Tokenizer | None, vocab_size: int) -> GgufTokenizer:
    if tokenizer is None:
        raise UserError("A GGUF file holds its tokenizer, and the source has none. Put its tokenizer.json beside it.")
    spec = json.loads(tokenizer.backend.to_str())
    pre_tokenizer, added = _built_in(tokenizer, spec), tokenizer.backend.get_added_tokens_decoder()
    tokens = [tokenizer.backend.id_to_token(number) for number in range(vocab_size)]
    kinds = {number: _CONTROL if token.special else _USER_DEFINED for number, token in added.items()}
    # llama.cpp would take the start token of another model for a missing one.
    ids = {"bos": tokenizer.roles.get("bos_token", tokenizer.separator), "padding": tokenizer.roles["pad_token"]}
    stops = _stop_roles(tokenizer)
    ids |= stops
    templates = {name: _with_roles(text, tokenizer, ids) for name, text in tokenizer.conventions.templates.items()}
    fields = {
        "ggml.model": "gpt2",
        "ggml.pre": pre_tokenizer,
        "ggml.tokens": [token or f"[PAD{number}]" for number, token in enumerate(tokens)],
        "ggml.token_type": [kinds.get(number, _NORMAL if token else _UNUSED) for number, token in enumerate(tokens)],
        "ggml.merges": [each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]],
        "ggml.add_bos_token": False,
        **{f"ggml.{role}_token_id": number for role, number in ids.items()},
        **{"chat_template" + f".{name}" * (name != DEFAULT): text for name, text in templates.items()},
        "chat_templates": [name for name in templates if name != DEFAULT],
    }
    notes = [
        *id_notes(tokenizer, spec, pre_tokenizer, "NFC" in _normalizers(spec)),
        *stop_notes(tokenizer, stops.values()),
    ]
    return GgufTokenizer({f"tokenizer.{key}": value for key, value in fields.items() if value != []}, notes)


def _stop_roles(tokenizer: Tokenizer) -> dict[str, int]:
    """There are three. After the first stop, they go to those that llama.cpp would not know by name."""
    first, *others = tokenizer.stops
    others.sort(key=lambda token: tokenizer.backend.id_to_token(token) in STOPS_BY_NAME)
    return dict(zip(("eos", "eot", "eom"), (first, *others), strict=False))


def _with_roles(template: str, tokenizer: Tokenizer, ids: dict[str, int]) -> str:
    """llama.cpp gives a template the file's first and last token and no others, so it is told those that differ."""
    theirs = {f"{role}_token": tokenizer.backend.id_to_token(ids[role]) for role in ("bos", "eos")}
    ours = {role: tokenizer.conventions.roles.get(role, "") for role in ROLES if re.search(rf"\b{role}\b", template)}
    wrong = {role: token for role, token in ours.items() if token != theirs.get(role, "")}
    settings = "".join(f"{{% set {role} = {json.dumps(token, ensure_ascii=False)} %}}" for role, token in wrong.items())
    return f'{settings}{{{{ "" }}}}{template}' if wrong else template  # a tag would swallow a first line break


def _built_in(tokenizer: Tokenizer, spec: dict[str, Any]) -> str:
    own, model, known = tokenizer.backend.pre_tokenizer, spec["model"], _known()
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        fault = "it is not a plain BPE"
    elif not model["merges"]:
        fault = "it has no merges"
    elif others := _normalizers(spec) - {"NFC"}:
        fault = f"it has the normalizer {min(others)}"
    else:
        pieces = own and [piece for piece, _ in own.pre_tokenize_str(_PROBE)]
        for name, other in known.items():
            if pieces == [piece for piece, _ in other.pre_tokenize_str(_PROBE)]:
                return name
        fault = f"it splits text like none of {', '.join(known)}"
    raise UserError(f"llama.cpp would tokenize differently from this tokenizer: {fault}. Use format=hf.")


def _known() -> dict[str, PreTokenizer]:
    gpt_2, spelling = ByteLevel(add_prefix_space=False), ByteLevel(add_prefix_space=False, use_regex=False)
    split = {name: Sequence([Split(Regex(pattern), "isolated"), spelling]) for name, pattern in _PATTERNS.items()}
    return {"gpt-2": gpt_2, "smollm": Sequence([Digits(individual_digits=True), gpt_2]), **split}


def _normalizers(spec: dict[str, Any]) -> set[str]:
    normalizer = spec["normalizer"] or {"normalizers": []}
    return {each["type"] for each in normalizer.get("normalizers", [normalizer])}
