"""The callbacks and loss terms of a run, checked, and how the ranks tell each other that one of them has failed.

Calling the user's code, so that nothing it does on one rank can leave the others waiting.

After an event, each rank meets the others until none has a request left. A rank that wants a weight joins those
meetings early, so the ranks that have finished serve it. The last meeting tells all of a failure or a wish to stop.
The meetings are between hosts, and there are none for an event that no callback has.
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
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.run.journal import Record
from gptoss_train.training.interface import EVENTS, Callback, RunView
from gptoss_train.training.startup import PreparedRun


@dataclass(frozen=True)
class UserCode:
    callbacks: Mapping[str, object] = field(default_factory=dict)  # by what messages call them
    terms: Mapping[str, LossTerm] = field(default_factory=dict)

    def check(self) -> None:
        for key, each in (*self.callbacks.items(), *((f"loss.terms.{n}", term) for n, term in self.terms.items())):
            if isinstance(each, type):
                raise UserError(f"{key} is the class {each.__name__}. Give an instance: {each.__name__}().")
        for key, callback in self.callbacks.items():
            misnamed = [name for name in dir(callback) if name.startswith("on_") and name not in EVENTS]
            idle = not any(handles(callback, event) for event in EVENTS)
            if idle and (misnamed or not isinstance(callback, Callback)):
                hint = f" {misnamed[0]} would never be called." if misnamed else ""
                raise UserError(f"{key} is a {type(callback).__name__}, which has none of {', '.join(EVENTS)}.{hint}")
        for name, term in self.terms.items():
            if not callable(term):
                raise UserError(f"loss.terms.{name} is a {type(term).__name__}. It needs a __call__(self, tokens).")
            if isinstance(term, nn.Module) and any(each.requires_grad for each in term.parameters()):
                raise UserError(
                    f"loss.terms.{name} has parameters, and those of a term are neither trained nor saved. "
                    "Declare them in the model, or fix them with requires_grad_(False)."
                )


def handles(callback: object, event: str) -> bool:
    method = getattr(callback, event, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, event)


def load_user_code_collective(load: Callable[[], UserCode], peers: Peers) -> UserCode:
    """If it fails on any rank, all raise."""
    code, error = UserCode(), None
    try:
        code = load()
        code.check()
    except Exception as raised:
        error = raised
    if failure := share_failure(error, peers):
        raise failure
    own, first = sorted(code.terms), peers.broadcast(sorted(code.terms))
    if complaint := peers.first_error(None if own == first else f"the loss terms are {own}, and on rank 0 {first}"):
        raise AllRanksError(f"Every rank needs the same loss terms, but {complaint}.")
    return code


def share_failure(error: BaseException | None, peers: Peers) -> BaseException | None:
    """What this rank is to raise: its own exception, or else one that quotes the lowest failed rank's traceback."""
    text = None
    if isinstance(error, UserError):
        text = f"on rank {peers.rank}: {get_error_message(error)}" if peers.rank else get_error_message(error)
    elif error is not None:
        text = f"Your code failed on rank {peers.rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    first = peers.broadcast(next(filter(None, peers.gather(text)), None))
    if error is not None and not isinstance(error, UserError):
        return mark_on_every_rank(error)
    return AllRanksError(first) if first else None


_NO_REQUEST = -1


class UserCodeFailed(Exception):
    """Raised on all ranks at once, between two steps. It carries what this rank is to raise once the run has saved."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Hooks:
    def __init__(self, code: UserCode, setup: PreparedRun) -> None:
        self._callbacks, self._setup, self._peers = code.callbacks, setup, setup.machine.mesh.peers
        self._declared = parameter_declarations(setup.weights.config)
        self._config = copy.deepcopy(replace(setup.config, model=setup.weights.config))
        # Ranks may have different callbacks.
        wanted = self._peers.max([any(handles(each, event) for each in code.callbacks.values()) for event in EVENTS])
        self._events = {event for event, flag in zip(EVENTS, wanted, strict=True) if flag}
        self._error: BaseException | None = None
        self._in_callback = False
        self.terms = {name: self._guarded(name, term) for name, term in code.terms.items()}
        self.shares: list[ParamShard] = []  # this rank's, once the engine has them
        self.stop_asked = False  # between events, it is the same on all ranks

    def on_step(self, metrics: Record) -> None:
        """Adds the callbacks' keys to `metrics`. The run's own keep their values."""

        def take_additions() -> None:
            metrics.update({key: _loggable(key, value) for key, value in given.items() if key not in metrics})

        if "on_step" in self._events:
            given = copy.deepcopy(metrics)
            self._call("on_step", given, take_additions)

    def on_evaluation(self, record: Record) -> None:
        self._call("on_evaluation", copy.deepcopy(record))

    def on_checkpoint(self, path: Path) -> None:
        self._call("on_checkpoint", path)

    def check_terms(self) -> None:
        """After a step's passes, which go on when a term fails, because the other ranks are in their collectives."""
        if self.terms:
            self._settle()

    def weight(self, name: str) -> Tensor:
        if not self._in_callback:
            raise UserError("run.weight works only while a callback's method runs: the other ranks hold its parts.")
        if name not in self._declared:
            close = difflib.get_close_matches(name, self._declared, cutoff=0)
            raise UserError(f"run.weight({name!r}): there is no such parameter. The closest are {', '.join(close)}.")
        wanted = list(self._declared).index(name)
        while True:
            served, *_ = self._peers.max([wanted, 0, 0])
            whole = self._assemble(served)
            if served == wanted:
                return whole

    def _call(self, event: str, argument: object, afterwards: Callable[[], None] = lambda: None) -> None:
        if event not in self._events:
            return
        setup = self._setup
        view: RunView = _View(
            setup.progress.step, setup.progress.stage, self._peers.rank, setup.folder.path, self._config, self
        )
        self._in_callback = True
        try:
            for callback in self._callbacks.values():
                if handles(callback, event):
                    getattr(callback, event)(view, argument)
            afterwards()
        except BaseException as error:
            self._error = error
        self._in_callback = False
        self._settle()

    def _settle(self) -> None:
        while True:
            served, failed, stop = self._peers.max([_NO_REQUEST, self._error is not None, self.stop_asked])
            if served == _NO_REQUEST:
                break
            self._assemble(served)
        self.stop_asked = bool(stop)
        if failed and (failure := share_failure(self._error, self._peers)):
            self._events.clear()  # the save that follows must not call it again
            raise UserCodeFailed(failure)

    def _assemble(self, index: int) -> Tensor:
        name, declared = list(self._declared.items())[index]
        whole = torch.zeros(declared.size, dtype=torch.float32, device="cpu")
        for share in self.shares:
            if share.name == name:
                whole[share.start : share.stop] = share.tensors[WEIGHT]
        return self._peers.sum(whole).view(declared.shape)

    def _guarded(self, name: str, term: LossTerm) -> LossTerm:
        if isinstance(term, nn.Module):
            term.to(self._setup.machine.device)

        def call(tokens: Tokens) -> Tensor:
            if self._error is None:
                try:
                    return _one_for_each_token(name, term(tokens), tokens)
                except BaseException as error:
                    self._error = error
            return torch.zeros_like(tokens.labels, dtype=torch.float32)

        return call


@dataclass(frozen=True)
class _View:
    step: int
    stage: str
    rank: int
    dir: Path
    config: TrainConfig
    _hooks: Hooks

    def weight(self, name: str) -> Tensor:
        return self._hooks.weight(name)

    def stop(self) -> None:
        self._hooks.stop_asked = True


def _one_for_each_token(name: str, values: object, tokens: Tokens) -> Tensor:
    if isinstance(values, Tensor) and (values.shape, values.device) == (tokens.labels.shape, tokens.labels.device):
        return values
    got = f"shape {list(values.shape)} on {values.device}" if isinstance(values, Tensor) else type(values).__name__
    raise UserError(
        f"loss.terms.{name} returned {got}. It must return a tensor with one value for each token, here of shape "
        f"{list(tokens.labels.shape)} on {tokens.labels.device}. The run takes their mean over the whole batch."
    )


def _loggable(key: object, value: object) -> object:
    try:
        return json.loads(json.dumps({key: value}, default=lambda array: array.tolist()))[key]  # torch's, or NumPy's
    except (AttributeError, TypeError, ValueError, KeyError):
        raise UserError(
            f"A callback set metrics[{key!r}] to a {type(value).__name__}. A key must be text, and a value a number, "
            "a tensor, or something that JSON can hold."
        ) from None
