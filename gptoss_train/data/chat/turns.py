"""Where the assistant's turns lie in a rendered conversation.

A turn is what the model has to generate: from the end of the generation prompt up to the token that ends it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix

from gptoss_train.data.chat.messages import ASSISTANT, Conversation, Message
from gptoss_train.data.chat.template import BEGIN, END, Template
from gptoss_train.errors import UserError

Span = tuple[int, int]

_ANSWER, _ARGUMENTS = "An answer", '{"far": 1}'
_ASKED: Message = {"role": "user", "content": "A question"}
_ANSWERED: Message = {"role": ASSISTANT, "content": _ANSWER}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {}}}
_CALLED: Message = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}


def any_of(tokens: Sequence[str]) -> str:
    """A pattern."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def unmarked(text: str) -> str:
    return text.replace(BEGIN, "").replace(END, "")


class Turns:
    """It learns from a few small conversations how a template opens and ends a turn."""

    def __init__(self, template: Template, special: Sequence[str], stops: Sequence[str]) -> None:
        self._template, self._special = template, any_of(special)
        asked, prompt = self._probe(_ASKED), self._probe(_ASKED, add_generation_prompt=True)
        last, earlier = self._probe(_ASKED, _ANSWERED), self._probe(_ASKED, _ANSWERED, _ASKED)
        called = self._probe(_ASKED, _CALLED)
        spelt = _CALL | {"function": {"name": "look", "arguments": _ARGUMENTS}}
        # Most templates would quote them once more.
        self.takes_arguments_as_text = _ARGUMENTS in self._probe(_ASKED, _CALLED | {"tool_calls": [spelt]})
        after_answer = re.compile(rf"{_ANSWER}\s*({self._special})")
        # The tokens at which generation stops.
        self.endings: list[str] = [*after_answer.findall(last), *re.findall(rf"({self._special})\s*\Z", called)]
        self._stops = (*self.endings, *stops)
        self._closings = (*self._stops, *after_answer.findall(earlier))
        # No special token is split, so that two which begin alike have nothing in common.
        atoms = [re.findall(f"{self._special}|.", text, re.DOTALL) for text in (asked, prompt, last, earlier)]
        opening = "".join(atoms[1][len(commonprefix(atoms[:2])) : len(commonprefix(atoms[1:]))])  # noqa: RUF071
        self._turn = None
        if self.endings and re.search(self._special, opening):  # then no message can imitate either
            self._turn = re.compile(f"{re.escape(opening)}(.*?(?:{any_of(self._closings)}))", re.DOTALL)

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the turns in it."""
        text = self._template.render(conversation)
        if self._template.marks_turns:
            return unmarked(text), self._marked(text)
        return text, self._delimited(text) if self._turn else self._by_prefixes(conversation, text)

    def _marked(self, text: str) -> list[Span]:
        spans, at, closing = [], 0, re.compile(rf"\s*(?:{any_of(self._closings)})")
        parts = re.split(f"{BEGIN}|{END}", text)
        for outside, inside, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            start = at + len(outside)
            at = start + len(inside)
            left_out = not inside.rstrip().endswith(self._closings) and closing.match(after)
            spans.append((start, at + (left_out.end() if left_out else 0)))
        return spans

    def _delimited(self, text: str) -> list[Span]:
        """In harmony a turn is several messages, and the model itself opens all but the first."""
        assert self._turn
        spans: list[Span] = []
        for found in self._turn.finditer(text):
            goes_on = spans and spans[-1][1] == found.start() and not text.endswith(self._stops, 0, found.start())
            spans.append((spans.pop()[0] if goes_on else found.start(1), found.end()))
        return spans

    def _by_prefixes(self, conversation: Conversation, text: str) -> list[Span]:
        messages, spans = conversation["messages"], []
        for number in (number for number, message in enumerate(messages) if message["role"] == ASSISTANT):
            before = self._template.render(conversation | {"messages": messages[:number]}, True) if number else ""
            after = self._template.render(conversation | {"messages": messages[: number + 1]})
            after = after.rstrip() if after.rstrip().endswith(self._closings) else after
            if not (text.startswith(before.rstrip()) and text.startswith(after.rstrip())):
                raise UserError(
                    "the assistant's turns cannot be found, as the chat template rewrites earlier messages. Mark them "
                    "with {% generation %} and {% endgeneration %} in a copy, and name that in tokenizer.chat_template"
                )
            spans.append((len(commonprefix([before, text])), len(commonprefix([after, text]))))  # noqa: RUF071
        return spans

    def _probe(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses it, as many do with calls."""
        with suppress(UserError):
            return unmarked(self._template.render({"messages": list(messages)}, add_generation_prompt))
        return ""
