"""Loading the harness's tasks, turning their requests into tokens, and having it judge the answers. For rank 0."""

import contextlib
import difflib
import logging
import math
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval.api.task
import lm_eval.tasks
import numpy as np
import tokenizers
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import env as templates

from gptoss_train import terminal
from gptoss_train.data.cache import digest
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.template import ChatTemplate, strip_generation_tags
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE
from gptoss_train.errors import UserError, as_user_error
from gptoss_train.evaluation.tasks import ruler
from gptoss_train.evaluation.tasks.requests import (
    Answer,
    GenerationRequest,
    Ids,
    LikelihoodRequest,
    PerplexityRequest,
    Request,
    whole_length,
)
from gptoss_train.remote.retry import retry_hub_request

HARNESS_TASKS_DIR = Path(lm_eval.tasks.__file__).parent
RESAMPLES = 1000  # for the standard errors that have no formula
_TOP_K = 50  # what transformers samples from, unless told otherwise
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}

Question = tuple[str, int, str]  # a task, the number of its document, and the context that the choices share


class TaskRegistry:
    """The named tasks with their data, apart from RULER's, whose texts depend on the tokenizer."""

    def __init__(self, names: Sequence[str], folder: Path | None) -> None:
        self._folder = folder
        with as_user_error(f"The tasks in eval.task_dir={folder} cannot be listed: ", " A name must be text."):
            self._own = TaskManager(include_path=folder, include_defaults=False)
        of_ruler = [name for name in names if name in ruler.NAMES and name not in self._own.task_index]
        self.ruler = list(dict.fromkeys(task for name in of_ruler for task in ruler.NAMES[name]))
        self.loaded: dict[str, Any] = {}
        entries: dict[str, str] = {}  # by task
        for name, manager in {name: self._manager(name) for name in names if name not in of_ruler}.items():
            load = contained()(partial(manager.load, [name]))  # so that each attempt begins with the same seeds
            with as_user_error(f"The task {name} in eval.tasks cannot be loaded: "):
                self.loaded[name] = retry_hub_request(load, terminal.write_stderr)
            for task in self.loaded[name]["tasks"]:
                self._check_files(task)
                if (first := entries.setdefault(task, name)) != name:
                    raise UserError(f"eval.tasks has the task {task} twice: through {first} and {name}. Drop one.")

    @cached_property
    def _all(self) -> TaskManager:
        """Indexing the harness's own tasks takes many seconds, so it waits until one is needed."""
        with contained():
            return TaskManager(include_path=self._folder)

    def _manager(self, name: str) -> TaskManager:
        self._check_files(name)
        if self._is_all_own(name):
            return self._own
        if name not in self._all.task_index:
            close = difflib.get_close_matches(name, self._all.all_tasks)
            raise UserError(
                f"eval.tasks has '{name}', which is no task of lm-evaluation-harness"
                + (f" or of eval.task_dir={self._folder}. " if self._folder else ", and eval.task_dir is not set. ")
                + (f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists the harness's own.")
            )
        return self._all

    def _is_all_own(self, name: Any, within: tuple[str, ...] = ()) -> bool:
        if not isinstance(name, str) or name not in self._own.task_index:
            return False
        if name in within:
            raise UserError(f"The group {name} in eval.task_dir holds itself, through {within[-1]}. Mend one of them.")
        members = (self._own.task_index[name].cfg or {}).get("task")
        others = [each for each in members if each != name] if isinstance(members, list) else []
        return all(self._is_all_own(each, (*within, name)) for each in others)

    def _check_files(self, name: str) -> None:
        """The harness passes over files that it cannot read, without a word."""
        word = re.compile(rb"(?<![\w./-])%s(?![\w./-])" % re.escape(name.encode()))
        for file in sorted(self._folder.rglob("[!.]*.y*ml")) if self._folder else ():
            if name != file.stem and not word.search(file.read_bytes().replace(b"\0", b"")):
                continue
            if file.suffix != ".yaml" and name not in self._own.task_index:
                raise UserError(f"{file} may define the task '{name}', but only files that end in .yaml are read.")
            try:
                load_yaml(file, resolve_func=False)
            except Exception as error:
                raise UserError(f"{file} cannot be read as a task: {' '.join(str(error).split())}") from None


class TaskRunner:
    """A task, group or tag, with its requests built once. It can judge any number of sets of answers."""

    def __init__(
        self,
        loaded: dict[str, Any],
        tokenizer: Tokenizer,
        limit: int | None,
        fewshot: int | None,
        as_chat: bool = False,
    ) -> None:
        self._loaded, self._limit = loaded, limit
        template = chat_template(tokenizer) if as_chat else None
        with contained():
            for name, task in self._loaded["tasks"].items():
                _build_requests(name, task, limit, fewshot, template)
        self._instances = [each for task in self._loaded["tasks"].values() for each in task.instances]
        self._asked = [each for each in self._instances for _ in range(each.repeats)]
        self.requests = _tokenized(self._asked, tokenizer)
        self._text_ids = {
            name: digest([_texts(instance)[1] for instance in task.instances]) for name, task in loaded["tasks"].items()
        }

    def describe_text(self, name: str, seq_len: int) -> dict[str, Any]:
        """Identify what the model sees of one task, or of all for a group, in a context of `seq_len` tokens."""
        tasks = [name] if name in self._text_ids else list(self._text_ids)
        asked = zip(self._asked, self.requests, strict=True)
        lengths = [whole_length(request) for instance, request in asked if instance.task_name in tasks]
        cut = sum(length > seq_len for length in lengths)
        text_id = digest([self._text_ids[task] for task in tasks], seq_len if cut else None)
        return {"text_id": text_id, "requests": len(lengths), "cut": cut}

    def score(self, answers: Sequence[Answer]) -> dict[str, dict[str, Any]]:
        """The harness's `results`: by task or group, its figures under names such as `acc,none`."""
        for instance in self._instances:
            instance.resps, instance.filtered_resps = [], {}
        model = _Answered(self._asked, answers)
        # Its pool of processes would fork this one, with its threads and its GPU.
        with contained(), mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"):
            found = evaluate(model, self._loaded, limit=self._limit, bootstrap_iters=RESAMPLES, log_samples=False)
        return {
            name: {key: _figure(value) for key, value in figures.items() if "," in key or key == "sample_len"}
            for name, figures in found["results"].items()
        }


def chat_template(tokenizer: Tokenizer) -> Callable[..., str]:
    """Return the function with which the harness turns a task's messages into a prompt."""
    if DEFAULT_TEMPLATE not in tokenizer.metadata.templates:
        raise UserError(
            "eval.task_chat_template=true needs a chat template, and the tokenizer has none. Set it to false, or name "
            "one in tokenizer.chat_template."
        )
    template = ChatTemplate(tokenizer.metadata.templates[DEFAULT_TEMPLATE], tokenizer.metadata.roles)

    def render(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        begun_answer = ""
        if not add_generation_prompt:  # The task gives the first words of the answer.
            begun_answer = messages[-1]["content"]
            messages = messages[:-1]
        prompt = strip_generation_tags(template.render({"messages": messages}, add_generation_prompt=True))
        if prompt.endswith(harmony.OPENING):  # In harmony, only a header may follow that, and never the answer itself.
            prompt += f"{harmony.CHANNEL}final{harmony.MESSAGE}"
        return prompt + begun_answer

    return render


def _build_requests(
    name: str, task: Any, limit: int | None, fewshot: int | None, template: Callable[..., str] | None
) -> None:
    """With the settings and seeds of the harness's own command."""
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        need = "runs the code that the model writes" if task.UNSAFE_CODE else "needs a model that takes more than text"
        raise UserError(f"{name} {need}, which is not supported. Run the harness itself on an export.")
    own = task.get_config("num_fewshot")
    task.set_config("num_fewshot", (own or 0) if fewshot is None or own == 0 else fewshot)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    as_chat = template is not None
    task.build_all_requests(
        limit=limit, apply_chat_template=as_chat, fewshot_as_multiturn=as_chat, chat_template=template
    )
    task.build_all_requests = lambda **_: None  # `evaluate` would build them again each time


def _tokenized(instances: Sequence[Any], tokenizer: Tokenizer) -> list[Request]:
    """As the harness's `hf` model does it, which takes the spelling of a special token for that token."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    texts = list(dict.fromkeys(text for instance in instances for text in _texts(instance)))
    ids: dict[str, Ids] = {}
    for start in range(0, len(texts), 64):  # an encoding takes far more memory than its ids
        part = texts[start : start + 64]
        encoded = backend.encode_batch_fast(part, add_special_tokens=False)
        ids |= {text: np.array(each.ids, np.int32) for text, each in zip(part, encoded, strict=True)}
    opening = np.array([tokenizer.role_ids.get("bos_token", tokenizer.role_ids["eos_token"])], np.int32)

    context_lengths = _context_lengths(instances, ids)

    def request(instance: Any) -> Request:
        context, whole = (ids[text] for text in _texts(instance))
        if instance.request_type == "generate_until":
            end = tokenizer.metadata.roles["eos_token"]
            return _generation(whole if len(whole) else opening, instance.args[1], end)
        if instance.request_type == "loglikelihood_rolling":
            _require_tokens(instance, len(whole))
            return PerplexityRequest(np.concatenate([opening, whole]))
        _require_tokens(instance, len(whole) - _common_length(context, whole))
        if length := context_lengths[_question(instance)]:
            return LikelihoodRequest(whole[:length], whole[length:])
        continuation = whole[1:] if whole[0] == opening[0] else whole
        _require_tokens(instance, len(continuation))
        return LikelihoodRequest(opening, continuation)

    return [request(instance) for instance in instances]


def _context_lengths(instances: Sequence[Any], ids: dict[str, Ids]) -> dict[Question, int]:
    """Count the tokens of each question's context that stay as they are when any of its answers is appended.

    An answer may merge with the context's last tokens, and is then scored from the first token that changed. The other
    choices are scored from there too, so that none is charged for text that another gets for free.
    """
    lengths: dict[Question, int] = {}
    for instance in instances:
        if instance.request_type == "loglikelihood":
            context, whole = (ids[text] for text in _texts(instance))
            question = _question(instance)
            lengths[question] = min(lengths.get(question, len(context)), _common_length(context, whole))
    return lengths


def _question(instance: Any) -> Question:
    return instance.task_name, instance.doc_id, instance.args[0]


def _common_length(first: Ids, second: Ids) -> int:
    """Count the leading tokens that two texts share."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter


def _require_tokens(instance: Any, count: int) -> None:
    """Refuse a request with nothing to predict, which would get a probability of 1."""
    if not count:
        raise UserError(
            f"document {instance.doc_id + 1:,} of {instance.task_name} has no token to score in its answer "
            f"{instance.args[-1][:40]!r}. Give it text, or leave it out with the task's process_docs."
        )


def _texts(instance: Any) -> tuple[str, str]:
    """The context, whose last spaces belong to the continuation, and the whole text."""
    if instance.request_type == "loglikelihood":
        return instance.args[0].rstrip(), instance.args[0] + instance.args[1]
    return "", instance.args[0]


def _generation(prompt: Ids, settings: dict[str, Any], end_of_text: str) -> GenerationRequest:
    rest = dict(normalize_gen_kwargs(settings))
    until = (*(stop for stop in rest.pop("until") if stop), end_of_text)
    if not all(isinstance(stop, str) for stop in until):
        raise UserError(f"its generation_kwargs has until={list(until[:-1])}, and not all of that is text. Quote it.")
    sampling = float(rest.pop("temperature", 1.0)), float(rest.pop("top_p", 1.0)), int(rest.pop("top_k", _TOP_K))
    request = GenerationRequest(prompt, until, rest.pop("max_gen_toks"), *sampling if rest.pop("do_sample") else ())
    ranges = {
        "max_gen_toks": (request.max_tokens, 1, math.inf), "temperature": (request.temperature, 0, math.inf),
        "top_p": (request.top_p, 0, 1), "top_k": (request.top_k, 0, math.inf),
    }  # fmt: skip
    for key, (value, low, high) in ranges.items():
        if not low <= value <= high:
            allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"its generation_kwargs has {key}={value}, which must be {allowed}.")
    for key, value in rest.items():
        if value is not None and value != _NEUTRAL.get(key):
            raise UserError(f"its generation_kwargs has {key}={value}, which is not supported.")
    return request


class _Answered(LM):
    """A model whose answers are already known."""

    def __init__(self, instances: Sequence[Any], answers: Sequence[Answer]) -> None:
        super().__init__()
        self._answers: dict[int, list[Answer]] = {}
        for instance, answer in zip(instances, answers, strict=True):
            self._answers.setdefault(id(instance), []).append(answer)

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return [self._answers[id(instance)].pop(0) for instance in requests]

    loglikelihood_rolling = generate_until = loglikelihood


def _figure(value: Any) -> Any:
    """The harness writes "N/A" for a standard error that it lacks."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) and np.isfinite(value) else None


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """With the harness's seeds, but without its progress bars and its advice about its own command line.

    Tasks draw from the global generators, which a user's callback may use too, so those are put back.
    """
    logger = logging.getLogger("lm_eval")
    level, states = logger.level, (random.getstate(), np.random.get_state())
    logger.setLevel(logging.ERROR)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with (
            mock.patch.object(lm_eval.api.task, "tqdm", lambda items, **_: items),
            # It would compile each template again for every document.
            mock.patch.object(templates, "from_string", lru_cache(templates.from_string)),
        ):
            yield
    finally:
        logger.setLevel(level)
        random.setstate(states[0])
        np.random.set_state(states[1])
