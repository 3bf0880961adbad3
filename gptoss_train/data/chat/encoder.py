"""A conversation's ids. They are those of transformers' `apply_chat_template`, but a marker in a message stays text."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptoss_train.data.chat.examples import Example, examples_of
from gptoss_train.data.chat.messages import TOOLS, Conversation, called, with_parsed_arguments
from gptoss_train.data.chat.row_schema import Chat, ChatRow, parse_chat_row
from gptoss_train.data.chat.template import BREAK, ChatTemplate, Turns, any_of, strip_generation_tags
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE, FOR_TOOLS
from gptoss_train.errors import UserError


@dataclass(frozen=True)
class EncodedChat:
    """One document. If the template leaves something out, a single token stands for it, so that it is counted."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # whether each is learnt
    dropped: str | None


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, conventions = tokenizer, tokenizer.metadata
        if DEFAULT_TEMPLATE not in conventions.templates:
            raise UserError(
                f"The tokenizer has no default chat template, only {', '.join(conventions.templates)}. Name a file "
                "that holds one in tokenizer.chat_template."
            )
        special, stops = (tokenizer.ids_to_tokens(ids) for ids in (tokenizer.special_ids, tokenizer.stop_ids))
        sources = {name: text for name, text in conventions.templates.items() if name in (DEFAULT_TEMPLATE, FOR_TOOLS)}
        self._templates = {name: ChatTemplate(text, conventions.roles) for name, text in sources.items()}
        self._names = {name for template in self._templates.values() for name in template.names}
        self._turns = {name: Turns(template, special, stops) for name, template in self._templates.items()}
        self._marker = re.compile(f"(?={any_of([each for each in special if len(each) > 1])}).", re.DOTALL)
        self.endings = self._turns[DEFAULT_TEMPLATE].endings

    def encode(self, row: ChatRow, field: str) -> list[EncodedChat]:
        """Return the documents that teach a row, whose messages are in `field`."""
        chat = parse_chat_row(row, field, self._names)
        turns, conversation = self._for_template(chat.conversation)
        return [self._encoded(example) for example in examples_of(Chat(conversation, chat.marks), turns)]

    def encode_whole(self, conversation: Conversation) -> EncodedChat:
        """Return a conversation's one document, as a run that began under version 1 of the readers has it."""
        turns, conversation = self._for_template(conversation)
        return self._encoded(Example(*turns.every(conversation), None))

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """What the assistant's next turn follows."""
        text = self._templates[self._choice(conversation)].render(self._guarded(conversation), True)
        return self._tokenize(strip_generation_tags(text))[0].tolist()

    def _for_template(self, conversation: Conversation) -> tuple[Turns, Conversation]:
        turns = self._turns[self._choice(conversation)]
        if called(conversation) and not turns.takes_arguments_as_text:
            conversation = with_parsed_arguments(conversation)
        return turns, self._guarded(conversation)

    def _encoded(self, example: Example) -> EncodedChat:
        if example.dropped:
            return EncodedChat(np.array([self._tokenizer.separator], np.int32), np.array([False]), example.dropped)
        ids, offsets = self._tokenize(example.text)
        predicted = np.zeros(len(ids), np.bool_)
        for start, stop in example.spans:
            predicted[offsets[:, 1].searchsorted(start, "right") : offsets[:, 0].searchsorted(stop)] = True
        if not predicted[1:].any():
            raise UserError("the chat template gives the assistant no tokens in it")
        return EncodedChat(ids, predicted, None)

    def _choice(self, conversation: Conversation) -> str:
        return FOR_TOOLS if TOOLS in conversation and FOR_TOOLS in self._templates else DEFAULT_TEMPLATE

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._guarded(each) for each in value]
        return self._marker.sub(rf"\g<0>{BREAK}", value) if isinstance(value, str) else value

    def _tokenize(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids, and each one's start and stop in the text."""
        has_markers = BREAK in text
        (found,) = (self._mending if has_markers else self._plain).encode_batch([text], add_special_tokens=False)
        ids, offsets = found.ids, found.offsets
        if has_markers:
            pieces = [
                (each, (start, stop))
                for token, (start, stop) in zip(ids, offsets, strict=True)
                for each in (self._tokenizer.as_text(token) if BREAK in text[start:stop] else [token])
            ]
            ids, offsets = [each for each, _ in pieces], [span for _, span in pieces]
        return np.array(ids, np.int32), np.array(offsets, np.int64).reshape(-1, 2)

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self._spec()))

    @cached_property
    def _mending(self) -> tokenizers.Tokenizer:
        """It takes the breaks out again, after it has looked for special tokens."""
        spec = self._spec()
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def _spec(self) -> dict[str, Any]:
        spec = json.loads(self._tokenizer.backend.to_str())
        spec["model"].pop("dropout", None)
        return spec
