"""Metrics, against values computed by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadylearn import metrics
from steadylearn.errors import InputError
from steadylearn.evaluation.scores import curves, final_scores
from steadylearn.evaluation.trace import Counts, Trace


def make_trace(steps, tasks, correct_counts, class_sizes=(10, 10, 10)):
    """Return a trace with one class per task, one predictor, and identical validation and test splits."""
    tasks, classes = np.array(tasks), np.arange(len(class_sizes))
    total_counts = np.array(class_sizes) * (classes <= tasks[:, None])
    counts = Counts(np.array(steps), tasks, np.array(correct_counts)[:, None], total_counts)
    return Trace(["live"], classes.tolist(), classes, {"validation": counts, "test": counts})


# The first task starts at 0.1, which Eq. 2 of Soutif-Cormerais et al., as printed, would take as its minimum.
EXAMPLE_TRACE = make_trace(
    steps=[1, 2, 3, 4, 5, 6],
    tasks=[0, 0, 1, 1, 2, 2],
    correct_counts=[[1, 0, 0], [9, 0, 0], [3, 2, 0], [7, 5, 0], [4, 6, 2], [6, 7, 8]],
)


def test_curves_of_the_example_trace():
    actual = curves(EXAMPLE_TRACE, "live")
    np.testing.assert_allclose(actual.acc, [0.1, 0.9, 0.25, 0.6, 0.4, 0.7])
    np.testing.assert_allclose(actual.aaa, [0.1, 0.5, 1.25 / 3, 1.85 / 4, 2.25 / 5, 2.95 / 6])
    # The second task's minimum is its accuracy at its last evaluation, 0.5.
    np.testing.assert_allclose(actual.min_acc, [np.nan, np.nan, 0.3, 0.3, 0.4, 0.4])
    np.testing.assert_allclose(actual.wc_acc, [0.1, 0.9, 0.25, 0.4, 1 / 3, 1.6 / 3])
    assert final_scores(EXAMPLE_TRACE, "live")["rag"] == pytest.approx((0.7 - 1.6 / 3) / 0.7)


def test_aaa_is_weighted_by_batch_count_and_accuracy_pools_images():
    scores = final_scores(make_trace([3, 4], [0, 1], [[8, 0], [4, 30]], class_sizes=(10, 30)), "live")
    assert scores["validation_acc"] == pytest.approx(34 / 40)
    assert scores["aaa"] == pytest.approx((3 * 0.8 + 34 / 40) / 4)
    assert scores["wc_acc"] == pytest.approx((0.4 + 1) / 2)
    assert scores["rag"] == pytest.approx(0)  # Every task is at its minimum.


def test_undefined_metrics_are_none():
    single_task_scores = final_scores(make_trace([1], [0], [[0]], class_sizes=(10,)), "live")
    assert {key for key, value in single_task_scores.items() if value != 0} == {"min_acc", "rag", "fm", "bwt"}
    assert set(single_task_scores.values()) == {0, None}
    trace_without_images = make_trace([1, 2], [0, 1], [[0, 0]] * 2, class_sizes=(0, 0))
    assert set(final_scores(trace_without_images, "live").values()) == {None}
    assert metrics.forgetting([[0.5]]) is None
    assert metrics.backward_transfer([[0.5]]) is None


@given(evaluation_counts=st.lists(st.integers(1, 4), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_worst_case_accuracy_matches_its_definition(evaluation_counts, seed):
    tasks = np.repeat(np.arange(len(evaluation_counts)), evaluation_counts)
    accuracy = np.random.default_rng(seed).random((len(tasks), len(evaluation_counts)))
    last_evaluations = np.cumsum(evaluation_counts) - 1
    expected = []
    for evaluation, current_task in enumerate(tasks):
        minima = [
            accuracy[last_evaluations[task] : evaluation + 1, task].min() for task in range(current_task)
        ]
        expected.append(np.mean([*minima, accuracy[evaluation, current_task]]))
    np.testing.assert_allclose(metrics.worst_case_accuracy(accuracy, tasks), expected)


def test_trace_is_unchanged_by_write_and_read(tmp_path):
    EXAMPLE_TRACE.write(tmp_path / "trace.parquet")
    actual = Trace.read(tmp_path / "trace.parquet")
    np.testing.assert_equal(vars(actual.splits["validation"]), vars(EXAMPLE_TRACE.splits["validation"]))
    assert final_scores(actual, "live") == final_scores(EXAMPLE_TRACE, "live")


@pytest.mark.parametrize(
    ("task_count", "chance_forgetting", "learning_accuracy", "forgetting", "relative_forgetting", "transfer"),
    [
        (2, 25, 27.5, 5, 8.33, -5),
        (3, 20.83, 25, 7.5, 17.78, -7.5),
        (4, 18.06, 22.5, 10, 28.75, -10),
        (5, 16.04, 20, 12.5, 42, -12.5),
    ],
)
def test_accuracy_matrix_metrics(
    task_count, chance_forgetting, learning_accuracy, forgetting, relative_forgetting, transfer
):
    def compute_percentage(metric, matrix):
        return round(100 * metric(matrix), 2)

    chance_matrix = [[0.5 / seen_count] * seen_count for seen_count in range(1, task_count + 1)]
    assert compute_percentage(metrics.forgetting, chance_matrix) == chance_forgetting
    matrix = np.array([[0.35 - 0.05 * seen_count] * task_count for seen_count in range(1, task_count + 1)])
    assert compute_percentage(metrics.average_accuracy, matrix) == 35 - 5 * task_count
    assert compute_percentage(metrics.learning_accuracy, matrix) == learning_accuracy
    assert compute_percentage(metrics.forgetting, matrix) == forgetting
    assert compute_percentage(metrics.relative_forgetting, matrix) == relative_forgetting
    assert compute_percentage(metrics.backward_transfer, matrix) == transfer


@pytest.mark.parametrize("matrix", [[], [0.5, 0.4], [[0.5], [0.4]], [[50.0]]])
def test_invalid_matrix_is_rejected(matrix):
    with pytest.raises(InputError, match="matrix"):
        metrics.forgetting(matrix)


def test_recency_bias_is_the_fraction_of_earlier_images_predicted_as_the_last_task():
    assert metrics.recency_bias([[5, 1, 4], [2, 2, 6], [0, 0, 9]]) == 0.5
    assert metrics.recency_bias([[7]]) is None
    assert metrics.recency_bias([[5, 1, 4], [2, 2, 6]]) == 0.1
    with pytest.raises(InputError, match="a column for each"):
        metrics.recency_bias([[1], [2]])
