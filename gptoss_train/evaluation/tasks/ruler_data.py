"""Loading the RULER tasks of lm-evaluation-harness, one length at a time.

The harness's own code makes the texts, so they are the published ones. Parts of that code are patched while it runs:
our tokenizer measures the texts, only as many are made as will be scored, and a text that cannot fit is refused.

*Filler* is the distracting text around a task's facts. The harness shrinks it until the prompt fits the length.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import nltk
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.evaluation.tasks import ruler
from gptoss_train.evaluation.tasks.harness import (
    HARNESS_TASKS_DIR,
    LoadedTasks,
    backend_with_special_tokens,
    harness_environment,
    make_chat_renderer,
)

_MAX_ATTEMPTS = 2000  # After so many attempts to fit one text, the harness's loop counts as stuck.
_FILLER_SIZE_WHEN_STUCK = 5  # enough for every task's code to make a text without raising

# The common-words task reserves room for an example that its prompt then omits. At short lengths that could leave it
# with no words to list, so it gets a minimum.
_MIN_FILLER_SIZES = {"ruler_cwe": 10}


def load_ruler(
    task: str,
    length: int,
    tokenizer: Tokenizer,
    limit: int | None,
    as_chat: bool = False,
) -> LoadedTasks:
    """Load one RULER task, with its texts made for one length.

    Args:
        task: One of `ruler.TASKS`.
        length: The tokens of a prompt and its longest answer together.
        tokenizer: Measures the texts.
        limit: The most texts to make. None makes the harness's 500.
        as_chat: Whether the texts leave room for the chat template, whose start would otherwise be cut off.
    """
    template_ids = _encode_empty_chat(tokenizer) if as_chat else []
    manager = TaskManager(
        include_path=HARNESS_TASKS_DIR / "ruler",
        include_defaults=False,
        metadata={"max_seq_lengths": [length]},
    )
    # Importing the needle tasks' code downloads a sentence splitter, which only the essays need.
    with mock.patch.object(nltk, "download"), mock.patch("builtins.print"):
        make_dataset = load_yaml(manager.task_index[task].yaml_path)["custom_dataset"]

    # The needle tasks have their entry point in one module, and make their texts in another.
    entry_module = sys.modules[make_dataset.__module__]
    text_module = sys.modules[getattr(entry_module, "generate_samples", make_dataset).__module__]
    if task in ruler.ESSAYS:
        text_module.get_haystack(type_haystack="essay")
        text_module.download_nltk_resources()

    patches = _TextMakerPatches(
        make_text=text_module.generate_input_output,
        tokenizer=tokenizer,
        limit=limit,
        min_filler_size=_MIN_FILLER_SIZES.get(task, 0),
        template_ids=template_ids,
    )
    # One task has a random generator of its own. It gets a copy, so that it gives the same texts each time.
    generator_copy = copy.copy(getattr(text_module, "RNG", None))
    with (
        harness_environment(),
        mock.patch.object(entry_module, "get_tokenizer", lambda _: patches.encode),
        mock.patch.multiple(text_module, tqdm=patches.iterate_texts, generate_input_output=patches.make_text),
        mock.patch.multiple(text_module, create=True, print=lambda *_: None, RNG=generator_copy),
    ):
        return manager.load([task])


def _encode_empty_chat(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of a prompt whose message is one character, which are nearly all the chat template's."""
    prompt = make_chat_renderer(tokenizer)([{"role": "user", "content": "."}])
    return backend_with_special_tokens(tokenizer).encode(prompt, add_special_tokens=False).ids


class _TextMakerPatches:
    """Stand-ins for three functions of the harness's RULER code.

    That code makes 500 texts whatever the limit, so `iterate_texts` ends its loop early.

    If a text cannot fit, that code may retry for ever, and an exception cannot stop it because it catches them all. So
    after `_MAX_ATTEMPTS`, `encode` reports that the text has no tokens. That ends the retries, and `iterate_texts` then
    raises the error from outside them.
    """

    def __init__(
        self,
        make_text: Callable[..., Any],
        tokenizer: Tokenizer,
        limit: int | None,
        min_filler_size: int,
        template_ids: list[int],
    ) -> None:
        self._make_text = make_text
        self._tokenizer = tokenizer
        self._limit = limit
        self._min_filler_size = min_filler_size
        self._template_ids = template_ids
        # The number of attempts at the current text. It is None while the harness finds out how much filler fits.
        self._attempts: int | None = None

    def iterate_texts(self, indices: range, **_: object) -> Iterator[int]:
        """Stand in for the progress bar around the loop over the texts, and end that loop at the limit."""
        # A single text is a worked example, whose length is not the task's.
        is_worked_example = len(indices) <= 1
        for index in itertools.islice(indices, self._limit):
            self._attempts = 0
            yield index
            if self._is_stuck and not is_worked_example:
                raise UserError("its prompt does not fit, as this tokenizer needs too many tokens for it")
        self._attempts = None

    def make_text(self, filler_size: int, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the function that makes one text with so much filler, and count its attempts."""
        if self._attempts is not None:
            self._attempts += 1
        filler_size = max(filler_size, self._min_filler_size)
        if self._is_stuck:
            filler_size = max(filler_size, _FILLER_SIZE_WHEN_STUCK)
        return self._make_text(filler_size, *args, **kwargs)

    def encode(self, text: str) -> SimpleNamespace:
        """Stand in for a transformers tokenizer. The chat template's ids count towards every text's length."""
        if self._is_stuck:
            return SimpleNamespace(input_ids=[])
        return SimpleNamespace(input_ids=self._template_ids + self._tokenizer.encode(text))

    @property
    def _is_stuck(self) -> bool:
        return self._attempts is not None and self._attempts > _MAX_ATTEMPTS
