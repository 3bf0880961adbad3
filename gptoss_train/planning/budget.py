"""What a plan costs, and what a number of days would train."""

import textwrap
from collections.abc import Iterator, Mapping

from gptoss_train.config.commands.plan import PlanConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.model.counts import Counts
from gptoss_train.planning.job import Job
from gptoss_train.planning.search import Plan, best_plan

_DAY = 86_400
_ENOUGH_TOKENS = 20  # for each parameter: the compute-optimal figure of Hoffmann et al. (2022), for dense models


def cost(seconds: float, ranks: int, price: float) -> str:
    hours = seconds / 3600 * ranks
    return f"{_amount(hours)} GPU hours, which cost {_amount(hours * price)} at {price:g} each"


def in_days(config: PlanConfig, plan: Plan, presets: Mapping[str, ModelConfig]) -> Iterator[str]:
    """The paragraphs that answer `cluster.days`, for the model of `plan` and then for each preset."""
    days, price, cluster = config.cluster.days, config.cluster.price_per_gpu_hour, plan.cluster
    assert days
    steps, stages = _steps(plan, days), [work.stage for work in plan.passes]
    spent = f" That is {cost(days * _DAY, cluster.ranks, price)}." if price else ""
    if not all(steps):
        yield f"{days:g} day(s) are too short for a step of every stage, with the stages in the recipe's proportions."
        return
    lengths = (
        f"stages.{stage.name}.tokens={count * stage.batch_tokens}"
        if config.stages[stage.name].tokens
        else f"stages.{stage.name}.steps={count}"
        for stage, count in zip(stages, steps, strict=True)
    )
    lead = f"In {days:g} day(s), that layout trains {_trained(plan, days)}.{spent}"
    yield f"{textwrap.fill(f'{lead} With the stages in the same proportions:', 110)}\n  {' '.join(lengths)}"
    lines = []
    for name, model in presets.items():
        if model != plan.job.model:
            job = Job.of(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)
            other = best_plan(job, stages, cluster)
            lines.append(f"  model={name:<14}{_trained(other, days) if other else 'does not fit'}")
    if lines:
        lead = (
            f"Other models in the same time, each in its best layout. With fewer than about {_ENOUGH_TOKENS} tokens "
            "for each active parameter, a smaller model usually ends at a lower loss."
        )
        yield "\n".join([textwrap.fill(lead, 110), *lines])


def _steps(plan: Plan, days: float) -> list[int]:
    return [int(work.stage.steps * days * _DAY / plan.total_seconds) for work in plan.passes]


def _trained(plan: Plan, days: float) -> str:
    tokens = sum(count * work.stage.batch_tokens for count, work in zip(_steps(plan, days), plan.passes, strict=True))
    shown = f"{_amount(tokens / 1e9)}B" if tokens >= 1e9 else f"{_amount(tokens / 1e6)}M"
    return f"{shown} tokens, {_amount(tokens / Counts.of(plan.job.model).active)} for each active parameter"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
