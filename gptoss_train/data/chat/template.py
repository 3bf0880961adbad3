"""Renders a chat template, and finds the assistant's turns in what it renders.

`ChatTemplate` runs the template in Jinja's sandbox, with the filters and globals that transformers offers. `TurnFinder`
locates what the loss covers. A *turn* is what the model has to generate: from the end of the generation prompt up to
and including the token that ends it. Most templates have no `{% generation %}` tags to mark that, so the finder renders
a few tiny conversations to learn how the template opens and closes a turn.

For example, in ChatML the turn is the part in brackets:

    <|im_start|>user
    What is 2 + 2?<|im_end|>
    <|im_start|>assistant
    [4<|im_end|>]
"""

import json
import os.path
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gptoss_train.data.chat.marks import CharRange
from gptoss_train.data.chat.messages import ASSISTANT, Conversation, Message
from gptoss_train.errors import UserError, as_user_error

# Templates write today's date, and the same data must give the same tokens tomorrow.
TEMPLATE_DATE = datetime(2025, 8, 5)

# Three sentinels, made of Unicode's noncharacters so that no real text has them.
# These two are put around whatever `{% generation %}` encloses. A *tagged* text is a rendering that still has them.
_GENERATION_START = "\ufdd0\ufdef\ufdd1"
_GENERATION_END = "\ufdd0\ufdef\ufdd2"
# This one is put inside a special token that a message quotes, so that the tokenizer takes it for plain text.
TOKEN_BREAK = "\ufdd0\ufdef\ufdd3"

# The messages with which `TurnFinder` probes a template.
_PROBE_ANSWER_TEXT = "An answer"
_PROBE_QUESTION: Message = {"role": "user", "content": "A question"}
_PROBE_ANSWER: Message = {"role": ASSISTANT, "content": _PROBE_ANSWER_TEXT}

_TURNS_NOT_FOUND = (
    "the assistant's turns cannot be found, as the chat template rewrites earlier messages. Mark them with "
    "{% generation %} and {% endgeneration %} in a copy, and name that in tokenizer.chat_template"
)


class _GenerationTag(jinja2.ext.Extension):
    """Implements transformers' `{% generation %}` block, by putting a sentinel on each side of its output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(
            self.call_method("_enclose"),
            [],
            [],
            body,
            lineno=line,
        )

    def _enclose(self, caller: Callable[[], str]) -> str:
        return _GENERATION_START + caller() + _GENERATION_END


class ChatTemplate:
    """A compiled chat template.

    Attributes:
        referenced_names: The variables and the fields that it may read.
        has_generation_tags: Whether it marks the assistant's turns with `{% generation %}`.
    """

    def __init__(self, source: str, roles: dict[str, str]) -> None:
        """Compile Jinja source. `roles` has the tokenizer's `bos_token` and the like, which become variables."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_template_error
        sandbox.globals["strftime_now"] = TEMPLATE_DATE.strftime
        with as_user_error("The chat template is not valid Jinja: "):
            tree = sandbox.parse(source)
            self.referenced_names = _find_referenced_names(tree)
            self._compiled = sandbox.from_string(tree)
        self._default_variables = {"tools": None, "documents": None, **roles}
        self.has_generation_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))

    def render(
        self,
        variables: dict[str, Any],
        add_generation_prompt: bool = False,
    ) -> str:
        """Render a conversation. The text still has the sentinels that `strip_generation_tags` removes."""
        with as_user_error("the chat template fails on it: "):
            context = self._default_variables | variables | {"add_generation_prompt": add_generation_prompt}
            return self._compiled.render(context)


def strip_generation_tags(text: str) -> str:
    """Remove the sentinels that `{% generation %}` leaves in a rendered text."""
    return text.replace(_GENERATION_START, "").replace(_GENERATION_END, "")


def _find_referenced_names(tree: jinja2.nodes.Template) -> set[str]:
    """Return a template's variables, its attributes, and its string constants, since any of those may be a key."""
    names = {node.name for node in tree.find_all(jinja2.nodes.Name)}
    names |= {node.attr for node in tree.find_all(jinja2.nodes.Getattr)}
    names |= {node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)}
    return names


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Implement the `tojson` filter as transformers does. Jinja's own filter would escape HTML."""
    text = json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )
    escaped_break = json.dumps(TOKEN_BREAK)[1:-1]
    return text.replace(escaped_break, TOKEN_BREAK)


def any_token_pattern(tokens: Sequence[str]) -> str:
    """Return a regular expression that matches any of the tokens, and prefers the longest."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return "|".join(re.escape(token) for token in longest_first) or "(?!)"


class TurnFinder:
    """Finds the assistant's turns in the conversations that one template renders.

    It goes by the template's `{% generation %}` tags if there are any, and next by the special tokens that open and
    close a turn. Failing both, it compares the renderings of ever longer prefixes of the conversation.

    Attributes:
        end_of_turn_tokens: The special tokens with which the template ends a final answer, or a tool call.
        stop_tokens: The end-of-turn tokens, and the tokenizer's own stop tokens.
        takes_arguments_as_text: Whether a call's arguments may be JSON in a string. Most templates would encode such a
            string a second time, and so need an object.
        shows_several_calls: Whether the template renders more than the first call of a message.
    """

    def __init__(
        self,
        template: ChatTemplate,
        special_tokens: Sequence[str],
        stop_tokens: Sequence[str],
    ) -> None:
        """Probe the template.

        Args:
            special_tokens: All of the tokenizer's special tokens, as text.
            stop_tokens: The tokens at which the tokenizer says that generation stops.
        """
        self._template = template
        special = any_token_pattern(special_tokens)

        question = self._probe(_PROBE_QUESTION)
        prompt = self._probe(_PROBE_QUESTION, add_generation_prompt=True)
        final_answer = self._probe(_PROBE_QUESTION, _PROBE_ANSWER)
        earlier_answer = self._probe(_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_QUESTION)

        call = _probe_call("123456789", "look", arguments={})
        second_call = _probe_call("987654321", "listen_closely", arguments={})
        text_arguments = '{"far": 1}'
        call_with_text_arguments = _probe_call(
            call_id="123456789",
            name="look",
            arguments=text_arguments,
        )
        self.takes_arguments_as_text = text_arguments in self._probe_calls(call_with_text_arguments)
        self.shows_several_calls = "listen_closely" in self._probe_calls(call, second_call)

        token_after_answer = re.compile(rf"{_PROBE_ANSWER_TEXT}\s*({special})")
        last_token = re.compile(rf"({special})\s*\Z")
        self.end_of_turn_tokens: list[str] = [
            *token_after_answer.findall(final_answer),
            *last_token.findall(self._probe_calls(call)),
        ]
        self.stop_tokens = (*self.end_of_turn_tokens, *stop_tokens)
        # An answer that is not the last may be closed by yet another token, such as harmony's <|end|>.
        self._closing_tokens = (*self.stop_tokens, *token_after_answer.findall(earlier_answer))
        any_closing_token = any_token_pattern(self._closing_tokens)
        self._closing_pattern = re.compile(rf"\s*(?:{any_closing_token})")

        self._opening = _find_turn_opening(special, question, prompt, final_answer, earlier_answer)
        self._turn_pattern = None
        # The pattern is safe only if a turn both opens and closes with special tokens, which no message can imitate.
        if self.end_of_turn_tokens and re.search(special, self._opening):
            self._turn_pattern = re.compile(f"{re.escape(self._opening)}(.*?(?:{any_closing_token}))", re.DOTALL)

    def render(self, conversation: Conversation) -> str:
        """Return the text of a conversation."""
        return strip_generation_tags(self._template.render(conversation))

    def find_last_turn(self, conversation: Conversation) -> tuple[str, list[CharRange]]:
        """Render a conversation that ends with the assistant. Returns the text, and the ranges of that last turn."""
        tagged_prompt = self._render_prompt(conversation, len(conversation["messages"]) - 1)
        tagged_text = self._template.render(conversation)
        prompt = strip_generation_tags(tagged_prompt)
        text = strip_generation_tags(tagged_text)
        turns = self._find_delimited_turns(tagged_text)

        if text.startswith(prompt.rstrip()):
            # This is the usual case: the last turn is whatever follows the prompt.
            turn_start = len(prompt)
            if not text.startswith(prompt):  # They differ in the white space that ends the prompt.
                turn_start = _common_prefix_length([prompt, text])
            if turns is None:
                turns = [(turn_start, len(self._strip_after_closing(text)))]
            last_turn = []
            for start, stop in turns:
                if stop > turn_start:
                    last_turn.append((max(start, turn_start), stop))
            return text, last_turn

        # The template has rewritten earlier messages, so the new turns are found by counting those of the prompt.
        if turns is None:
            raise UserError(_TURNS_NOT_FOUND)
        earlier_turns = self._find_delimited_turns(tagged_prompt) or []
        turns = turns[len(earlier_turns) :] or turns[-1:]
        if not turns or not self._opening:
            return text, turns
        turn_start, _ = turns[0]
        if prompt.endswith(self._opening) and text.endswith(self._opening, 0, turn_start):
            # gpt-oss's released template drops the reasoning of calls once they have led to an answer. The model that
            # writes that answer still sees it, so the turn is spliced onto the prompt.
            shift = len(prompt) - turn_start
            return prompt + text[turn_start:], [(start + shift, stop + shift) for start, stop in turns]
        return text, turns

    def find_all_turns(self, conversation: Conversation) -> tuple[str, list[CharRange]]:
        """Render a whole conversation. Returns the text, and the ranges of all the assistant's turns in it."""
        tagged_text = self._template.render(conversation)
        turns = self._find_delimited_turns(tagged_text)
        if turns is None:
            turns = self._find_turns_by_prefixes(conversation, tagged_text)
        return strip_generation_tags(tagged_text), turns

    def skip_closing_token(self, text: str, position: int) -> int:
        """Return the position after the token that closes a message at `position`, or `position` if none does."""
        closing = self._closing_pattern.match(text, position)
        return closing.end() if closing else position

    def _find_delimited_turns(self, tagged_text: str) -> list[CharRange] | None:
        """Find the turns by the template's tags or special tokens. Returns None if it has neither."""
        if self._template.has_generation_tags:
            return self._find_turns_by_tags(tagged_text)
        if self._turn_pattern:
            return self._find_turns_by_tokens(tagged_text, self._turn_pattern)
        return None

    def _find_turns_by_tags(self, tagged_text: str) -> list[CharRange]:
        """Return what the tags enclose, as ranges of the text without them. A closing token just outside is added."""
        # The pieces alternate between outside and inside the tags.
        pieces = re.split(f"{_GENERATION_START}|{_GENERATION_END}", tagged_text)
        turns = []
        position = 0
        for before, inside, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            start = position + len(before)
            position = start + len(inside)
            stop = position
            if not inside.rstrip().endswith(self._closing_tokens):
                stop += self.skip_closing_token(after, 0)
            turns.append((start, stop))
        return turns

    def _find_turns_by_tokens(
        self,
        text: str,
        turn_pattern: re.Pattern[str],
    ) -> list[CharRange]:
        """Return the ranges from each opening to the next closing token."""
        turns: list[CharRange] = []
        for match in turn_pattern.finditer(text):
            # In harmony a turn is several messages, and the model itself opens all but the first.
            follows_directly = bool(turns) and turns[-1][1] == match.start()
            if follows_directly and not text.endswith(self.stop_tokens, 0, match.start()):
                start, _ = turns.pop()
            else:
                start = match.start(1)
            turns.append((start, match.end()))
        return turns

    def _find_turns_by_prefixes(
        self,
        conversation: Conversation,
        text: str,
    ) -> list[CharRange]:
        """Find each turn as the difference between the renderings that end before it and after it."""
        messages = conversation["messages"]
        turns = []
        for index, message in enumerate(messages):
            if message["role"] != ASSISTANT:
                continue
            before = self._render_prompt(conversation, index)
            after = self._template.render(conversation | {"messages": messages[: index + 1]})
            after = self._strip_after_closing(after)
            if not text.startswith(before.rstrip()) or not text.startswith(after.rstrip()):
                raise UserError(_TURNS_NOT_FOUND)
            start = _common_prefix_length([before, text])
            stop = _common_prefix_length([after, text])
            turns.append((start, stop))
        return turns

    def _render_prompt(self, conversation: Conversation, count: int) -> str:
        """Render the first `count` messages and the generation prompt. No messages give no text."""
        if count == 0:
            return ""
        prefix = conversation | {"messages": conversation["messages"][:count]}
        return self._template.render(prefix, add_generation_prompt=True)

    def _strip_after_closing(self, text: str) -> str:
        """Drop the white space after a last turn's closing token, which the model never writes."""
        stripped = text.rstrip()
        return stripped if stripped.endswith(self._closing_tokens) else text

    def _probe(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Render some messages. The text is empty if the template refuses them, as many do with calls."""
        try:
            return strip_generation_tags(self._template.render({"messages": list(messages)}, add_generation_prompt))
        except UserError:
            return ""

    def _probe_calls(self, *calls: dict[str, Any]) -> str:
        return self._probe(_PROBE_QUESTION, {"role": ASSISTANT, "content": "", "tool_calls": list(calls)})


def _probe_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _find_turn_opening(special_pattern: str, question: str, prompt: str, *answered: str) -> str:
    """Return the part of the generation prompt with which every turn of the assistant opens.

    In ChatML, that is `<|im_start|>assistant` and a newline.

    Args:
        special_pattern: Matches any special token.
        question: The rendering of a question.
        prompt: The same with the generation prompt.
        answered: Renderings in which that question has its answer.
    """
    # Each special token is compared as one unit, or else <|end|> and <|return|> would share the prefix "<|".
    unit = re.compile(f"{special_pattern}|.", re.DOTALL)
    prompt_units = unit.findall(prompt)
    start = _common_prefix_length([unit.findall(question), prompt_units])
    stop = _common_prefix_length([prompt_units, *map(unit.findall, answered)])
    return "".join(prompt_units[start:stop])


def _common_prefix_length(sequences: list[Any]) -> int:
    """Return how many leading items some strings, or some lists, have in common."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071
