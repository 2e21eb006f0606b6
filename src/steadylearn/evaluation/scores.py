"""A predictor's metric curves, final scores and task confusion, as pure functions of recorded counts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadylearn import metrics
from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.evaluation.trace import IntArray, Trace
from steadylearn.metrics import Curve

__all__ = ["Curves", "curves", "final_scores"]

# The accuracy-matrix metrics that are defined only if the stream has task boundaries.
_BOUNDARY_METRICS = {
    "la": metrics.learning_accuracy,
    "fm": metrics.forgetting,
    "rf": metrics.relative_forgetting,
    "bwt": metrics.backward_transfer,
}


@dataclass(frozen=True)
class Curves:
    """The metrics of one predictor, with one value per evaluation and NaN where undefined.

    Attributes:
        steps: The number of stream batches trained before each evaluation.
        task_accuracy: The accuracy per task, with shape (evaluations, tasks).
        acc: The accuracy on the pooled images of all started tasks.
        aaa: The average anytime accuracy.
        min_acc: The mean minimum accuracy of the completed tasks.
        wc_acc: The worst-case accuracy.
        rag: The relative accuracy gap.
    """

    steps: IntArray
    task_accuracy: Curve
    acc: Curve
    aaa: Curve
    min_acc: Curve
    wc_acc: Curve
    rag: Curve


def curves(trace: Trace, predictor: str, split: str = "validation") -> Curves:
    """Compute every continual-evaluation metric over time.

    Args:
        trace: The recorded counts.
        predictor: One of `trace.predictors`.
        split: "validation" or "test".

    Returns:
        The metrics after each evaluation on `split`.

    Raises:
        InputError: If `predictor` or `split` is not in `trace`.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder(tasks=[["cat", "dog"]])
        >>> recorder.record(1, 0, ["cat", "dog"], {"live": ["cat", "cat"]})
        >>> recorder.record(2, 0, ["cat", "dog"], {"live": ["cat", "dog"]})
        >>> curves(recorder.trace(), "live").aaa.tolist()
        [0.5, 0.75]
    """
    _check_predictor(trace, predictor)
    if split not in trace.splits:
        raise make_unknown_name_error("split", split, trace.splits)
    counts = trace.splits[split]
    correct_counts = counts.correct[:, trace.predictors.index(predictor)]
    task_accuracy = metrics.divide_or_nan(
        _sum_by_task(correct_counts, trace), _sum_by_task(counts.total, trace)
    )
    accuracy = metrics.divide_or_nan(correct_counts.sum(1), counts.total.sum(1))
    # A task's minimum starts at its boundary, which a blurry stream does not have.
    boundary_accuracy = np.full_like(task_accuracy, np.nan) if trace.blurry else task_accuracy
    worst_case_accuracy = metrics.worst_case_accuracy(boundary_accuracy, counts.tasks)
    # WC-ACC is an unweighted mean over tasks of any size, so RAG compares it with the same kind of mean.
    is_started = np.arange(task_accuracy.shape[1]) <= counts.tasks[:, None]
    mean_task_accuracy = task_accuracy.mean(1, where=is_started)
    return Curves(
        steps=counts.steps,
        task_accuracy=task_accuracy,
        acc=accuracy,
        aaa=metrics.average_anytime_accuracy(accuracy, counts.steps),
        min_acc=metrics.minimum_accuracy(boundary_accuracy, counts.tasks),
        wc_acc=worst_case_accuracy,
        rag=metrics.relative_accuracy_gap(mean_task_accuracy, worst_case_accuracy),
    )


def final_scores(trace: Trace, predictor: str) -> dict[str, float | None]:
    """Compute the metrics at the end of the stream, as `summary.json` stores them.

    Args:
        trace: The recorded counts.
        predictor: One of `trace.predictors`.

    Returns:
        "acc", "aa", "la", "fm", "rf" and "bwt" on the test set, and "validation_acc", "aaa", "min_acc",
        "wc_acc" and "rag" on the validation set. An undefined metric is None.

    Raises:
        InputError: If `predictor` is not in `trace`.

    Examples:
        >>> from steadylearn.evaluation.recording import TraceRecorder
        >>> recorder = TraceRecorder(tasks=[["cat", "dog"]])
        >>> recorder.record(1, 0, ["cat", "dog"], {"live": ["cat", "cat"]}, split="test")
        >>> scores = final_scores(recorder.trace(), "live")
        >>> scores["acc"], scores["aaa"]
        (0.5, None)
    """
    validation_curves, test_curves = curves(trace, predictor), curves(trace, predictor, "test")
    is_last_of_task = np.diff(trace.splits["test"].tasks, append=-1) != 0
    accuracy_matrix = test_curves.task_accuracy[is_last_of_task]
    # A trace from TraceRecorder may lack the test evaluations of some or all tasks.
    is_complete = (
        not trace.blurry
        and len(accuracy_matrix) == trace.task_count
        and not np.isnan(accuracy_matrix[-1]).any()
    )
    tasks_with_classes = np.unique(trace.class_tasks)
    return {
        "acc": metrics.get_final_value(test_curves.acc),
        "validation_acc": metrics.get_final_value(validation_curves.acc),
        "aaa": metrics.get_final_value(validation_curves.aaa),
        "min_acc": metrics.get_final_value(validation_curves.min_acc),
        "wc_acc": metrics.get_final_value(validation_curves.wc_acc),
        "rag": metrics.get_final_value(validation_curves.rag),
        "aa": metrics.get_final_value(accuracy_matrix[:, tasks_with_classes].mean(1)),
        **{
            key: metric(accuracy_matrix) if is_complete else None for key, metric in _BOUNDARY_METRICS.items()
        },
    }


def compute_task_confusion(
    confusion: pa.Table, trace: Trace, predictor: str, after: int | None = None
) -> IntArray:
    """Sum the class confusion counts at the end of task `after` (default: the last task) by task.

    Rows are the true tasks up to `after`; columns are the tasks of the predicted classes.
    """
    _check_predictor(trace, predictor)
    last_task = trace.task_count - 1
    after = last_task if after is None else after
    if not 0 <= after <= last_task:
        raise InputError(f"after must be a task index from 0 to {last_task}, got {after}.")
    rows = confusion.filter((pc.field("task") == after) & (pc.field("predictor") == predictor))
    true_tasks = trace.class_tasks[rows["class"].to_numpy()]
    predicted_tasks = trace.class_tasks[rows["predicted"].to_numpy()]
    task_confusion = np.zeros((after + 1, trace.task_count), np.int64)
    np.add.at(task_confusion, (true_tasks, predicted_tasks), rows["count"].to_numpy())
    return task_confusion


def compute_recency_bias(confusion: pa.Table, trace: Trace, predictor: str) -> float | None:
    """Return the final recency bias, or None if the last task has no class that could be predicted."""
    if trace.class_tasks.max() < trace.task_count - 1:
        return None
    return metrics.recency_bias(compute_task_confusion(confusion, trace, predictor))


def _check_predictor(trace: Trace, predictor: str) -> None:
    if predictor not in trace.predictors:
        raise make_unknown_name_error("predictor", predictor, trace.predictors)


def _sum_by_task(class_counts: IntArray, trace: Trace) -> IntArray:
    """Reduce (evaluations, classes) to (evaluations, tasks). A task without classes gets 0."""
    class_order = np.argsort(trace.class_tasks)
    task_offsets = np.searchsorted(trace.class_tasks[class_order], np.arange(trace.task_count + 1))
    cumulative_counts = np.pad(class_counts[:, class_order], ((0, 0), (1, 0))).cumsum(1)
    return np.diff(cumulative_counts[:, task_offsets])
