"""Where llama.cpp would give other ids than our tokenizer does, or stop elsewhere, whatever a GGUF file says.

A difference that every prompt or answer would meet is refused. A rare one, or one with a remedy, gets a note.

A tokenizer in GGUF's terms. The format holds no pre-tokenizer, only the name of one that llama.cpp has built in.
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

# llama.cpp stops at a token with one of these spellings, whatever the file says.
STOPS_BY_NAME = {
    "<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|end|>", "<|im_end|>",
    "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]",
    "<turn|>", "<|tool_response>",
}  # fmt: skip


def id_notes(tokenizer: Tokenizer, spec: dict[str, Any], pre_tokenizer: str, is_nfc: bool) -> Iterator[str]:
    """`spec` is the tokenizer's JSON, and `pre_tokenizer` the built-in one that the file names."""
    options = ("lstrip", "rstrip", "single_word")
    if is_nfc:
        yield "llama.cpp does not normalise text to NFC, as this tokenizer does. Give it text in that form."
    if odd := [token["content"] for token in spec["added_tokens"] if any(token[key] for key in options)]:
        fault = f"llama.cpp ignores the options {', '.join(options)}, so it tokenizes text around"
        if in_prompts := [token for token in odd if token in _templates(tokenizer)]:
            raise UserError(f"{fault} {in_prompts[0]} differently, and the chat template writes that. Use format=hf.")
        yield f"{fault} {odd[0]} differently."
    takes_words_whole = pre_tokenizer == "llama-bpe"
    if bool(spec["model"].get("ignore_merges")) != takes_words_whole and (words := _beyond_merges(tokenizer, spec)):
        yield (
            f"llama.cpp cannot be told this tokenizer's ignore_merges, so it tokenizes {len(words):,} word(s) "
            f"differently, such as {words[0]!r}."
        )


def stop_notes(tokenizer: Tokenizer, in_file: Iterable[int]) -> Iterator[str]:
    ours = set(tokenizer.ids_to_tokens(tokenizer.stop_ids))
    theirs = {token for token in STOPS_BY_NAME if tokenizer.backend.token_to_id(token) is not None}
    theirs.update(tokenizer.ids_to_tokens(in_file))
    if {"<|return|>", "<|call|>"} <= theirs:  # it takes the model for one of harmony's
        theirs.discard("<|end|>")
    if missed := sorted(ours - theirs):
        yield f"llama.cpp will not stop at {', '.join(missed)}. Run it with --special, and give it that as a stop word."
    ends = {*ours, *tokenizer.ids_to_tokens([tokenizer.separator])}
    if early := sorted(token for token in theirs - ends if token in _templates(tokenizer)):
        raise UserError(
            f"llama.cpp always stops at {', '.join(early)}, which the chat template writes and which does not end this "
            "model's answers. Use format=hf. If it does end them, add its id to eos_token_id in the "
            "generation_config.json of that export, and convert that."
        )


def _templates(tokenizer: Tokenizer) -> str:
    return "".join(tokenizer.metadata.templates.values())


def _beyond_merges(tokenizer: Tokenizer, spec: dict[str, Any]) -> list[str]:
    """The words that have a token of their own, at which the merges do not arrive."""
    merging = tokenizers.Tokenizer.from_str(json.dumps(spec | {"model": spec["model"] | {"ignore_merges": False}}))
    added = tokenizer.backend.get_added_tokens_decoder()
    own = sorted((number, token) for token, number in spec["model"]["vocab"].items() if number not in added)
    words = ((tokenizer.decode([number]), token) for number, token in own if len(merging.model.tokenize(token)) > 1)
    split = merging.pre_tokenizer.pre_tokenize_str
    return [word for word, token in words if [each for each, _ in split(word)] == [token]]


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
    ids = {"bos": tokenizer.role_ids.get("bos_token", tokenizer.separator), "padding": tokenizer.role_ids["pad_token"]}
    stops = _stop_roles(tokenizer)
    ids |= stops
    templates = {name: _with_roles(text, tokenizer, ids) for name, text in tokenizer.metadata.templates.items()}
    fields = {
        "ggml.model": "gpt2",
        "ggml.pre": pre_tokenizer,
        "ggml.tokens": [token or f"[PAD{number}]" for number, token in enumerate(tokens)],
        "ggml.token_type": [kinds.get(number, _NORMAL if token else _UNUSED) for number, token in enumerate(tokens)],
        "ggml.merges": [each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]],
        "ggml.add_bos_token": False,
        **{f"ggml.{role}_token_id": number for role, number in ids.items()},
        **{"chat_template" + f".{name}" * (name != DEFAULT_TEMPLATE): text for name, text in templates.items()},
        "chat_templates": [name for name in templates if name != DEFAULT_TEMPLATE],
    }
    notes = [
        *id_notes(tokenizer, spec, pre_tokenizer, "NFC" in _normalizers(spec)),
        *stop_notes(tokenizer, stops.values()),
    ]
    return GgufTokenizer({f"tokenizer.{key}": value for key, value in fields.items() if value != []}, notes)


def _stop_roles(tokenizer: Tokenizer) -> dict[str, int]:
    """There are three. After the first stop, they go to those that llama.cpp would not know by name."""
    first, *others = tokenizer.stop_ids
    others.sort(key=lambda token: tokenizer.backend.id_to_token(token) in STOPS_BY_NAME)
    return dict(zip(("eos", "eot", "eom"), (first, *others), strict=False))


def _with_roles(template: str, tokenizer: Tokenizer, ids: dict[str, int]) -> str:
    """llama.cpp gives a template the file's first and last token and no others, so it is told those that differ."""
    theirs = {f"{role}_token": tokenizer.backend.id_to_token(ids[role]) for role in ("bos", "eos")}
    ours = {
        role: tokenizer.metadata.roles.get(role, "")
        for role in SPECIAL_TOKEN_ROLES
        if re.search(rf"\b{role}\b", template)
    }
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
