import json
import shlex

import pytest
import yaml
from huggingface_hub import constants

from gptoss_train.cli.provenance import CONF_DIR
from tests.loading.test_sources import MODEL, hub  # noqa: F401
from tests.planning.plans import overrides_in, plan, rows
from tests.support.runs import command

EXPERIMENTS = sorted(path.stem for path in (CONF_DIR / "experiment").glob("*xh100.yaml"))
LONG_20B = ("model=gpt_oss_20b", "recipe=long_131k")
# Two layers of gpt-oss-120b, pretrained at 8,192 tokens.
SETTINGS = {
    "model_type": "gpt_oss", "num_hidden_layers": 2, "max_position_embeddings": 8192,
    "rope_scaling": {"rope_type": "default"},
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_fits_the_hardware_in_its_name(name):
    out = plan(f"experiment={name}")
    assert f"\n{name.rpartition('_')[2].replace('x', ' x ')} on " in out
    assert "As configured:" in out and set(rows(out, "Fits")[0]) == {"yes"}
    if not name.startswith("prune_"):
        assert rows(out, "sequences x tokens")[0][rows(out, "Stage")[0].index("extend")].endswith(" x 131,072")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_has_the_best_layout(name):
    assert "The configured layout is the best that fits" in plan(f"experiment={name}")


def test_train_composes_the_same_experiment_as_plan():
    arguments = ["experiment=gpt_oss_20b_32xh100", "--cfg", "job", "--resolve"]
    planned, trained = (yaml.safe_load(command(name, arguments)["out"]) for name in ("plan", "train"))
    assert planned.pop("cluster") and planned.pop("out") is None and planned == trained


@pytest.mark.parametrize(("gpus", "data"), [(8, "stdlib"), (32, "fineweb_edu"), (512, "pg19")])
def test_long_131k_fits_20b_on_any_number_of_nodes_with_any_data(gpus, data):
    out = plan(*LONG_20B, f"cluster.gpus={gpus}", f"data={data}")
    assert "20,914,757,184 parameters, 3,608,307,264 active" in out
    assert rows(out, "RoPE")[0] == ["plain", "YaRN x32"]
    assert rows(out, "Fits")[0] == ["yes", "yes"]


@pytest.mark.parametrize(
    "given",
    [
        "model=gpt_oss_120b cluster.gpus=64 parallel.zero_stage=1 +stages.anneal.steps=5",
        "model=gpt_oss_20b cluster.gpus=16 stages.pretrain.micro_batch_tokens=262144 memory.offload_optimizer=true",
        "model=gpt_oss_20b cluster.gpus=8 cluster.gpu_memory_gib=48",  # it takes offload
        "model=lite_502m cluster.gpus=16 parallel.replicas=16 parallel.zero_stage=2 cluster.gpu_memory_gib=14",
        "model=lite_502m cluster.gpus=1 cluster.gpu=rtx_4090",  # the recipe's own layout needs 8 ranks
    ],
)
def test_the_printed_overrides_give_the_best_layout_when_pasted_back(given):
    arguments = ["recipe=long_131k", *given.split()]
    before = plan(*arguments)
    after = plan(*arguments, *shlex.split(" ".join(overrides_in(before))))
    table = before.partition("Best layout")[2].partition("\n\n")[0]
    assert table and f"As configured{table}" in after
    assert "Best layout" not in after and set(*rows(after, "Fits")) == {"yes"}


def test_too_few_gpus_get_a_number_that_is_enough():
    assert "No layout fits 2 x h100. Try cluster.gpus=8." in plan(*LONG_20B, "cluster.gpus=2")


@pytest.mark.thorough
def test_a_small_host_is_named_as_the_reason():
    assert rows(plan(*LONG_20B, "cluster.host_memory_gib=200"), "Fits") == [["NO (host)"] * 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.expert=3", "Use 1, 2, 4 or 8."),
        ("parallel.replicas=3", "parallel.replicas=3 does not divide the 8 rank(s). Use 1, 2, 4 or 8."),
        ("parallel.sequence=16", "Use 1, 2, 4 or 8."),
        ("stages.extend.micro_batch_tokens=1000", "Use 16384, 32768,"),
        ("cluster.gpu=v100", "cluster.gpu=v100 is not supported. Use h100,"),
        ("cluster.gpus=0", "cluster.gpus=0 must be greater than 0."),
        ("cluster.gups=8", "Did you mean cluster.gpus?"),
        ("init_from=./nowhere", "nowhere does not exist"),
    ],
)
def test_a_bad_setting_is_refused_with_what_would_work(override, message):
    result = command("plan", [*LONG_20B, override])
    assert message in result["error"] and not result["out"]


def test_a_local_init_from_gives_the_architecture_and_the_pretrained_length(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    out = plan("recipe=extend_131k", f"init_from='{tmp_path}'")
    outside = 2 * 201_088 * 2880 + 2880
    assert f"{outside + (116_829_156_672 - outside) // 18:,} parameters" in out
    assert rows(out, "RoPE")[0] == ["YaRN x16"]
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_hub_id_is_planned_from_its_settings_alone(hub):  # noqa: F811
    hub.files = {"config.json": json.dumps(SETTINGS).encode(), "model.safetensors": b"large"}
    out = plan("recipe=extend_131k", f"init_from={MODEL}")
    assert rows(out, "RoPE")[0] == ["YaRN x16"]
    assert {path.rpartition("/")[2] for path in hub.requests} == {"config.json", "adapter_config.json"}


def test_a_hub_id_out_of_reach_is_planned_with_a_stated_assumption():
    out = " ".join(plan("experiment=extend_20b_8xh100").split())
    assert "init_from=openai/gpt-oss-20b is not a folder here" in out and "assumes the architecture of model.*" in out


def test_the_lite_experiment_trains_through_both_stages_when_shrunk(run):
    long = "stages.extend.mixture.long"
    out = run.train(
        "experiment=lite_502m_1xh100", f"{long}.source=main", f"{long}.min_length=64", "tokenizer.sample_mb=1"
    )
    assert "long: 70.0% of the tokens" in out and "short: 30.0% of the tokens" in out and "YaRN x4" in out
    assert [row["stage"] for row in run.records()] == ["pretrain"] * 4 + ["extend"] * 3
    assert all(row["grad_norm"] > 0 for row in run.records())


@pytest.mark.thorough
def test_the_plan_proposes_the_fewest_recomputed_layers_that_fit():
    arguments = [*LONG_20B, "cluster.gpus=32", "stages.pretrain.micro_batch_tokens=32768"]
    out = plan(*arguments)
    fewest = int(rows(out, "the fewest that fit")[0][0])
    in_the_best_layout = int(rows(out, "the fewest that fit")[1][0])
    assert 0 < fewest < 24 and f"stages.pretrain.recompute_layers={in_the_best_layout}" in overrides_in(out)
    enough, too_few = (plan(*arguments, f"memory.recompute_layers={count}") for count in (fewest, fewest - 4))
    assert rows(enough, "layers recomputed")[0][0] == f"{fewest} of 24"
    assert (rows(enough, "Fits")[0][0], rows(too_few, "Fits")[0][0]) == ("yes", "NO")


@pytest.mark.parametrize(("experiment", "gpus"), [("gpt_oss_120b_64xh100", 48), ("gpt_oss_20b_32xh100", 16)])
def test_an_experiment_still_fits_when_it_resumes_on_fewer_nodes(experiment, gpus):
    assert rows(plan(f"experiment={experiment}", f"cluster.gpus={gpus}"), "Fits")[0] == ["yes", "yes"]
