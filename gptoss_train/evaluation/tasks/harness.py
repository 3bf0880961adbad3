"""The bridge to lm-evaluation-harness, which runs on rank 0 alone.

`TaskRegistry` finds and loads the named tasks. `TaskRunner` turns a task's requests into tokens, as the harness's `hf`
model would, and later has the harness score the answers. An *instance* is the harness's word for one request, with its
text in `args`. A *document* is its word for one example of a task's data set, which may give several instances.
"""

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
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import env as jinja_environment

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
    LikelihoodRequest,
    PerplexityRequest,
    Request,
    TokenIds,
)
from gptoss_train.remote.retry import retry_hub_request

HARNESS_TASKS_DIR = Path(lm_eval.tasks.__file__).parent

_BOOTSTRAP_RESAMPLES = 1000  # for the standard errors that have no formula
_DEFAULT_TOP_K = 50  # what transformers samples from, unless told otherwise
_ENCODE_BATCH_SIZE = 64  # texts in one call of the tokenizer, whose output takes far more memory than the ids

# These generation settings are not supported, but do nothing at these values.
_NEUTRAL_GENERATION_KWARGS = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}

LoadedTasks = dict[str, Any]  # what `TaskManager.load` returns; its entry "tasks" maps names to task objects
ChatRenderer = Callable[..., str]
Question = tuple[str, int, str]  # a task, the index of its document, and the context that the choices share


class TaskRegistry:
    """The tasks that `eval.tasks` names, loaded with their data.

    Attributes:
        loaded: The harness's tasks for each name, which may be that of a task, a group or a tag.
        ruler_tasks: The RULER tasks among the names. They are loaded later, as their texts depend on the tokenizer.
    """

    def __init__(self, names: Sequence[str], task_dir: Path | None) -> None:
        """Load the named tasks, and refuse a name that is unknown or a task that is named twice.

        Args:
            names: The setting `eval.tasks`.
            task_dir: The folder of the user's own task files. They take precedence over the harness's of the same name.
        """
        self._task_dir = task_dir
        with as_user_error(f"The tasks in eval.task_dir={task_dir} cannot be listed: ", " A name must be text."):
            self._local_manager = TaskManager(include_path=task_dir, include_defaults=False)

        # Every name is looked up before any data is loaded.
        ruler_tasks: list[str] = []
        managers = {}
        for name in names:
            if name in ruler.TASKS_BY_NAME and name not in self._local_manager.task_index:
                ruler_tasks += ruler.TASKS_BY_NAME[name]
            else:
                managers[name] = self._find_manager(name)
        self.ruler_tasks = list(dict.fromkeys(ruler_tasks))

        self.loaded: dict[str, LoadedTasks] = {}
        name_by_task: dict[str, str] = {}
        for name, manager in managers.items():
            load = partial(_load_tasks, manager, name)
            with as_user_error(f"The task {name} in eval.tasks cannot be loaded: "):
                self.loaded[name] = retry_hub_request(load, terminal.write_stderr)
            for task in self.loaded[name]["tasks"]:
                self._check_task_files(task)
                first_name = name_by_task.setdefault(task, name)
                if first_name != name:
                    raise UserError(f"eval.tasks has the task {task} twice: through {first_name} and {name}. Drop one.")

    @cached_property
    def _full_manager(self) -> TaskManager:
        """The index of the user's tasks and the harness's. Building it takes many seconds, so that is done lazily."""
        with harness_environment():
            return TaskManager(include_path=self._task_dir)

    def _find_manager(self, name: str) -> TaskManager:
        """Return the index of the user's tasks if it can load `name`, or else the full one. Refuse an unknown name."""
        self._check_task_files(name)
        if self._is_wholly_local(name):
            return self._local_manager
        if name in self._full_manager.task_index:
            return self._full_manager

        message = f"eval.tasks has '{name}', which is no task of lm-evaluation-harness"
        if self._task_dir:
            message += f" or of eval.task_dir={self._task_dir}."
        else:
            message += ", and eval.task_dir is not set."
        similar_names = difflib.get_close_matches(name, self._full_manager.all_tasks)
        if similar_names:
            raise UserError(f"{message} Did you mean {' or '.join(similar_names)}?")
        raise UserError(f"{message} `lm-eval ls tasks` lists the harness's own.")

    def _is_wholly_local(self, name: Any, enclosing_groups: tuple[str, ...] = ()) -> bool:
        """Return whether `eval.task_dir` defines a name and, if it is a group, all its members. Refuse a cycle."""
        if not isinstance(name, str) or name not in self._local_manager.task_index:
            return False
        if name in enclosing_groups:
            raise UserError(
                f"The group {name} in eval.task_dir holds itself, through {enclosing_groups[-1]}. Mend one of them."
            )
        definition = self._local_manager.task_index[name].cfg or {}
        members = definition.get("task")
        if not isinstance(members, list):
            return True
        other_members = [member for member in members if member != name]
        groups = (*enclosing_groups, name)
        return all(self._is_wholly_local(member, groups) for member in other_members)

    def _check_task_files(self, name: str) -> None:
        """Refuse a file in `eval.task_dir` that mentions a task and that the harness would silently pass over."""
        if not self._task_dir:
            return
        whole_word = re.compile(rb"(?<![\w./-])%s(?![\w./-])" % re.escape(name.encode()))
        for file in sorted(self._task_dir.rglob("[!.]*.y*ml")):
            if name != file.stem:
                # Without its zero bytes, a name is also found in a file that was saved as UTF-16.
                content = file.read_bytes().replace(b"\0", b"")
                if not whole_word.search(content):
                    continue
            if file.suffix != ".yaml" and name not in self._local_manager.task_index:
                raise UserError(f"{file} may define the task '{name}', but only files that end in .yaml are read.")
            try:
                load_yaml(file, resolve_func=False)
            except Exception as error:
                reason = " ".join(str(error).split())
                raise UserError(f"{file} cannot be read as a task: {reason}") from None


def _load_tasks(manager: TaskManager, name: str) -> LoadedTasks:
    """Load a name's tasks. Each call begins with the same seeds, so a retry gives the same examples."""
    with harness_environment():
        return manager.load([name])


class TaskRunner:
    """The requests of one task, group or tag, and the scoring of their answers. It does not run the model.

    The requests are built once, and `score` may be called after each evaluation.

    Attributes:
        requests: The tokenized requests. If a task sets `repeats`, each of its requests is listed that many times.
    """

    def __init__(
        self,
        loaded: LoadedTasks,
        tokenizer: Tokenizer,
        limit: int | None,
        fewshot: int | None,
        as_chat: bool = False,
    ) -> None:
        """Build the requests.

        Args:
            loaded: The harness's tasks for one name in `eval.tasks`.
            tokenizer: The model's tokenizer.
            limit: The maximum number of documents of each task. None takes all.
            fewshot: The number of examples before each question. None takes the task's own.
            as_chat: Whether the prompts go through the tokenizer's chat template.
        """
        self._loaded = loaded
        self._limit = limit
        tasks = loaded["tasks"]
        render_chat = make_chat_renderer(tokenizer) if as_chat else None
        with harness_environment():
            for name, task in tasks.items():
                _build_instances(
                    name=name,
                    task=task,
                    limit=limit,
                    fewshot=fewshot,
                    render_chat=render_chat,
                )

        self._instances: list[Instance] = []  # one for each request
        self._text_ids: dict[str, str] = {}  # a digest of each task's text
        for name, task in tasks.items():
            for instance in task.instances:
                self._instances += [instance] * instance.repeats
            texts = [_whole_text(instance) for instance in task.instances]
            self._text_ids[name] = digest(texts)
        self.requests = _RequestEncoder(self._instances, tokenizer).encode_all()

    @property
    def min_seq_len(self) -> int:
        """The shortest sequence length at which every request can be answered."""
        return max(request.min_seq_len for request in self.requests)

    def describe_text(self, name: str, seq_len: int) -> dict[str, Any]:
        """Identify what the model sees of one task, or of all tasks for a group's name, at a sequence length.

        Returns a digest of the text, the number of requests, and how many of those are truncated (`cut`).
        """
        task_names = [name] if name in self._text_ids else list(self._text_ids)
        requests = [
            request
            for instance, request in zip(self._instances, self.requests, strict=True)
            if instance.task_name in task_names
        ]
        cut_requests = [request for request in requests if request.uncut_seq_len > seq_len]
        # The sequence length changes what the model sees only if it cuts a request.
        cut_length = seq_len if cut_requests else None
        text_ids = [self._text_ids[task] for task in task_names]
        return {
            "text_id": digest(text_ids, cut_length),
            "requests": len(requests),
            "cut": len(cut_requests),
        }

    def score(self, answers: Sequence[Answer]) -> dict[str, dict[str, Any]]:
        """Have the harness score the answers. Returns each task's or group's metrics, under keys such as `acc,none`."""
        # The instances still hold the answers of the previous call.
        for instance in self._instances:
            instance.resps = []
            instance.filtered_resps = {}

        # The harness's pool of processes would fork this one, with its threads and its GPU.
        with harness_environment(), mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"):
            output = evaluate(
                _ReplayModel(self._instances, answers),
                self._loaded,
                limit=self._limit,
                bootstrap_iters=_BOOTSTRAP_RESAMPLES,
                log_samples=False,
            )

        results = {}
        for name, figures in output["results"].items():
            metrics = {}
            for key, value in figures.items():
                # The other keys are the harness's names for display.
                if "," in key or key == "sample_len":
                    metrics[key] = _to_json_number(value)
            results[name] = metrics
        return results


def make_chat_renderer(tokenizer: Tokenizer) -> ChatRenderer:
    """Return the function with which the harness turns a task's messages into a prompt."""
    if DEFAULT_TEMPLATE not in tokenizer.metadata.templates:
        raise UserError(
            "eval.task_chat_template=true needs a chat template, and the tokenizer has none. Set it to false, or name "
            "one in tokenizer.chat_template."
        )
    metadata = tokenizer.metadata
    template = ChatTemplate(metadata.templates[DEFAULT_TEMPLATE], metadata.roles)

    def render(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        answer_start = ""
        if not add_generation_prompt:
            # The task gives the first words of the answer.
            answer_start = messages[-1]["content"]
            messages = messages[:-1]
        prompt = strip_generation_tags(template.render({"messages": messages}, add_generation_prompt=True))
        if prompt.endswith(harmony.OPENING):
            # In gpt-oss's harmony format, the assistant's turn must name a channel before the answer can begin.
            prompt += f"{harmony.CHANNEL}final{harmony.MESSAGE}"
        return prompt + answer_start

    return render


def backend_with_special_tokens(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy of the tokenizer's back end that encodes a special token's text as that token.

    The harness's `hf` model does so too, whereas our own tokenizer encodes such text as plain characters.
    """
    return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())


def _build_instances(
    name: str,
    task: Any,
    limit: int | None,
    fewshot: int | None,
    render_chat: ChatRenderer | None,
) -> None:
    """Have a task build its instances, with the settings and seeds of the harness's own command."""
    advice = "which is not supported. Run the harness itself on an export."
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(f"{name} runs the code that the model writes, {advice}")
    if getattr(task, "MULTIMODAL", False):
        raise UserError(f"{name} needs a model that takes more than text, {advice}")

    # As in the harness, a task that is defined as zero-shot stays so, whatever `fewshot` says.
    task_fewshot = task.get_config("num_fewshot")
    if fewshot is None or task_fewshot == 0:
        fewshot = task_fewshot or 0
    task.set_config("num_fewshot", fewshot)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)

    task.build_all_requests(
        limit=limit,
        apply_chat_template=render_chat is not None,
        fewshot_as_multiturn=render_chat is not None,
        chat_template=render_chat,
    )
    # The harness's `evaluate` would build them again each time.
    task.build_all_requests = lambda **_: None


class _RequestEncoder:
    """Turns the harness's instances into requests in tokens, as its `hf` model does. Each text is encoded once.

    The harness has three types of instance: "loglikelihood" has a context and a continuation, "loglikelihood_rolling"
    has one text to score, and "generate_until" has a prompt and the settings for generating from it.
    """

    def __init__(self, instances: Sequence[Instance], tokenizer: Tokenizer) -> None:
        self._instances = instances
        self._tokenizer = tokenizer
        self._ids_by_text = _encode_texts(instances, tokenizer)
        # This stands in for an empty context.
        start_id = tokenizer.role_ids.get("bos_token", tokenizer.role_ids["eos_token"])
        self._start_ids = np.array([start_id], np.int32)

        # The tokenizer may merge an answer with the context's last tokens. The answer is then scored from the first
        # token that changed. All choices of a question are scored from the earliest such token, so that their
        # log-probabilities cover the same part of the context and can be compared.
        self._context_lengths: dict[Question, int] = {}
        for instance in instances:
            if instance.request_type == "loglikelihood":
                question = _question_of(instance)
                length = self._count_unchanged_context(instance)
                shortest_so_far = self._context_lengths.get(question, length)
                self._context_lengths[question] = min(length, shortest_so_far)

    def encode_all(self) -> list[Request]:
        """Return the request of each instance."""
        return [self._encode(instance) for instance in self._instances]

    def _encode(self, instance: Instance) -> Request:
        """Return one instance's request, and refuse it if it has nothing to predict."""
        whole = self._ids_by_text[_whole_text(instance)]
        if instance.request_type == "generate_until":
            return _make_generation_request(
                prompt=whole if len(whole) else self._start_ids,
                generation_kwargs=instance.args[1],
                end_of_text=self._tokenizer.metadata.roles["eos_token"],
            )
        if instance.request_type == "loglikelihood_rolling":
            _check_has_tokens_to_score(instance, len(whole))
            return PerplexityRequest(np.concatenate([self._start_ids, whole]))

        _check_has_tokens_to_score(instance, len(whole) - self._count_unchanged_context(instance))
        context_length = self._context_lengths[_question_of(instance)]
        if context_length:
            return LikelihoodRequest(whole[:context_length], whole[context_length:])
        # No token of the context is left, so the start token takes its place, unless the text begins with one.
        continuation = whole[1:] if whole[0] == self._start_ids[0] else whole
        _check_has_tokens_to_score(instance, len(continuation))
        return LikelihoodRequest(self._start_ids, continuation)

    def _count_unchanged_context(self, instance: Instance) -> int:
        """Count the leading tokens of an instance's context that stay as they are when its answer is appended."""
        context = self._ids_by_text[_context_text(instance)]
        whole = self._ids_by_text[_whole_text(instance)]
        shorter = min(len(context), len(whole))
        differences = np.flatnonzero(context[:shorter] != whole[:shorter])
        if len(differences):
            return int(differences[0])
        return shorter


def _encode_texts(instances: Sequence[Instance], tokenizer: Tokenizer) -> dict[str, TokenIds]:
    """Encode the context and the whole text of every instance. Returns the ids by text."""
    texts = []
    for instance in instances:
        texts += [_context_text(instance), _whole_text(instance)]
    distinct_texts = list(dict.fromkeys(texts))

    backend = backend_with_special_tokens(tokenizer)
    ids_by_text = {}
    for start in range(0, len(distinct_texts), _ENCODE_BATCH_SIZE):
        batch = distinct_texts[start : start + _ENCODE_BATCH_SIZE]
        encodings = backend.encode_batch_fast(batch, add_special_tokens=False)
        for text, encoding in zip(batch, encodings, strict=True):
            ids_by_text[text] = np.array(encoding.ids, np.int32)
    return ids_by_text


def _context_text(instance: Instance) -> str:
    """Return a likelihood instance's context, without the spaces at its end, which belong to the continuation."""
    return instance.args[0].rstrip() if instance.request_type == "loglikelihood" else ""


def _whole_text(instance: Instance) -> str:
    """Return all of an instance's text: a context with its continuation, a prompt, or a text to score."""
    if instance.request_type == "loglikelihood":
        return instance.args[0] + instance.args[1]
    return instance.args[0]


def _question_of(instance: Instance) -> Question:
    """Return what an instance has in common with the other choices of its multiple-choice question."""
    return instance.task_name, instance.doc_id, instance.args[0]


def _check_has_tokens_to_score(instance: Instance, num_tokens: int) -> None:
    """Refuse a request with nothing to predict, which would get a probability of 1."""
    if not num_tokens:
        raise UserError(
            f"document {instance.doc_id + 1:,} of {instance.task_name} has no token to score in its answer "
            f"{instance.args[-1][:40]!r}. Give it text, or leave it out with the task's process_docs."
        )


def _make_generation_request(
    prompt: TokenIds,
    generation_kwargs: dict[str, Any],
    end_of_text: str,
) -> GenerationRequest:
    """Build a request from a task's `generation_kwargs`, and refuse any setting that would not be followed."""
    settings = dict(normalize_gen_kwargs(generation_kwargs))
    stop_strings = [stop for stop in settings.pop("until") if stop]
    if not all(isinstance(stop, str) for stop in stop_strings):
        raise UserError(f"its generation_kwargs has until={stop_strings}, and not all of that is text. Quote it.")

    until = (*stop_strings, end_of_text)
    temperature = float(settings.pop("temperature", 1.0))
    top_p = float(settings.pop("top_p", 1.0))
    top_k = int(settings.pop("top_k", _DEFAULT_TOP_K))
    max_tokens = settings.pop("max_gen_toks")
    if settings.pop("do_sample"):
        request = GenerationRequest(
            prompt=prompt,
            until=until,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
        )
    else:
        request = GenerationRequest(prompt, until, max_tokens)

    _check_generation_range("max_gen_toks", request.max_tokens, low=1)
    _check_generation_range("temperature", request.temperature, low=0)
    _check_generation_range("top_p", request.top_p, low=0, high=1)
    _check_generation_range("top_k", request.top_k, low=0)
    for key, value in settings.items():
        if value is not None and value != _NEUTRAL_GENERATION_KWARGS.get(key):
            raise UserError(f"its generation_kwargs has {key}={value}, which is not supported.")
    return request


def _check_generation_range(
    key: str,
    value: float,
    low: float,
    high: float = math.inf,
) -> None:
    """Refuse a value in `generation_kwargs` that lies outside its range."""
    if not low <= value <= high:
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"its generation_kwargs has {key}={value}, which must be {allowed}.")


class _ReplayModel(LM):
    """A model for the harness to call, which gives answers that are already known."""

    def __init__(self, instances: Sequence[Instance], answers: Sequence[Answer]) -> None:
        super().__init__()
        # An instance that the task repeats has several answers.
        self._answers_by_instance: dict[int, list[Answer]] = {}
        for instance, answer in zip(instances, answers, strict=True):
            self._answers_by_instance.setdefault(id(instance), []).append(answer)

    def _replay(self, requests: list[Instance]) -> list[Answer]:
        """Return the next known answer to each instance."""
        answers = []
        for instance in requests:
            remaining = self._answers_by_instance[id(instance)]
            answers.append(remaining.pop(0))
        return answers

    loglikelihood = _replay
    loglikelihood_rolling = _replay
    generate_until = _replay


def _to_json_number(value: Any) -> int | float | None:
    """Return a finite number as Python's own type, and None for anything else, such as a standard error of "N/A"."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float) and np.isfinite(value):
        return value
    return None


@contextlib.contextmanager
def harness_environment() -> Iterator[None]:
    """Run the harness's code with its default seeds, and without its progress bars and warnings.

    Tasks draw from the global random generators, which a user's callback may use too, so their state is restored.
    """
    logger = logging.getLogger("lm_eval")
    log_level = logger.level
    python_state = random.getstate()
    numpy_state = np.random.get_state()

    logger.setLevel(logging.ERROR)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with (
            mock.patch.object(lm_eval.api.task, "tqdm", lambda items, **_: items),
            # The harness would compile each template again for every document.
            mock.patch.object(jinja_environment, "from_string", lru_cache(jinja_environment.from_string)),
        ):
            yield
    finally:
        logger.setLevel(log_level)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
