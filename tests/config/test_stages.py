import pytest

from gptoss_train.config.model import RopeScaling
from gptoss_train.config.parallelism import BatchSplit
from gptoss_train.config.stages import StageConfig, resolve_stages


def resolve(*later, start=None):
    first = StageConfig(seq_len=4096, batch_tokens=2**22, tokens=1e9, steps=3, lr=1e-3)
    written = [first, *(StageConfig(steps=1, **fields) for fields in later)]
    return resolve_stages({str(number): stage for number, stage in enumerate(written)}, start, 2, False)


def test_tokens_win_over_steps_and_later_stages_inherit():
    first, second = resolve({"sequence_parallel": 8})
    assert (first.steps, first.sequence_parallel) == (239, 2)
    assert (second.seq_len, second.batch_tokens, second.lr, second.sequence_parallel) == (4096, 2**22, 1e-3, 8)


def test_yarn_is_measured_from_the_pretrained_length_and_outlives_its_stage():
    stages = resolve({"seq_len": 32_768}, {"seq_len": 131_072}, {"seq_len": 8192})
    assert [stage.rope.yarn_factor for stage in stages] == [1, 8, 32, 32]
    assert stages[-1].rope == RopeScaling(4096, 131_072, 32.0)


def test_a_longer_stage_on_plain_rope_counts_as_pretraining():
    assert resolve({"seq_len": 8192, "yarn_factor": 1}, {"seq_len": 65_536})[-1].rope == RopeScaling(8192, 65_536, 8.0)


def test_extended_weights_keep_their_rope():
    release = RopeScaling(4096, 131_072, 32.0)
    assert resolve(start=release)[0].rope == release


def test_every_row_is_assigned_once_and_all_groups_do_equal_work():
    for rows in range(1, 14):
        for groups in range(1, 6):
            for micro_rows in range(1, 5):
                assigned = [BatchSplit(rows, groups, micro_rows).round_robin(group) for group in range(groups)]
                numbers = [number for group in assigned for batch in group for number in batch if number is not None]
                assert sorted(numbers) == list(range(rows))
                assert len({tuple(map(len, group)) for group in assigned}) == 1


@pytest.mark.parametrize(
    ("own", "recompute", "layers", "expected"),
    [
        ({}, True, None, 24),
        ({}, True, 5, 5),
        ({}, False, 5, 0),
        ({"recompute": True}, False, 5, 5),
        ({"recompute_layers": 0}, True, 5, 0),
        ({"recompute_layers": 99}, True, 5, 24),
    ],
)
def test_a_stage_recomputes_its_own_number_of_layers_or_else_memorys(own, recompute, layers, expected):
    (stage,) = resolve_stages(
        {"only": StageConfig(seq_len=8, batch_tokens=8, steps=1, lr=1.0, **own)}, None, 1, recompute, layers
    )
    assert min(stage.recomputed_layers, 24) == expected
