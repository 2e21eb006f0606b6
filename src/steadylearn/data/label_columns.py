"""Selecting the path, label and split columns of a table, and resolving its rows to image files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steadylearn.data.archives import DirectoryTree
from steadylearn.data.csv_reader import PREVIEW_ROW_COUNT
from steadylearn.data.image_files import ImageResolver, has_image_suffix
from steadylearn.data.label_cells import (
    NUMBER_PATTERN,
    parse_boolean,
    parse_booleans,
    parse_label_column,
    unwrap_label,
)
from steadylearn.data.label_files import ColumnNames, Table, format_cell
from steadylearn.data.labels import Label
from steadylearn.data.naming import (
    ColumnRole,
    LabelValidator,
    describe_column_option,
    is_generic_name,
    match_columns,
    normalize_column_name,
    parse_split_name,
)
from steadylearn.data.split_columns import extract_splits, is_split_flag_name
from steadylearn.errors import InputError

_AUXILIARY_COLUMN_PATTERN = re.compile(
    r"(image|img|file)?(id|index|width|height|channels|bytes|format|url|md5|sha\d+|hash|checksum)"
    r"|(image|img|file)size|caption|date|timestamp|license|author|photographer"
    r"|annotationid|annotator|createdat|updatedat|leadtime|agreement"  # Label Studio
)
_DIMENSIONS_PATTERN = re.compile(r"\d\d+ ?[*x] ?\d\d+")
_MAX_REPORTED_FILE_COUNT = 20


class NoLabelColumnError(InputError):
    """A table lists images, but none of its columns is recognized as the label."""


class LabeledRow(NamedTuple):
    """One row of a label file, before its image is resolved."""

    reference: str
    label: Label | None
    split: str | None
    origin: str


def select_column(
    role: ColumnRole, header: Sequence[str], file: Path, column_names: ColumnNames
) -> int | None:
    """Return the index of the column for `role`, or None if no name is recognized."""
    indices = column_names.find_column_indices(role, header)
    if len(indices) > 1:
        advice = "Keep one of them" if role == "split" else f"Select one with {describe_column_option(role)}"
        raise InputError(
            f"{file} has several {role} columns: {' and '.join(repr(header[index]) for index in indices)}. "
            f"{advice}."
        )
    if not indices and (requested_name := getattr(column_names, role, None)) is not None:
        error_type = NoLabelColumnError if role == "label" else InputError
        raise error_type(
            f"{role}_column={requested_name!r} is not a column of {file}: {_describe_header(header)}."
        )
    return indices[0] if indices else None


def describe_missing_column(role: ColumnRole, header: Sequence[str], file: Path) -> str:
    return (
        f"{file} has no column named `{role}`, only {_describe_header(header)}. "
        f"Select one with {describe_column_option(role)}."
    )


def _describe_header(header: Sequence[str]) -> str:
    return f"{', '.join(map(repr, filter(None, header))):.300}"


def extract_rows(table: Table, resolver: ImageResolver, column_names: ColumnNames) -> list[LabeledRow]:
    """Return the rows of `table`. A list of paths without labels gives rows whose label is None."""
    if table.header is None:
        if column_names != ColumnNames():
            raise InputError(f"{table.file} has no header, so path_column and label_column do not apply.")
        table.header, table.is_label_inferred = _infer_header(table, resolver), True
        column_names = ColumnNames()
    header = table.header
    path_index = _select_path_column(table, header, resolver, column_names)
    references = [format_cell(cell).strip() for cell in table.columns[path_index]]
    other_columns = {
        index: column
        for index, column in enumerate(table.columns)
        # pandas writes its index as an unnamed column.
        if index != path_index and header[index] and not header[index].startswith("Unnamed: ")
    }
    labels, label_indices = _extract_labels(table, header, other_columns, references, column_names)
    remaining_columns = {
        header[index]: column for index, column in other_columns.items() if index not in label_indices
    }
    if table.is_prediction:  # The probability or candidate column of a class "train" is not a split.
        remaining_columns = {
            name: column
            for name, column in remaining_columns.items()
            if is_split_flag_name(name)
            or not (NUMBER_PATTERN.fullmatch(format_cell(column[0])) or name.startswith("candidate_"))
        }
    splits = extract_splits(
        list(remaining_columns), remaining_columns.__getitem__, table.file, table.describe_row
    )
    return [
        LabeledRow(reference, labels[index], splits[index] if splits else None, table.describe_row(index))
        for index, reference in enumerate(references)
    ]


def _count_image_references(table: Table, index: int, resolver: ImageResolver) -> int:
    cells = {format_cell(cell) for cell in table.columns[index][:PREVIEW_ROW_COUNT]} - {""}
    return sum(bool(resolver.find_candidates(cell, table.file.parent)) for cell in cells)


def find_suffix_columns(table: Table) -> list[int]:
    """Return the columns in which most cells end with an image suffix."""
    previews = (column[:PREVIEW_ROW_COUNT] for column in table.columns)
    return [
        index
        for index, cells in enumerate(previews)
        if 2 * sum(isinstance(cell, str) and has_image_suffix(cell) for cell in cells) > len(cells)
    ]


def _infer_header(table: Table, resolver: ImageResolver) -> list[str]:
    """Name the columns of a table that has a path, optionally a label and optionally a split."""
    used_indices = [index for index, column in enumerate(table.columns) if any(column)]
    paths = find_suffix_columns(table) or [
        max(used_indices, key=lambda index: _count_image_references(table, index, resolver))
    ]
    other_indices = [index for index in used_indices if index not in paths]
    # "train" can be a class, so a single other column is the split only if it has several split names.
    splits = [
        index
        for index in other_indices
        if all(map(parse_split_name, values := set(table.columns[index])))
        and len(other_indices) + len(values) > 2
    ]
    labels = [index for index in other_indices if index not in splits]
    # CUB-200's images.txt has rows of `row_number path`.
    row_numbers = [str(number) for number in range(len(table.row_numbers) + 1)]
    is_numbered = len(row_numbers) > 3 and table.columns[0] in (row_numbers[1:], row_numbers[:-1])
    if len(paths) > 1 or len(labels) > 1 or len(splits) > 1 or (is_numbered and labels == [0]):
        raise InputError(
            f"{table.file} has {len(used_indices)} columns and no header that identifies them. Add a first "
            "row that names them `path`, `label` and, if there is one, `split`."
        )
    roles = {paths[0]: "path", **dict.fromkeys(labels, "label"), **dict.fromkeys(splits, "split")}
    return [roles.get(index, "") for index in range(len(table.columns))]


def _select_path_column(
    table: Table, header: list[str], resolver: ImageResolver, column_names: ColumnNames
) -> int:
    """Select by name. Cells with image suffixes take priority over a column such as `id`."""
    suffix_indices = find_suffix_columns(table) if column_names.path is None else []
    if len(suffix_indices) == 1:
        return suffix_indices[0]
    candidates = [
        name if index in suffix_indices or not suffix_indices else "" for index, name in enumerate(header)
    ]
    if (index := select_column("path", candidates, table.file, column_names)) is not None:
        return index
    # Small integers in any column match the images 0.jpg, 1.jpg and so on, but only ids are unique.
    preview_size = min(PREVIEW_ROW_COUNT, len(table.row_numbers))
    resolving_indices = [
        index
        for index, name in enumerate(header)
        if name and _count_image_references(table, index, resolver) == preview_size
    ]
    if len(resolving_indices) != 1:
        raise InputError(describe_missing_column("path", header, table.file))
    return resolving_indices[0]


def _extract_labels(
    table: Table,
    header: list[str],
    columns: dict[int, list[Any]],
    references: list[str],
    column_names: ColumnNames,
) -> tuple[Sequence[Label | None], list[int]]:
    """Return the label of each row, and the indices of the columns that they come from."""
    candidates = [name if index in columns else "" for index, name in enumerate(header)]
    unrecognized_indices = [
        index for index in columns if not _is_auxiliary_column(header[index], columns[index])
    ]
    flag_columns = {
        index: values
        for index, column in columns.items()
        if not is_split_flag_name(header[index]) and (values := parse_booleans(column)) is not None
    }
    # A one-hot table can have a class named "target" or "tag", but no other column that could be the label.
    is_one_hot = (
        len(flag_columns) > 1
        and column_names.label is None
        and all(sum(row) == 1 for row in zip(*flag_columns.values(), strict=True))
        and all(
            index in flag_columns and header[index] != "label"
            for index in column_names.find_column_indices("label", candidates)
        )
        and not any(
            _is_categorical(columns[index]) for index in unrecognized_indices if index not in flag_columns
        )
    )
    if not is_one_hot and (index := select_column("label", candidates, table.file, column_names)) is not None:
        return parse_label_column(table, columns[index], is_selected=column_names.label is not None), [index]
    if is_one_hot or (
        len(flag_columns) > 1 and unrecognized_indices and flag_columns.keys() >= set(unrecognized_indices)
    ):
        table.is_label_inferred = True
        return _decode_one_hot(table, header, flag_columns), list(flag_columns)
    if not unrecognized_indices:
        return [None] * len(references), []
    # A binary target as in `id,has_cactus`, or Label Studio's only Choices control.
    if len(unrecognized_indices) == 1 and (
        unrecognized_indices[0] in flag_columns or table.allows_unlabeled_rows
    ):
        table.is_label_inferred = not table.allows_unlabeled_rows
        return parse_label_column(
            table, columns[unrecognized_indices[0]], is_selected=False
        ), unrecognized_indices
    parents = [reference.replace("\\", "/").split("/")[-2:][0] for reference in references]
    for index in unrecognized_indices:
        if columns[index] == parents and not any(map(_is_storage_name, set(parents))):
            return parents, [index]
    raise NoLabelColumnError(
        describe_missing_column("label", header, table.file)
        + _describe_invalid_flag(table, unrecognized_indices)
    )


def _is_auxiliary_column(name: str, column: Sequence[Any]) -> bool:
    """Return True for a column that is known not to be the label."""
    if all(_DIMENSIONS_PATTERN.fullmatch(format_cell(cell)) for cell in column):
        return True
    is_split = is_split_flag_name(name) or bool(match_columns("split", [name]))
    return is_split or bool(_AUXILIARY_COLUMN_PATTERN.fullmatch(normalize_column_name(name)))


def _is_categorical(column: Sequence[Any]) -> bool:
    values = set(map(format_cell, column))
    return len(values) < len(column) and not all(map(NUMBER_PATTERN.fullmatch, values - {""}))


def _describe_invalid_flag(table: Table, indices: list[int]) -> str:
    """Name the first cell that is neither 0 nor 1, if the columns at `indices` are mostly one-hot."""
    invalid_cells = [
        (row, cell)
        for index in indices
        for row, cell in enumerate(table.columns[index])
        if parse_boolean(cell) is None
    ]
    if len(indices) < 2 or not invalid_cells or 2 * len(invalid_cells) > len(table.row_numbers):
        return ""
    row, cell = invalid_cells[0]
    return f" As a one-hot table, it must have 0 or 1 in {table.describe_row(row)}, got {cell!r:.60}."


def _is_storage_name(name: str) -> bool:
    return is_generic_name(name) or parse_split_name(name) is not None


def _decode_one_hot(
    table: Table, header: list[str], flag_columns: dict[int, list[bool]]
) -> list[Label | None]:
    labels: list[Label | None] = []
    for row_index in range(len(table.row_numbers)):
        classes = [header[index] for index, values in flag_columns.items() if values[row_index]]
        label = unwrap_label(classes, table, row_index)
        if label == "Unlabeled":  # Roboflow's column for images without a class.
            label, table.allows_unlabeled_rows = None, True
        labels.append(label)
    return labels


def resolve_images(
    rows: Sequence[LabeledRow], resolver: ImageResolver, directory: Path, *, is_prediction: bool = False
) -> list[Path]:
    """Return the image of each row of a label file in `directory`. Report all missing images at once."""
    files, missing_references = [], []
    name_matches = []
    for reference, label, split, origin in rows:
        if not reference:
            raise InputError(f"There is no path in {origin}.")
        # Redirected output of `predict` has paths relative to the working directory.
        exact_file = resolver.find_exact(reference, directory)
        if exact_file is None and is_prediction and isinstance(resolver.tree, DirectoryTree):
            exact_file = resolver.find_exact(reference, Path.cwd())
        if exact_file is None and re.search(r"[\r\n]", reference):
            raise InputError(f"The path in {origin} spans several lines. Check its quotation marks.")
        candidates = (
            [exact_file] if exact_file else resolver.find_candidates(reference, directory, split, str(label))
        )
        if len(candidates) > 1:
            raise InputError(
                f"The image {reference!r} in {origin} can be {candidates[0]} or {candidates[1]}. "
                f"Write its path relative to {directory}, or move one of the files."
            )
        files += candidates
        if not candidates:
            missing_references.append(f"{reference} in {origin}")
        elif not exact_file and split in (None, "train") and not re.search(r"[/\\]", reference):
            name_matches.append((LabeledRow(reference, label, split, origin), candidates[0]))
    # A test image with the same id must not replace a missing training image.
    held_out_rows = [row for row, file in name_matches if resolver.is_held_out(file, row.label)]
    if len(held_out_rows) < len(files):
        missing_references += [
            f"{row.reference} in {row.origin} (only a held-out image has that name)"
            for row in held_out_rows
            if row.split == "train" or resolver.has_names_in_several_splits
        ]
    if missing_references:
        omitted_count = len(missing_references) - _MAX_REPORTED_FILE_COUNT
        omission_note = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        raise InputError(
            f"Cannot find {len(missing_references):,} of {len(rows):,} images under {resolver.root}: "
            f"{'; '.join(missing_references[:_MAX_REPORTED_FILE_COUNT])}{omission_note}."
        )
    return files


def normalize_row_label(row: LabeledRow, table: Table, validator: LabelValidator) -> Label:
    """Return the validated label of `row`, which must have one."""
    if isinstance(row.label, int) or (row.label is not None and row.label in table.verbatim_cells):
        return row.label
    if re.search(r"[\r\n]", row.label or ""):
        raise InputError(f"The label in {row.origin} spans several lines. Check its quotation marks.")
    return validator.normalize_label(row.label or "", row.origin)
