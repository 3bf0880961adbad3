"""Conversations, tokenizers with templates of several styles, and what transformers makes of the two."""

import json
import random
from dataclasses import replace
from itertools import groupby

import numpy as np
import tokenizers

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config, with_chat_support
from gptoss_train.data.tokenizer.core import Tokenizer, train_bpe
from gptoss_train.data.tokenizer.hf_files import TokenizerMetadata
from tests.data.corpora import WORDS, byte_tokenizer, files, prepare, prose

PLACE = {"type": "string", "description": "A town"}
UNIT = {"type": "string", "enum": ["m", "ft"], "default": "m"}
PARAMETERS = {"type": "object", "properties": {"place": PLACE, "unit": UNIT}, "required": ["place"]}
TOOL = {"type": "function", "function": {"name": "tide", "description": "The tide's height.", "parameters": PARAMETERS}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"place": "Brést"}}}
WITH_TOOLS = {
    "tools": [TOOL],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "thinking": "A greeting.", "content": "Ahoy"},
        {"role": "user", "content": "How high is the sea?"},
        {"role": "assistant", "thinking": "Look it up.", "tool_calls": [CALL]},
        {"role": "tool", "name": "tide", "content": '{"height": 4}'},
        {"role": "assistant", "thinking": "That is four.", "content": "Four metres."},
    ],
}
# In each, < and > stand for the tags that mark the assistant's turn.
_STYLES = {
    "headers": "{% for m in messages %}{{ '[turn]' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "<{{ m.content + '[over]' }}>{% else %}{{ m.content + '[over]' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[turn]assistant\\n' }}{% endif %}",
    "brackets": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "<{{ ' ' + m.content | trim + eos_token }}>{% else %}{{ 'Q: ' + m.content + ' A:' }}{% endif %}{% endfor %}",
}
STYLES = list(_STYLES)


def harmony_tokenizer():
    return with_chat_support(train_bpe(prose(30), 300))


def styled_tokenizer(style, marked):
    tags = ("{% generation %}", "{% endgeneration %}") if marked else ("", "")
    template = _STYLES[style].translate(dict(zip(b"<>", tags, strict=True)))
    backend = tokenizers.Tokenizer.from_str(train_bpe(prose(30), 300).backend.to_str())
    backend.add_special_tokens(["[turn]", "[over]"])
    roles = {"bos_token": "[turn]", "eos_token": "[over]"}
    return with_chat_support(Tokenizer(backend, metadata=TokenizerMetadata(roles, templates={"default": template})))


def without_tags(tokenizer):
    """The same harmony, as the release has it: with nothing to mark the turns."""
    template = tokenizer.metadata.templates["default"]
    template = template.replace("{%- generation -%}", "").replace("{%- endgeneration -%}", "")
    return Tokenizer(tokenizer.backend, metadata=replace(tokenizer.metadata, templates={"default": template}))


def with_template(folder, template, *tokens):
    (file := folder / "template.jinja").write_text(template)
    return apply_tokenizer_config(byte_tokenizer(), TokenizerConfig(add_tokens=list(tokens), chat_template=str(file)))


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def corpus_of_rows(folder, rows, tokenizer=None, val_fraction=0, **settings):
    path = write_rows(folder / "chats.jsonl", rows)
    return prepare(files(folder, path, kind="chat", val_fraction=val_fraction, **settings), tokenizer)


def shown(corpus, side="train"):
    """Each stored document as text, with what is predicted between « and », sorted."""
    documents = getattr(corpus.indexes["main"], side)
    lengths = np.repeat(documents.histogram["length"], documents.histogram["count"]).tolist()
    texts = []
    for number, length in enumerate(lengths):
        runs = groupby(documents.store.read(documents.start(number), length).tolist(), lambda token: token >= 0)
        decode = corpus.tokenizer.decode
        texts.append("".join(f"«{decode(ids)}»" if kept else decode(~each for each in ids) for kept, ids in runs))
    return sorted(texts)


def each_answer_last(rows):
    """Every beginning of a conversation that ends with the assistant."""
    return [
        row | {"messages": row["messages"][:count]}
        for row in rows
        for count, message in enumerate(row["messages"], 1)
        if message["role"] == "assistant"
    ]


def conversations(count, seed=0, turns=3, words=12, reasons=True):
    rng = random.Random(seed)

    def message(role):
        text = f"{rng.randrange(10**4)} " + " ".join(rng.choices([*WORDS, "é", "\n", "漢"], k=rng.randint(1, words)))
        return {"role": role, "content": text} | ({"thinking": text[::-1]} if reasons and role == "assistant" else {})

    roles = (["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, turns) for _ in range(count))
    return [{"messages": [message(role) for role in each]} for each in roles]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def in_transformers(folder, rows):
    """Each conversation's ids, and whether each is the assistant's."""
    from transformers import AutoTokenizer

    theirs, options = AutoTokenizer.from_pretrained(folder), {"return_dict": True, "return_assistant_tokens_mask": True}
    found = (theirs.apply_chat_template(row["messages"], tools=row.get("tools"), **options) for row in rows)
    return [(each["input_ids"], [bool(flag) for flag in each["assistant_masks"]]) for each in found]
