"""The texts that teach a conversation, so that each answer is predicted just as the model will have to write it.

Templates rewrite the past: harmony drops an earlier answer's reasoning, and ends it with another token. Each answer is
therefore rendered as the last message. Answers share a text wherever the later one's begins with the earlier one's.
"""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gptoss_train.data.chat.marks import Mark, Span
from gptoss_train.data.chat.messages import ASSISTANT, TOOLS, Conversation, Message, called
from gptoss_train.data.chat.row_schema import Chat
from gptoss_train.data.chat.template import BREAK, Turns
from gptoss_train.errors import UserError

_MOST_CHARACTERS = 2**27  # in all the texts of one conversation
_END_OF_THINKING = "</think>"


@dataclass(frozen=True)
class Example:
    text: str
    spans: list[Span]  # the characters that are predicted
    dropped: str | None  # what the template drops of the conversation so far, if anything


def examples_of(chat: Chat, turns: Turns) -> list[Example]:
    """Return the fewest texts in which every message that is to be learnt follows all that came before it."""
    pairs = list(zip(chat.conversation["messages"], chat.marks, strict=True))
    if not turns.shows_several_calls:
        pairs = list(_one_call_each(pairs))
    messages = [message for message, _ in pairs]
    examples: list[Example] = []
    characters = 0
    for number, (_, mark) in reversed(list(enumerate(pairs))):
        if not mark.is_learnt:
            continue
        own = _example(chat.conversation | {"messages": messages[: number + 1]}, mark, turns)
        if not own.spans:
            continue
        needed = own.text[: own.spans[-1][1]]
        if examples and examples[-1].dropped == own.dropped and examples[-1].text.startswith(needed):
            examples[-1].spans.extend(own.spans)
            continue
        examples.append(own)
        characters += len(own.text)
        if characters > _MOST_CHARACTERS:
            raise UserError(
                f"its {len(messages):,} messages give more than {_MOST_CHARACTERS:,} characters, as each answer is "
                "learnt after all that came before it. Split the conversation, or put weight: 0 on some answers"
            )
    return examples[::-1]


def _example(conversation: Conversation, mark: Mark, turns: Turns) -> Example:
    """Render a conversation to teach its last message."""
    last = conversation["messages"][-1]
    left_out = _left_out(conversation, turns.render)
    if left_out:
        text = turns.render(conversation)
        return Example(text, [(0, len(text))], left_out)
    if last["role"] == ASSISTANT:
        text, spans = turns.last(conversation)
        _check_turn(text, spans, turns)
    else:
        text = turns.render(conversation)
        stop = _content_start(text, last["content"]) + len(last["content"].rstrip())
        spans = [(stop - len(last["content"].strip()), turns.after_closing(text, stop))]
    if mark.skipped:
        spans = _without(spans, _skipped_in(text, last["content"], mark))
    return Example(text, [(start, stop) for start, stop in spans if start < stop], None)


def _check_turn(text: str, spans: list[Span], turns: Turns) -> None:
    written = "".join(text[start:stop] for start, stop in spans)
    if not written:
        raise UserError("the chat template gives the assistant no tokens in it")
    if not any(stop in written for stop in turns.stops):
        raise UserError(
            "the chat template ends its answer with no token at which generation stops, so the model would never learn "
            "to stop. Add {{ eos_token }} after each answer in a copy, and name that in tokenizer.chat_template"
        )


def _content_start(text: str, content: str) -> int:
    """Find where the last message's content begins. A template may have trimmed it."""
    if (found := text.rfind(content.strip())) < 0:
        raise UserError(
            "the chat template rewrites the content of a message, so the marks on it cannot be placed. Mark only whole "
            "messages of the assistant"
        )
    return found - (len(content) - len(content.lstrip()))


def _skipped_in(text: str, content: str, mark: Mark) -> list[Span]:
    """Place a mark's ranges in the text. They count the characters of the content before it got its breaks."""
    origin = _content_start(text, content)
    places = [origin + found.start() for found in re.finditer(f"(?s).(?:{BREAK})?", content)]
    places.append(origin + len(content))
    first = origin + len(content) - len(content.lstrip())
    last = origin + len(content.rstrip())
    return [(max(places[start], first), min(places[stop], last)) for start, stop in mark.skipped]


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    for first, last in holes:
        if first < last:
            cut = (part for start, stop in spans for part in ((start, min(stop, first)), (max(start, last), stop)))
            spans = [(start, stop) for start, stop in cut if start < stop]
    return spans


def _left_out(conversation: Conversation, render: Callable[[Conversation], str]) -> str | None:
    """Name something that the template drops. Each thing is tagged first, as its text may also stand elsewhere.

    A template may drop the reasoning before the last message, and what was said beside an earlier call.
    """
    tagged = copy.deepcopy(conversation)
    tags: dict[str, str] = {}

    def tag(what: str) -> str:
        tags[f"_shown_{len(tags)}_"] = what
        return next(reversed(tags))

    *earlier, last = tagged["messages"]
    for message in [*(each for each in earlier if "tool_calls" not in each), last]:
        if message.get("content", "").strip():
            message["content"] += tag(f"a message of the role {message['role']}")
    if last["role"] == ASSISTANT:
        if last.get("thinking", "").strip():
            last["thinking"] = last["reasoning_content"] = last["thinking"] + tag("reasoning")
        thought, end, answer = last.get("content", "").partition(_END_OF_THINKING)
        if end and thought.replace("<think>", "").strip():
            last["content"] = thought + tag("reasoning") + end + answer
    for role in ("user", "system"):  # a name matters where it tells speakers apart
        named = [message for message in tagged["messages"] if message["role"] == role and message.get("name")]
        if len({str(message["name"]) for message in named}) > 1:
            for message in named:
                message["name"] = str(message["name"]) + tag("a speaker's name")
    for function in called(tagged):
        function["name"] += tag("a tool call")
    for function in _tool_functions(tagged):
        function["name"] += tag("a list of tools")
    for document in tagged.get("documents") or ():
        if isinstance(document, dict) and isinstance(document.get("text"), str):
            document["text"] += tag("a document")
    try:
        text = render(tagged)
    except UserError:  # it may check names. If it refuses the conversation itself, the next rendering says so.
        return None
    shown = set(re.findall(r"_shown_\d+_", text))
    return next((what for each, what in tags.items() if each not in shown), None)


def _tool_functions(conversation: Conversation) -> list[dict[str, Any]]:
    functions = (tool.get("function", tool) for tool in conversation.get(TOOLS) or () if isinstance(tool, dict))
    return [function for function in functions if isinstance(function.get("name"), str)]


def _one_call_each(pairs: list[tuple[Message, Mark]]) -> Iterator[tuple[Message, Mark]]:
    """Give each call a message of its own, followed by its result, for a template that shows only one at a time."""
    at = 0
    while at < len(pairs):
        message, mark = pairs[at]
        calls = message.get("tool_calls", ())
        at += 1
        results = list(takewhile(lambda pair: pair[0]["role"] == "tool", pairs[at:])) if len(calls) > 1 else []
        if len(calls) < 2 or len(results) not in (0, len(calls)):
            yield message, mark
            continue
        at += len(results)
        for call in calls:
            yield message | {"tool_calls": [call]}, mark
            # Only the first has the reasoning and the content.
            message = {"role": message["role"], "content": ""}
            mark = Mark(mark.is_learnt)
            if results:
                yield results.pop(_result_of(call, [result for result, _ in results]))


def _result_of(call: dict[str, Any], results: list[Message]) -> int:
    """Find a call's result by its id, or else by its name, or else by the order."""
    for key, wanted in (("tool_call_id", call.get("id")), ("name", call["function"]["name"])):
        for number, result in enumerate(results):
            if wanted is not None and result.get(key) == wanted:
                return number
    return 0
