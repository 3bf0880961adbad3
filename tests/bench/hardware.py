"""Measurements made up for a cluster of H100s, and the settings of a command."""

from dataclasses import replace

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from gptoss_train.cli.provenance import CONF_DIR
from gptoss_train.config.commands import BenchConfig
from gptoss_train.tools.bench.hardware_survey import (
    BETWEEN_NODES,
    NODE_REDUCTION,
    WITHIN_NODE,
    HardwareSurvey,
    Link,
    pairs_to_measure,
)


def h100s(node_count=1, per_node=8, **changes):
    """All healthy."""
    nodes = [list(range(node * per_node, (node + 1) * per_node)) for node in range(node_count)]
    rates = {WITHIN_NODE: 300e9, BETWEEN_NODES: 40e9}
    links = [Link(kind, list(pair), rates[kind]) for kind, pairs in pairs_to_measure(nodes).items() for pair in pairs]
    survey = HardwareSurvey(
        device="NVIDIA H100 80GB HBM3", on_gpu=True, bf16=True, description="", warning=None, nodes=nodes,
        hosts=[f"node{node}" for node in range(node_count) for _ in range(per_node)],
        capacity_bytes=85_000_000_000, host_bytes=2**40, peak_flops=989e12,
        matmul_flops=[650e12 + 1e12 * (rank % 8) for rank in range(node_count * per_node)], memory_rate=3e12,
        links=[*links, *(Link(NODE_REDUCTION, node, 350e9) for node in nodes)],
    )  # fmt: skip
    return replace(survey, **changes)


def compose(*overrides):
    ConfigStore.instance().store("train_schema", BenchConfig)
    ConfigStore.instance().store("bench_schema", BenchConfig)
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return OmegaConf.to_object(hydra.compose("bench", [*overrides, "run.dir=unused", "run.experiment=null"]))
