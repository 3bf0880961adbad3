"""The learning rate of adapters."""

import pytest

import gptoss_train
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.loading.resolve import build_spec
from gptoss_train.model.spec import build_model
from gptoss_train.optim.optimizer import UpdateRule, make_update_rules


# Runs store the ratio unset, so a change to these values would change runs that have begun.
@pytest.mark.parametrize(
    ("overrides", "ratio"),
    [
        ([], 2),
        (["optimizer=muon", "lora.rank=64"], 2),
        (["lora.alpha=8"], 4),
        (["model=gpt_oss_20b"], 9.486833),
        (["model.hidden_size=512"], 4),
        (["model.hidden_size=512", "optimizer.base_width=128", "optimizer=muon"], 1),
        (["model.hidden_size=512", "optimizer.base_width=128", "optimizer.lora_lr_ratio=7"], 7),
    ],
)
def test_adapters_get_adamw_at_the_root_of_width_over_alpha_unless_a_ratio_is_stated(overrides, ratio):
    config = gptoss_train.compose(["lora.rank=8", *overrides])
    spec = build_spec(config.model, config)
    rules = make_update_rules(spec, config.optimizer)
    (rule,) = {rule for name, rule in rules.items() if "_lora." in name}
    assert rule == UpdateRule("adamw", pytest.approx(ratio), weight_decay=0)


def test_the_ratio_follows_the_width_of_init_from_and_holds_on_a_bare_resume(run, whole_run):
    def largest_b(step):
        parameters = build_model(Checkpoint(run.checkpoint(step))).named_parameters()
        return max(tensor.abs().max().item() for name, tensor in parameters if name.endswith("_lora.b"))

    # With both betas at 0, each step of Adam moves a value by the learning rate, whatever its gradient.
    sign_descent = ("optimizer.beta1=0", "optimizer.beta2=0")
    start = f"init_from={whole_run.checkpoint(4)}"
    run.train(start, *sign_descent, "lora.rank=2", "lora.alpha=1.5", "run.stop_at_step=1")
    run.train(start, "run.stop_at_step=2")

    first_lr, second_lr = (record["lr"] for record in run.records())
    ratio = 4  # the root of 24 / 1.5
    assert largest_b(1) == pytest.approx(ratio * first_lr, rel=1e-3)
    assert largest_b(2) == pytest.approx(ratio * (first_lr + second_lr), rel=1e-3)
