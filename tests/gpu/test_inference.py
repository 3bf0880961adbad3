"""`eval`, `generate` and `load_model` on the device, beside the same on a CPU."""

import json
import os
from unittest import mock

import pytest
import torch

import gptoss_train
from gptoss_train.convert import tensor_files
from gptoss_train.kernels.attention import cuda
from gptoss_train.loading import inference as served
from tests.evaluation.local_tasks import write_tasks
from tests.gpu.runs import ON_GPU, SHAPE
from tests.support.runs import TinyRun, command, thorough

SHARDED = ("parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2")
GREEDY = ("prompt=" + "a stone is no tree " * 8, "temperature=0", "max_tokens=12", "ignore_eos=true")


@pytest.fixture(scope="module")
def trained(ranks, corpus_file, tmp_path_factory):
    """A run that ends in MXFP4, whose weights are large enough for every token of the context to matter."""
    run = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("trained") / "run")
    run.train(*SHAPE, "model.initializer_range=0.1", "stages.extend.quantize=mxfp4")
    return run.dir


@pytest.fixture(scope="module")
def packed(ranks, trained):
    folder = trained.with_name("packed")
    printed(ranks, "export", f"source={trained}", f"out={folder}", "format=hf_mxfp4")
    return folder


def printed(pools, name, *arguments, count=1):
    result = pools(count, command, name=name, arguments=arguments)[0]
    assert result["error"] is None, result["error"]
    return result["out"]


def scores(pools, source, out, *arguments, count=1):
    printed(pools, "eval", f"source={source}", f"out={out}", *arguments, count=count)
    return json.loads(out.read_text())


@pytest.mark.parametrize(("count", "layout"), [(1, ()), (2, SHARDED)], ids=["one", "sharded"])
def test_held_out_loss_in_bf16_is_near_a_cpus(ranks, gpu_ranks, trained, tmp_path, count, layout):
    settings = (trained, tmp_path / "scores.json", "eval.tokens=1024", "eval.retrieval.tokens=256")
    found = scores(gpu_ranks, *settings, "device=cuda", *layout, count=count)
    assert found["loss"] == pytest.approx(scores(ranks, *settings)["loss"], rel=2e-3)


@pytest.mark.parametrize(("count", "layout"), [(1, ()), thorough(2, SHARDED)], ids=["one", "sharded"])
def test_the_harnesss_tasks_in_bf16_are_near_a_cpus(ranks, gpu_ranks, trained, tmp_path, count, layout):
    pytest.importorskip("lm_eval", reason="needs the `tasks` extra")
    tasks = ("eval.tasks=[scores,pages,write]", f"eval.task_dir={write_tasks(tmp_path)}", "eval.task_limit=4")
    settings = (trained, tmp_path / "scores.json", "eval.tokens=0", *tasks)
    found = scores(gpu_ranks, *settings, "device=cuda", *layout, count=count)["tasks"]
    expected = scores(ranks, *settings)["tasks"]
    for task, key in (("scores", "sum,none"), ("pages", "bits_per_byte,none")):
        assert found[task][key] == pytest.approx(expected[task][key], rel=0.02)
    assert found["write"]["length,none"] > 1


def test_generate_gives_a_cpus_text_in_fp32(ranks, gpu_ranks, trained):
    found = printed(gpu_ranks, "generate", f"source={trained}", *GREEDY, "device=cuda", "precision=fp32")
    assert found == printed(ranks, "generate", f"source={trained}", *GREEDY)


def generate_and_watch(arguments):
    """Returns the error, how often torch's own flash kernel ran, and whether flash-attn-4 would cache its kernels."""
    forward = mock.Mock(side_effect=cuda.TORCH_CUDA.forward)
    with mock.patch.object(type(cuda.TORCH_CUDA), "forward", forward), mock.patch.dict(os.environ):
        os.environ.pop("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", None)
        error = command("generate", arguments)["error"]
        return error, forward.call_count, os.environ.get("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED")


def test_generate_uses_the_back_end_that_is_named_and_keeps_compiled_kernels(gpu_ranks, trained):
    arguments = [f"source={trained}", *GREEDY, "device=cuda"]
    checks, passes = 2, 2 * 12  # one for each kind of layer, and for each layer and token
    found = gpu_ranks(1, generate_and_watch, arguments=[*arguments, "attention.backend=torch"])
    assert found == [[None, checks + passes, "1"]]
    assert gpu_ranks(1, generate_and_watch, arguments=[*arguments, "attention.backend=reference"]) == [[None, 0, "1"]]


def window_off_by_one():
    return mock.patch.object(cuda, "flash_window", lambda window: (window, 0))


def test_generate_refuses_a_kernel_that_is_wrong(gpu_ranks, trained):
    arguments, fault = [f"source={trained}", "device=cuda"], [__name__, "window_off_by_one"]
    (result,) = gpu_ranks(1, command, name="generate", arguments=arguments, fault=fault)
    assert "failed its start-up check" in result["error"] and not result["out"]


def nearly_full(free_bytes):
    """As if another process held all the rest of the device."""
    torch.cuda.empty_cache()
    return mock.patch.multiple(
        torch.cuda, mem_get_info=lambda _: (free_bytes, 2**36), memory_reserved=torch.cuda.memory_allocated
    )


# The model has 238,552 parameters, which take 0.48 MB in bf16. Its full layer caches 256 bytes for each token.
@pytest.mark.parametrize(
    ("name", "free_bytes", "settings", "way_out"),
    [
        ("generate", 400_000, [], "more memory"),
        ("generate", 600_000, ["precision=fp32"], "precision=bf16"),
        ("generate", 600_000, ["max_tokens=1000"], "Lower max_tokens"),
        ("generate", 600_000, ["max_tokens=2"], None),
        ("eval", 400_000, ["eval.tokens=256"], "parallel.zero_stage=3"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_the_way_out(gpu_ranks, trained, name, free_bytes, settings, way_out):
    arguments, fault = [f"source={trained}", "device=cuda", *settings], [__name__, "nearly_full", free_bytes]
    (result,) = gpu_ranks(1, command, name=name, arguments=arguments, fault=fault)
    if way_out:
        assert "does not fit" in result["error"] and way_out in result["error"]
    else:
        assert result["error"] is None


def devices_that_handle_mxfp4(name, arguments):
    decode, round_to_grid = (
        mock.Mock(side_effect=tensor_files.decode),
        mock.Mock(side_effect=served.fake_quantize_mxfp4),
    )
    with (
        mock.patch.object(tensor_files, "decode", decode),
        mock.patch.object(served, "fake_quantize_mxfp4", round_to_grid),
    ):
        assert command(name, arguments)["error"] is None
    return sorted({call.args[0].device.type for call in decode.call_args_list + round_to_grid.call_args_list})


def test_every_command_decodes_and_rounds_mxfp4_on_the_device(gpu_run, trained, packed):
    text = ("data=files", f"data.paths=['{gpu_run.corpus}']", f"data.cache_dir='{gpu_run.dir.with_name('cache')}'")
    launches = [("train", gpu_run.arguments(*ON_GPU, f"init_from={packed}", "run.stop_at_step=1"), ["cuda"])]
    # `eval` holds packed experts as they are stored, and decodes none to load them. `generate` has room to unpack them.
    for source, devices in ((trained, ["cuda"]), (packed, [])):
        launches.append(("generate", [f"source={source}", "max_tokens=1"], ["cuda"]))
        launches.append(("eval", [f"source={source}", *text, "eval.tokens=256", "eval.retrieval.tasks=[]"], devices))
    for name, arguments, devices in launches:
        assert gpu_run.ranks(1, devices_that_handle_mxfp4, name=name, arguments=arguments) == [devices], arguments


def test_a_run_that_trains_experts_from_mxfp4_ends_with_the_share_that_changed(gpu_run, packed):
    assert "Rounded to it again, 0.0%" in gpu_run.train(*ON_GPU, f"init_from={packed}", "stages.extend.steps=1")


def test_eval_sends_a_long_preparation_to_cpus(gpu_run, trained):
    text = ("data=files", f"data.paths=['{gpu_run.corpus}']", f"data.cache_dir='{gpu_run.dir}'", "data.max_tokens=1e6")
    arguments = [f"source={trained}", *text, "data.max_prepare_minutes=1e-9"]
    (result,) = gpu_run.ranks(1, command, name="eval", arguments=arguments)
    assert "keep the GPUs idle" in result["error"] and "gptoss prepare init_from=" in result["error"]


def parameters_that_differ_from_a_cpus(source):
    on_cpu, on_gpu = (gptoss_train.load_model(source, device).state_dict() for device in ("cpu", "cuda"))
    return [name for name, values in on_gpu.items() if not (values.is_cuda and torch.equal(values.cpu(), on_cpu[name]))]


def test_the_device_decodes_and_rounds_to_the_bits_that_a_cpu_does(gpu_ranks, trained, packed):
    for source in (trained, packed):
        assert gpu_ranks(1, parameters_that_differ_from_a_cpus, source=str(source)) == [[]]
