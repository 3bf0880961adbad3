import pytest

from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.training.stages import learning_rate


def rates(**fields):
    (stage,) = resolve_stages({"only": StageConfig(seq_len=8, batch_tokens=8, lr=1.0, **fields)}, None, 1, False)
    return [learning_rate(stage, done) for done in range(stage.steps)]


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.88284, 0.6, 0.31716]), ("wsd", [1, 1, 1, 0.6])],
)
def test_schedules_warm_up_and_decay_towards_the_floor(schedule, after_warmup):
    found = rates(steps=6, warmup=1 / 3, decay=1 / 3, final_lr_ratio=0.2, schedule=schedule)
    assert found == pytest.approx([0.5, 1, *after_warmup], abs=1e-5)


@pytest.mark.parametrize("warmup", [0, 0.05, 1])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "wsd"])
def test_a_stage_of_one_step_trains_at_the_full_rate(schedule, warmup):
    assert rates(steps=1, warmup=warmup, schedule=schedule, final_lr_ratio=0) == [1]


def test_warmup_steps_wins_over_the_share():
    assert rates(steps=5, warmup=1, warmup_steps=2, schedule="wsd", decay=0) == [0.5, 1, 1, 1, 1]
    assert rates(steps=2, warmup=1, warmup_steps=0, schedule="wsd", decay=0) == [1, 1]


def test_a_lengthened_stage_keeps_its_warmup_through_every_later_resume(run):
    def go_on(step, *overrides):
        return run.train(
            "stages.pretrain.decay=0", f"run.stop_at_step={step}", *(f"stages.pretrain.{each}" for each in overrides)
        )

    go_on(1, "steps=4", "warmup=0.5")
    assert "keeps the 2 step(s) of warm-up" in go_on(3, "steps=40", "warmup=0.5")
    go_on(4, "steps=40", "warmup=0.5")
    go_on(5, "steps=400", "warmup=0.1")
    go_on(6, "steps=400", "warmup=0.1", "warmup_steps=60")
    assert [row["lr"] / 1e-4 for row in run.records()] == pytest.approx([0.5, 1, 1, 1, 1, 0.1])
