"""Grouping of runs by protocol, method and seed, and the titles and labels of the groups."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from steadylearn.report.figures import AccuracyHistory
from steadylearn.report.published import find_published_values
from steadylearn.report.runs import FlatSettings, RunResults, serialize_settings
from steadylearn.report.table import MethodResults

# Every other setting belongs to the method, so runs that differ in an unlisted one have separate rows.
_PROTOCOL_SETTINGS = {
    *("preset", "data", "first_classes", "declare_classes", "class_order", "validation", "eval_every"),
    *("tasks", "stream_order", "blur", "epochs", "leftovers", "batch_size", "memory", "memory_policy"),
    *("model", "frozen", "pooling_window", "image_size", "centre_crop", "interpolation", "mean", "std"),
    *("crop_mode", "feature_layout", "bit_depth", "path_column", "label_column"),
}


@dataclass(frozen=True)
class MethodGroup:
    """The runs of one method with one set of settings, sorted by seed."""

    settings: FlatSettings
    runs: list[RunResults]
    results: MethodResults

    @property
    def label(self) -> str:
        return self.results.label

    @property
    def histories(self) -> list[AccuracyHistory]:
        return [run.history for run in self.runs]


@dataclass(frozen=True)
class ProtocolGroup:
    """The methods that were run on the same data, stream, memory and network."""

    title: str
    settings: FlatSettings
    methods: list[MethodGroup]

    @property
    def results(self) -> list[MethodResults]:
        return [method.results for method in self.methods]

    @property
    def has_published_values(self) -> bool:
        return any(results.published_values for results in self.results)


def group_runs(runs: Sequence[RunResults]) -> tuple[list[ProtocolGroup], dict[Path, Path]]:
    """Return the protocols, and a mapping from each duplicate run to the run that is reported instead."""
    runs_by_protocol: dict[str, dict[str, dict[int, RunResults]]] = defaultdict(lambda: defaultdict(dict))
    dataset_names: dict[str, str] = {}
    originals_by_duplicate = {}
    for run, settings in zip(runs, _replace_paths_with_checksums(runs), strict=True):
        protocol_key = serialize_settings(settings, exclude=settings.keys() - _PROTOCOL_SETTINGS)
        dataset_names.setdefault(protocol_key, run.summary["data"])
        runs_by_seed = runs_by_protocol[protocol_key][serialize_settings(settings, _PROTOCOL_SETTINGS)]
        if runs_by_seed.setdefault(run.seed, run) is not run:
            originals_by_duplicate[run.directory.path] = runs_by_seed[run.seed].directory.path

    # Protocols that differ only in memory share a table, so a method needs the same label in all of them.
    protocol_settings = [json.loads(protocol_key) for protocol_key in runs_by_protocol]
    method_keys_by_family: dict[str, set[str]] = defaultdict(set)
    for settings, runs_by_method in zip(protocol_settings, runs_by_protocol.values(), strict=True):
        method_keys_by_family[get_family_key(settings)] |= runs_by_method.keys()

    titles = _format_protocol_titles(protocol_settings, list(dataset_names.values()))
    protocols = []
    for title, settings, runs_by_method in zip(
        titles, protocol_settings, runs_by_protocol.values(), strict=True
    ):
        method_keys = list(method_keys_by_family[get_family_key(settings)])
        labels = dict(zip(method_keys, format_method_labels(list(map(json.loads, method_keys))), strict=True))
        methods = [
            _create_method_group(labels[method_key], json.loads(method_key), runs_by_seed)
            for method_key, runs_by_seed in runs_by_method.items()
        ]
        methods.sort(key=lambda method: (method.settings["method"], _pad_numbers(method.label)))
        protocols.append(ProtocolGroup(title, settings, methods))
    return sorted(protocols, key=_get_protocol_sort_key), originals_by_duplicate


def get_family_key(protocol_settings: FlatSettings) -> str:
    """Return a key that is equal for protocols that differ only in memory size."""
    return serialize_settings(protocol_settings, exclude={"memory"})


def format_method_labels(method_settings: Sequence[FlatSettings]) -> list[str]:
    """Label each method with its name and the settings that distinguish it from others of that name."""
    labels = []
    for settings in method_settings:
        variants = [variant for variant in method_settings if variant["method"] == settings["method"]]
        # Majority values are omitted; otherwise each ablation would lengthen every label.
        majority_names = [
            name
            for name in set(settings).union(*variants)
            if 2 * sum(variant.get(name) == settings.get(name) for variant in variants) > len(variants)
        ]
        labels.append(
            ", ".join([settings["method"], *_describe_differences(settings, variants, majority_names)])
        )
    return labels


def _create_method_group(
    label: str, settings: FlatSettings, runs_by_seed: dict[int, RunResults]
) -> MethodGroup:
    runs = [runs_by_seed[seed] for seed in sorted(runs_by_seed)]
    results = MethodResults(label, [run.summary for run in runs], find_published_values(runs[0]))
    return MethodGroup(settings, runs, results)


def _replace_paths_with_checksums(runs: Sequence[RunResults]) -> list[FlatSettings]:
    """Return each run's settings with files identified by content, since a file can move or change."""
    run_settings = [dict(run.settings) for run in runs]
    for name in ("data", "method_file"):
        sources = [(run.settings.get(name), run.settings.get("first_classes")) for run in runs]
        checksums = [run.summary.get("checksums", {}).get(name) for run in runs]
        checksums_by_source: dict[object, set[str]] = defaultdict(set)
        for source, checksum in zip(sources, checksums, strict=True):
            checksums_by_source[source] |= {checksum} - {None}
        for settings, source, checksum in zip(run_settings, sources, checksums, strict=True):
            # A run of an early release has no checksum, so it uses that of its source, if unambiguous.
            if checksum or len(checksums_by_source[source]) == 1:
                settings[name] = f"checksum {checksum or min(checksums_by_source[source])}"
    return run_settings


def _format_protocol_titles(protocols: Sequence[FlatSettings], dataset_names: Sequence[str]) -> list[str]:
    """Title each protocol with its main settings, and any others that distinguish it."""
    template = "{dataset}{subset}: tasks {tasks}, memory {memory}, {model}, preset {preset}"
    title_fields = []
    for settings, dataset_name in zip(protocols, dataset_names, strict=True):
        class_count = settings.get("first_classes")
        subset = f", first {class_count} classes" if class_count else ""
        title_fields.append(settings | {"dataset": dataset_name, "subset": subset})
    # The comparison ignores memory, so that every memory size gets the same suffix.
    prefixes = [template.format_map(fields | {"memory": ""}) for fields in title_fields]
    titles = []
    for settings, fields, prefix in zip(protocols, title_fields, prefixes, strict=True):
        variants = [
            other_settings
            for other_settings, other_prefix in zip(protocols, prefixes, strict=True)
            if other_prefix == prefix
        ]
        titles.append(
            ", ".join([template.format_map(fields), *_describe_differences(settings, variants, {"memory"})])
        )
    return titles


def _describe_differences(
    settings: FlatSettings, variants: Sequence[FlatSettings], exclude: Collection[str]
) -> list[str]:
    names = {
        name for variant in variants for name in settings | variant if variant.get(name) != settings.get(name)
    }
    return [
        f"{name.removeprefix('options.')} {_format_value(settings.get(name))}"
        for name in sorted(names)
        if name not in exclude
    ]


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{' '.join(map(str, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def _pad_numbers(label: str) -> str:
    """Zero-pad the integers in `label`, so that 10 sorts after 3."""
    return re.sub(r"(?<= )\d+", lambda match: match[0].zfill(12), label)


def _get_protocol_sort_key(protocol: ProtocolGroup) -> tuple[object, ...]:
    """Sort published protocols first, and single-task references after the multi-task protocols."""
    settings = protocol.settings
    return (
        not protocol.has_published_values,
        settings["preset"],
        -settings["tasks"],
        settings["eval_every"] or inf,
        -len(protocol.methods),
        settings["memory"],
    )
