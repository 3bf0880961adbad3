"""Rendering a chat template in Jinja's sandbox, with what transformers offers to one.

Where the assistant's turns lie in a rendered conversation.

A turn is what the model has to generate: from the end of the generation prompt up to the token that ends it.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from os.path import commonprefix
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gptoss_train.data.chat.marks import Span
from gptoss_train.data.chat.messages import ASSISTANT, Conversation, Message
from gptoss_train.errors import UserError, as_user_error

# Templates write today's date, and the same data must give the same tokens tomorrow.
TEMPLATE_DATE = datetime(2025, 8, 5)
# Runs of Unicode's noncharacters, which no text has.
BEGIN, END = "\ufdd0\ufdef\ufdd1", "\ufdd0\ufdef\ufdd2"  # are put around what `{% generation %}` marks
BREAK = "\ufdd0\ufdef\ufdd3"  # is put inside a marker that must stay text


class _Generation(jinja2.ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_enclose"), [], [], body, lineno=line)

    def _enclose(self, caller: Callable[[], str]) -> str:
        return BEGIN + caller() + END


class ChatTemplate:
    def __init__(self, source: str, roles: dict[str, str]) -> None:
        """`roles` are the tokenizer's `bos_token` and the like."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TEMPLATE_DATE.strftime}
        with as_user_error("The chat template is not valid Jinja: "):
            tree = sandbox.parse(source)
            self.names = _names_in(tree)  # of the variables and the fields that it may read
            self._compiled = sandbox.from_string(tree)
        self._defaults = {"tools": None, "documents": None, **roles}
        self.marks_turns = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))

    def render(self, variables: dict[str, Any], add_generation_prompt: bool = False) -> str:
        with as_user_error("the chat template fails on it: "):
            return self._compiled.render(self._defaults | variables | {"add_generation_prompt": add_generation_prompt})


def _names_in(tree: jinja2.nodes.Template) -> set[str]:
    variables = (node.name for node in tree.find_all(jinja2.nodes.Name))
    attributes = (node.attr for node in tree.find_all(jinja2.nodes.Getattr))
    keys = (node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str))
    return {*variables, *attributes, *keys}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return text.replace(json.dumps(BREAK)[1:-1], BREAK)


_ANSWER, _ARGUMENTS = "An answer", '{"far": 1}'
_ASKED: Message = {"role": "user", "content": "A question"}
_ANSWERED: Message = {"role": ASSISTANT, "content": _ANSWER}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {}}}
_CALLED: Message = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
_NOT_FOUND = (
    "the assistant's turns cannot be found, as the chat template rewrites earlier messages. Mark them with "
    "{% generation %} and {% endgeneration %} in a copy, and name that in tokenizer.chat_template"
)


def any_of(tokens: Sequence[str]) -> str:
    """Return a pattern that matches any of the tokens, the longest first."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def strip_generation_tags(text: str) -> str:
    return text.replace(BEGIN, "").replace(END, "")


class Turns:
    """It learns from a few small conversations how a template opens and ends a turn."""

    def __init__(self, template: ChatTemplate, special: Sequence[str], stops: Sequence[str]) -> None:
        self._template, self._special = template, any_of(special)
        asked, prompt = self._probe(_ASKED), self._probe(_ASKED, add_generation_prompt=True)
        last, earlier = self._probe(_ASKED, _ANSWERED), self._probe(_ASKED, _ANSWERED, _ASKED)
        called = self._probe(_ASKED, _CALLED)
        spelt = _CALL | {"function": {"name": "look", "arguments": _ARGUMENTS}}
        # Most templates would quote them once more.
        self.takes_arguments_as_text = _ARGUMENTS in self._probe(_ASKED, _CALLED | {"tool_calls": [spelt]})
        second = _CALL | {"id": "987654321", "function": {"name": "listen_closely", "arguments": {}}}
        self.shows_several_calls = "listen_closely" in self._probe(_ASKED, _CALLED | {"tool_calls": [_CALL, second]})
        after_answer = re.compile(rf"{_ANSWER}\s*({self._special})")
        # The tokens at which generation stops.
        self.endings: list[str] = [*after_answer.findall(last), *re.findall(rf"({self._special})\s*\Z", called)]
        self.stops = (*self.endings, *stops)
        self._closings = (*self.stops, *after_answer.findall(earlier))
        self._closing = re.compile(rf"\s*(?:{any_of(self._closings)})")
        # No special token is split, so that two which begin alike have nothing in common.
        atoms = [re.findall(f"{self._special}|.", text, re.DOTALL) for text in (asked, prompt, last, earlier)]
        opening = "".join(atoms[1][len(commonprefix(atoms[:2])) : len(commonprefix(atoms[1:]))])  # noqa: RUF071
        self._opening = opening
        self._turn = None
        if self.endings and re.search(self._special, opening):  # then no message can imitate either
            self._turn = re.compile(f"{re.escape(opening)}(.*?(?:{any_of(self._closings)}))", re.DOTALL)

    def render(self, conversation: Conversation) -> str:
        return strip_generation_tags(self._template.render(conversation))

    def last(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the text of a conversation that ends with the assistant, and the parts that its last turn writes."""
        *earlier, _ = conversation["messages"]
        marked_prompt = self._template.render(conversation | {"messages": earlier}, True) if earlier else ""
        marked_text = self._template.render(conversation)
        prompt = strip_generation_tags(marked_prompt)
        text = strip_generation_tags(marked_text)
        spans = self._bounded(marked_text)
        if text.startswith(prompt.rstrip()):
            begin = len(prompt) if text.startswith(prompt) else len(commonprefix([prompt, text]))  # noqa: RUF071
            if spans is None:
                spans = [(begin, len(self._trimmed(text)))]
            return text, [(max(start, begin), stop) for start, stop in spans if stop > begin]
        if spans is None:
            raise UserError(_NOT_FOUND)
        spans = spans[len(self._bounded(marked_prompt) or ()) :] or spans[-1:]
        if spans and self._opening and prompt.endswith(self._opening) and text.endswith(self._opening, 0, spans[0][0]):
            # The release's template drops the reasoning of calls once they have led to an answer. The model that
            # writes that answer still sees it.
            shift = len(prompt) - spans[0][0]
            return prompt + text[spans[0][0] :], [(start + shift, stop + shift) for start, stop in spans]
        return text, spans

    def every(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the text of a whole conversation, and all of the assistant's turns as it has them."""
        text = self._template.render(conversation)
        spans = self._bounded(text)
        return strip_generation_tags(text), self._by_prefixes(conversation, text) if spans is None else spans

    def after_closing(self, text: str, at: int) -> int:
        """Move a place in the text past the token that ends a message there, if one does."""
        closing = self._closing.match(text, at)
        return closing.end() if closing else at

    def _bounded(self, text: str) -> list[Span] | None:
        """Find the turns by the template's tags or markers. None if it has neither."""
        if self._template.marks_turns:
            return self._marked(text)
        return self._delimited(text) if self._turn else None

    def _trimmed(self, text: str) -> str:
        """Drop the white space after a last turn's closing token, which the model never writes."""
        return text.rstrip() if text.rstrip().endswith(self._closings) else text

    def _marked(self, text: str) -> list[Span]:
        spans = []
        at = 0
        parts = re.split(f"{BEGIN}|{END}", text)
        for outside, inside, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            start = at + len(outside)
            at = start + len(inside)
            is_closed = inside.rstrip().endswith(self._closings)
            spans.append((start, at if is_closed else at + self.after_closing(after, 0)))
        return spans

    def _delimited(self, text: str) -> list[Span]:
        """In harmony a turn is several messages, and the model itself opens all but the first."""
        assert self._turn
        spans: list[Span] = []
        for found in self._turn.finditer(text):
            goes_on = spans and spans[-1][1] == found.start() and not text.endswith(self.stops, 0, found.start())
            spans.append((spans.pop()[0] if goes_on else found.start(1), found.end()))
        return spans

    def _by_prefixes(self, conversation: Conversation, text: str) -> list[Span]:
        messages, spans = conversation["messages"], []
        for number in (number for number, message in enumerate(messages) if message["role"] == ASSISTANT):
            before = self._template.render(conversation | {"messages": messages[:number]}, True) if number else ""
            after = self._trimmed(self._template.render(conversation | {"messages": messages[: number + 1]}))
            if not (text.startswith(before.rstrip()) and text.startswith(after.rstrip())):
                raise UserError(_NOT_FOUND)
            spans.append((len(commonprefix([before, text])), len(commonprefix([after, text]))))  # noqa: RUF071
        return spans

    def _probe(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses it, as many do with calls."""
        with suppress(UserError):
            return strip_generation_tags(self._template.render({"messages": list(messages)}, add_generation_prompt))
        return ""
