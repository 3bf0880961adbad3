"""The experiments for OpenAI's release, on small weights in its form: YaRN, MXFP4 experts and sampling defaults."""

import json
import random
from dataclasses import replace

import gguf
import pytest
import torch

from gptoss_train import compose
from gptoss_train.resilience.divergence import DivergenceDetector, RouterCollapseDetector
from tests.convert.published import BLOCKY, save_hf, save_hf_mxfp4, small_tokenizer, stock_model
from tests.data.chats import conversations, write_rows
from tests.support.models import PLAIN
from tests.support.runs import TinyRun, command
from tests.training.earlier_release import as_of_first_defaults
from tests.training.launches import SCORED, exported

SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 7, "max_new_tokens": 9}
SHRUNK = [
    "data.name=null", "parallel.zero_stage=1", "parallel.expert=1", "parallel.sequence=1", "parallel.overlap=false",
    "stages.extend.sequence_parallel=1", "stages.extend.mixture.long.source=main",
    "stages.extend.mixture.long.min_length=64",
]  # fmt: skip


class Experiment(TinyRun):
    def arguments(self, *overrides):
        """The experiments have no pretraining stage."""
        return [each for each in super().arguments(*overrides) if not each.startswith("stages.pretrain")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    tokenizer = small_tokenizer()
    model = replace(BLOCKY, vocab_size=tokenizer.size)  # Conversations will make it grow.
    tokenizer.save(folder := save_hf_mxfp4(tmp_path_factory.mktemp("release"), model))
    generation = SAMPLING | {"eos_token_id": 0, "max_length": 512, "transformers_version": "4.55.0"}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", conversations(60, turns=1, words=1))


def own_chats(name, path):
    return [f"data.sources.{name}.dataset=null", f"data.sources.{name}.paths=['{path}']"]


@pytest.fixture(scope="module")
def served(ranks, corpus_file, release, chats, tmp_path_factory):
    """A run of serve_20b_8xh100 that was stopped once, and what its two launches printed."""
    run = Experiment(ranks, corpus_file, tmp_path_factory.mktemp("served") / "run")
    settings = ["experiment=serve_20b_8xh100", f"init_from='{release}'", *SHRUNK, *own_chats("chats", chats), *SCORED]
    settings += ["stages.chat.seq_len=128", "stages.chat.batch_tokens=256", "stages.chat.steps=2"]
    return run, run.train(*settings, "run.stop_at_step=1") + run.train(*settings)


def test_the_export_has_the_releases_experts_and_all_else_that_was_learnt(served, release, tmp_path):
    run, printed = served
    before, after = (stock_model(each) for each in (release, exported(run.dir, tmp_path / "out", "hf_mxfp4")))
    for name, tensor in before.named_parameters():
        assert tensor.equal(after.get_parameter(name)[: len(tensor)]) == ("experts" in name), name
    assert "The experts beg" not in printed


def test_a_stage_that_adds_no_context_says_so_at_its_start_and_in_the_summary(served, whole_run):
    _, printed = served
    note = "is fine-tuning, and adds no context: the weights already had 512 tokens with YaRN x8."
    assert f"  It {note}" in printed and f"Stage extend {note}" in printed
    assert "extension" not in printed.lower()
    assert "adds no context" not in (whole_run.dir / "logs/train.log").read_text()


def test_every_export_of_a_run_samples_as_its_starting_weights_did(served, tmp_path):
    from transformers import GenerationConfig

    run, printed = served
    assert "The vocabulary grows" in printed
    for format in ("hf", "hf_mxfp4"):
        config = GenerationConfig.from_pretrained(exported(run.dir, tmp_path / format, format))
        assert {key: getattr(config, key) for key in SAMPLING} == SAMPLING
        assert config.max_length != 512 and len(config.eos_token_id) == 3  # The run added harmony's two stop tokens.
    fields = gguf.GGUFReader(exported(run.dir, tmp_path / "gguf", "gguf") / "model.gguf").fields
    keys = gguf.Keys.General
    assert [fields[key].contents() for key in (keys.SAMPLING_TEMP, keys.SAMPLING_TOP_K)] == [0.5, 7]


def test_the_starting_weights_are_scored_on_conversations_before_the_first_step(run, release, chats):
    run = Experiment(**vars(run))
    settings = ["experiment=extend_20b_8xh100", f"init_from='{release}'", *SHRUNK, *own_chats("replay", chats)]
    assert "replay: 20.0% of the tokens" in run.train(*settings, *SCORED)
    first, last = run.records("evaluations")
    assert [(each["step"], each["moment"]) for each in (first, last)] == [(0, "before"), (3, "end")]
    assert first["sources"]["replay"]["tokens"] == last["sources"]["replay"]["tokens"] > 0


@pytest.mark.parametrize("lr", [1e-5, 3e-2])
def test_training_experts_that_begin_on_the_grid_warns_and_reports_what_changed(run, release, tmp_path, lr):
    printed = run.train(f"init_from='{release}'", f"stages.pretrain.lr={lr}", "~stages.extend")
    assert "warning: The experts begin on MXFP4's grid" in printed
    before, after = (stock_model(each) for each in (release, exported(run.dir, tmp_path / "out", "hf_mxfp4")))
    changes = [each != after.get_parameter(name) for name, each in before.named_parameters() if each.ndim == 3]
    share = torch.cat([each.flatten() for each in changes]).double().mean().item()
    reported = float(printed.partition("Rounded to it again, ")[2].partition("%")[0]) / 100
    assert reported == pytest.approx(share, abs=0.03)  # It is judged from a sample.


def test_weights_with_plain_rope_are_pointed_to_the_experiment_that_extends(run, chats, tmp_path):
    small_tokenizer().save(base := save_hf(tmp_path / "base", rope=PLAIN))
    settings = ["experiment=extend_20b_8xh100", f"init_from='{base}'", *SHRUNK, *own_chats("replay", chats)]
    own_length = ("stages.extend.steps", "stages.extend.tokens")
    as_shipped = [each for each in Experiment(**vars(run)).arguments(*settings) if not each.startswith(own_length)]
    (result,) = run.ranks(1, command, name="train", arguments=as_shipped)
    assert "use experiment=extend_base_20b." in result["error"] and not run.saved_steps()
    printed = Experiment(**vars(run)).train(*settings, "run.stop_at_step=1")
    assert "use experiment=extend_base_20b." in printed and "adds no context" not in printed


def test_an_experiment_of_ones_own_that_inherits_from_ours_goes_on_as_it_began(run, release, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)

    def mine(parent):
        (tmp_path / "conf/experiment/mine.yaml").write_text(f"# @package _global_\ndefaults: [{parent}, _self_]\n")
        return [f"--config-dir={tmp_path / 'conf'}", "experiment=mine", f"init_from='{release}'", *SHRUNK]

    run = Experiment(**vars(run))
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(*mine("extend_base_20b"))
    run.train(*mine("extend_base_20b"), "run.stop_at_step=1")
    as_of_first_defaults(run)
    assert "loss.balance_coef=0.01" in run.train(*mine("extend_20b_8xh100"), "run.stop_at_step=2")
    run.train(*mine("extend_20b_8xh100"))
    assert torch.equal(run.state(3), whole.state(3))
    assert "already finished" in run.train(*mine("extend_20b_8xh100"))


def test_an_earlier_run_goes_on_under_the_layout_that_its_experiment_had(run, release, chats, tmp_path):
    unstated = ("parallel.zero_stage", "parallel.expert", "parallel.overlap")
    command = ["experiment=serve_20b_8xh100", f"init_from='{release}'", "~stages.chat", *own_chats("chats", chats)]
    command += [each for each in SHRUNK if not each.startswith(unstated)]
    earlier = ["parallel.zero_stage=2", "parallel.expert=2", "parallel.overlap=true", "freeze=[]"]
    run = Experiment(**vars(run))
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(*command, *earlier, count=2)
    run.train(*command, *earlier, "run.stop_at_step=1", count=2)
    as_of_first_defaults(run)
    run.train(*command, count=2)
    assert torch.equal(run.state(3), whole.state(3))


def test_an_earlier_run_keeps_a_layout_of_its_own_that_equals_todays_default(run, release, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)

    def mine(parent):
        text = f"# @package _global_\ndefaults: [{parent}, _self_]\nparallel: {{sequence: 2}}\n"
        (tmp_path / "conf/experiment/mine.yaml").write_text(text)
        shrunk = [each for each in SHRUNK if "sequence" not in each]
        return [f"--config-dir={tmp_path / 'conf'}", "experiment=mine", f"init_from='{release}'", *shrunk]

    run = Experiment(**vars(run))
    run.train(*mine("extend_base_20b"), "run.stop_at_step=1", count=2)
    as_of_first_defaults(run)
    assert "parallel.sequence" not in run.train(*mine("extend_20b_8xh100"), count=2)


def test_a_first_loss_near_5_beside_conversations_near_1_is_no_divergence():
    watch, noise = DivergenceDetector(), random.Random(0)
    margin = compose(["experiment=serve_20b_8xh100"]).guard.divergence_margin
    for step in range(1, 200):
        text = 2.6 + 2.7 * 0.93**step
        entries = {"long": text + noise.gauss(0, 0.2), "short": text + noise.gauss(0, 0.05)}
        if step % 3 == 0:
            entries["chats"] = 1.0 + noise.gauss(0, 0.05)
        watch.observe(step, entries["long"], entries, margin, 201_088)
        assert watch.score == 0 and watch.high_from is None


def test_a_router_that_begins_lopsided_has_not_collapsed_but_another_layer_still_can():
    even, lopsided = torch.full((8,), 1 / 8), torch.tensor([0.4, 0.3, 0.2, 0.095, 0.005, 0, 0, 0])
    watch = RouterCollapseDetector(experts=8, top=2, may_begin_uneven=True)
    assert not any(watch.observe(torch.stack([lopsided, even])) for _ in range(40))
    (warning,) = filter(None, [watch.observe(torch.stack([lopsided, lopsided])) for _ in range(40)])
    assert "collapsed in layer 1:" in warning
