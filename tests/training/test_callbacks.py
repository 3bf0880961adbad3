"""Users' callbacks and loss terms, from config, through `gptoss_train.train` on real ranks."""

import dataclasses
import json
import traceback

import pytest
import torch

import gptoss_train
from tests.support.runs import thorough

OWN = "tests.support.own_code"


def from_python(arguments):
    """Runs on each rank: the result, or else the exception's type and traceback."""
    try:
        result = gptoss_train.train(gptoss_train.compose(arguments))
    except BaseException as error:
        return {"raised": type(error).__name__, "text": "".join(traceback.format_exception(error))}
    return json.loads(json.dumps(dataclasses.asdict(result), default=str))


def outcomes(run, *overrides, count=2):
    return run.ranks(count, from_python, arguments=run.arguments(*overrides))


def at(event, rank, step, action):
    return f"callbacks.one={{_target_:{OWN}.event_on,event:{event},rank:{rank},step:{step},action:{action}}}"


def test_every_rank_sees_every_event_and_rank_0s_additions_are_logged(run, whole_run):
    callback = (f"callbacks.diary._target_={OWN}.Diary", r"+callbacks.diary.note='\${seed} [bold]'")
    run.train(*callback, "eval.tokens=128", "checkpoint.every_steps=1", "checkpoint.keep=1", count=2)
    diaries = [[json.loads(line) for line in (run.dir / f"diary-{rank}").open()] for rank in (0, 1)]
    assert diaries[0] == diaries[1]
    rows, events = run.records(), {name: [] for name in ("step", "evaluation", "checkpoint")}
    for name, *details in diaries[0]:
        events[name].append(details)
    assert events["step"] == [[row["loss"], row["step"], row["stage"], 0] for row in rows]
    assert [each[0] for each in events["evaluation"]] == ["end", "before", "untrained", "end"]
    assert [each[0] for each in events["checkpoint"]] == [run.checkpoint(step).name for step in range(1, 8)]
    assert [(row["twice"], row["note"]) for row in rows] == [(2 * step, "${seed} [bold]") for step in range(1, 8)]
    assert rows[0]["each"] == [1, [0, 0]]
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in whole_run.records()], rel=1e-5)


@pytest.mark.parametrize("layout", [["parallel.zero_stage=3", "freeze=[embedding]"], ["precision=bf16"]])
def test_any_ranks_may_ask_for_any_whole_weights(run, layout):
    run.train(f"callbacks.w._target_={OWN}.Weights", "parallel.expert=2", "run.stop_at_step=2", *layout, count=4)
    saved = gptoss_train.load_model(run.dir).state_dict()
    seen = [json.loads((run.dir / f"weights-{rank}").read_text()) for rank in range(4)]
    assert [len(each) for each in seen] == [2, 1, 0, 1]
    assert all(torch.equal(torch.tensor(values), saved[name]) for each in seen for name, values in each.items())


@pytest.mark.parametrize(("event", "step"), [("on_step", 2), ("on_evaluation", 3), ("on_checkpoint", 4)])
def test_one_rank_stops_all_before_the_next_step(run, event, step):
    first, second = outcomes(run, at(event, 1, step, "stop"), "eval.tokens=128", "eval.every_steps=3")
    assert first == second and not first["finished"] and not first["interrupted"]
    assert (first["step"], first["checkpoint"], len(run.records())) == (step, str(run.checkpoint(step)), step)


@pytest.mark.thorough
def test_a_callbacks_stop_does_not_end_a_sweep(run):
    run.train(at("on_step", 0, 1, "stop"), "seed=1,2", "--multirun")
    assert sorted(path.name for path in run.dir.iterdir()) == ["seed=1", "seed=2"]


@pytest.mark.parametrize(
    ("override", "saved"),
    [
        (at("on_step", 1, 2, "raise"), 2),
        thorough(at("on_evaluation", 1, 2, "raise"), 4),
        thorough(at("on_checkpoint", 1, 2, "raise"), 4),
        thorough(f"loss.terms.small={{_target_:{OWN}.Small,scale:0,fails_on:1,after:2}}", 2),
        thorough(f"callbacks.one._target_={OWN}.FailsToStart", None),
    ],
)
def test_an_exception_on_one_rank_raises_on_all_with_its_traceback_and_loses_nothing(run, whole_run, override, saved):
    layout = ("parallel.zero_stage=3", "parallel.expert=2", "eval.tokens=128")
    other, own = outcomes(run, override, *layout)
    assert (other["raised"], own["raised"]) == ("AllRanksError", "KeyError") and "on rank 1" in other["text"]
    assert all("own_code.py" in each["text"] and "my own mistake" in each["text"] for each in (other, own))
    assert run.saved_steps() == ([saved] if saved else [])
    assert not saved or "own_code.py" in (run.dir / "logs/train.log").read_text()
    without = override.partition("=")[0].removesuffix("._target_") + "=null"
    assert all(each["finished"] for each in outcomes(run, without, *layout)), "the same processes train again"
    assert torch.allclose(run.state(7), whole_run.state(7), atol=1e-6) and len(run.records()) == 7


def test_an_exit_in_a_callback_does_not_leave_the_others_waiting(run):
    assert [each["raised"] for each in outcomes(run, at("on_step", 0, 1, "exit"))] == ["SystemExit", "AllRanksError"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (at("on_step", 0, 1, "unknown weight"), "The closest are layers.0.attention.sinks"),
        (at("on_step", 0, 1, "unloggable"), "metrics['path'] to a PosixPath"),
        (f"loss.terms.s={{_target_:{OWN}.scalar,_partial_:true}}", "returned shape [] on cpu"),
    ],
)
def test_a_misuse_is_named(run, override, message):
    assert message in run.refusal(override, count=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callbacks.x._target_=no_such_module.Thing", "No module named 'no_such_module'"),
        (f"callbacks.x._target_={OWN}.Dairy", "tests.support.own_code has no Dairy"),
        ("callbacks.x._target_=Diary", "Write module.Class"),
        (f"callbacks.x._target_={OWN}", "is a module"),
        (f"callbacks.x={{_target_:{OWN}.Diary,nte:1}}", "unexpected keyword argument 'nte'"),
        (f"callbacks.x._target_={OWN}.Small", "has none of on_step"),
        (f"callbacks.x._target_={OWN}.Misnamed", "on_step_end would never be called"),
        ("callbacks.x.target=a.B", "names no class"),
        (f"loss.terms.x._target_={OWN}.Diary", "needs a __call__"),
        (f"loss.terms.x._target_={OWN}.scalar", "add loss.terms.x._partial_=true"),
        ("loss.terms.x={_target_:torch.nn.Linear,_args_:[2,2]}", "neither trained nor saved"),
    ],
)
def test_a_wrong_target_is_refused_in_one_line_before_any_work(run, override, message):
    out, error = run.attempt(override)
    assert message in error and "\n" not in error and not out and not run.dir.exists()


def test_a_term_is_logged_apart_from_the_loss_and_a_change_of_it_is_noted(run, whole_run):
    term = f"loss.terms.small._target_={OWN}.Small"
    run.train(term, "run.stop_at_step=2")
    first, second = run.records()
    assert first["loss"] == whole_run.records()[0]["loss"] and second["loss"] != whole_run.records()[1]["loss"]
    assert 1 < first["loss/small"] < 1.2  # the final norm makes the hidden part 1
    assert "loss.terms.small.scale (null -> 2)" in run.train(term, "loss.terms.small.scale=2", "run.stop_at_step=3")
    assert f"loss.terms.small._target_ ({OWN}.Small -> null)" in run.train(term, "++loss.terms.small=null")
    assert "loss/small" not in run.records()[-1]
