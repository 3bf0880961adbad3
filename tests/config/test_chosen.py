"""How a new run takes the user's words: rival keys, what a stage inherits, and stages and text that nobody chose."""

import pytest

from gptoss_train import UserError, compose
from tests.support.runs import command, write_corpus

OWN = "{seq_len: 8, batch_tokens: 8, lr: 1, steps: 1}"


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes an experiment, and returns the overrides that choose it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    write_corpus(tmp_path / "a.jsonl")

    def write(text, header="# @package _global_"):
        (tmp_path / "mine/experiment/own.yaml").write_text(f"{header}\n{text}\n", encoding="utf-8")
        return ["experiment=own"]

    return write


def stages(*overrides):
    return {stage.name: stage for stage in compose(overrides, config_dir="mine").resolved_stages()}


def test_of_two_ways_to_say_one_thing_the_one_that_is_stated_last_wins(own):
    experiment = own("stages: {pretrain: {tokens: 1e9, warmup_steps: 7}, extend: {}}\neval: {retrieval: {trials: 3}}")
    assert stages(*experiment)["pretrain"].steps == 488_282
    typed = stages(*experiment, "stages.pretrain.steps=400", "stages.pretrain.warmup=0.1")["pretrain"]
    assert (typed.steps, typed.warmup_length) == (400, 40)
    assert stages(*experiment, "stages.pretrain.steps=10", "stages.pretrain.tokens=4096")["pretrain"].steps == 2
    config = compose([*experiment, "eval.retrieval.tokens=99", "data=pg19", "data.val_fraction=0.1"], "mine")
    assert config.eval.retrieval.trials is config.data.val_split is None


def test_a_stage_inherits_the_mixture_and_the_quantization_unless_it_states_them(own):
    first = ["+data.sources.a.paths=[a.jsonl]", "+stages.pretrain.mixture.a.weight=1", "stages.pretrain.quantize=mxfp4"]
    found = stages(*first, "+stages.x.steps=1", "+stages.x.quantize=null", "+stages.y.steps=1")
    assert [stage.sources for stage in found.values()] == [["a"]] * 4
    assert [stage.quantize for stage in found.values()] == ["mxfp4", "mxfp4", None, None]


def test_before_and_after_place_a_stage(own):
    added = [f"+stages.{name}.steps=1" for name in "abc"]
    places = ["+stages.a.before=extend", "+stages.b.after=c", "+stages.c.after=pretrain"]
    assert list(stages(*added, *places)) == ["pretrain", "c", "b", "a", "extend"]
    with pytest.raises(UserError, match=r"stages.a.before=extnd names no other stage. Use pretrain, extend"):
        stages(added[0], "+stages.a.before=extnd")
    with pytest.raises(UserError, match="placed only by each other"):
        stages(*added, "+stages.a.before=b", "+stages.b.before=a")


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        (f"stages: {{mine: {OWN}}}", [], ["mine"]),
        (f"stages: {{first: {OWN}, pretrain: {{steps: 2}}}}", ["+stages.last.steps=1"], ["first", "pretrain", "last"]),
        (f"stages: {{mine: {OWN}}}", ["recipe=quickstart"], ["pretrain", "extend", "mine"]),
        (f"defaults: [override /recipe: quickstart]\nstages: {{mine: {OWN}}}", [], ["pretrain", "extend", "mine"]),
        ("seed: 1", [], ["pretrain", "extend"]),
    ],
)
def test_ones_own_stages_run_without_those_of_the_default_recipe(own, text, overrides, expected):
    assert list(stages(*own(text), *overrides)) == expected


@pytest.mark.parametrize(
    ("text", "overrides", "named"),
    [
        ("stages: {mine: {steps: 3}}", [], "would also train pretrain and extend"),
        ("stages: {pretrain: {steps: 3, tokens: 1e9}, extend: {}}", [], "both steps=3 and tokens=1e+09"),
        ("seed: 1", ["+data.sources.a.paths=[a.jsonl]"], "+stages.pretrain.mixture.a.weight=1"),
        ("seed: 1", ["recipe=long_131k"], "No data is chosen"),
        ("seed: 1", ["recipe=long_131k", "+data.sources.a.paths=[a.jsonl]", "+stages.pretrain.mixture.a.weight=1"],
         "stages.extend.mixture.long draws on the default corpus"),
        ("defaults: [retrieval, _self_]", ["model=lite_502m"], "would overrule that of model=lite_502m"),
        ("seed: 1", ["stages.extend.decay=0.5"], "Add stages.extend.schedule=wsd"),
    ],
)  # fmt: skip
def test_a_run_that_would_not_be_what_was_asked_for_is_refused_before_any_work(own, text, overrides, named):
    arguments = ["--config-dir=mine", *own(text), *overrides, "data.max_tokens=1000", "tokenizer.sample_mb=0.01"]
    assert named in str(command("prepare", arguments)["error"])


def test_a_source_with_only_held_out_text_needs_no_mixture_beside_the_default_corpus(own, tmp_path):
    (tmp_path / "mine.txt").write_text("Some words to hold out. " * 100)
    small = ["data.max_tokens=100000", "tokenizer.sample_mb=0.05", "model.vocab_size=320", "~stages.extend"]
    cache = f"data.cache_dir={tmp_path}/cache"
    assert command("prepare", ["+data.sources.mine.val_paths=[mine.txt]", cache, *small])["error"] is None


@pytest.mark.parametrize(
    "header",
    ["---\n# @package _global_", "\ufeff# Mine.\n\n# @package _global_", "%YAML 1.1\n--- # @package _global_"],
)
def test_the_header_of_an_experiment_is_found_under_what_yaml_allows_above_it(own, header):
    assert compose(own("seed: 7", header), config_dir="mine").seed == 7


def test_a_file_that_a_preset_of_the_same_name_would_hide_is_refused(own, tmp_path):
    (tmp_path / "mine/experiment/retrieval.yaml").write_text("# @package _global_\nseed: 1\n")
    with pytest.raises(UserError, match=r"mine/experiment/retrieval\.yaml has the name of a preset"):
        compose(["experiment=retrieval"], config_dir="mine")


def test_every_shipped_preset_is_known_as_ours_and_so_states_nothing():
    from gptoss_train.cli.provenance import CONF_DIR, PRESETS

    shipped = {file.relative_to(CONF_DIR).as_posix() for file in CONF_DIR.glob("*/**/*.yaml")}
    assert shipped == {f"{group}/{option}.yaml" for group, options in PRESETS.items() for option in options}
