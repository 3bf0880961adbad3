"""The rules for deleting and for taking checkpoints, over random histories of a run that trains nothing."""

import random
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch

from gptoss_train.checkpoint.manifest import WEIGHT, Manifest
from gptoss_train.checkpoint.store import ParamShard
from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.run.directory import DAMAGED_SUFFIX, RunDir, checkpoint_name, set_aside
from gptoss_train.run.mirror import Mirror
from gptoss_train.run.resume import find_newest_intact
from gptoss_train.run.saver import Saver
from gptoss_train.run.state import Health
from tests.data.corpora import flip
from tests.support.models import YARN

MODEL = ModelConfig(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=4)
SHARE = "rank-00000.safetensors"
NO_TOKENIZER = SimpleNamespace(save=lambda folder: None)
ALONE = SimpleNamespace(
    rank=0,
    size=1,
    broadcast=lambda value: value,
    gather=lambda value: [value],
    run_on_all_ranks=lambda work: work(),
    first_error=lambda error: error,
)


class SyntheticRun:
    """Every weight of a checkpoint is its step. The test's own record of each is in `saved`."""

    def __init__(self, root, rng):
        self.rng, self.root = rng, root
        self.folder = RunDir(root / "run")
        self.folder.checkpoints.mkdir(parents=True)
        self.folder.run_id()
        self.store = root / "store"
        self.keep, self.upload_keep = rng.randint(1, 3), rng.randint(1, 2)
        self.lengths = {"stage0": rng.randint(2, 6)}
        self.step = 0
        self.wrecked_from = None
        self.stores_health = rng.random() < 0.5  # or else it begins under an earlier release
        self.saved = {}  # by step, of the run's present course
        self.weights = {name: torch.zeros(each.size) for name, each in parameter_declarations(MODEL).items()}
        shares = [ParamShard(name, 0, len(value), {WEIGHT: value}) for name, value in self.weights.items()]
        self.saver = Saver(self.folder, shares, NO_TOKENIZER, self.keep, ALONE)

    @property
    def end(self):
        return sum(self.lengths.values())

    def save(self):
        if self.step == self.end:
            self.lengths[f"stage{len(self.lengths)}"] = self.rng.randint(2, 6)
        self.step = min(self.step + self.rng.randint(1, 2), self.end)
        self.stores_health = self.stores_health or self.rng.random() < 0.1
        for value in self.weights.values():
            value.fill_(self.step)
        self.saver.start(self.step, Manifest(MODEL, YARN, {}, self.training(), []))
        assert self.saver.finish().error is None
        is_sound = self.wrecked_from is None
        self.saved[self.step] = SimpleNamespace(
            is_sound=is_sound,
            ends_stage=is_sound and self.step == self.end,
            is_whole=True,
            lengths=dict(self.lengths),
            wrecked_from=self.wrecked_from,
        )
        if self.step == self.end:
            self.roll_back()

    def training(self):
        stage = list(self.lengths)[-1]
        losses = {"since": 0}
        health = Health([self.step - 1])
        if self.wrecked_from:
            losses |= {"rising_from": self.wrecked_from + 1, "high_from": self.wrecked_from + 1, "wild_in_a_row": 1}
            health = Health([self.wrecked_from - 1], "the loss is high")
        stage_step = self.step - self.end + self.lengths[stage]
        settings = {"init_from": None}
        for name, steps in self.lengths.items():
            settings |= {f"stages.{name}.steps": steps, f"stages.{name}.warmup": 0, f"stages.{name}.yarn_factor": 1}
        training = {
            "progress": {"step": self.step, "stage": stage, "stage_step": stage_step, "losses": losses},
            "history": {
                "stages": list(self.lengths),
                "settings": settings,
                "streams": {},
            },
            "start": None,
        }
        return training | ({"health": asdict(health)} if self.stores_health else {})

    def prune(self):
        self.folder.prune(self.keep)

    def lengthen(self):
        self.lengths[list(self.lengths)[-1]] += self.rng.randint(1, 4)

    def wreck(self):
        self.wrecked_from = self.wrecked_from or self.step + 1

    def roll_back(self):
        if self.wrecked_from:
            self.folder.roll_back(self.wrecked_from)
            self.resume()

    def damage(self):
        """Cut a file of any checkpoint short, or change one byte of the newest. The job is then launched again."""
        if not (saves := self.folder.saved_checkpoints()):
            return
        step = self.rng.choice([max(saves), *saves])
        content = (saves[step] / SHARE).read_bytes()
        is_changed = step == max(saves) and self.rng.random() < 0.5
        (saves[step] / SHARE).write_bytes(content[:-1] + b"\x01" * is_changed)
        self.saved[step].is_whole = False
        self.check_taken(str(self.folder.path), {step: self.saved[step] for step in saves})
        self.resume()

    def resume(self):
        checkpoint, faults = find_newest_intact(self.folder, ALONE)
        whole = [step for step in self.folder.saved_checkpoints() if self.saved[step].is_whole]
        set_aside(faults, DAMAGED_SUFFIX)
        self.step = max(whole, default=0)
        self.folder.mark_undone(self.step + 1)  # as a restore does if the store's copies are damaged too
        assert self.step == (step_of(checkpoint) if checkpoint else 0)
        self.saved = {step: each for step, each in self.saved.items() if step <= self.step}
        self.lengths = dict(self.saved[self.step].lengths) if checkpoint else {"stage0": 4}
        self.wrecked_from = self.saved[self.step].wrecked_from if checkpoint else None

    def upload(self):
        if not all(self.saved[step].is_whole for step in self.folder.saved_checkpoints()):
            return
        before = self.uploaded()
        mirror = Mirror(f"file://{self.store}", self.upload_keep, self.folder, lambda text: None, lambda sizes: None)
        mirror.sync()
        mirror.close()
        wanted = self.must_survive({*before, *self.folder.saved_checkpoints()})
        assert wanted <= self.uploaded()
        if self.step:
            self.check_taken(f"file://{self.store}", {step: self.saved.get(step) for step in self.uploaded()})

    def uploaded(self):
        return {int(path.parent.name[5:]) for path in self.store.glob("checkpoints/*/manifest.json")}

    def must_survive(self, steps):
        sound = [step for step in steps if step in self.saved and self.saved[step].is_sound]
        sound = sorted(step for step in sound if self.saved[step].is_whole)
        return {*sound[-1:], *(step for step in sound if self.saved[step].ends_stage)}

    def check_taken(self, source, saved):
        """A command gets the newest checkpoint, or a refusal that names it."""
        newest = max(saved)
        if saved[newest].is_whole and saved[newest].is_sound:
            assert step_of(open_source(source, self.root / "cache")) == newest
        else:
            with pytest.raises(UserError, match=checkpoint_name(newest)):
                open_source(source, self.root / "cache")


def step_of(checkpoint):
    return int(checkpoint.read("norm.weight", 0, 1))


@pytest.mark.parametrize("seed", range(12))
def test_stage_ends_and_the_last_sound_checkpoint_survive_and_no_other_is_taken(tmp_path, seed):
    rng = random.Random(seed)
    run = SyntheticRun(tmp_path, rng)
    actions = [run.save] * 8 + [run.prune, run.lengthen, run.wreck, run.roll_back, run.upload, run.upload, run.damage]
    for _ in range(50):
        before = set(run.folder.saved_checkpoints())
        rng.choice(actions)()
        saves = run.folder.saved_checkpoints()
        assert run.must_survive({*before, *saves}) <= set(saves)
        extra = [step for step in saves if run.saved[step].is_whole and not run.saved[step].ends_stage]
        assert len(extra) <= run.keep + (2 if run.keep == 3 else 1), "pruning goes on"
        if saves:
            run.check_taken(str(run.folder.path), {step: run.saved[step] for step in saves})


def test_a_long_rise_under_the_default_keep_survives_a_changed_byte_in_the_last_sound_checkpoint(tmp_path):
    run = SyntheticRun(tmp_path, random.Random(5))
    run.lengths = {"stage0": 100}
    assert run.keep == 3
    for number in range(9):
        if number == 4:
            *_, reserve, last_sound = run.folder.saved_checkpoints()
            flip(run.folder.saved_checkpoints()[last_sound] / SHARE)
            run.wreck()
        run.save()
    run.folder.roll_back(run.wrecked_from)
    assert step_of(find_newest_intact(run.folder, ALONE)[0]) == reserve


def test_an_upload_that_lacks_the_end_of_its_run_is_not_taken_for_the_whole(tmp_path):
    run = SyntheticRun(tmp_path, random.Random(0))
    run.save()
    run.folder.evaluations_file.write_text('{"step": 9, "moment": "end", "loss": 2.0, "tokens": 5}\n')
    with pytest.raises(UserError, match=rf"step-00000009 is missing.*give file://\S+{checkpoint_name(run.step)}"):
        run.upload()
