"""The tables, figures, page and exports of a report."""

import csv
import json
import re
import shutil
from functools import partial
from html import escape
from io import StringIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w
from matplotlib.text import Text
from run_helpers import invoke_cli, skip_figure_rendering, skip_figures

from steadylearn.errors import InputError
from steadylearn.evaluation.recording import TraceRecorder
from steadylearn.evaluation.scores import curves, final_scores
from steadylearn.evaluation.trace import Trace
from steadylearn.experiment.config import load_config, read_toml, resolve_run_config
from steadylearn.experiment.resume import RunIdentity
from steadylearn.report import comparisons, figures
from steadylearn.report.formats import to_csv, to_latex, to_markdown
from steadylearn.report.grouping import format_method_labels
from steadylearn.report.page import write_report
from steadylearn.report.published import published_values
from steadylearn.report.results import Report
from steadylearn.report.style import encode, select_extrema_indices
from steadylearn.report.table import Estimate, Table

STORED_DIRECTORY = Path(__file__).parent / "stored"
SPECIAL_NAMES = ["<b>", "a_b%", "$x$", "a|b", "=1+1", "_first", r"$\nonsense$"]
TINY_IMAGENET = {"preset": "michel2024", "data": "tiny-imagenet", "class_count": 200}


@pytest.fixture
def disable_figures(monkeypatch):
    skip_figures(monkeypatch)


def make_trace(accuracies, class_count=100, image_count=10_000):
    """Record two tasks of two evaluations each, with each predictor's accuracy equal on all classes."""
    images_per_class = image_count // class_count
    labels = np.repeat(np.arange(class_count), images_per_class)
    quantiles = np.tile(np.arange(images_per_class), class_count) / images_per_class
    test_predictions = {
        name: np.where(quantiles < accuracy, labels, -1) for name, accuracy in accuracies.items()
    }
    validation_predictions = {name: predictions[::10] for name, predictions in test_predictions.items()}
    recorder = TraceRecorder(np.split(np.arange(class_count), 2))
    for step in (1, 2, 3, 4):
        recorder.record(step, step // 3, labels[::10], validation_predictions)
        if step % 2 == 0:
            recorder.record(step, step // 3, labels, test_predictions, "test")
    return recorder.trace()


def write_run(path, accuracies=None, preset="soutif2023", summary=None, class_count=100, **settings):
    """Write the directory of a finished run with the given accuracy per predictor."""
    trace = make_trace(accuracies or {"live": 0.2, "ema:0.99": 0.3}, class_count)
    requested_config = load_config(preset, **settings)
    config = RunIdentity.create(requested_config, resolve_run_config(requested_config), "").settings
    path.mkdir(parents=True)
    (path / "config.toml").write_text(tomli_w.dumps(config))
    trace.write(path / "trace.parquet")
    confusion_rows = [
        {"task": 1, "predictor": name, "class": 0, "predicted": 0, "count": 1} for name in trace.predictors
    ]
    pq.write_table(pa.Table.from_pylist(confusion_rows), path / "confusion.parquet")
    default_summary = {
        key: config[key] for key in ("data", "method", "tasks", "memory", "seed", "eval_every")
    }
    predictor_scores = {name: final_scores(trace, name) for name in trace.predictors}
    default_summary |= {
        "format": 1,
        "discarded_steps": 0,
        "models": predictor_scores,
        "seconds": 1,
        "environment": {},
    }
    (path / "summary.json").write_text(json.dumps(default_summary | (summary or {})))
    return path


def remove_settings(directory, *dotted_keys):
    """Remove `dotted_keys` from config.toml, to emulate a release that lacks them."""
    config = read_toml(directory / "config.toml")
    for dotted_key in dotted_keys:
        table_name, _, key = dotted_key.rpartition(".")
        del (config[table_name] if table_name else config)[key]
    (directory / "config.toml").write_text(tomli_w.dumps(config))
    return directory


def get_row_dicts(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.format_rows()]


def get_published_values(directory):
    return {
        key: str(value) for key, value in Report(directory).protocols[0].results[0].published_values.items()
    }


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_seeds_are_grouped_by_config_and_the_gain_is_paired(tmp_path):
    for name, seed, accuracy in (("a", 0, 0.2), ("nested/er/b", 1, 0.4), ("z-copy", 0, 0.9)):
        write_run(tmp_path / name, {"live": accuracy, "ema:0.99": accuracy + 0.095}, seed=seed, device=name)
    (tmp_path / "nested/cycle").symlink_to(tmp_path)
    report = Report(tmp_path)
    live_row, average_row = get_row_dicts(report.tables()["01-results"])
    assert (live_row["Method"], live_row["Seeds"], live_row["Acc"], live_row["Gain"]) == (
        "rar",
        "2",
        "30.0 ± 14.1",
        "",
    )
    assert (average_row["Acc"], average_row["Gain"]) == ("40.0 ± 14.1", "10.0 ± 0.0")
    assert report.left_out == {Path("z-copy"): "The run has the config and seed of a."}


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"eval_every": 5}, "eval_every 5"),
        ({"validation": 0.1}, "validation 0.1"),
        ({"blur": 500}, "blur 500"),
        ({"tasks": 10}, "tasks 10"),
        ({"model": "resnet18"}, " resnet18"),
        ({"first_classes": 20}, "first 20 classes"),
        ({"summary": {"checksums": {"data": "beef"}}}, "checksum beef"),
    ],
)
def test_different_protocols_get_separate_titles(tmp_path, overrides, expected_text):
    write_run(tmp_path / "a", summary={"checksums": {"data": "f00d"}})
    write_run(tmp_path / "b", seed=1, **overrides)
    assert sorted(expected_text in protocol.title for protocol in Report(tmp_path).protocols) == [False, True]


def test_moved_data_and_an_earlier_release_are_the_same_experiment(tmp_path):
    for seed in range(3):
        write_run(tmp_path / str(seed), seed=seed, summary={"checksums": {"data": "f00d"} if seed else {}})
    remove_settings(tmp_path / "0", "holdout", "options.augment")
    config_file = tmp_path / "2/config.toml"
    config_file.write_text(config_file.read_text().replace('"cifar100"', '"/moved/cifar100"'))
    ((method,),) = (protocol.methods for protocol in Report(tmp_path).protocols)
    assert [run.seed for run in method.runs] == [0, 1, 2]


def test_rows_are_labeled_by_settings_and_memory_sizes_share_a_table(tmp_path):
    write_run(tmp_path / "a", {"live": 0.1}, options={"padding": 2}, memory=500)
    write_run(tmp_path / "b", {"live": 0.2})
    write_run(tmp_path / "c", {"live": 0.3}, memory=500)
    name, table = next(iter(Report(tmp_path).tables().items()))
    assert name.endswith("by-memory")
    assert [(row["Method"], row["Memory 500"], row["Memory 2000"]) for row in get_row_dicts(table)] == [
        ("rar, padding 2", "10.0", ""),
        ("rar, padding 4", "30.0", "20.0"),
    ]


def test_ablation_label_names_only_the_changed_setting():
    base_settings = {"method": "er", "passes": 3, "momentum": 0}
    variants = [
        base_settings,
        base_settings | {"passes": 1},
        base_settings | {"momentum": 0.9},
        base_settings | {"method": "mir"},
    ]
    assert format_method_labels(variants) == ["er", "er, passes 1", "er, momentum 0.9", "mir"]


def test_unfinished_and_corrupt_runs_are_listed(tmp_path):
    valid_directory = write_run(tmp_path / "valid")
    invalid_files = {
        "trace.parquet": "x",
        "config.toml": "=",
        "summary.json": '{"format": 1}',
        "resume.safetensors": "",
    }
    for name, content in invalid_files.items():
        (shutil.copytree(valid_directory, tmp_path / f"invalid-{name}") / name).write_text(content)
    report = Report(tmp_path)
    assert {path.name for path in report.left_out} == {f"invalid-{name}" for name in invalid_files}
    assert report.title.endswith(": 1 run") and "config and seed" not in str(report.left_out)
    shutil.rmtree(valid_directory)
    with pytest.raises(InputError, match="no readable finished run"):
        Report(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {"live acc", "live rag", "ema:0.99 acc", "ema:0.99 rag", "uniform acc"}),
        ({"eval_every": 5}, {"live acc", "ema:0.99 acc", "uniform acc"}),
        ({"ema_warmup": 0}, {"live acc", "live rag"}),
        ({"new_rows": "lifetime", "eval_every": 0}, {"live acc", "ema:0.99 acc"}),
        ({"learning_rate": 0.05}, set()),
        ({"optimizer": "adam"}, set()),
        ({"model": "resnet18"}, set()),
        ({"image_size": 16}, set()),
        ({"options": {"store_first": True}}, set()),
        ({"memory": 1000}, set()),
        ({"class_count": 20}, set()),
    ],
)
def test_published_values_require_the_paper_settings(tmp_path, overrides, expected):
    actual = {" ".join(key) for key in get_published_values(write_run(tmp_path / "run", **overrides))}
    assert actual & {"live acc", "live rag", "ema:0.99 acc", "ema:0.99 rag", "uniform acc"} == expected


def test_ocm_is_compared_with_the_paper_and_with_er_only_at_full_image_size(tmp_path):
    for method in ("er", "ocm"):
        write_run(tmp_path / method, method=method, **TINY_IMAGENET)
    # Release 0.3.1 stored no image_size, and ran OCM at 32 px.
    remove_settings(write_run(tmp_path / "downscaled", method="ocm", seed=1, **TINY_IMAGENET), "image_size")
    full_size_protocol, downscaled_protocol = Report(tmp_path).protocols
    assert [(results.label, bool(results.published_values)) for results in full_size_protocol.results] == [
        ("er", True),
        ("ocm", True),
    ]
    assert "image_size [32 32]" in downscaled_protocol.title and not downscaled_protocol.has_published_values


def test_dvc_is_compared_with_the_paper_only_with_normalized_logits(tmp_path):
    directory = write_run(tmp_path / "run", method="dvc", **TINY_IMAGENET)
    assert get_published_values(directory)
    assert not get_published_values(remove_settings(directory, "options.unit_logits"))


def test_published_values_are_assigned_to_their_predictors(tmp_path):
    assert get_published_values(write_run(tmp_path / "iid", method="iid")) == {
        ("live", "acc"): "23.4 ± 0.7",
        ("ema:0.9", "acc"): "25.8 ± 0.6",
    }
    mkd_values = get_published_values(write_run(tmp_path / "mkd", preset="michel2024", memory=5000))
    assert mkd_values["ema:0.99", "acc"] == "49.4 ± 0.6†" and "†" not in mkd_values["mkd", "bwt"]


def test_published_values_require_the_complete_data_set(tmp_path):
    summary = {"data": "c100", "benchmark": "cifar100", "train_images": 50_000}
    assert get_published_values(write_run(tmp_path / "complete", summary=summary))
    assert not get_published_values(
        write_run(tmp_path / "subset", summary=summary | {"train_images": 10_847})
    )


def test_every_published_value_has_a_valid_config():
    experiments = {(cell.preset, cell.data, cell.method) for cell in published_values()}
    assert len(experiments) > 80
    for preset, data, method in experiments:
        assert resolve_run_config(load_config(preset, data=data, method=method)).method == method


def test_names_are_escaped_in_tables():
    rows = [[name, Estimate(-1.5, 0.25)] for name in SPECIAL_NAMES]
    table = Table(["Method", "BWT"], rows, "5% of them", "a\nb")
    _, *csv_rows = csv.reader(StringIO(to_csv(table)), quoting=csv.QUOTE_NONNUMERIC)
    assert csv_rows == [["'=1+1" if name == "=1+1" else name, -1.5, 0.25] for name in SPECIAL_NAMES]
    for expected in (r"| \<b\> |", r"| a\_b% |", r"| \$x\$ |", r"| a\|b |"):
        assert expected in to_markdown(table)
    latex = to_latex(table)
    for expected in (
        r"\textless{}b\textgreater{} & $-$1.5 $\pm$ 0.2 \\",
        r"a\_b\% &",
        r"\$x\$ &",
        r"a\textbar{}b &",
    ):
        assert expected in latex
    assert latex.startswith("% a b\n") and r"\nonsense" not in latex


def test_names_are_literal_text_in_figures():
    for figure in (
        figures.accuracy_per_task(make_trace(dict.fromkeys(SPECIAL_NAMES, 0.5), 2, 20)),
        comparisons.gap_to_iid(dict.fromkeys(SPECIAL_NAMES, (Estimate(1), Estimate(2, 1)))),
    ):
        encode(figure, "png", dpi=20)  # Parsing the last name as math would raise.
        assert {text.get_text() for text in figure.findobj(Text)} >= set(SPECIAL_NAMES)


def test_command_writes_a_self_contained_page_and_exports(tmp_path, monkeypatch):
    monkeypatch.setattr("steadylearn.report.page.encode", partial(encode, dpi=30))
    for seed in (0, 1):
        write_run(
            tmp_path / str(seed), {"live": 0.2, "<b>": 0.3}, summary={"data": "<i>"}, seed=seed, tasks=2
        )
    (tmp_path / "<u>").mkdir()
    (tmp_path / "<u>/config.toml").touch()
    (tmp_path / "summary.json").write_text("{}")
    result = invoke_cli("report", tmp_path)
    assert result.exit_code == 0, result.output
    assert "30.0 ± 0.0" in result.stdout and "Left out <u>" in result.stdout
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(escape(name) in page and name not in page for name in ("<b>", "<i>", "<u>"))
    assert set(re.findall(r'(?:src|href)="(data:|.)', page)) == {"data:", "#"}
    assert not re.search(r"<script|url\(|@import", page) and page.index("<table") < page.index("<img")
    export_directory, prefix = tmp_path / "report-files", Report(tmp_path).get_export_name("01-")
    for name in ("results.csv", "results.md", "results.tex", "over-time.png"):
        assert (export_directory / f"{prefix}{name}").exists()
    pdf = (export_directory / f"{prefix}stability-gap.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    for method in ("er", "rar"):
        write_run(tmp_path / method, method=method, memory=5)
    assert Report(tmp_path).get_export_name("02-") == prefix


def test_report_replaces_its_previous_files_and_keeps_all_others(tmp_path, disable_figures):
    old_run = write_run(tmp_path / "old", memory=5)
    write_report(tmp_path, exports=True)
    export_directory = tmp_path / "report-files"
    edited_path = next(export_directory.glob("*results.tex"))
    user_paths = {edited_path, export_directory / "notes.md"}
    for path in user_paths:
        path.write_text("user data")
    shutil.rmtree(old_run)
    write_run(tmp_path / "new", {"live": 0.77})
    assert "77.0" in write_report(tmp_path, exports=True).read_text("utf-8")
    assert list(export_directory.glob("*-memory5-*")) == [edited_path]
    assert all(path.read_text() == "user data" for path in user_paths)


def test_report_replaces_the_files_of_release_0_3_1(tmp_path, disable_figures):
    shutil.copytree(STORED_DIRECTORY / "format-1-sweep/runs", tmp_path, dirs_exist_ok=True)
    old_files = read_files(tmp_path)
    (stale_path := tmp_path / "report-files/tasks2-memory16-955c4f-per-task.png").touch()
    page_path = write_report(tmp_path, exports=True)
    assert page_path.read_bytes() != old_files[page_path] and not stale_path.exists()
    csv_path = tmp_path / "report-files/tasks2-memory16-955c4f-results.csv"
    assert csv_path.read_bytes() == old_files[csv_path]


@pytest.mark.parametrize(
    ("pattern", "delete_manifest"),
    [("report.html", False), ("report-files/*results.tex", False), ("report-files/*results.csv", True)],
)
def test_report_replaces_a_user_file_only_with_overwrite(tmp_path, disable_figures, pattern, delete_manifest):
    write_run(tmp_path / "run")
    write_report(tmp_path, exports=True)
    (path,) = tmp_path.glob(pattern)
    path.write_text("user data")
    if delete_manifest:
        (tmp_path / "report-files/.written").unlink()
    expected_files = read_files(tmp_path)
    result = invoke_cli("report", tmp_path)
    assert result.exit_code != 0 and path.name in result.stderr and "--overwrite" in result.stderr
    assert read_files(tmp_path) == expected_files
    assert invoke_cli("report", tmp_path, "--overwrite").exit_code == 0
    assert "20.0" in path.read_text("utf-8")


def test_single_run_report_has_no_exports_by_default(tmp_path, monkeypatch):
    skip_figure_rendering(monkeypatch)  # test_stored.py renders the figures of this run.
    directory = shutil.copytree(STORED_DIRECTORY / "format-1-ensemble", tmp_path / "run")
    page = write_report(str(directory)).read_text("utf-8")
    assert all(text in page for text in ("Feature drift</h2>", "Checkpoint ensembles", "Memory footprint"))
    assert not (directory / "report-files").exists()


def test_comparison_figures_depend_on_the_available_runs(tmp_path):
    write_run(tmp_path / "er", {"live": 0.1, "ema:0.99": 0.2}, method="er", tasks=2)
    write_run(
        tmp_path / "er-slow", {"live": 0.1, "ema:0.999": 0.4}, method="er", tasks=2, averages="ema:0.999"
    )
    write_run(tmp_path / "iid", {"live": 0.5, "ema:0.9": 0.55}, method="iid", eval_every=0)
    write_run(tmp_path / "other-iid", method="iid", memory=10)
    figures_by_name = {name.partition("-")[2]: figure for name, figure in Report(tmp_path).figures().items()}
    assert "trade-off" in figures_by_name and not {"feature-drift", "gap-to-iid-2"} & figures_by_name.keys()
    bar_widths = [bar.get_width() for bar in figures_by_name["gap-to-iid-1"].axes[0].patches]
    assert bar_widths == pytest.approx([40, 40, 15, 35])
    assert figures_by_name["decays"].axes[0].lines[0].get_ydata() == pytest.approx([10, 20, 40])


def test_error_band_is_the_mean_and_standard_deviation_over_seeds():
    traces = [make_trace({"live": accuracy}, 2, 200) for accuracy in (0.2, 0.4)]
    (panel,) = figures.accuracy_over_time(traces, ["acc"]).axes
    assert panel.lines[0].get_ydata() == pytest.approx([30] * 4)
    band_values = panel.collections[0].get_paths()[0].vertices[:, 1]
    assert (band_values.min(), band_values.max()) == pytest.approx((15.86, 44.14), abs=0.01)


def test_stability_gap_plots_the_accuracy_of_each_task():
    trace = Trace.read(STORED_DIRECTORY / "format-1/trace.parquet")
    mask = trace.splits["validation"].tasks > 0
    for task, panel in enumerate(figures.stability_gap(trace, 1).axes, 1):
        expected = 100 * curves(trace, "live").task_accuracy[mask, task]
        np.testing.assert_allclose(panel.lines[0].get_ydata(), expected, atol=1e-4)


def test_downsampling_keeps_minima_and_endpoints():
    values = np.random.default_rng(0).uniform(0.5, 0.6, 10_001)
    values[[17, 5000, 9999]], values[:5] = 0, np.nan
    indices = select_extrema_indices(values, 100)
    assert len(indices) <= 202 and {0, 17, 5000, 9999, 10_000} <= set(indices)


def test_custom_trace_is_scored_and_is_unchanged_by_write_and_read(tmp_path):
    labels, unknown_labels = SPECIAL_NAMES[:4], ["?"] * 4
    recorder = TraceRecorder([labels[:2], labels[2:]])
    for step, task, predictions in (
        (1, 0, labels),
        (2, 1, unknown_labels),
        (3, 1, [labels[0], "?", *labels[2:]]),
    ):
        recorder.record(step, task, labels, {"custom": predictions})
    scores = final_scores(recorder.trace(), "custom")
    assert [scores[name] for name in ("acc", "aa", "validation_acc", "wc_acc")] == [None, None, 0.75, 0.5]
    assert scores["aaa"] == pytest.approx(1.75 / 3)
    recorder.record(3, 1, labels, {"custom": unknown_labels[:2] + labels[2:]}, "test")
    recorder.trace().write(path := tmp_path / "trace.parquet")
    table = pq.read_table(path)
    pq.write_table(table.take(np.arange(len(table))[::-1]), path)  # The row order must not matter.
    trace = Trace.read(path)
    assert trace.classes == labels and final_scores(trace, "custom") == scores | {"acc": 0.5, "aa": 0.5}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((5, 0, [0], {"live": [0]}), "does not follow"),
        ((1, 1, [0], {"live": [0]}), "does not follow"),
        ((6, 2, [0], {"live": [0]}), "from 0 to 1, got 2"),
        ((6, 0, [7], {"live": [0]}), "none of the tasks"),
        ((6, 0, [0], {"live": [0, 1]}), "2 predictions for 1 labels"),
        ((6, 0, [0], {"ema": [0]}), "same predictors"),
        ((6, 0, [0], [0]), "by name"),
        ((6, 0, [0], {"live": [0]}, "val"), "Unknown split"),
    ],
)
def test_recorder_rejects_invalid_arguments(arguments, expected_message):
    recorder = TraceRecorder([[0], [1]])
    recorder.record(5, 0, [0], {"live": [0]})
    with pytest.raises(InputError, match=expected_message):
        recorder.record(*arguments)
