"""Neither a merge nor a later conversion rounds away an adapter whose changes are smaller than a format's spacing."""

import itertools
import random

import pytest
import torch
from safetensors.torch import save_file

from gptoss_train import load_model
from gptoss_train.convert.unbiased import RoundToBf16Unbiased
from gptoss_train.errors import UserError
from gptoss_train.model.spec import ModelSpec
from tests.convert.adapters import GATE_UP, export, save_adapter
from tests.convert.published import save_hf_mxfp4, tensors_in
from tests.support.adapted import AdaptedNoise

ADAPTED = ("qkv.weight", "out.weight", "head.weight")


def test_each_value_goes_to_one_of_its_two_neighbours_whatever_range_is_read():
    weights, name, draw = AdaptedNoise(), "layers.0.moe.gate_up", random.Random(0)
    exact = weights.tensors[name] = weights.tensors[name] * 1.001
    exact[0] = exact[0].bfloat16()
    spec = ModelSpec(weights).with_transforms(RoundToBf16Unbiased(frozenset([name])))
    rounded = spec.read(name, 0, exact.numel()).view_as(exact)
    assert torch.equal(rounded.bfloat16().float(), rounded) and torch.equal(rounded[0], exact[0])
    assert ((rounded - exact).abs() <= exact.abs() * 2**-7).all()
    edges = [0, *sorted(draw.choices(range(exact.numel()), k=6)), exact.numel()]
    assert torch.equal(torch.cat([spec.read(name, *span) for span in itertools.pairwise(edges)]), rounded.flatten())


@pytest.mark.parametrize("options", [{"format": "hf_mxfp4"}, {"precision": "bf16"}], ids=str)
def test_an_export_in_bf16_keeps_a_small_adapter_that_rounding_to_nearest_would_lose(tmp_path, options):
    release, adapter = save_hf_mxfp4(tmp_path / "release"), tmp_path / "adapter"
    save_adapter(adapter, release, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "lm_head"])

    def adapted(source, dtype=torch.float32):
        named = load_model(source, dtype=dtype).named_parameters()
        matrices = [x.detach().flatten() for name, x in named if name.endswith(ADAPTED)]
        return torch.cat(matrices).float()

    before = adapted(release)
    shrink = 1e-4 / (adapted(adapter) - before).std()
    tensors = {name: x * shrink if "lora_B" in name else x for name, x in tensors_in(adapter).items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    trained = adapted(adapter)
    export(adapter, tmp_path / "out", **options)

    def share_kept(after):
        return float((after - before) @ (trained - before) / (trained - before).square().sum())

    assert share_kept(trained.bfloat16().float()) < 0.6
    assert share_kept(adapted(tmp_path / "out")) == pytest.approx(1, abs=0.1)
    assert share_kept(adapted(adapter, torch.bfloat16)) == pytest.approx(1, abs=0.1)

    for precision in ("auto", "bf16"):
        export(adapter, tmp_path / precision, format="peft", precision=precision)
        assert share_kept(adapted(tmp_path / precision, torch.bfloat16)) == pytest.approx(1, abs=0.1)

    export(adapter, tmp_path / "merged")
    export(tmp_path / "merged", tmp_path / "converted", **options)
    assert adapted(tmp_path / "converted").equal(adapted(tmp_path / "out"))
    assert adapted(tmp_path / "merged", torch.bfloat16).equal(adapted(tmp_path / "out"))


def test_experts_that_an_earlier_export_merged_are_not_rounded_to_mxfp4_unscored(tmp_path):
    release = save_hf_mxfp4(tmp_path / "release")
    save_adapter(tmp_path / "adapter", release, target_modules=[], target_parameters=[GATE_UP])
    export(tmp_path / "adapter", tmp_path / "merged", shard_gib=1e-4)
    export(tmp_path / "merged", tmp_path / "bf16", precision="bf16")
    save_adapter(tmp_path / "second adapter", tmp_path / "merged", target_modules=["q_proj"])
    save_adapter(tmp_path / "retrained", tmp_path / "merged", target_modules=["q_proj"], modules_to_save=["experts"])

    cases = [
        ("merged", {"format": "hf_mxfp4"}),
        ("bf16", {"format": "hf_mxfp4"}),
        ("second adapter", {"format": "hf_mxfp4"}),
        ("retrained", {"format": "hf_mxfp4"}),
        ("release", {"format": "hf_mxfp4", "average_with": [str(tmp_path / "merged")]}),
    ]
    for source, options in cases:
        with pytest.raises(
            UserError, match=r"The experts of \S+(merged|bf16|second adapter|retrained) hold merged adapters"
        ):
            export(tmp_path / source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
