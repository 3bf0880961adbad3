"""The files of frozen weights, written and read by one process."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gptoss_train.checkpoint.manifest import CheckpointDamaged, FrozenFile, Manifest
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.errors import UserError
from gptoss_train.loading.inference import refuse_non_finite
from gptoss_train.model.packing import pack_stored
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import Freeze, ModelSpec
from gptoss_train.run import frozen_files
from gptoss_train.run.directory import RunDir
from tests.convert.published import BLOCKY, save_hf_mxfp4, stock_model
from tests.support.models import PLAIN, NoisyWeights

ALONE = SimpleNamespace(
    rank=0, size=1, broadcast=lambda value: value, gather=lambda value: [value],
    run_on_rank0=lambda work: work(), run_on_all_ranks=lambda work: work(),
)  # fmt: skip
FROZEN = ("experts", "embedding", "attention", "sinks")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return save_hf_mxfp4(tmp_path_factory.mktemp("release"))


def frozen_spec(weights):
    return pack_stored(ModelSpec(weights).with_transforms(Freeze(FROZEN)))


def store(spec, folder):
    run_dir = RunDir(folder)
    run_dir.checkpoints.mkdir(exist_ok=True)
    return frozen_files.store_frozen_weights(refuse_non_finite(spec), False, run_dir, ALONE, lambda _: None)


@pytest.mark.parametrize("seed", range(4))
def test_any_range_reads_as_in_the_source_wherever_files_and_chunks_are_cut(release, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(frozen_files, "FILE_BYTES", rng.randrange(2_000, 40_000))
    monkeypatch.setattr(frozen_files, "_READ_ELEMENTS", rng.randrange(1_000, 9_000))
    source = PublishedModel(release) if seed % 2 else NoisyWeights(BLOCKY)
    spec = frozen_spec(source)
    stored = store(spec, tmp_path)
    assert len(stored.packed) == (4 if seed % 2 else 0)
    assert not stored.find_damage()
    for name, declared in spec.declarations.items():
        assert (name in stored) == declared.frozen
        if not declared.frozen:
            continue
        for start, stop in [(0, declared.size), (0, 0), sorted(rng.choices(range(declared.size + 1), k=2))]:
            assert torch.equal(stored.read(name, start, stop), source.read(name, start, stop))
        if declared.is_packed:
            start, stop = sorted(rng.choices(range(declared.held_size + 1), k=2))
            assert torch.equal(stored.read_packed(name, start, stop), source.read_packed(name, start, stop))


def test_the_releases_weights_take_no_more_bytes_than_in_the_release(release, tmp_path):
    stored = store(frozen_spec(PublishedModel(release)), tmp_path)
    tensors = [tensor for file in stored.files for tensor in load_file(stored.locate(file.name)).values()]
    published = load_file(release / "model.safetensors")
    frozen = [tensor for name, tensor in published.items() if any(s in name for s in ("experts", "embed", "self_attn"))]
    assert sum(tensor.nbytes for tensor in tensors) == sum(tensor.nbytes for tensor in frozen)
    down = stock_model(release).model.layers[1].mlp.experts.down_proj
    assert torch.equal(stored.read("layers.1.moe.down", 0, down.numel()), down.flatten().float())


@pytest.mark.parametrize(("scale", "is_finite"), [(252, True), (253, False), (254, False), (255, False)])
def test_a_scale_that_overflows_or_stands_for_nan_is_refused(release, tmp_path, scale, is_finite):
    tensors = load_file(release / "model.safetensors")
    name = "model.layers.1.mlp.experts.down_proj"
    tensors[f"{name}_scales"][2, 5, 1] = scale
    tensors[f"{name}_blocks"][2, 5, 1, 0] = 7  # the largest value
    (source := tmp_path / "source").mkdir()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    (source / "config.json").write_text((release / "config.json").read_text())
    spec = frozen_spec(PublishedModel(source))
    if is_finite:
        assert store(spec, tmp_path).read("layers.1.moe.down", 0, 4 * 96 * 64).isfinite().all()
        return
    with pytest.raises(UserError, match=rf"{name}.* NaN"):
        store(spec, tmp_path)
    assert not list(RunDir(tmp_path).frozen.glob(".*"))
    scale_index = ((2 * 3 + 1) * 17 + 16) * 64 + 5  # expert 2, band 1, the row of scales, column 5
    with pytest.raises(UserError, match="NaN"):
        refuse_non_finite(spec).read("layers.1.moe.down", scale_index, scale_index + 1, PACKED)


def test_files_of_another_model_are_removed_and_those_of_the_same_are_not_written_again(tmp_path):
    spec = frozen_spec(NoisyWeights(BLOCKY))
    store(frozen_spec(NoisyWeights(replace(BLOCKY, num_local_experts=2))), tmp_path)
    folder = RunDir(tmp_path).frozen
    (folder / ".half.draft").write_text("left by a kill")
    (folder / "notes.txt").write_text("the user's")
    names = {file.name for file in store(spec, tmp_path).files}
    assert {path.name for path in folder.iterdir()} == names | {"notes.txt"}

    before = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}
    store(spec, tmp_path)
    assert {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()} == before


@pytest.mark.parametrize("suffix", ["", ".diverged-abc", ".damaged-abc"])
def test_files_stay_while_any_checkpoint_lists_them_or_may_do_so(tmp_path, suffix):
    run_dir = RunDir(tmp_path)
    listed, *others = store(frozen_spec(NoisyWeights(BLOCKY)), tmp_path).files
    (checkpoint := run_dir.checkpoints / f"step-00000001{suffix}").mkdir()
    (run_dir.checkpoints / "step-00000002.unfinished-abc").mkdir()
    (checkpoint / "manifest.json").write_text("{")
    run_dir.prune_frozen(in_use=[])
    assert len(list(run_dir.frozen.iterdir())) == 1 + len(others)

    (checkpoint / "manifest.json").write_text(Manifest(BLOCKY, PLAIN, {}, {}, [], frozen_files=[listed]).to_text())
    run_dir.prune_frozen(in_use=[others[0].name])
    assert {path.name for path in run_dir.frozen.iterdir()} == {listed.name, others[0].name}


def test_a_manifest_cannot_name_a_file_outside_the_folder():
    outside = FrozenFile("../../run.json", 1, "0" * 64, {}, is_packed=False)
    text = Manifest(BLOCKY, PLAIN, {}, {}, [], frozen_files=[outside]).to_text()
    assert json.loads(text)["frozen_files"][0]["name"] == "../../run.json"
    with pytest.raises(CheckpointDamaged):
        Manifest.parse(text.encode(), "here")
