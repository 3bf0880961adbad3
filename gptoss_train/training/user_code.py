"""Running the user's callbacks and loss terms, so that nothing they do on one rank can leave the others waiting.

An exception in the user's code is held, and raised on all ranks at the next point where they are in step.

A callback on a single rank may call `run.weight`, which needs the shards of all ranks. So after each event (a step, an
evaluation or a checkpoint), the ranks go through rounds of one small all-reduce, which takes the maximum of

    [the index of a parameter that the rank wants, whether it has failed, whether it wants to stop].

`run.weight` joins those rounds from within its callback, and all ranks then assemble the parameter. The first round in
which no rank wants one is the last, and tells all ranks of a failure or of a wish to stop. An event that no callback
handles has no rounds at all.
"""

import copy
import difflib
import json
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.train import TrainConfig
from gptoss_train.distributed.peers import Peers
from gptoss_train.engine.forward import LossTerm, Tokens
from gptoss_train.errors import AllRanksError, UserError, get_error_message, mark_on_every_rank
from gptoss_train.run.journal import Record
from gptoss_train.training.interface import EVENTS, Callback, RunView
from gptoss_train.training.startup import PreparedRun

# In a round, a rank sends the index of the parameter that it wants, or this.
_NO_REQUEST = -1


class UserCodeFailed(Exception):
    """Raised on all ranks at once, between two steps, when a callback or a loss term has raised on any.

    Attributes:
        error: What this rank is to raise once the run has saved.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass(frozen=True)
class UserCode:
    """The code that the user adds to a run.

    Attributes:
        callbacks: The callbacks, each under the name that error messages call it by.
        terms: The extra terms of the loss, each under its name in loss.terms.
    """

    callbacks: Mapping[str, object] = field(default_factory=dict)
    terms: Mapping[str, LossTerm] = field(default_factory=dict)

    def check(self) -> None:
        """Raise if an object cannot serve as the callback or the loss term that it was given as."""
        terms = {f"loss.terms.{name}": term for name, term in self.terms.items()}
        for key, value in {**self.callbacks, **terms}.items():
            if isinstance(value, type):
                raise UserError(f"{key} is the class {value.__name__}. Give an instance: {value.__name__}().")
        for key, callback in self.callbacks.items():
            _check_callback(key, callback)
        for key, term in terms.items():
            _check_loss_term(key, term)


def _check_callback(key: str, callback: object) -> None:
    """Raise if a callback handles no event. A subclass of `Callback` may, unless it has a misspelled `on_` method."""
    if any(_handles(callback, event) for event in EVENTS):
        return
    message = f"{key} is a {type(callback).__name__}, which has none of {', '.join(EVENTS)}."
    misnamed = [name for name in dir(callback) if name.startswith("on_") and name not in EVENTS]
    if misnamed:
        raise UserError(f"{message} {misnamed[0]} would never be called.")
    if not isinstance(callback, Callback):
        raise UserError(message)


def _check_loss_term(key: str, term: object) -> None:
    """Raise if a loss term cannot be called, or has parameters that expect to be trained."""
    if not callable(term):
        raise UserError(f"{key} is a {type(term).__name__}. It needs a __call__(self, tokens).")
    if isinstance(term, nn.Module) and any(parameter.requires_grad for parameter in term.parameters()):
        raise UserError(
            f"{key} has parameters, and those of a term are neither trained nor saved. "
            "Declare them in the model, or fix them with requires_grad_(False)."
        )


def _handles(callback: object, event: str) -> bool:
    """Return whether a callback has a method for the event, other than the empty one of `Callback`."""
    method = getattr(callback, event, None)
    if method is None:
        return False
    return getattr(method, "__func__", None) is not getattr(Callback, event)


def load_user_code_collective(load: Callable[[], UserCode], peers: Peers) -> UserCode:
    """Call `load` and check its result. If that fails on any rank, all ranks raise. Collective."""
    code = UserCode()
    load_error = None
    try:
        code = load()
        code.check()
    except Exception as error:
        load_error = error
    failure = _share_failure(load_error, peers)
    if failure is not None:
        raise failure

    names = sorted(code.terms)
    rank0_names = peers.broadcast(names)
    mismatch = None
    if names != rank0_names:
        mismatch = f"the loss terms are {names}, and on rank 0 {rank0_names}"
    mismatch = peers.first_error(mismatch)
    if mismatch:
        raise AllRanksError(f"Every rank needs the same loss terms, but {mismatch}.")
    return code


def find_handled_events(code: UserCode, peers: Peers) -> set[str]:
    """Return the events that a callback on any rank handles. Ranks may have different callbacks. Collective."""
    flags: list[int] = []
    for event in EVENTS:
        flags.append(any(_handles(callback, event) for callback in code.callbacks.values()))
    return {event for event, flag in zip(EVENTS, peers.max(flags), strict=True) if flag}


def _share_failure(error: BaseException | None, peers: Peers) -> BaseException | None:
    """Return what this rank is to raise, or None if no rank has an `error`. Collective.

    That is the rank's own exception, or else one that quotes the message or traceback of the lowest failed rank.
    """
    message = None
    if isinstance(error, UserError):
        message = get_error_message(error)
        if peers.rank != 0:
            message = f"on rank {peers.rank}: {message}"
    elif error is not None:
        trace = "".join(traceback.format_exception(error)).rstrip()
        message = f"Your code failed on rank {peers.rank}:\n{trace}"

    messages = [text for text in peers.gather(message) if text]
    first_message = peers.broadcast(messages[0] if messages else None)
    if error is not None and not isinstance(error, UserError):
        return mark_on_every_rank(error)
    return AllRanksError(first_message) if first_message else None


class GuardedLossTerms:
    """The user's loss terms, wrapped so that they never raise in the middle of a forward pass.

    An exception there would leave the other ranks waiting in the pass's collectives. So after a failure the terms give
    zeros, and `UserCodeRunner.check_loss_terms` raises before the update.

    Attributes:
        terms: The wrapped terms, by name.
        error: The first exception that a term has raised on this rank.
    """

    def __init__(self, code: UserCode, device: torch.device) -> None:
        self.error: BaseException | None = None
        self.terms: dict[str, LossTerm] = {}
        for name, term in code.terms.items():
            if isinstance(term, nn.Module):
                term.to(device)
            self.terms[name] = self._wrap(name, term)

    def _wrap(self, name: str, term: LossTerm) -> LossTerm:
        """Return a term that stores the first exception of `term` in `error`, and from then on gives zeros."""

        def guarded_term(tokens: Tokens) -> Tensor:
            if self.error is None:
                try:
                    values = term(tokens)
                    _check_term_output(name, values, tokens.labels)
                    return values
                except BaseException as error:
                    self.error = error
            return torch.zeros_like(tokens.labels, dtype=torch.float32)

        return guarded_term


def _check_term_output(name: str, values: object, labels: Tensor) -> None:
    """Raise unless a loss term has returned one value for each token, on the tokens' device."""
    if not isinstance(values, Tensor):
        actual = type(values).__name__
    elif values.shape != labels.shape or values.device != labels.device:
        actual = f"shape {list(values.shape)} on {values.device}"
    else:
        return
    raise UserError(
        f"loss.terms.{name} returned {actual}. It must return a tensor with one value for each token, here of shape "
        f"{list(labels.shape)} on {labels.device}. The run takes their mean over the whole batch."
    )


class UserCodeRunner:
    """Calls the callbacks, and shares the outcome of all the user's code between the ranks.

    The `on_...` methods and `check_loss_terms` are collectives, and raise `UserCodeFailed` on all ranks or on none.

    Attributes:
        is_stop_requested: Whether a callback has asked to stop. Between events it is the same on all ranks.
    """

    def __init__(
        self,
        run: PreparedRun,
        code: UserCode,
        events: set[str],
        loss_terms: GuardedLossTerms,
        shards: list[ParamShard],
    ) -> None:
        """Get ready to call the callbacks of `code`.

        Args:
            events: The result of `find_handled_events`, which is the same on all ranks.
            loss_terms: The terms that the model runs, whose failure this class shares with the other ranks.
            shards: This rank's parts of the trained parameters, from which requests for a weight are served.
        """
        self.is_stop_requested = False
        self._run = run
        self._peers = run.machine.mesh.peers
        self._callbacks = list(code.callbacks.values())
        self._events = set(events)
        self._loss_terms = loss_terms
        self._shards = shards
        self._parameter_names = list(run.spec.declarations)
        self._config_copy = copy.deepcopy(replace(run.config, model=run.spec.config))
        self._callback_error: BaseException | None = None
        self._is_in_callback = False

    def on_step(self, metrics: Record) -> None:
        """Call `on_step` of the callbacks, and add their new keys to `metrics`. Existing keys keep their values."""
        if "on_step" not in self._events:
            return
        edited = copy.deepcopy(metrics)

        def take_new_keys() -> None:
            additions = {key: _to_json_value(key, value) for key, value in edited.items() if key not in metrics}
            metrics.update(additions)

        self._dispatch("on_step", edited, afterwards=take_new_keys)

    def on_evaluation(self, record: Record) -> None:
        """Call `on_evaluation` of the callbacks, with a copy of the record."""
        self._dispatch("on_evaluation", copy.deepcopy(record))

    def on_checkpoint(self, path: Path) -> None:
        """Call `on_checkpoint` of the callbacks."""
        self._dispatch("on_checkpoint", path)

    def check_loss_terms(self) -> None:
        """Raise if a loss term has failed on any rank. It is called after a step's passes, and before its update."""
        if self._loss_terms.terms:
            self._synchronize()

    def gather_weight(self, name: str) -> Tensor:
        """Return a whole parameter to a callback, in fp32 on the CPU. The other ranks serve a trained one."""
        if not self._is_in_callback:
            raise UserError("run.weight works only while a callback's method runs: the other ranks hold its parts.")
        if name not in self._parameter_names:
            closest = ", ".join(difflib.get_close_matches(name, self._parameter_names, cutoff=0))
            raise UserError(f"run.weight({name!r}): there is no such parameter. The closest are {closest}.")

        if name in self._run.frozen:
            declaration = self._run.spec.declarations[name]
            return self._run.frozen.read(name, 0, declaration.size).view(declaration.shape)

        # Each round serves the highest index that any rank asks for, so this rank's turn may come later.
        wanted = self._parameter_names.index(name)
        while True:
            # A failure or a wish to stop is reported later, in this rank's `_synchronize`.
            served, _, _ = self._peers.max([wanted, False, False])
            weight = self._assemble_weight(served)
            if served == wanted:
                return weight

    def _dispatch(self, event: str, argument: object, afterwards: Callable[[], None] | None = None) -> None:
        """Call the callbacks that handle an event and then `afterwards`, and share the outcome."""
        if event not in self._events:
            return
        view: RunView = _CallbackView(
            step=self._run.state.step,
            stage=self._run.state.stage,
            rank=self._peers.rank,
            dir=self._run.run_dir.path,
            config=self._config_copy,
            _runner=self,
        )
        self._is_in_callback = True
        try:
            for callback in self._callbacks:
                if _handles(callback, event):
                    getattr(callback, event)(view, argument)
            if afterwards:
                afterwards()
        except BaseException as error:
            self._callback_error = error
        self._is_in_callback = False
        self._synchronize()

    def _synchronize(self) -> None:
        """Serve the other ranks' requests for weights, and then learn whether any rank has failed or wants to stop."""
        error = self._callback_error
        if error is None:
            error = self._loss_terms.error
        while True:
            served, has_failed, wants_stop = self._peers.max([_NO_REQUEST, error is not None, self.is_stop_requested])
            if served == _NO_REQUEST:
                break
            self._assemble_weight(served)

        self.is_stop_requested = bool(wants_stop)
        failure = _share_failure(error, self._peers) if has_failed else None
        if failure is not None:
            # The save that follows must not call the callbacks again.
            self._events.clear()
            raise UserCodeFailed(failure)

    def _assemble_weight(self, index: int) -> Tensor:
        """Put the parameter with that index together from all ranks' shards. Collective."""
        name = self._parameter_names[index]
        declaration = self._run.spec.declarations[name]
        flat = torch.zeros(declaration.size, dtype=torch.float32, device="cpu")
        for shard in self._shards:
            if shard.name == name:
                flat[shard.start : shard.stop] = shard.tensors[WEIGHT]
        return self._peers.sum(flat).view(declaration.shape)


@dataclass(frozen=True)
class _CallbackView:
    """The `run` that a callback is given. `RunView` documents it."""

    step: int
    stage: str
    rank: int
    dir: Path
    config: TrainConfig
    _runner: UserCodeRunner

    def weight(self, name: str) -> Tensor:
        return self._runner.gather_weight(name)

    def stop(self) -> None:
        self._runner.is_stop_requested = True


def _to_json_value(key: object, value: object) -> object:
    """Convert a metric that a callback has added to plain JSON data. Tensors and NumPy arrays become lists."""
    try:
        text = json.dumps({key: value}, default=lambda array: array.tolist())
        return json.loads(text)[key]
    except (AttributeError, TypeError, ValueError, KeyError):
        raise UserError(
            f"A callback set metrics[{key!r}] to a {type(value).__name__}. A key must be text, and a value a number, "
            "a tensor, or something that JSON can hold."
        ) from None
