"""Tokenizes conversations, so that each answer is predicted just as the model will have to write it.

A chat template may render an earlier answer differently from the last one. Harmony, the format of gpt-oss, drops its
reasoning and ends it with another token. One rendering of a whole conversation would therefore train on text that the
model never sees or writes. So each answer is rendered as the last message, and a conversation may become several
documents. Answers share a document wherever the later one's text begins with the earlier one's.

The ids are those of transformers' `apply_chat_template`, except that a special token quoted in a message stays text.
For that, TOKEN_BREAK is put inside it before rendering, and removed again while the text is tokenized.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptoss_train.data.chat.marks import CharRange, LossMark
from gptoss_train.data.chat.messages import (
    ASSISTANT,
    TOOLS_FIELD,
    Conversation,
    Message,
    called_functions,
    with_parsed_arguments,
)
from gptoss_train.data.chat.row_schema import ChatRow, parse_chat_row
from gptoss_train.data.chat.template import (
    TOKEN_BREAK,
    ChatTemplate,
    TurnFinder,
    any_token_pattern,
    strip_generation_tags,
)
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE
from gptoss_train.errors import UserError

# The limit on all the texts of one conversation, whose size can grow with the square of its length.
_MAX_RENDERED_CHARACTERS = 2**27

_NO_ASSISTANT_TOKENS = "the chat template gives the assistant no tokens in it"

_MarkedMessage = tuple[Message, LossMark]


@dataclass(frozen=True)
class EncodedChat:
    """One document made from a conversation.

    Attributes:
        ids: [length], the token ids.
        loss_mask: [length], whether each token is trained on.
        dropped: Describes what the template leaves out of the conversation, if anything. Such a document is never
            trained on, and is a single token so that it is still counted.
    """

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    dropped: str | None


@dataclass(frozen=True)
class _RenderedChat:
    """An `EncodedChat` before it is tokenized."""

    text: str
    trained_ranges: list[CharRange]
    dropped: str | None = None


class ChatEncoder:
    """Turns conversations into ids with the chat templates of one tokenizer.

    Attributes:
        end_of_turn_tokens: The special tokens with which the default template ends the assistant's turn.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Compile and probe the templates that transformers would choose between: the default, and that for tools."""
        self._tokenizer = tokenizer
        metadata = tokenizer.metadata
        if DEFAULT_TEMPLATE not in metadata.templates:
            raise UserError(
                f"The tokenizer has no default chat template, only {', '.join(metadata.templates)}. Name a file "
                "that holds one in tokenizer.chat_template."
            )
        special_tokens = tokenizer.ids_to_tokens(tokenizer.special_ids)
        stop_tokens = tokenizer.ids_to_tokens(tokenizer.stop_ids)

        self._templates: dict[str, ChatTemplate] = {}
        self._turn_finders: dict[str, TurnFinder] = {}
        self._template_names: set[str] = set()
        for name, source in metadata.templates.items():
            if name in (DEFAULT_TEMPLATE, TOOL_USE_TEMPLATE):
                template = ChatTemplate(source, metadata.roles)
                self._templates[name] = template
                self._turn_finders[name] = TurnFinder(
                    template=template,
                    special_tokens=special_tokens,
                    stop_tokens=stop_tokens,
                )
                self._template_names |= template.referenced_names
        self.end_of_turn_tokens = self._turn_finders[DEFAULT_TEMPLATE].end_of_turn_tokens

        # The pattern matches the first character of a special token, after which TOKEN_BREAK is inserted.
        breakable_tokens = [token for token in special_tokens if len(token) > 1]
        self._special_token_start = re.compile(f"(?={any_token_pattern(breakable_tokens)}).", re.DOTALL)

    def encode(self, row: ChatRow, field: str) -> list[EncodedChat]:
        """Return the documents that train on a row, whose messages are in `field`."""
        chat = parse_chat_row(row, field, self._template_names)
        finder, conversation = self._prepare(chat.conversation)
        return [self._encode_rendered(rendered) for rendered in _render_answers(conversation, chat.marks, finder)]

    def encode_whole(self, conversation: Conversation) -> EncodedChat:
        """Return one document that trains on all the assistant's turns, as a run with reader_version 1 does."""
        finder, conversation = self._prepare(conversation)
        text, turns = finder.find_all_turns(conversation)
        return self._encode_rendered(_RenderedChat(text, turns))

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids from which the assistant's next turn is generated."""
        template = self._templates[self._choose_template(conversation)]
        text = template.render(self._break_special_tokens(conversation), add_generation_prompt=True)
        ids, _ = self._tokenize(strip_generation_tags(text))
        return ids.tolist()

    def _choose_template(self, conversation: Conversation) -> str:
        """Return the name of the template that transformers would use for a conversation."""
        if TOOLS_FIELD in conversation and TOOL_USE_TEMPLATE in self._templates:
            return TOOL_USE_TEMPLATE
        return DEFAULT_TEMPLATE

    def _prepare(self, conversation: Conversation) -> tuple[TurnFinder, Conversation]:
        """Choose the template, and put the conversation into the form that it needs."""
        finder = self._turn_finders[self._choose_template(conversation)]
        if called_functions(conversation) and not finder.takes_arguments_as_text:
            conversation = with_parsed_arguments(conversation)
        return finder, self._break_special_tokens(conversation)

    def _break_special_tokens(self, value: Any) -> Any:
        """Return a copy of any JSON value with TOKEN_BREAK inside each special token that its strings quote."""
        if isinstance(value, str):
            return self._special_token_start.sub(rf"\g<0>{TOKEN_BREAK}", value)
        if isinstance(value, dict):
            broken = {}
            for key, item in value.items():
                broken[self._break_special_tokens(key)] = self._break_special_tokens(item)
            return broken
        if isinstance(value, list):
            return [self._break_special_tokens(item) for item in value]
        return value

    def _encode_rendered(self, rendered: _RenderedChat) -> EncodedChat:
        """Tokenize a text. A token is trained on if it overlaps any of the trained ranges."""
        if rendered.dropped:
            return EncodedChat(
                ids=np.array([self._tokenizer.separator], np.int32),
                loss_mask=np.array([False]),
                dropped=rendered.dropped,
            )
        ids, offsets = self._tokenize(rendered.text)
        token_starts = offsets[:, 0]
        token_stops = offsets[:, 1]
        loss_mask = np.zeros(len(ids), np.bool_)
        for start, stop in rendered.trained_ranges:
            first_token = token_stops.searchsorted(start, "right")
            stop_token = token_starts.searchsorted(stop)
            loss_mask[first_token:stop_token] = True
        if not loss_mask[1:].any():  # The first token is never predicted.
            raise UserError(_NO_ASSISTANT_TOKENS)
        return EncodedChat(ids, loss_mask, dropped=None)

    def _tokenize(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Return the ids as [length], and the start and the stop of each in the text as [length, 2]."""
        has_breaks = TOKEN_BREAK in text
        backend = self._break_removing_backend if has_breaks else self._backend
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)
        ids = encoding.ids
        offsets = encoding.offsets
        if has_breaks:
            ids, offsets = self._split_quoted_tokens(text, ids, offsets)
        return np.array(ids, np.int32), np.array(offsets, np.int64).reshape(-1, 2)

    def _split_quoted_tokens(
        self,
        text: str,
        ids: list[int],
        offsets: list[CharRange],
    ) -> tuple[list[int], list[CharRange]]:
        """Split each quoted special token that was tokenized as one token despite its TOKEN_BREAK.

        That happens where the vocabulary itself holds the token, as Unigram's does. Every piece keeps the offsets of
        the whole token. Returns the new ids and their offsets.
        """
        split_ids = []
        split_offsets = []
        for token_id, (start, stop) in zip(ids, offsets, strict=True):
            is_quoted = TOKEN_BREAK in text[start:stop]
            replacement = self._tokenizer.plain_text_ids(token_id) if is_quoted else [token_id]
            split_ids += replacement
            split_offsets += [(start, stop)] * len(replacement)
        return split_ids, split_offsets

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that, unlike the one for plain text, recognizes special tokens."""
        return tokenizers.Tokenizer.from_str(json.dumps(self._backend_spec()))

    @cached_property
    def _break_removing_backend(self) -> tokenizers.Tokenizer:
        """Like `_backend`, but its normalizer removes each TOKEN_BREAK. Special tokens are matched before that."""
        spec = self._backend_spec()
        normalizers = [{"type": "Replace", "pattern": {"String": TOKEN_BREAK}, "content": ""}]
        if spec["normalizer"]:
            normalizers.append(spec["normalizer"])
        spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in spec["added_tokens"]:
            if token["special"]:
                token["normalized"] = False
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def _backend_spec(self) -> dict[str, Any]:
        """Return the tokenizer's JSON without BPE dropout."""
        spec = json.loads(self._tokenizer.backend.to_str())
        spec["model"].pop("dropout", None)
        return spec


def _render_answers(
    conversation: Conversation,
    marks: list[LossMark],
    finder: TurnFinder,
) -> list[_RenderedChat]:
    """Render a conversation as the fewest texts in which each trained message looks as it does when it is the last.

    For example, take question 1, answer 1, question 2 and answer 2:

    - ChatML renders answer 1 the same whether or not more follows. One text trains on both answers.
    - Harmony ends the last answer with <|return|>, and an earlier one with <|end|>. One text ends with answer 1 and
      trains on it. A second text has all four messages, and trains on answer 2 alone.

    Args:
        marks: The loss mark of each message.
        finder: Renders the chosen template, and finds the turns in it.
    """
    marked_messages = list(zip(conversation["messages"], marks, strict=True))
    if not finder.shows_several_calls:
        marked_messages = list(_split_parallel_calls(marked_messages))
    messages = [message for message, _ in marked_messages]

    # Going backwards, an answer joins the text of the later one wherever that text contains it unchanged.
    texts: list[_RenderedChat] = []
    total_characters = 0
    for index in reversed(range(len(messages))):
        _, mark = marked_messages[index]
        if not mark.is_trained:
            continue
        rendered = _render_last_message(
            conversation=conversation | {"messages": messages[: index + 1]},
            mark=mark,
            finder=finder,
        )
        if not rendered.trained_ranges:
            continue
        _, answer_end = rendered.trained_ranges[-1]
        later = texts[-1] if texts else None
        up_to_answer = rendered.text[:answer_end]
        if later and later.dropped == rendered.dropped and later.text.startswith(up_to_answer):
            later.trained_ranges.extend(rendered.trained_ranges)
            continue

        texts.append(rendered)
        total_characters += len(rendered.text)
        if total_characters > _MAX_RENDERED_CHARACTERS:
            raise UserError(
                f"its {len(messages):,} messages give more than {_MAX_RENDERED_CHARACTERS:,} characters, as each "
                "answer is learnt after all that came before it. Split the conversation, or put weight: 0 on some "
                "answers"
            )
    return texts[::-1]


def _render_last_message(
    conversation: Conversation,
    mark: LossMark,
    finder: TurnFinder,
) -> _RenderedChat:
    """Render a conversation so as to train on its last message, which has this mark."""
    dropped = _find_dropped_content(conversation, finder.render)
    if dropped:
        text = finder.render(conversation)
        return _RenderedChat(text, trained_ranges=[(0, len(text))], dropped=dropped)

    message = conversation["messages"][-1]
    if message["role"] == ASSISTANT:
        text, ranges = finder.find_last_turn(conversation)
        _check_turn_can_stop(text, ranges, finder)
    else:
        # A mark may ask for training on any role. The loss then covers the content and the token that closes it.
        text = finder.render(conversation)
        content = message["content"]
        stop = _find_content_start(text, content) + len(content.rstrip())
        start = stop - len(content.strip())
        ranges = [(start, finder.skip_closing_token(text, stop))]
    if mark.skipped:
        ranges = _subtract_ranges(ranges, _locate_skipped_ranges(text, message["content"], mark))
    return _RenderedChat(text, trained_ranges=[(start, stop) for start, stop in ranges if start < stop])


def _check_turn_can_stop(
    text: str,
    ranges: list[CharRange],
    finder: TurnFinder,
) -> None:
    """Refuse a rendered turn that is empty, or that has no token at which generation would stop."""
    turn = "".join(text[start:stop] for start, stop in ranges)
    if not turn:
        raise UserError(_NO_ASSISTANT_TOKENS)
    if not any(token in turn for token in finder.stop_tokens):
        raise UserError(
            "the chat template ends its answer with no token at which generation stops, so the model would never learn "
            "to stop. Add {{ eos_token }} after each answer in a copy, and name that in tokenizer.chat_template"
        )


def _find_content_start(text: str, content: str) -> int:
    """Return where the last message's content begins in the text, or would begin had the template not trimmed it."""
    stripped_start = text.rfind(content.strip())
    if stripped_start < 0:
        raise UserError(
            "the chat template rewrites the content of a message, so the marks on it cannot be placed. Mark only whole "
            "messages of the assistant"
        )
    return stripped_start - _count_leading_whitespace(content)


def _count_leading_whitespace(text: str) -> int:
    return len(text) - len(text.lstrip())


def _locate_skipped_ranges(text: str, content: str, mark: LossMark) -> list[CharRange]:
    """Translate `mark.skipped` into positions in the rendered text, clipped to the stripped content."""
    content_start = _find_content_start(text, content)
    stripped_start = content_start + _count_leading_whitespace(content)
    stripped_stop = content_start + len(content.rstrip())
    # The mark counts the characters of the content before any TOKEN_BREAK was put into it.
    characters = re.finditer(f"(?s).(?:{TOKEN_BREAK})?", content)
    positions = [content_start + character.start() for character in characters]
    positions.append(content_start + len(content))
    return [
        (max(positions[start], stripped_start), min(positions[stop], stripped_stop)) for start, stop in mark.skipped
    ]


def _subtract_ranges(
    ranges: list[CharRange],
    holes: list[CharRange],
) -> list[CharRange]:
    """Return what is left of the ranges once the holes are cut out."""
    for hole_start, hole_stop in holes:
        if hole_start >= hole_stop:
            continue
        pieces = []
        for start, stop in ranges:
            pieces.append((start, min(stop, hole_start)))
            pieces.append((max(start, hole_stop), stop))
        ranges = [(start, stop) for start, stop in pieces if start < stop]
    return ranges


def _find_dropped_content(
    conversation: Conversation,
    render: Callable[[Conversation], str],
) -> str | None:
    """Describe the first thing that the template leaves out of a conversation, or return None if it shows all.

    It appends a unique tag to each message, tool and document, and looks for the tags in the rendering. A search for
    the content itself would not do, since the same text may also stand elsewhere.
    """
    descriptions: dict[str, str] = {}

    def make_tag(description: str) -> str:
        tag = f"_shown_{len(descriptions)}_"
        descriptions[tag] = description
        return tag

    tagged = copy.deepcopy(conversation)
    _tag_messages(tagged["messages"], make_tag)
    _tag_tools_and_documents(tagged, make_tag)
    try:
        text = render(tagged)
    except UserError:
        # The template may check names. If it refuses the conversation itself, the next rendering says so.
        return None
    shown = set(re.findall(r"_shown_\d+_", text))
    for tag, description in descriptions.items():
        if tag not in shown:
            return description
    return None


def _tag_messages(messages: list[Message], make_tag: Callable[[str], str]) -> None:
    """Append a tag to each text of the messages that must be shown.

    A template is allowed to drop the reasoning of earlier messages, and the content of an earlier message with a tool
    call, so those get no tag.
    """
    *earlier, last = messages
    earlier_without_calls = [message for message in earlier if "tool_calls" not in message]
    for message in [*earlier_without_calls, last]:
        if message.get("content", "").strip():
            message["content"] += make_tag(f"a message of the role {message['role']}")

    if last["role"] == ASSISTANT:
        if last.get("thinking", "").strip():
            last["thinking"] += make_tag("reasoning")
            last["reasoning_content"] = last["thinking"]
        inline_reasoning, end_of_thinking, answer = last.get("content", "").partition("</think>")
        if end_of_thinking and inline_reasoning.replace("<think>", "").strip():
            last["content"] = inline_reasoning + make_tag("reasoning") + end_of_thinking + answer

    # A name matters only where it tells speakers apart.
    for role in ("user", "system"):
        named = []
        for message in messages:
            if message["role"] == role and message.get("name"):
                named.append(message)
        if len({str(message["name"]) for message in named}) > 1:
            for message in named:
                message["name"] = str(message["name"]) + make_tag("a speaker's name")


def _tag_tools_and_documents(
    conversation: Conversation,
    make_tag: Callable[[str], str],
) -> None:
    """Append a tag to the name of each tool call and each tool, and to the text of each document."""
    for function in called_functions(conversation):
        function["name"] += make_tag("a tool call")
    for tool in conversation.get(TOOLS_FIELD) or ():
        if not isinstance(tool, dict):
            continue
        function = tool.get("function", tool)
        if isinstance(function.get("name"), str):
            function["name"] += make_tag("a list of tools")
    for document in conversation.get("documents") or ():
        if isinstance(document, dict) and isinstance(document.get("text"), str):
            document["text"] += make_tag("a document")


def _split_parallel_calls(marked_messages: list[_MarkedMessage]) -> Iterator[_MarkedMessage]:
    """Give each tool call a message of its own, followed by its result, for a template that shows one at a time.

    For example, [calls A and B], [result B], [result A] becomes [call A], [result A], [call B], [result B].
    """
    index = 0
    while index < len(marked_messages):
        message, mark = marked_messages[index]
        index += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message, mark
            continue
        results = []
        for following, following_mark in marked_messages[index:]:
            if following["role"] != "tool":
                break
            results.append((following, following_mark))
        if len(results) not in (0, len(calls)):  # They cannot be paired.
            yield message, mark
            continue

        index += len(results)
        for call in calls:
            yield message | {"tool_calls": [call]}, mark
            # Only the first call's message has the reasoning and the content.
            message = {"role": message["role"], "content": ""}
            mark = LossMark(mark.is_trained)
            if results:
                yield results.pop(_find_result(call, results))


def _find_result(call: dict[str, Any], results: list[_MarkedMessage]) -> int:
    """Return the index of a call's result: the one with its id, or else with its name, or else the first."""
    identifiers = {
        "tool_call_id": call.get("id"),
        "name": call["function"]["name"],
    }
    for key, wanted in identifiers.items():
        for index, (result, _) in enumerate(results):
            if wanted is not None and result.get(key) == wanted:
                return index
    return 0
