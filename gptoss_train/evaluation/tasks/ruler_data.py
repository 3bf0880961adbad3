"""The harness's RULER tasks, one length at a time. Its own code makes their texts, and our tokenizer sizes them."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import nltk
import tokenizers
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.evaluation.tasks.harness import HARNESS_TASKS_DIR, chat_template, contained
from gptoss_train.evaluation.tasks.ruler import ESSAYS

_MOST_TRIES = 2000  # to fit one text, each with less filler than the last
# This task leaves room for an example that its prompt omits. If no room is left, it would list no words.
_LEAST_SIZES = {"ruler_cwe": 10}


def load_ruler(
    task: str, length: int, tokenizer: Tokenizer, limit: int | None, as_chat: bool = False
) -> dict[str, Any]:
    """Make a task's texts. With `as_chat` they leave room for the chat template, or its start would be cut off."""
    frame = _template_ids(tokenizer) if as_chat else []
    manager = TaskManager(
        include_path=HARNESS_TASKS_DIR / "ruler", include_defaults=False, metadata={"max_seq_lengths": [length]}
    )
    # Importing the needles' code fetches a sentence splitter, which only the essays need.
    with mock.patch.object(nltk, "download"), mock.patch("builtins.print"):
        make_dataset = load_yaml(manager.task_index[task].yaml_path)["custom_dataset"]
    entry = sys.modules[make_dataset.__module__]
    module = sys.modules[getattr(entry, "generate_samples", make_dataset).__module__]
    if task in ESSAYS:
        module.get_haystack(type_haystack="essay")
        module.download_nltk_resources()
    sampler = _Sampler(module.generate_input_output, tokenizer, limit, _LEAST_SIZES.get(task, 0), frame)
    with (
        contained(),
        mock.patch.object(entry, "get_tokenizer", lambda _: sampler.encode),
        mock.patch.multiple(module, tqdm=sampler.numbers, generate_input_output=sampler.text),
        # One task has a generator of its own, and must give the same texts each time.
        mock.patch.multiple(module, create=True, print=lambda *_: None, RNG=copy.copy(getattr(module, "RNG", None))),
    ):
        return manager.load([task])


def _template_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that the chat template puts around a user's message."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())  # This copy reads a marker as one token.
    return backend.encode(chat_template(tokenizer)([{"role": "user", "content": "."}]), add_special_tokens=False).ids


class _Sampler:
    """Stands in for parts of the harness's code, which makes 500 texts whatever the limit.

    Where no text can fit, that code may try for ever, and it catches every exception. So after many tries it is told
    that its text has no tokens, and that text is then refused.
    """

    def __init__(
        self, make_text: Callable[..., Any], tokenizer: Tokenizer, limit: int | None, least: int, frame: list[int]
    ) -> None:
        self._make_text, self._tokenizer, self._limit, self._least = make_text, tokenizer, limit, least
        self._frame = frame  # ids that count towards every text's length
        self._tries: int | None = None  # unset while the harness finds out how much filler fits

    def numbers(self, numbers: range, **_: object) -> Iterator[int]:
        for number in itertools.islice(numbers, self._limit):
            self._tries = 0
            yield number
            if self._is_stuck and len(numbers) > 1:  # a single text is a worked example, whose length is not the task's
                raise UserError("its prompt does not fit, as this tokenizer needs too many tokens for it")
        self._tries = None

    def text(self, size: int, *arguments: Any, **options: Any) -> Any:
        if self._tries is not None:
            self._tries += 1
        return self._make_text(max(size, self._least, 5 * self._is_stuck), *arguments, **options)

    def encode(self, text: str) -> SimpleNamespace:
        return SimpleNamespace(input_ids=[] if self._is_stuck else self._frame + self._tokenizer.encode(text))

    @property
    def _is_stuck(self) -> bool:
        return self._tries is not None and self._tries > _MOST_TRIES
