"""Continual-learning metrics as pure functions. Importing this module does not import PyTorch.

All values are fractions in [0, 1]. An undefined value is None, or NaN inside a curve.

`matrix[k][j]` is the accuracy on task j after training on task k. Entries with j > k are ignored and may be
omitted. A curve has one value per evaluation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steadylearn.errors import InputError

__all__ = [
    "average_accuracy",
    "average_anytime_accuracy",
    "backward_transfer",
    "forgetting",
    "learning_accuracy",
    "minimum_accuracy",
    "recency_bias",
    "relative_accuracy_gap",
    "relative_forgetting",
    "worst_case_accuracy",
]

type Curve = NDArray[np.float64]
type AccuracyMatrix = Sequence[Sequence[float | None]] | NDArray[Any]


def average_accuracy(matrix: AccuracyMatrix) -> float | None:
    """Compute the mean accuracy over all tasks after training on the last task.

    Args:
        matrix: `matrix[k][j]` is the accuracy on task j after task k.

    Returns:
        The mean of the last row, or None if that row has an undefined entry.

    Raises:
        InputError: If `matrix` is empty, lacks an entry with j <= k, or has a value outside [0, 1].

    Examples:
        >>> average_accuracy([[1.0], [0.5, 0.75]])
        0.625
    """
    return _compute_mean(_parse_accuracy_matrix(matrix)[-1])


def learning_accuracy(matrix: AccuracyMatrix) -> float | None:
    """Compute the mean accuracy on each task immediately after training on it.

    Args:
        matrix: `matrix[k][j]` is the accuracy on task j after task k.

    Returns:
        The mean of the diagonal, or None if the diagonal has an undefined entry.

    Raises:
        InputError: If `matrix` is empty, lacks an entry with j <= k, or has a value outside [0, 1].

    Examples:
        >>> learning_accuracy([[1.0], [0.5, 0.75]])
        0.875
    """
    return _compute_mean(_parse_accuracy_matrix(matrix).diagonal())


def forgetting(matrix: AccuracyMatrix) -> float | None:
    """Compute the mean of (maximum accuracy - final accuracy) over all tasks but the last.

    The maximum includes the final accuracy, so the result is never negative.

    Args:
        matrix: `matrix[k][j]` is the accuracy on task j after task k.

    Returns:
        The mean difference, or None if there is one task or a required entry is undefined.

    Raises:
        InputError: If `matrix` is empty, lacks an entry with j <= k, or has a value outside [0, 1].

    Examples:
        >>> forgetting([[1.0], [0.5, 0.75]])
        0.5
    """
    accuracy = _parse_accuracy_matrix(matrix)
    return _compute_mean((accuracy.max(0) - accuracy[-1])[:-1])


def relative_forgetting(matrix: AccuracyMatrix) -> float | None:
    """Compute the mean of (1 - final accuracy / maximum accuracy) over all tasks.

    The last task contributes 0. An earlier task with a maximum accuracy of 0 contributes 1.

    Args:
        matrix: `matrix[k][j]` is the accuracy on task j after task k.

    Returns:
        The mean relative decrease, or None if a required entry is undefined.

    Raises:
        InputError: If `matrix` is empty, lacks an entry with j <= k, or has a value outside [0, 1].

    Examples:
        >>> relative_forgetting([[1.0], [0.5, 0.75]])
        0.25
    """
    accuracy = _parse_accuracy_matrix(matrix)
    max_accuracy = accuracy.max(0)
    relative_decrease = 1 - accuracy[-1] / np.where(max_accuracy == 0, 1, max_accuracy)
    return _compute_mean(np.append(relative_decrease[:-1], 0))


def backward_transfer(matrix: AccuracyMatrix) -> float | None:
    """Compute the mean of (final accuracy - accuracy after the task) over all tasks but the last.

    Args:
        matrix: `matrix[k][j]` is the accuracy on task j after task k.

    Returns:
        The mean difference, in [-1, 1], or None if there is one task or a required entry is undefined.

    Raises:
        InputError: If `matrix` is empty, lacks an entry with j <= k, or has a value outside [0, 1].

    Examples:
        >>> backward_transfer([[1.0], [0.5, 0.75]])
        -0.5
    """
    accuracy = _parse_accuracy_matrix(matrix)
    return _compute_mean((accuracy[-1] - accuracy.diagonal())[:-1])


def recency_bias(confusion: ArrayLike) -> float | None:
    """Compute the fraction of earlier tasks' images that are predicted as a class of the last task.

    Args:
        confusion: `confusion[i][j]` is the number of images of task i predicted as a class of task j. The
            last row defines the last task; there may be more columns than rows.

    Returns:
        The fraction, or None if the earlier tasks have no images.

    Raises:
        InputError: If `confusion` is not a 2-D array of non-negative counts with a column for each row.

    Examples:
        >>> recency_bias([[6, 2], [0, 8]])
        0.25
    """
    confusion_counts = np.asarray(confusion, np.float64)
    if confusion_counts.ndim != 2 or not 0 < len(confusion_counts) <= confusion_counts.shape[1]:
        raise InputError(
            f"confusion must be 2-D with a column for each row, got shape {confusion_counts.shape}."
        )
    if not (confusion_counts >= 0).all():
        raise InputError(f"confusion must contain non-negative counts, got {confusion_counts.min()}.")
    earlier_rows = confusion_counts[:-1]
    if not earlier_rows.any():
        return None
    return float(earlier_rows[:, len(earlier_rows)].sum() / earlier_rows.sum())


def average_anytime_accuracy(accuracy: ArrayLike, steps: ArrayLike) -> Curve:
    """Compute the average anytime accuracy (AAA) after each evaluation.

    Args:
        accuracy: The accuracy at each evaluation.
        steps: The number of batches trained before each evaluation.

    Returns:
        The running mean of `accuracy`, each value weighted by the batches since the previous evaluation.

    Examples:
        >>> average_anytime_accuracy([1.0, 0.5], steps=[3, 4]).tolist()
        [1.0, 0.875]
    """
    batch_counts = np.diff(steps, prepend=0)
    weighted_accuracy = np.where(batch_counts > 0, batch_counts * np.asarray(accuracy, np.float64), 0)
    return divide_or_nan(weighted_accuracy.cumsum(), steps)


def minimum_accuracy(task_accuracy: ArrayLike, tasks: ArrayLike) -> Curve:
    """Compute min-ACC after each evaluation.

    Args:
        task_accuracy: `task_accuracy[e][j]` is the accuracy on task j at evaluation e.
        tasks: The index of the current task at each evaluation.

    Returns:
        The mean, over completed tasks, of each task's minimum accuracy since its last evaluation as the
        current task. NaN during the first task.

    Examples:
        >>> minimum_accuracy([[1.0, 0.0], [0.25, 0.5], [0.75, 0.5]], tasks=[0, 1, 1]).tolist()
        [nan, 0.25, 0.25]
    """
    return divide_or_nan(_sum_task_minima(task_accuracy, tasks), tasks)


def worst_case_accuracy(task_accuracy: ArrayLike, tasks: ArrayLike) -> Curve:
    """Compute WC-ACC after each evaluation.

    Args:
        task_accuracy: `task_accuracy[e][j]` is the accuracy on task j at evaluation e.
        tasks: The index of the current task at each evaluation.

    Returns:
        The mean of the completed tasks' minima (see `minimum_accuracy`) and the current task's accuracy.

    Examples:
        >>> worst_case_accuracy([[1.0, 0.0], [0.25, 0.5], [0.75, 0.5]], tasks=[0, 1, 1]).tolist()
        [1.0, 0.375, 0.375]
    """
    current_tasks = np.asarray(tasks, np.int64)
    current_accuracy = np.asarray(task_accuracy, np.float64)[np.arange(len(current_tasks)), current_tasks]
    return divide_or_nan(_sum_task_minima(task_accuracy, tasks) + current_accuracy, current_tasks + 1)


def relative_accuracy_gap(accuracy: ArrayLike, worst_case: ArrayLike) -> Curve:
    """Compute the relative accuracy gap (RAG) after each evaluation.

    Args:
        accuracy: The mean task accuracy at each evaluation.
        worst_case: WC-ACC at each evaluation.

    Returns:
        `(accuracy - worst_case) / accuracy`, with NaN where `accuracy` is 0.

    Examples:
        >>> relative_accuracy_gap([0.5], [0.375]).tolist()
        [0.25]
    """
    return divide_or_nan(np.asarray(accuracy, np.float64) - np.asarray(worst_case, np.float64), accuracy)


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> Curve:
    """Divide elementwise, with NaN where `denominator` is 0."""
    divisor = np.asarray(denominator, np.float64)
    return np.asarray(numerator, np.float64) / np.where(divisor == 0, np.nan, divisor)


def get_final_value(curve: Curve) -> float | None:
    """Return the last value of `curve`, or None if it is NaN or `curve` is empty."""
    return _compute_mean(curve[-1:])


def _sum_task_minima(task_accuracy: ArrayLike, tasks: ArrayLike) -> Curve:
    accuracy, current_tasks = np.asarray(task_accuracy, np.float64), np.asarray(tasks, np.int64)
    minima_sums = np.zeros(len(current_tasks))
    for task in range(current_tasks.max(initial=0)):
        # The minimum starts at the task's last evaluation. Eq. 2 of Soutif-Cormerais et al. starts it one
        # task too early, which would include the near-zero accuracy at the start of the task.
        task_end = int(np.searchsorted(current_tasks, task, side="right"))
        start_index = task_end - 1 if task_end and current_tasks[task_end - 1] == task else task_end
        minima_sums[task_end:] += np.minimum.accumulate(accuracy[start_index:, task])[
            task_end - start_index :
        ]
    return minima_sums


def _parse_accuracy_matrix(matrix: AccuracyMatrix) -> NDArray[np.float64]:
    """Validate `matrix` and return its lower triangle as a square array, with NaN for None."""
    if len(matrix) == 0:
        raise InputError("matrix must have one row per task, got 0 rows.")
    accuracy = np.zeros((len(matrix), len(matrix)))
    for task, row in enumerate(matrix):
        if not hasattr(row, "__len__") or len(row) <= task:
            raise InputError(f"matrix[{task}] must have an entry for each of tasks 0 to {task}, got {row!r}.")
        accuracy[task, : task + 1] = [np.nan if value is None else float(value) for value in row[: task + 1]]
    invalid_values = accuracy[(accuracy < 0) | (accuracy > 1)]
    if len(invalid_values):
        raise InputError(
            f"matrix must contain fractions from 0 to 1, got {invalid_values[0]}. Divide percentages by 100."
        )
    return accuracy


def _compute_mean(values: Curve) -> float | None:
    return None if len(values) == 0 or np.isnan(values).any() else float(values.mean())
