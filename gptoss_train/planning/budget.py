"""What a plan costs, and what a number of days would train."""

import textwrap
from collections.abc import Mapping

from gptoss_train.config.commands.plan import PlanConfig
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.stages import Stage
from gptoss_train.model.counts import Counts
from gptoss_train.planning.hardware import Cluster
from gptoss_train.planning.job import Job
from gptoss_train.planning.search import Plan, best_plan

_DAY = 86_400
_ENOUGH_TOKENS = 20  # for each parameter: the compute-optimal figure of Hoffmann et al. (2022), for dense models


def cost(seconds: float, ranks: int, price: float) -> str:
    hours = seconds / 3600 * ranks
    return f"{_amount(hours)} GPU hours, which cost {_amount(hours * price)} at {price:g} each"


def in_days(config: PlanConfig, plan: Plan, days: float) -> str:
    """With the overrides that stretch the recipe to so many days."""
    price, overrides = config.cluster.price_per_gpu_hour, []
    for work, count in zip(plan.passes, _steps(plan, days), strict=True):
        stage, key = work.stage, f"stages.{work.stage.name}"
        if not count:
            return f"{days:g} day(s) are too short for a step of {key}, with the stages in the recipe's proportions."
        by_tokens = config.stages[stage.name].tokens
        overrides.append(f"{key}.tokens={count * stage.batch_tokens}" if by_tokens else f"{key}.steps={count}")
        if stage.warmup_steps and stage.warmup_steps > count / 2:
            overrides.append(f"{key}.warmup_steps={stage.warmup_steps * count // stage.steps}")
    spent = f" That is {cost(days * _DAY, plan.cluster.ranks, price)}." if price else ""
    lead = f"In {days:g} day(s), that layout trains {_trained(plan, days)}.{spent}"
    return f"{textwrap.fill(f'{lead} With the stages in the same proportions:', 110)}\n  {' '.join(overrides)}"


def models_in_days(config: PlanConfig, stages: list[Stage], models: Mapping[str, ModelConfig], days: float) -> str:
    cluster = Cluster.of(config.cluster)
    lead = (
        f"Other models in {days:g} day(s), each in its best layout. With fewer than about {_ENOUGH_TOKENS} tokens "
        "for each active parameter, a smaller model usually ends at a lower loss."
    )
    lines = [textwrap.fill(lead, 110)]
    for name, model in models.items():
        job = Job.of(config, model, cluster.ranks, cluster.on_gpu, config.cluster.expert_imbalance)
        plan = best_plan(job, stages, cluster)
        lines.append(f"  model={name:<14}{_trained(plan, days) if plan else 'does not fit'}")
    return "\n".join(lines)


def _steps(plan: Plan, days: float) -> list[int]:
    return [int(work.stage.steps * days * _DAY / plan.total_seconds) for work in plan.passes]


def _trained(plan: Plan, days: float) -> str:
    tokens = sum(count * work.stage.batch_tokens for count, work in zip(_steps(plan, days), plan.passes, strict=True))
    shown = f"{_amount(tokens / 1e9)}B" if tokens >= 1e9 else f"{_amount(tokens / 1e6)}M"
    return f"{shown} tokens, {_amount(tokens / Counts.of(plan.job.model).active)} for each active parameter"


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
