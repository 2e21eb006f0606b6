"""Generate the tables of the documentation from benchmarks/results/.

    python -m benchmarks.pages

The text between `<!-- table: KIND GLOB ARGUMENT... -->` and `<!-- end -->` in a page is replaced. KIND is a
key of TABLE_BUILDERS, and GLOB selects result files. Each distinct `hardware` gets a separate table.

Every result file has the keys `command` and `hardware`. The output of a benchmark also has `version`. A file
under accuracy/ instead has `runs`, the summary.json of each seed, and optionally `published` (true if the
command follows a paper's protocol) and `predictors` (default: the live model and the default predictor).
"""

import json
import re
from itertools import takewhile
from pathlib import Path
from statistics import mean, stdev

from steadylearn.report.published import published_values

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "docs" / "results.md", ROOT / "docs" / "speed.md"]
TABLE_PATTERN = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
METRIC_TITLES = {
    "acc": "Acc",
    "validation_acc": "Validation Acc",
    "aaa": "AAA",
    "wc_acc": "WC-ACC",
    "rag": "RAG",
    "la": "LA",
    "bwt": "BWT",
    "recency_bias": "Recency bias",
}
PER_BATCH_METRICS = {"aaa", "wc_acc", "rag"}


def format_percent(fraction):
    return f"{100 * fraction:.1f}"


def format_duration(seconds):
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{value:.3g} {unit}"


def format_ratio(ratio):
    return f"{ratio:.2f}x"


def format_estimate(mean_value, std):
    return f"{mean_value:.1f}" if std is None else f"{mean_value:.1f}±{std:.1f}"


def find_published_value(summary, predictor, metric):
    """Return the published estimate for a run summary, or None. First-hand values take precedence."""
    if metric in PER_BATCH_METRICS and summary["eval_every"] != 1:
        return None
    key = (*(summary[name] for name in ("preset", "data", "tasks", "memory", "method")), predictor, metric)
    matching_estimates = [
        row.value
        for row in published_values()
        if not row.settings
        and (row.preset, row.data, row.tasks, row.memory, row.method, row.predictor, row.metric) == key
    ]
    return min(matching_estimates, key=lambda estimate: estimate.is_secondary_source, default=None)


def format_metric(result, predictor, metric):
    """Format the mean and sample standard deviation over seeds, and the published value in parentheses."""
    values = [run["models"][predictor][metric] for run in result["runs"]]
    if None in values:
        return "n/a"
    text = format_estimate(100 * mean(values), 100 * stdev(values) if len(values) > 1 else None)
    if result.get("published") and (estimate := find_published_value(result["runs"][0], predictor, metric)):
        text += (
            f" ({format_estimate(estimate.mean, estimate.std)}{'†' if estimate.is_secondary_source else ''})"
        )
    return text


def split_commands(results):
    """Return the common prefix of the commands and the remainder of each, split between options."""
    commands = [re.split(r" (?=--)", result["command"]) for result in results]
    prefix_length = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*commands, strict=False))))
    return " ".join(commands[0][:prefix_length]), [" ".join(parts[prefix_length:]) for parts in commands]


def format_seeds(seeds):
    is_range = len(seeds) > 2 and seeds == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]}-{seeds[-1]}" if is_range else ",".join(map(str, seeds))


def build_metrics_table(results, *metrics):
    yield ["Options", "Seeds", "Predictor", *(METRIC_TITLES[metric] for metric in metrics)]
    for result, options in zip(results, split_commands(results)[1], strict=True):
        labels = [f"`{options}`" if options else "", format_seeds([run["seed"] for run in result["runs"]])]
        for predictor in result.get("predictors", list(result["runs"][0]["models"])[:2]):
            yield [*labels, f"`{predictor}`", *(format_metric(result, predictor, name) for name in metrics)]
            labels = ["", ""]


def build_predictors_table(results, *metrics):
    """Yield one row per predictor that all results have, and one column per result and metric."""
    columns = [(result, metric) for result in results for metric in metrics]
    yield [
        "Predictor",
        *(f"`{result['runs'][0]['method']}` {METRIC_TITLES[name]}" for result, name in columns),
    ]
    for predictor in results[0]["runs"][0]["models"]:
        if all(predictor in result["runs"][0]["models"] for result in results):
            yield [f"`{predictor}`", *(format_metric(result, predictor, name) for result, name in columns)]


def build_ensemble_table(results, *task_counts):
    (result,) = results
    (run,) = result["runs"]
    coverages = {str(coverage["tasks"]): coverage for coverage in run["ensemble"]["by_tasks_covered"]}
    yield ["Latest tasks covered", *task_counts]
    yield ["Acc", *(format_percent(coverages[task_count]["acc"]) for task_count in task_counts)]
    yield ["Relative gain, %", *(format_percent(coverages[task_count]["gain"]) for task_count in task_counts)]


def select_cases(results):
    """Return the entries of a single result file that hold one benchmark case each."""
    (result,) = results
    return {name: value for name, value in result.items() if isinstance(value, dict)}


def build_ablation_table(results):
    yield ["Variant", "Acc, `steady`", "Acc, `live`"]
    for name, scores in select_cases(results).items():
        yield [f"`{name}`", *(format_percent(scores[predictor]["acc"]) for predictor in ("steady", "live"))]


def build_horizons_table(results):
    yield ["Stream", "Acc, `steady`", "Acc, best EMA", "AAA, `steady`", "AAA, best EMA"]
    for name, case in select_cases(results).items():
        cells = []
        for scores in (case["acc"], case["aaa"]):
            best_score = max(score for predictor, score in scores.items() if predictor.startswith("ema:"))
            cells += [format_percent(scores["steady"]), format_percent(best_score)]
        yield [f"`{name}`", *cells]


def build_probe_table(results):
    (result,) = results
    cases = result["photos_per_class"] | {
        f"{photo_count}, four appearances": case
        for photo_count, case in result["several_appearances"].items()
    }
    yield ["Photos per class", "Accuracy", "Calibration error", "Novelty AUROC"]
    for name, case in cases.items():
        probes = case["accuracy_probe"], case["log_loss_probe"]
        baselines = {
            "accuracy": max(probe["accuracy"] for probe in probes),
            "calibration_error": min(probe["calibration_error"] for probe in probes),
            "novelty_auroc": max(probe["largest_logit_auroc"] for probe in probes),
        }
        yield [
            name,
            *(
                f"{format_percent(case['steadylearn'][key])} / {format_percent(baselines[key])}"
                for key in baselines
            ),
        ]


def build_kernels_table(results):
    (result,) = results
    yield ["Case", "Batch time", "Saved by Winograd, %", "Saved by the narrow BatchNorm, %"]
    for name, case in result["cases"].items():
        fractions = (
            "" if value is None else format_percent(value) for value in case["saved_fraction"].values()
        )
        yield [f"`{name}`", format_duration(case["seconds"]), *fractions]


def build_corrections_table(results):
    (result,) = results
    yield ["Correction", "Time", "Speedup over the probe"]
    for name, speedup in result["speedups"].items():
        yield [name, format_duration(result["seconds"][name]), format_ratio(speedup)]


def build_correction_scaling_table(results):
    (result,) = results
    names = list(result["scaling"][0]["seconds"])
    yield ["Examples", "Classes", *map(str.capitalize, names), "Peak memory"]
    for case in result["scaling"]:
        durations = (format_duration(case["seconds"][name]) for name in names)
        yield [
            f"{case['examples']:,}",
            f"{case['classes']:,}",
            *durations,
            f"{case['peak_megabytes'] / 1000:.1f} GB",
        ]


def build_photos_table(results):
    (result,) = results
    yield ["Photos", "Command", "Photos per second", "Baseline", "Speedup"]
    for size in ("12_megapixel", "small"):
        for command in ("learn", "predict"):
            case, description = (
                result[size][command],
                f"{result[size]['photo_count']}, {size.replace('_', ' ')}",
            )
            rates = (f"{case[key]:.1f}" for key in ("photos_per_second", "baseline_photos_per_second"))
            yield [description, f"`{command}`", *rates, format_ratio(case["speedup"])]


def build_latency_table(results):
    (result,) = results
    yield ["Server", "Requests", "Median", "p99"]
    for name, title in (("idle", "Idle"), ("learning", f"Learning {result['learned_photos']:,} photos")):
        durations = (format_duration(result[name][key] / 1000) for key in ("median_ms", "p99_ms"))
        yield [title, str(result[name]["requests"]), *durations]


def build_kills_table(results):
    (result,) = results
    yield ["SIGKILLs", "Acknowledged examples", "Lost examples"]
    yield [str(result[key]) for key in ("kills", "acknowledged_examples", "lost_examples")]


def build_paper_job_table(results):
    implementations = ["steadylearn", "plain loop", "avalanche"]
    yield ["Precision", "steadylearn", "Plain loop", "Avalanche", "Speedup over Avalanche", "Training only"]
    for result in results:
        durations = [format_duration(result["median_seconds"][name]["batch"]) for name in implementations]
        speedups = [format_ratio(result["speed_up_over"]["avalanche"][part]) for part in ("batch", "train")]
        yield [result["precision"], *durations, *speedups]


def build_training_table(results):
    cases = select_cases(results)
    yield ["Method", *(f"`{name}`" for name in cases)]
    yield ["Speedup over Avalanche", *(format_ratio(case["speed_up"]) for case in cases.values())]


def build_steps_table(results):
    yield ["Case", "Time", "Speedup over the plain loop"]
    for name, case in select_cases(results)["cases"].items():
        yield [f"`{name}`", format_duration(case["seconds"]), format_ratio(case["speed_up"])]


def build_calls_table(results):
    cases = select_cases(results)
    yield ["Call", "steadylearn", "Baseline"]
    for call in ("learn", "predict"):
        for image_count, seconds in cases[call].items():
            yield [
                f"`{call}`, {image_count}",
                *map(format_duration, (seconds["steadylearn"], seconds["plain"])),
            ]
    for parameter_count, seconds in cases["average"].items():
        durations = (seconds["steadylearn"], min(seconds["torch"], seconds["timm"]))
        yield [f"`WeightAverage.update`, {parameter_count}", *map(format_duration, durations)]
    for call in ("save", "load"):
        yield [f"`{call}`", *(format_duration(cases["save"][name]) for name in (call, f"torch.{call}"))]


def build_loading_table(results):
    yield ["Data", "First load", "Cached", "Baseline"]
    for name, seconds in select_cases(results).items():
        yield [name, *(format_duration(seconds[key]) for key in ("first", "cached", "peer"))]


def build_scaling_table(results):
    yield ["Multiplied by 10", "Time", "Peak memory"]
    for name, ratios in select_cases(results)["times_usual"].items():
        yield [name, format_ratio(ratios["seconds"]), format_ratio(ratios["megabytes"])]


TABLE_BUILDERS = {
    "metrics": build_metrics_table,
    "predictors": build_predictors_table,
    "ensemble": build_ensemble_table,
    "ablation": build_ablation_table,
    "horizons": build_horizons_table,
    "probe": build_probe_table,
    "kernels": build_kernels_table,
    "corrections": build_corrections_table,
    "correction-scaling": build_correction_scaling_table,
    "photos": build_photos_table,
    "latency": build_latency_table,
    "kills": build_kills_table,
    "paper-job": build_paper_job_table,
    "training": build_training_table,
    "steps": build_steps_table,
    "calls": build_calls_table,
    "loading": build_loading_table,
    "scaling": build_scaling_table,
}


def format_caption(kind, results):
    """Format the commands, hardware, precision and version that a table was measured with."""
    runs = [run for result in results for run in result.get("runs", [])]
    environments = [run["environment"] for run in runs] or results
    precisions = sorted({environment["precision"] for environment in environments})
    versions = sorted({environment["steadylearn" if runs else "version"] for environment in environments})
    details = [results[0]["hardware"], "/".join(precisions), f"version {'/'.join(versions)}"]
    if kind == "metrics":
        commands = [split_commands(results)[0]]
    else:
        commands = list(dict.fromkeys(result["command"] for result in results))
        if seeds := sorted({run["seed"] for run in runs}) or results[0].get("seeds"):
            details.append(f"{'seeds' if len(seeds) > 1 else 'seed'} {format_seeds(seeds)}")
    return f"{'; '.join(f'`{command}`' for command in commands)} on {', '.join(details)}:"


def find_result_files(pattern):
    if paths := sorted(RESULTS_DIRECTORY.glob(pattern)):
        return paths
    raise FileNotFoundError(f"No file in {RESULTS_DIRECTORY} matches {pattern!r}.")


def render_tables(kind, pattern, *arguments):
    results_by_hardware = {}
    for path in find_result_files(pattern):
        result = json.loads(path.read_text("utf-8"))
        results_by_hardware.setdefault(result["hardware"], []).append(result)
    sections = []
    for results in results_by_hardware.values():
        header, *rows = (f"| {' | '.join(cells)} |" for cells in TABLE_BUILDERS[kind](results, *arguments))
        separator = "|---" * (header.count("|") - 1) + "|"
        sections += [format_caption(kind, results), "\n".join([header, separator, *rows])]
    return "\n\n".join(sections)


def render_page(text):
    return TABLE_PATTERN.sub(
        lambda match: f"{match[1]}{render_tables(*match[2].split())}\n\n{match[3]}", text
    )


def find_unused_result_files():
    patterns = [
        match[2].split()[1] for page in PAGES for match in TABLE_PATTERN.finditer(page.read_text("utf-8"))
    ]
    used_paths = {path for pattern in patterns for path in find_result_files(pattern)}
    return sorted(set(RESULTS_DIRECTORY.rglob("*.json")) - used_paths)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text("utf-8")), "utf-8")
