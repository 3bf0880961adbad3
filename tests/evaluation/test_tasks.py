import contextlib
import importlib.util
import json
import shutil
from unittest import mock

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import load_file, save_file

from tests.evaluation.local_tasks import write_tasks
from tests.support.faults import LONG, wrecked_at
from tests.support.runs import TinyRun, thorough
from tests.support.wandb_runs import wandb_rows

GOOD = ["pick", "both", "shots", "last_word", "pages", "write"]
LIVELY = "model.initializer_range=0.5"  # so that every token of the context matters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def trained(ranks, corpus_file, tmp_path_factory):
    run = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("trained") / "run")
    run.train(LIVELY)
    return run


@pytest.fixture
def tiny(ranks, corpus_file, tmp_path):
    return TinyRun(ranks, corpus_file, tmp_path / "run")


@pytest.fixture(scope="module")
def of_the_harness(trained, folder, gptoss, tmp_path_factory):
    export = tmp_path_factory.mktemp("export") / "hf"
    gptoss("export", f"source={trained.dir}", f"out={export}")
    return by_its_own_model(export, folder, GOOD)


def by_its_own_model(export, folder, tasks, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    with torch.random.fork_rng():
        settings = {"pretrained": str(export), "dtype": "float32"}
        found = simple_evaluate("hf", settings, tasks, device="cpu", task_manager=manager, bootstrap_iters=0, **options)
    return figures(found["results"])


def figures(results):
    wanted = ((task, key, value) for task, own in results.items() for key, value in own.items())
    return {(task, key): value for task, key, value in wanted if "," in key and "stderr" not in key}


def named(folder, *tasks):
    return f"eval.tasks=[{','.join(tasks)}]", f"eval.task_dir={folder}"


@pytest.fixture
def scores(gptoss, trained, folder, tmp_path):
    def run_eval(tasks, *arguments, count=1):
        out = tmp_path / "scores.json"
        settings = f"source={trained.dir}", f"out={out}", "eval.tokens=0", *named(folder, *tasks)
        printed = gptoss("eval", *settings, *arguments, count=count)
        return (json.loads(out.read_text()) if out.exists() else {}) | {"printed": printed}

    return run_eval


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (1, []),
        (2, ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2"]),
        (2, ["parallel.zero_stage=3"]),
        thorough(2, ["parallel.expert=2", "memory.moe_tile_tokens=16", "parallel.overlap=true"]),
        thorough(4, ["parallel.zero_stage=3", "parallel.expert=2"]),
        thorough(1, ["attention.backend=reference", "experts.backend=grouped"]),
    ],
    ids=str,
)
def test_every_kind_of_request_gives_what_the_harness_gets_from_the_export(scores, of_the_harness, count, layout):
    got = scores(GOOD, *layout, count=count)
    assert figures(got["tasks"]) == pytest.approx(of_the_harness, rel=1e-5, abs=1e-5), got["printed"]
    assert got["tasks"]["write"]["length,none"] > 1 and got["task_errors"] == {}


def test_tasks_under_a_chat_template_give_what_the_harness_gets_with_it(trained, folder, gptoss, tmp_path):
    export, out, tasks = tmp_path / "hf", tmp_path / "scores.json", ["scores", "shots", "pages", "write"]
    settings = [
        f"source={export}",
        f"out={out}",
        "eval.tokens=0",
        *named(folder, *tasks),
        "eval.task_chat_template=true",
    ]
    gptoss("export", f"source={trained.dir}", f"out={export}")
    assert "needs a chat template" in gptoss("eval", *settings)
    turns = "{% for each in messages %}{{ each.role[0] }}: {{ each.content }}<|endoftext|>{% endfor %}"
    (export / "chat_template.jinja").write_text(turns + "{% if add_generation_prompt %}a:{% endif %}")
    printed = gptoss("eval", *settings)
    theirs = by_its_own_model(export, folder, tasks, apply_chat_template=True)
    assert figures(json.loads(out.read_text())["tasks"]) == pytest.approx(theirs, rel=1e-5, abs=1e-5), printed


def test_a_models_own_opening_and_stop_tokens_count_as_in_the_harness(trained, folder, gptoss, tmp_path):
    export, out, tasks = tmp_path / "hf", tmp_path / "scores.json", ["scores", "pages", "marked"]
    gptoss("export", f"source={trained.dir}", f"out={export}")
    # Three of its ordinary tokens become special ones, in a vocabulary without merges.
    spec = json.loads((export / "tokenizer.json").read_text())
    vocabulary = {token: number for token, number in spec["model"]["vocab"].items() if number < 257}
    vocabulary |= {f"<{number}>": number for number in range(257, 297)}
    names = {"<|open|>": 297, "<|turn|>": 298, "<|stop|>": 299}
    spec["model"] |= {"vocab": vocabulary | names, "merges": []}
    spec["added_tokens"] += [spec["added_tokens"][0] | {"content": name, "id": at} for name, at in names.items()]
    (export / "tokenizer.json").write_text(json.dumps(spec))
    edits = {"tokenizer_config": {"bos_token": "<|open|>"}, "generation_config": {"eos_token_id": [299, 0]}}
    for name, edit in edits.items():
        (file := export / f"{name}.json").write_text(json.dumps(json.loads(file.read_text()) | edit))
    tensors = load_file(export / "model.safetensors")
    tensors["lm_head.weight"][298:] *= 3  # so that both are often generated
    save_file(tensors, export / "model.safetensors", {"format": "pt"})
    gptoss("eval", f"source={export}", f"out={out}", "eval.tokens=0", *named(folder, *tasks))
    got = figures(json.loads(out.read_text())["tasks"])
    assert got == pytest.approx(by_its_own_model(export, folder, tasks), rel=1e-5, abs=1e-5)
    assert got["marked", "length,none"] < 12


def test_eval_prints_and_draws_the_results_beside_those_of_held_out_text(scores, tmp_path):
    got = scores(["pick"], "eval.tokens=256", "eval.task_limit=6")
    pick = got["tasks"]["pick"]
    assert pick["sample_len"] == 6 and got["loss"] > 0
    assert f"  pick  acc       {pick['acc,none']:.4f}" in got["printed"]
    assert imread(tmp_path / "scores-plots/tasks.png").std() > 0.05


def test_the_number_of_examples_can_be_set_and_sampling_does_not_depend_on_the_layout(scores):
    tasks = ["scores", "shots", "sampled"]
    usual, none = scores(tasks, count=2)["tasks"], scores(tasks, "eval.task_fewshot=0")["tasks"]
    assert usual["shots"]["sum,none"] != none["shots"]["sum,none"] == pytest.approx(usual["scores"]["sum,none"])
    assert usual["sampled"] == none["sampled"]


def test_eval_keeps_the_other_results_when_a_task_fails_and_ends_as_failed(scores):
    got = scores(["fails", "pick"])
    assert got["printed"] == "error: The task fails failed: RuntimeError: the judge is away."
    assert list(got["tasks"]) == ["pick"] and list(got["task_errors"]) == ["fails"]


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (1, []),
        thorough(2, ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2"]),
        thorough(2, ["parallel.zero_stage=2", "memory.recompute=true", "optimizer=muon"]),
    ],
    ids=str,
)
def test_training_runs_tasks_at_their_own_interval_and_trains_as_it_would_without(
    tiny, folder, of_the_harness, count, layout
):
    alone = TinyRun(tiny.ranks, tiny.corpus, tiny.dir.with_name("alone"))
    alone.train(LIVELY, *layout, count=count)
    settings = "eval.tokens=128", "eval.every_steps=2", "eval.task_every_steps=3", *named(folder, *GOOD)
    tiny.train(LIVELY, *layout, *settings, count=count)
    assert tiny.curve() == alone.curve() and torch.equal(tiny.state(7), alone.state(7))
    records = tiny.records("evaluations")
    assert [(each["step"], each["moment"]) for each in records if "tasks" in each] == [
        (3, "during"), (4, "end"), (6, "during"), (7, "end")
    ]  # fmt: skip
    if "optimizer=muon" not in layout:
        assert figures(records[-1]["tasks"]) == pytest.approx(of_the_harness, rel=1e-4, abs=1e-4)


def test_tasks_that_fail_later_do_not_end_training_and_the_others_reach_wandb_and_the_plots(tiny, folder):
    out = tiny.train(*named(folder, "fails", "exits", "wordy", "pick"), "wandb.mode=offline", count=2)
    assert "The task wordy needs 65 tokens of context, so it fails in the stages with less" in out
    assert "The task fails failed, and training goes on: RuntimeError: the judge is away" in out
    first, last = tiny.records("evaluations")
    assert (list(first["task_errors"]), list(last["task_errors"])) == (["fails", "exits", "wordy"], ["fails", "exits"])
    rows = list(wandb_rows(next(tiny.dir.glob("wandb/offline-run-*"))))
    logged = {row["step"]: row["eval/tasks/pick/acc"] for row in rows if "eval/tasks/pick/acc" in row}
    assert logged == {4: first["tasks"]["pick"]["acc,none"], 7: last["tasks"]["pick"]["acc,none"]}
    assert any(key.startswith("plots/tasks") for row in rows for key in row)
    assert "already finished" in tiny.train()


def test_the_tasks_data_is_read_at_the_start_alone_and_not_again_for_a_rollback(tiny, tmp_path):
    own, guard = write_tasks(tmp_path / "tasks"), (*LONG, "guard.max_rollbacks=1")
    assert "rolls back" in tiny.train(*named(own, "pick"), *guard, fault=(removed_and_then_wrecked, str(own)))
    assert not own.exists() and [list(each["tasks"]) for each in tiny.records("evaluations")] == [["pick"]]


def test_a_run_resumes_in_a_last_stage_that_is_too_short_for_a_task(tiny, folder, gptoss):
    settings = *named(folder, "wordy", "pick"), "+stages.tail.seq_len=32", "+stages.tail.steps=2"
    tiny.train(*settings, "run.stop_at_step=8")
    tiny.train(*settings)
    last = tiny.records("evaluations")[-1]
    assert (last["step"], list(last["task_errors"])) == (9, ["wordy"])
    compared = gptoss("compare", f"sources=[{tiny.dir}]", f"out={tiny.dir.with_name('compared')}")
    assert ["pick", "acc", f"{last['tasks']['pick']['acc,none']:.4f}"] in map(str.split, compared.splitlines())


@contextlib.contextmanager
def removed_and_then_wrecked(folder):
    from gptoss_train.training.trainer import Trainer

    with (
        mock.patch.object(Trainer, "save_branch_point", lambda _: shutil.rmtree(folder, ignore_errors=True)),
        wrecked_at([6]),
    ):
        yield


@contextlib.contextmanager
def not_installed(package):
    find = importlib.util.find_spec
    with mock.patch("importlib.util.find_spec", lambda name, *rest: None if name == package else find(name, *rest)):
        yield


@contextlib.contextmanager
def with_few_built_in_tasks():
    """Indexing all of them takes many seconds."""
    from lm_eval.tasks._index import TaskIndex

    walk = TaskIndex._iter_yaml_files
    with mock.patch.object(
        TaskIndex, "_iter_yaml_files", lambda root: walk(root / "arc" if (root / "arc").is_dir() else root)
    ):
        yield


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("pik", "eval.tasks has 'pik', which is no task of lm-evaluation-harness or of eval.task_dir="),
        ("arc_eazy", "Did you mean arc_easy"),
        ("lost", "The task lost in eval.tasks cannot be loaded: FileNotFoundError: Unable to find"),
        ("torn", "torn.yaml cannot be read as a task"),
        ("short", "short.yml may define the task 'short', but only files that end in .yaml are read"),
        ("typo", "'qestion' is undefined"),
        ("beams", "generation_kwargs has num_beams=4, which is not supported"),
        ("no_top", "generation_kwargs has top_k=-1, which must be 0 or more"),
        ("number", "until=['e', 2.0], and not all of that is text"),
        ("pair", "torn.yaml cannot be read as a task"),
        ("hen", "The group hen in eval.task_dir holds itself, through egg"),
        ("letters,both", "has the task letters twice: through letters and both"),
        ("unsafe", "unsafe runs the code that the model writes"),
        ("ruler_offline", "RULER needs a context of 1,024 tokens, and there are only 128"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_the_run_begins(tiny, folder, task, message):
    assert message in tiny.refusal(*named(folder, "pick", task), fault=(with_few_built_in_tasks,))
    assert not (tiny.dir / "config.yaml").exists()


def test_a_missing_extra_or_folder_or_too_short_a_context_is_named(tiny, folder):
    refusal = tiny.refusal(*named(folder, "pick"), fault=(not_installed, "lm_eval"), count=2)
    assert "needs the package lm_eval, which is not installed. Run pip install 'gptoss-train[tasks]'" in refusal
    assert "is not a folder" in tiny.refusal(*named(folder / "nowhere", "pick"))
    assert "needs a context of 65 tokens" in tiny.refusal(*named(folder, "wordy"), "stages.extend.seq_len=64")


def test_a_tasks_data_waits_out_the_hubs_rate_limit(folder):
    from lm_eval.tasks import TaskManager

    from gptoss_train.evaluation.tasks.harness import TaskRegistry

    limited = OSError("Too Many Requests")
    limited.response = mock.Mock(status_code=429, headers={"RateLimit": '"api";r=0;t=240'})
    refusals, real = [limited], TaskManager.load

    def load(manager, names):
        if refusals:
            raise refusals.pop()
        return real(manager, names)

    with mock.patch.object(TaskManager, "load", load), mock.patch("gptoss_train.remote.retry.time") as clock:
        assert list(TaskRegistry(["pick"], folder).loaded["pick"]["tasks"]) == ["pick"]
    clock.sleep.assert_called_once_with(241)
