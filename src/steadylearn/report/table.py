"""Result tables and their notes, shared by the terminal output, the HTML page and the exports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

__all__ = ["Estimate", "Table"]

CHECKPOINT_ENSEMBLE = "all checkpoints"
_STABILITY_HEADINGS = {"acc": "Acc", "aaa": "AAA", "min_acc": "min-ACC", "wc_acc": "WC-ACC", "rag": "RAG"}
_PLASTICITY_HEADINGS = {
    "aa": "AA",
    "la": "LA",
    "fm": "FM",
    "rf": "RF",
    "bwt": "BWT",
    "recency_bias": "Recency",
}


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds and its standard deviation, in percent.

    Attributes:
        mean: The mean.
        std: The standard deviation, or None for a single seed.
        is_secondary_source: True for a published value that a third party quoted.

    Examples:
        >>> str(Estimate(35.4, 1.2))
        '35.4 ± 1.2'
    """

    mean: float
    std: float | None = None
    is_secondary_source: bool = False

    def __str__(self) -> str:
        deviation = "" if self.std is None else f" ± {self.std:.1f}"
        return f"{self.mean:z.1f}{deviation}{'†' if self.is_secondary_source else ''}"


type Summary = dict[str, Any]
type Cell = str | int | Estimate | None
type _Column = tuple[str, list[Cell]]


@dataclass(frozen=True)
class Table:
    """A result table, independent of the output format.

    Attributes:
        header: The column headings.
        rows: The cells. None is an undefined value; an empty string is one that does not apply.
        note: The text below the table.
        title: The text above the table.
        label_column_count: The number of leading columns that identify a row.

    Examples:
        >>> Table(["Method", "Acc"], [["er", Estimate(9.9, 0.6)], ["rar", None]], "").format_rows()
        [['er', '9.9 ± 0.6'], ['rar', 'n/a']]
    """

    header: list[str]
    rows: list[list[Cell]]
    note: str
    title: str = ""
    label_column_count: int = 1

    def format_rows(self) -> list[list[str]]:
        """Return the cells as strings, with each method's name in its first row only."""
        formatted_rows = [["n/a" if cell is None else str(cell) for cell in row] for row in self.rows]
        for index in range(1, len(self.rows)):
            if self.label_column_count > 1 and self.rows[index][0] == self.rows[index - 1][0]:
                formatted_rows[index][0] = ""
        return formatted_rows


@dataclass(frozen=True)
class MethodResults:
    """The summaries of all seeds of one method with one set of settings."""

    label: str
    summaries: Sequence[Summary]
    published_values: Mapping[tuple[str, str], Estimate] = field(default_factory=dict)
    """The published values, keyed by predictor and metric."""

    @property
    def predictors(self) -> list[str]:
        return list(self.summaries[0]["models"])

    @property
    def predictors_with_ensemble(self) -> list[str]:
        return [*self.predictors, *([CHECKPOINT_ENSEMBLE] if self.summaries[0].get("ensemble") else [])]

    def estimate_score(self, predictor: str, metric: str = "acc") -> Estimate | None:
        return estimate_mean(self._get_seed_scores(predictor, metric))

    def estimate_gain(self, predictor: str) -> Estimate | None:
        """Return the paired difference between the Acc of `predictor` and that of the live model."""
        score_pairs = zip(
            self._get_seed_scores(predictor, "acc"), self._get_seed_scores("live", "acc"), strict=True
        )
        return estimate_mean(
            None if score is None or live_score is None else score - live_score
            for score, live_score in score_pairs
        )

    def _get_seed_scores(self, predictor: str, metric: str) -> list[float | None]:
        if predictor == CHECKPOINT_ENSEMBLE:
            return [summary["ensemble"].get(metric) for summary in self.summaries]
        return [summary["models"].get(predictor, {}).get(metric) for summary in self.summaries]


def estimate_mean(fractions: Iterable[float | None]) -> Estimate | None:
    """Return the mean and the sample standard deviation in percent, or None if any value is None."""
    percentages = []
    for fraction in fractions:
        if fraction is None:
            return None
        percentages.append(100 * fraction)
    if not percentages:
        return None
    return Estimate(fmean(percentages), stdev(percentages) if len(percentages) > 1 else None)


def format_run_title(summary: Summary) -> str:
    return "{method} on {data}: tasks {tasks}, memory {memory}, seed {seed}".format_map(summary)


def has_test_then_train(summary: Summary) -> bool:
    return summary["models"]["live"].get("test_then_train") is not None


def build_tables(methods: Sequence[MethodResults], title: str = "", *, brief: bool = False) -> list[Table]:
    """Build the stability table and, for several tasks, the plasticity table of one protocol.

    With `brief`, a table has only the predictors and their scores, as printed at the end of a run.
    """
    summary = methods[0].summaries[0]
    headings, note = _STABILITY_HEADINGS, _describe_evaluation(summary)
    if any(has_test_then_train(method.summaries[0]) for method in methods):
        headings = headings | {"test_then_train": "Test-then-train"}
        note += " Test-then-train is on the stream's images, each predicted before it was learned."
    tables = [_build_table(methods, headings, note, title, brief)]
    if summary["tasks"] > 1 and "la" in summary["models"]["live"]:
        note = "In percent, on the test set at the ends of tasks."
        tables.append(_build_table(methods, _PLASTICITY_HEADINGS, note, title and f"{title}: by task", brief))
    return tables


def build_comparison_table(methods_by_heading: Mapping[str, Sequence[MethodResults]], title: str) -> Table:
    """Build a table of Acc with one column per protocol."""
    rows_by_heading = {
        heading: {
            (method.label, predictor): method
            for method in methods
            for predictor in method.predictors_with_ensemble
        }
        for heading, methods in methods_by_heading.items()
    }
    row_labels = list(
        dict.fromkeys(
            row_label for methods_by_row in rows_by_heading.values() for row_label in methods_by_row
        )
    )
    row_labels.sort(key=lambda row_label: row_label[0])
    columns: list[_Column] = []
    for heading, methods_by_row in rows_by_heading.items():
        rows = [(methods_by_row.get((label, predictor)), predictor) for label, predictor in row_labels]
        columns.append(
            (heading, [method.estimate_score(predictor) if method else "" for method, predictor in rows])
        )
        columns.append((f"{heading} seeds", [len(method.summaries) if method else "" for method, _ in rows]))
        published_cells: list[Cell] = [
            method.published_values.get((predictor, "acc"), "") if method else ""
            for method, predictor in rows
        ]
        if any(published_cells):
            columns.append((f"{heading} published", published_cells))
    return _join_columns(row_labels, columns, "Acc on the test set, in percent.", title)


def build_run_notes(summary: Summary) -> list[str]:
    """Return the sentences that follow the tables of a single run."""
    notes = []
    if summary.get("blur"):
        notes.append("The stream is blurry, so the metrics that need the end of a task are undefined.")
    if summary.get("stream_order") == "file":
        notes.append("The stream is in file order, so the metrics that need the end of a task are undefined.")
    if (drift := summary.get("feature_drift")) is not None:
        notes.append(f"Feature drift: {drift:.3g} per batch.")
    if ensemble := summary.get("ensemble"):
        sampled_accuracy = ensemble["by_tasks_covered"][-1]["acc"]
        notes.append(
            f"Checkpoint ensemble: Acc {100 * ensemble['acc']:.1f} with all {ensemble['checkpoints']} "
            f"checkpoints, {100 * sampled_accuracy:.1f} with up to {ensemble['members']}."
        )
    if step_count := summary["discarded_steps"]:
        notes.append(
            f"{step_count} optimizer steps were not finite and were discarded. Try a lower learning_rate."
        )
    return notes


def _describe_evaluation(summary: Summary) -> str:
    if summary["models"]["live"]["validation_acc"] is None:
        return "In percent. Acc is on the test set. AAA to RAG need validation images, and there are none."
    eval_every = summary["eval_every"]
    schedule = {0: "at the ends of tasks only", 1: "after every batch"}.get(
        eval_every, f"every {eval_every} batches"
    )
    note = f"In percent. Acc is on the test set; the rest are on the validation set, evaluated {schedule}."
    if eval_every != 1:
        note += (
            f" With eval_every={eval_every}, minima are missed, so min-ACC, WC-ACC and RAG are optimistic."
        )
    return note


def _build_table(
    methods: Sequence[MethodResults], headings: dict[str, str], note: str, title: str, brief: bool
) -> Table:
    if brief:
        brief_rows: list[list[Cell]] = [
            [predictor, *(method.estimate_score(predictor, metric) for metric in headings)]
            for method in methods
            for predictor in method.predictors
        ]
        return Table(["Predictor", *headings.values()], brief_rows, note)
    rows = [
        (method, predictor)
        for method in methods
        for predictor in (method.predictors_with_ensemble if "acc" in headings else method.predictors)
    ]
    columns: list[_Column] = [("Seeds", [len(method.summaries) for method, _ in rows])]
    for metric, heading in headings.items():
        scores: list[Cell] = [method.estimate_score(predictor, metric) for method, predictor in rows]
        if any(scores) or metric == "acc":
            columns.append((heading, scores))
        published_cells: list[Cell] = [
            method.published_values.get((predictor, metric), "") for method, predictor in rows
        ]
        if any(published_cells):
            columns.append((f"{heading} published", published_cells))
        if metric == "acc":
            gains: list[Cell] = [
                "" if predictor == "live" else method.estimate_gain(predictor) for method, predictor in rows
            ]
            if any(gains):
                columns.append(("Gain", gains))
                note += " Gain is Acc minus the live model's, paired by seed."
    return _join_columns([(method.label, predictor) for method, predictor in rows], columns, note, title)


def _join_columns(row_labels: list[tuple[str, str]], columns: list[_Column], note: str, title: str) -> Table:
    rows: list[list[Cell]] = [
        [*labels, *(cells[index] for _, cells in columns)] for index, labels in enumerate(row_labels)
    ]
    estimates = [cell for row in rows for cell in row if isinstance(cell, Estimate)]
    if any(estimate.std is not None for estimate in estimates):
        note += " Mean ± standard deviation over seeds."
    if any(estimate.is_secondary_source for estimate in estimates):
        note += " † Second-hand: quoted by others from the paper's tables."
    header = ["Method", "Predictor", *(heading for heading, _ in columns)]
    return Table(header, rows, note, title, label_column_count=2)
