import numpy as np
import pytest
from scipy import stats

from gptoss_train.evaluation.document_losses import confidence_interval


@pytest.mark.parametrize("count", [2, 3, 5, 20, 400, 100_000])
def test_single_values_get_students_interval(count):
    values = np.random.default_rng(count).normal(3, 2, count)
    want = stats.ttest_1samp(values, 0).confidence_interval()
    assert np.subtract(confidence_interval(values), values.mean()) == pytest.approx(
        np.subtract(want, values.mean()), rel=1e-4
    )


def test_groups_of_any_size_whose_values_move_together_cover_the_truth_19_times_in_20():
    draw = np.random.default_rng(0)

    def covers():
        counts = draw.integers(50, 150, 20)
        low, high = confidence_interval(counts * draw.normal(1, 0.5, 20), counts)
        return low < 1 < high

    assert np.mean([covers() for _ in range(1000)]) == pytest.approx(0.95, abs=0.02)


def test_one_group_or_a_lost_value_has_no_interval():
    assert confidence_interval([1.0]) is confidence_interval([1.0, np.nan]) is None
