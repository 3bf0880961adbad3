"""A run whose frozen weights are stored once: moved, copied, branched, uploaded and damaged."""

import contextlib
import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open

import gptoss_train
from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.errors import UserError
from gptoss_train.run import frozen_files
from tests.convert.published import BLOCKY, save_hf_mxfp4, small_tokenizer, stock_model
from tests.support.faults import LONG, wrecked_at
from tests.support.models import PLAIN
from tests.support.runs import TinyRun, command, thorough
from tests.training.launches import LAYOUTS, goes_on, launch

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = ["lora.rank=2", "freeze=[embedding,sinks]", "checkpoint.every_steps=1"]


def save_release(folder):
    tokenizer = small_tokenizer()
    tokenizer.save(save_hf_mxfp4(folder, replace(BLOCKY, vocab_size=tokenizer.size), replace(PLAIN, length=32)))
    return folder


@pytest.fixture(scope="module")
def trained(ranks, corpus_file, tmp_path_factory):
    """A finished run with its upload, and both as they were after step 2. The release that it began with is gone."""
    root = tmp_path_factory.mktemp("frozen")
    run = TinyRun(ranks, corpus_file, root / "run")
    release = save_release(root / "release")
    run.train(f"init_from={release}", *SETTINGS, f"checkpoint.upload=file://{root}/store", "run.stop_at_step=2")
    shutil.copytree(run.dir, root / "early", symlinks=True)
    shutil.copytree(root / "store", root / "early_store")
    release.rename(root / "moved_release")
    goes_on(run)
    return run


@pytest.fixture
def early(trained, run):
    shutil.copytree(trained.dir.with_name("early"), run.dir, symlinks=True)
    return run


@pytest.fixture
def store(trained, tmp_path):
    return shutil.copytree(trained.dir.with_name("early_store"), tmp_path / "store")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user_cache"))


def frozen_paths(folder):
    return sorted((folder / "checkpoints/frozen").iterdir())


def identities(folder):
    """They change if a file is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in frozen_paths(folder)}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def weights(source):
    return torch.cat([tensor.flatten() for tensor in gptoss_train.load_model(str(source)).state_dict().values()])


def takes_step_3(run, trained, *overrides, **options):
    out = goes_on(run, "checkpoint.upload=null", *overrides, "run.stop_at_step=3", **options)
    assert run.curve()[-1] == trained.curve()[2]
    assert torch.equal(weights(run.dir), weights(trained.checkpoint(3)))
    return out


def test_checkpoints_hold_what_is_trained_and_share_the_rest_with_the_releases_values(trained):
    manifests = [Manifest.read(trained.checkpoint(step)) for step in range(1, 8)]
    assert all(manifest.frozen_files == manifests[0].frozen_files for manifest in manifests)
    assert sorted(file.name for file in manifests[0].frozen_files) == [path.name for path in frozen_paths(trained.dir)]
    with safe_open(trained.checkpoint(7) / "rank-00000.safetensors", "pt") as file:
        assert {key.partition("/")[2] for key in file.keys()} == manifests[-1].optimizer_state.keys()  # noqa: SIM118

    checkpoint, release = Checkpoint(trained.checkpoint(7)), stock_model(trained.dir.with_name("moved_release"))
    assert checkpoint.packed == {f"layers.{layer}.moe.{matrix}" for layer in (0, 1) for matrix in ("gate_up", "down")}
    for name, published in [
        ("layers.1.moe.down", release.model.layers[1].mlp.experts.down_proj),
        ("embedding.weight", release.model.embed_tokens.weight),
    ]:
        assert torch.equal(checkpoint.read(name, 0, published.numel()), published.flatten().float())
    sinks = [pytest.approx(layer.self_attn.sinks.tolist(), abs=1e-5) for layer in release.model.layers]
    assert [row["sinks"] for row in trained.records() if "sinks" in row][-1] == sinks


def test_a_moved_run_resumes_with_its_adapters_and_writes_no_frozen_file_again(trained, early):
    before = identities(early.dir)
    assert "Changed" not in takes_step_3(early, trained)
    assert identities(early.dir) == before


@pytest.mark.parametrize("change", ["lora.rank=4", "lora.rank=null", "lora.roles=[attention]"])
def test_a_resume_may_not_change_the_adapters(early, change):
    error = launch(early, "checkpoint.upload=null", change)["error"]
    assert f"would rewrite its past: {change.partition('=')[0]} (" in error


@pytest.mark.thorough
def test_every_layout_reuses_the_files_and_would_have_written_the_same(trained, early):
    before = identities(early.dir)
    for step, (count, layout) in enumerate(LAYOUTS, 3):
        reset = ["parallel.expert=1"] if "parallel.expert=2" not in layout else []
        goes_on(early, "checkpoint.upload=null", *reset, *layout, f"run.stop_at_step={step}", count=count)
    assert identities(early.dir) == before
    assert [row[2] for row in early.curve()] == pytest.approx([row[2] for row in trained.curve()[:6]], rel=1e-5)

    other = replace(early, dir=early.dir.with_name("other"))
    count, layout = LAYOUTS[1]
    release = trained.dir.with_name("moved_release")
    other.train(f"init_from={release}", *SETTINGS, *layout, "precision=bf16", "run.stop_at_step=1", count=count)
    assert identities(other.dir).keys() == before.keys()


def test_one_checkpoint_opens_alone_if_its_link_was_followed_and_else_says_what_to_copy(trained, tmp_path):
    whole = shutil.copytree(trained.checkpoint(7), tmp_path / "a/whole")
    assert torch.equal(weights(whole), weights(trained.dir))
    lone = shutil.copytree(trained.checkpoint(7), tmp_path / "b/lone", symlinks=True)
    with pytest.raises(UserError, match=f"checkpoints/frozen. Copy that folder to {tmp_path}/b/frozen"):
        weights(lone)
    shutil.copytree(trained.dir / "checkpoints/frozen", tmp_path / "b/frozen")
    assert torch.equal(weights(lone), weights(trained.dir))


@pytest.mark.parametrize("links", ["followed", thorough("dropped"), thorough("followed, and only checkpoints copied")])
def test_a_copy_of_the_run_resumes_and_prunes(trained, run, links):
    shutil.copytree(trained.dir.with_name("early"), run.dir)
    for step in (1, 2) if links == "dropped" else ():
        shutil.rmtree(run.checkpoint(step) / "frozen")
    if "only" in links:
        shutil.rmtree(run.dir / "checkpoints/frozen")
    goes_on(run, "checkpoint.upload=null", "checkpoint.keep=1")
    assert run.saved_steps() == [4, 7]
    assert torch.equal(weights(run.dir), weights(trained.dir))


@contextlib.contextmanager
def no_links():
    refusal = OSError(errno.EPERM, os.strerror(errno.EPERM))
    with mock.patch("os.link", side_effect=refusal), mock.patch("os.symlink", side_effect=refusal):
        yield


@pytest.mark.parametrize("fault", [None, thorough(no_links)])
def test_a_branch_outlives_its_parent(trained, early, fault):
    branch = replace(early, dir=early.dir.with_name("branch"))
    goes_on(branch, f"resume_from={early.dir}", "run.stop_at_step=3", fault=fault)
    assert (identities(branch.dir) == identities(early.dir)) == (fault is None)
    shutil.rmtree(early.dir)
    assert torch.equal(weights(branch.dir), weights(trained.checkpoint(3)))


def test_a_run_that_starts_from_another_links_the_files_that_are_the_same_and_no_others(trained, early):
    """The experts go on with their adapters. Attention's are merged, so its frozen values differ."""
    child = replace(early, dir=early.dir.with_name("child"))
    settings = ["lora.rank=2", "lora.roles=[experts]", "freeze=[attention]", "run.stop_at_step=1"]
    child.train(f"init_from={early.dir}", *settings)
    linked = {name for name, _ in identities(child.dir).items() & identities(early.dir).items()}
    files = Manifest.read(child.checkpoint(1)).frozen_files
    assert all((file.name in linked) == ("moe" in next(iter(file.ranges))) for file in files)

    name = "layers.0.attention.qkv.weight"
    merged = gptoss_train.load_model(early.dir).state_dict()[name]
    shutil.rmtree(early.dir)
    assert torch.equal(gptoss_train.load_model(child.dir).state_dict()[name], merged)


def test_an_older_format_goes_on_and_then_stores_its_frozen_weights_once(run):
    shutil.copytree(FIXTURES / "run_v5", run.dir)
    overrides = json.loads((run.dir / "expected.json").read_text())["overrides"]
    run.train(*overrides, f"data.paths=['{FIXTURES / 'run_v1/texts.jsonl'}']", "checkpoint.every_steps=1")
    (file,) = Manifest.read(run.checkpoint(7)).frozen_files
    assert Manifest.read(run.checkpoint(6)).frozen_files == [file]
    old, new = (Checkpoint(run.checkpoint(step)).read("embedding.weight", 0, 264 * 16) for step in (5, 7))
    assert torch.equal(old, new)


@contextlib.contextmanager
def wrecked_and_written_once():
    real, written = frozen_files.write_tensor_file, []

    def write(*arguments):
        written.append(real(*arguments))
        assert len(set(written)) == len(written)
        return written[-1]

    with wrecked_at([6]), mock.patch.object(frozen_files, "write_tensor_file", write):
        yield


@pytest.mark.thorough
@pytest.mark.parametrize(("every_steps", "target"), [(2, "it"), (99, "its start")])
def test_a_rollback_writes_nothing_again(run, every_steps, target):
    settings = [*LONG, "freeze=[experts]", "guard.max_rollbacks=1", f"checkpoint.every_steps={every_steps}"]
    assert f"rolls back to {target}" in run.train(*settings, fault=[wrecked_and_written_once])
    assert weights(run.dir).isfinite().all()


# Faults


@contextlib.contextmanager
def disk_full():
    real = frozen_files.write_tensor_file

    def write(path, *rest):
        is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        return real(Path("/dev/full") if is_last_rank else path, *rest)

    with mock.patch.object(frozen_files, "write_tensor_file", write):
        yield


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_fails_before_the_first_step_and_leaves_a_folder_that_any_run_can_take(run):
    error = run.refusal("freeze=[experts,embedding]", count=2, fault=[disk_full])
    assert "frozen weights cannot be written" in error and os.strerror(errno.ENOSPC) in error
    assert len(frozen_paths(run.dir)) == 1 and not (run.dir / "metrics.jsonl").exists()
    run.train("run.stop_at_step=1")
    assert not frozen_paths(run.dir)


@pytest.mark.parametrize("harm", [flip_a_bit, thorough(Path.unlink)])
def test_damage_is_named_and_costs_no_checkpoint(early, harm):
    harm(path := frozen_paths(early.dir)[1])
    before = early.snapshot()
    error = launch(early, "checkpoint.upload=null")["error"]
    assert f"The frozen weights are damaged: {path} " in error and "No checkpoint was changed" in error
    assert early.snapshot() == before
    with pytest.raises(UserError, match=f"damaged: {path} "):
        weights(early.dir)


def test_damage_is_repaired_from_the_upload(trained, early, store):
    flip_a_bit(path := frozen_paths(early.dir)[0])
    out = takes_step_3(early, trained, f"checkpoint.upload=file://{store}")
    assert f"{path} does not match its checksum. It is replaced from file://{store}" in out


@pytest.mark.thorough
def test_damage_is_repaired_from_another_checkpoints_copy(trained, run):
    shutil.copytree(trained.dir.with_name("early"), run.dir)
    shared = frozen_paths(run.dir)[0]
    flip_a_bit(shared)
    flip_a_bit(run.checkpoint(2) / "frozen" / shared.name)
    assert f"replaced from {run.checkpoint(1)}" in takes_step_3(run, trained)


class ReadAndRemove:
    """A callback that notes a frozen weight, and then removes the run's frozen files."""

    def on_step(self, run, metrics):
        metrics["down"] = run.weight("layers.1.moe.down")[2, 3]
        shutil.rmtree(run.dir / "checkpoints/frozen")


def test_a_run_that_loses_its_files_saves_and_fails_and_then_makes_them_again_from_init_from(trained, run):
    release = trained.dir.with_name("moved_release")
    callback = f"callbacks.c._target_={__name__}.ReadAndRemove"
    error = run.refusal(f"init_from={release}", *SETTINGS, callback, "run.stop_at_step=1")
    assert "Step 1 is saved, but its frozen weights are damaged" in error
    assert run.records()[0]["down"] == stock_model(release).model.layers[1].mlp.experts.down_proj[2, 3].tolist()
    assert "whole again" in takes_step_3(run, trained, "callbacks.c=null")


# Uploads


def test_the_upload_has_each_file_once_and_as_it_was_first_sent(trained):
    store, early_store = trained.dir.with_name("store"), trained.dir.with_name("early_store")
    sent = {path.name: path.stat().st_mtime_ns for path in store.rglob("frozen/*")}
    assert sent == {path.name: path.stat().st_mtime_ns for path in frozen_paths(early_store)}
    assert sorted(sent) == [path.name for path in frozen_paths(trained.dir)]
    assert list(store.rglob("frozen")) == [store / "checkpoints/frozen"]
    assert max(sent.values()) <= min(path.stat().st_mtime_ns for path in store.rglob("manifest.json"))


def test_a_lost_run_comes_back_whole_and_the_upload_is_pruned_of_all_but_what_it_needs(trained, run, store):
    (store / f"checkpoints/frozen/{'0' * 32}.safetensors").write_text("of a run that never saved")
    goes_on(run, f"checkpoint.upload=file://{store}", "checkpoint.upload_keep=1", "checkpoint.keep=1")
    assert run.curve() == trained.curve()
    assert sorted(path.parent.name[-1] for path in store.rglob("manifest.json")) == ["4", "7"]
    assert identities(store).keys() == identities(run.dir).keys() == identities(trained.dir).keys()
    assert torch.equal(weights(f"file://{store}"), weights(trained.dir))


@pytest.mark.parametrize("part", ["", "/checkpoints", "/checkpoints/step-00000002", "/checkpoints/step-00000002/"])
def test_a_url_opens_whole(trained, store, part):
    assert torch.equal(weights(f"file://{store}{part}"), weights(trained.checkpoint(2)))


def test_a_url_opens_whole_if_a_run_or_a_lone_checkpoint_was_copied_there(trained, tmp_path):
    lone = shutil.copytree(trained.checkpoint(7), tmp_path / "lone")
    for place in (lone, trained.dir, trained.checkpoint(7)):
        assert torch.equal(weights(f"file://{place}"), weights(trained.dir))


@pytest.mark.thorough
def test_a_url_serves_as_a_parent_as_a_start_and_for_evaluation(trained, run, store, tmp_path):
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    goes_on(run, f"resume_from=file://{store}/checkpoints/step-00000002", cache, "run.stop_at_step=3", count=2)
    child = replace(run, dir=run.dir.with_name("child"))
    child.train(f"init_from=file://{store}", *SETTINGS, cache, "run.stop_at_step=1")
    arguments = [f"source=file://{store}", f"out={tmp_path / 'out'}"]
    assert run.ranks(1, command, name="export", arguments=arguments)[0]["error"] is None
    for folder in (store, tmp_path / "cache/fetched"):
        shutil.rmtree(folder)
    assert torch.allclose(weights(run.dir), weights(trained.checkpoint(3)), atol=1e-5)
    assert identities(child.dir).keys() == identities(trained.dir).keys()
    Checkpoint(child.checkpoint(1)).verify()


def test_damage_in_the_upload_is_named_and_the_run_folder_mends_it(trained, early, store):
    upload = f"checkpoint.upload=file://{store}"
    goes_on(early, upload, "run.stop_at_step=2")
    changed, lost, *_ = frozen_paths(store)
    flip_a_bit(changed)
    with pytest.raises(UserError, match=f"damaged: file://{changed} does not match"):
        weights(f"file://{store}")
    lost.unlink()
    with pytest.raises(UserError, match=f"damaged: file://{lost} is missing"):
        weights(f"file://{store}")
    goes_on(early, upload, "run.stop_at_step=2")
    assert torch.equal(weights(f"file://{store}"), weights(early.dir))


@pytest.mark.thorough
def test_a_restore_from_a_damaged_upload_is_refused_and_sets_nothing_aside_there(run, store):
    flip_a_bit(frozen_paths(store)[0])
    for _ in range(2):
        assert "Neither checkpoint.upload nor init_from" in launch(run, f"checkpoint.upload=file://{store}")["error"]
    assert len(list(store.rglob("manifest.json"))) == 2 and run.saved_steps() == [2]
