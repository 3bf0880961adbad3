"""Callbacks and loss terms, as a user would write them."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import gptoss_train


class Diary(gptoss_train.Callback):
    def __init__(self, note=""):
        self.note = note

    def on_step(self, run, metrics):
        self.write(run, "step", metrics["loss"])
        metrics |= {
            "twice": torch.tensor(2.0) * run.step,
            "each": [torch.ones(()), torch.zeros(2)],
            "note": self.note,
            "loss": -1,
        }

    def on_evaluation(self, run, record):
        self.write(run, "evaluation", record["moment"])

    def on_checkpoint(self, run, path):
        assert (path / "manifest.json").is_file()
        self.write(run, "checkpoint", path.name)

    def write(self, run, event, detail):
        with (run.dir / f"diary-{run.rank}").open("a") as file:
            print(json.dumps([event, detail, run.step, run.stage, run.config.seed]), file=file)


class Weights:
    """Each rank asks for other weights, and rank 2 for none."""

    def on_step(self, run, metrics):
        names = [["layers.1.moe.gate_up", "norm.weight"], ["embedding.weight"], [], ["norm.weight"]][run.rank]
        if run.step == 2:
            (run.dir / f"weights-{run.rank}").write_text(json.dumps({n: run.weight(n).tolist() for n in names}))


def event_on(event, rank, step, action):
    """A callback that does something at one event, on one rank, from a step on."""

    def act(run, _):
        if run.rank == rank and run.step >= step:
            ACTIONS[action](run, _)
        elif action == "raise":
            run.weight("norm.weight")  # the others are then in the middle of a request

    return type("OneEvent", (), {event: staticmethod(act)})()


ACTIONS = {
    "stop": lambda run, _: run.stop(),
    "raise": lambda run, _: {}["my own mistake"],
    "exit": lambda run, _: sys.exit(3),
    "unknown weight": lambda run, _: run.weight("layers.0.attention.sink"),
    "unloggable": lambda run, metrics: metrics.update(path=Path()),
}


class Small:
    def __init__(self, scale=1.0, fails_on=None, after=0):
        self.scale, self.fails_on, self.calls_left = scale, fails_on, after

    def __call__(self, tokens):
        self.calls_left -= 1
        if dist.get_rank() == self.fails_on and self.calls_left < 0:
            raise KeyError("my own mistake")
        return self.scale * (tokens.hidden.float().square().mean(-1) + tokens.router_logits.square().mean((0, 2)))


def scalar(tokens):
    return tokens.hidden.sum()


class Misnamed(gptoss_train.Callback):
    def on_step_end(self, run, metrics):
        run.stop()


class FailsToStart(gptoss_train.Callback):
    def __init__(self):
        if dist.get_rank() == 1:
            raise KeyError("my own mistake")
