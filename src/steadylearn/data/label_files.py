"""Reading a label file (delimited text, a workbook, JSON or JSON Lines) into one kind of table."""

import gzip
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from steadylearn.data.archives import translate_read_errors
from steadylearn.data.csv_reader import PREVIEW_ROW_COUNT, Row, decode_text, parse_delimited_text
from steadylearn.data.image_files import ImageResolver, has_image_suffix
from steadylearn.data.naming import (
    ColumnRole,
    has_label_stem,
    is_conventional_file_name,
    match_columns,
    normalize_column_name,
    parse_split_name,
)
from steadylearn.errors import InputError
from steadylearn.filesystem import unescape_formula

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", *_JSON_SUFFIXES)
_COMPRESSED_SUFFIXES = tuple(
    table_suffix + compression_suffix
    for table_suffix in _TEXT_SUFFIXES
    for compression_suffix in (".gz", ".zip")
)
_UNSUPPORTED_SUFFIXES = (".numbers", ".xml", ".yaml", ".yml")
BINARY_SUFFIXES = (".mat", ".pkl", ".pickle", ".npy", ".feather", ".arrow", ".h5", ".hdf5")
"""Unsupported formats that also store models and features, so only the stem identifies a label file."""
LABEL_FILE_SUFFIXES = (*_COMPRESSED_SUFFIXES, *_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *_UNSUPPORTED_SUFFIXES)

_PREDICTION_COLUMNS = ["path", "label", "confidence"]


class ColumnNames(NamedTuple):
    """The columns that the user selected. None selects a column by its conventional name."""

    path: str | None = None
    label: str | None = None

    def find_column_indices(self, role: ColumnRole, header: Sequence[str]) -> list[int]:
        """Return the indices of the best columns for `role`."""
        requested_name = {"path": self.path, "label": self.label}.get(role)
        if requested_name is None:
            return match_columns(role, header)
        if header.count(requested_name) == 1:
            return [header.index(requested_name)]
        normalized_name = normalize_column_name(requested_name)
        return [index for index, name in enumerate(header) if normalize_column_name(name) == normalized_name]


@dataclass
class Table:
    """A label file in columnar form. Cells are strings, except in JSON and Parquet."""

    file: Path
    header: list[str] | None
    columns: list[list[Any]]
    row_numbers: Sequence[int]
    row_noun: str = "row"
    verbatim_cells: frozenset[str] = frozenset()
    """Text that `predict` wrote, which is exact and must not be normalized."""
    allows_unlabeled_rows: bool = False
    is_label_inferred: bool = False
    """True if neither a column name nor the user identified the label column."""

    @property
    def is_prediction(self) -> bool:
        """True if the table has the columns that `predict` writes."""
        return set(_PREDICTION_COLUMNS).issubset(self.header or ())

    def describe_row(self, index: int) -> str:
        return f"{self.row_noun} {self.row_numbers[index]} of {self.file}"


def is_label_file_name(name: str) -> bool:
    """Return True if a file called `name` can be a label file, in a supported format or not."""
    if name.lower().endswith(LABEL_FILE_SUFFIXES):
        return True
    path = Path(name.lower())
    has_stem = has_label_stem(name) or path.stem == "metadata"
    is_table = path.suffix == ".feather" and is_conventional_file_name(path.stem)
    return is_table or (has_stem and path.suffix in ("", ".dat", *BINARY_SUFFIXES))


def get_uncompressed_path(file: Path) -> Path:
    """Return `labels.csv` for `labels.csv.gz` and `labels.csv.zip`."""
    return file.with_suffix("") if file.name.lower().endswith(_COMPRESSED_SUFFIXES) else file


def decompress_label_file(file: Path, content: bytes) -> bytes:
    """Return the table in a gzip or zip file, or `content` if the suffix of `file` states no compression."""
    if get_uncompressed_path(file) == file:
        return content
    with translate_read_errors(file):
        if file.suffix.lower() == ".gz":
            return gzip.decompress(content)
        with zipfile.ZipFile(BytesIO(content)) as archive:
            names = [
                name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"
            ]
            if len(names) != 1:
                raise InputError(f"{file} contains {len(names)} files, expected one table. Unpack it.")
            return archive.read(names[0])


def read_label_file(file: Path, content: bytes, resolver: ImageResolver, column_names: ColumnNames) -> Table:
    """Parse the uncompressed `content` according to the suffix of `file`."""
    suffix = get_uncompressed_path(file).suffix.lower()

    def is_file(cell: str) -> bool:
        return resolver.find_exact(cell, file.parent) is not None

    if suffix in (*_UNSUPPORTED_SUFFIXES, *BINARY_SUFFIXES):
        raise InputError(
            f"Cannot read labels from {file}: export it as CSV, JSON Lines or .xlsx. If it has no labels of "
            "these images, move it elsewhere."
        )
    if suffix in _WORKBOOK_SUFFIXES:
        return _read_workbook(file, content, resolver, column_names)
    text = decode_text(content, file)
    if suffix in _JSON_SUFFIXES:
        return _read_json(file, text)
    rows = parse_delimited_text(text, file, is_file)
    is_prediction = bool(rows) and rows[0].cells[:3] == _PREDICTION_COLUMNS
    # `predict` quotes all text. A spreadsheet drops the quotes on saving, and may reformat numbers.
    cells = {cell for row in rows[1:] for cell in row.cells[1:2]} if is_prediction else set()
    quoted_labels = frozenset(
        cell for cell in cells if cell and '"{}"'.format(cell.replace('"', '""')) in text
    )
    return _build_table(file, rows, resolver, column_names, quoted_labels)


def _build_table(
    file: Path,
    rows: list[Row],
    resolver: ImageResolver,
    column_names: ColumnNames,
    verbatim_cells: frozenset[str] = frozenset(),
) -> Table:
    """Find the header, drop the titles above it, and transpose the rows below it."""
    rows = [
        Row(number, [unescape_formula(cell if cell in verbatim_cells else cell.strip()) for cell in cells])
        for number, cells in rows
    ]
    if not rows:
        raise InputError(f"{file} is empty. Expected the columns `path` and `label`.")
    header, first_data_index = _find_header(
        [row.cells for row in rows[:PREVIEW_ROW_COUNT]], resolver, column_names
    )
    rows = [
        row for row in rows[first_data_index:] if row.cells != header
    ]  # Concatenated files repeat the header.
    if not rows:
        raise InputError(f"{file} has no rows below its header.")
    column_count = (
        len(header) if header else max(index for index, cell in enumerate(rows[0].cells, 1) if cell)
    )
    for number, cells in rows:
        # A first row without a label is reported later, by the missing label.
        if any(cells[max(column_count, 2) :]):
            raise InputError(
                f"There are {len(cells)} cells in row {number} of {file}, expected {column_count}. "
                "Put quotation marks around a path or label that contains the delimiter."
            )
    columns = [
        [cells[index] if index < len(cells) else "" for _, cells in rows]
        for index in range(column_count if header else max(column_count, 2))
    ]
    return Table(
        file,
        header,
        columns,
        [row.number for row in rows],
        verbatim_cells=frozenset(unescape_formula(cell) for cell in verbatim_cells),
        # Label Studio's CSV export includes unannotated tasks.
        allows_unlabeled_rows="annotation_id" in (header or ()),
    )


def _find_header(
    rows: list[list[str]], resolver: ImageResolver, column_names: ColumnNames
) -> tuple[list[str] | None, int]:
    """Return the header, if there is one, and the index of the first data row."""
    cell_counts = [sum(map(bool, cells)) for cells in rows]

    def find_first_row(is_image: Callable[[str], bool]) -> int | None:
        # A title may end with a file name, so a single cell must also name an existing image.
        matches = (
            index
            for index, cells in enumerate(rows)
            if any(is_image(cell) and (cell_counts[index] > 1 or resolves_to_image(cell)) for cell in cells)
        )
        return next(matches, None)

    def resolves_to_image(cell: str) -> bool:
        return bool(cell and resolver.find_candidates(cell, resolver.root))

    first_data_index = find_first_row(has_image_suffix)
    # Use the last match, because a title such as "Photos, labels" also names both columns.
    for index in reversed(range(len(rows) if first_data_index is None else first_data_index)):
        if column_names.find_column_indices("path", rows[index]) and column_names.find_column_indices(
            "label", rows[index]
        ):
            return rows[index], index + 1
    header_limit = first_data_index
    if first_data_index is None:
        first_data_index = find_first_row(resolves_to_image)
        # The one-hot header `id,0,1` contains the ids of the images 0.jpg and 1.jpg.
        header_limit = None if first_data_index is None else first_data_index + 1
    min_cell_count = min(2, Counter(cell_counts[first_data_index:]).most_common(1)[0][0])
    complete_row_indices = [
        index for index, cell_count in enumerate(cell_counts) if cell_count >= min_cell_count
    ]
    candidate_indices = [
        index for index in complete_row_indices if first_data_index is None or index < first_data_index
    ]
    header_row_indices = [
        index
        for index in complete_row_indices
        if (header_limit is None or index < header_limit)
        and column_names.find_column_indices("path", rows[index])
    ]
    if header_row_indices:
        return rows[header_row_indices[-1]], header_row_indices[-1] + 1
    if first_data_index is None:
        return rows[candidate_indices[0]], candidate_indices[0] + 1
    if not candidate_indices or min_cell_count == 1:
        return None, first_data_index
    # With ids, a row above the first existing image is data whose image is missing if its label recurs.
    values = {cell for cells in rows[first_data_index:] for cell in cells}
    header_index = next(
        (index for index in candidate_indices[::-1] if values.isdisjoint(filter(None, rows[index]))), None
    )
    return (None, candidate_indices[0]) if header_index is None else (rows[header_index], header_index + 1)


def _read_workbook(file: Path, content: bytes, resolver: ImageResolver, column_names: ColumnNames) -> Table:
    """Read the sheet that lists images, or one sheet per split."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise InputError(f"Cannot read the workbook {file}: {error}") from error
    rows_by_sheet = {}
    for name, sheet in sheets.items():
        rows = (Row(number, [format_cell(cell) for cell in cells]) for number, cells in enumerate(sheet, 1))
        rows_by_sheet[name] = [row for row in rows if any(cell.strip() for cell in row.cells)]
    tables = {}
    for name, sheet_rows in rows_by_sheet.items():
        try:
            table = _build_table(file, sheet_rows, resolver, column_names)
        except InputError:
            if any(has_image_suffix(cell.strip()) for row in sheet_rows for cell in row.cells):
                raise
            continue  # An empty sheet, or notes.
        if has_image_references(table, resolver, column_names):
            tables[name] = table
    if not tables:
        return _build_table(file, max(rows_by_sheet.values(), key=len, default=[]), resolver, column_names)
    first_table, *other_tables = tables.values()
    if not other_tables:
        return first_table
    if not first_table.header or not all(
        parse_split_name(name) and table.header == first_table.header for name, table in tables.items()
    ):
        raise InputError(
            f"The sheets {' and '.join(map(repr, tables))} of {file} list images. Keep one of them, or "
            "name them train, test and val and give them the same header."
        )
    columns = [
        [cell for table in tables.values() for cell in table.columns[index]]
        for index in range(len(first_table.header))
    ]
    splits = [name for name, table in tables.items() for _ in table.row_numbers]
    row_numbers = [number for table in tables.values() for number in table.row_numbers]
    return Table(file, [*first_table.header, "split"], [*columns, splits], row_numbers)


def format_cell(value: object) -> str:
    """Return a cell as text. Workbooks and pandas store the integer 1 as the float 1.0."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def has_image_references(table: Table, resolver: ImageResolver, column_names: ColumnNames) -> bool:
    """Return True if a column refers to images, by suffix or by the stems of existing files."""
    id_columns = column_names.find_column_indices("path", table.header or ())
    for index, column in enumerate(table.columns):
        cells = [text for cell in column[:PREVIEW_ROW_COUNT] if (text := format_cell(cell))]
        # Any column of small integers matches the images 0.jpg, 1.jpg and so on, so a numeric column must
        # also be unique, and be in a conventionally named file or cover half of the images.
        is_numeric = all(re.fullmatch(r"[\d.]{1,5}", cell) for cell in cells)
        is_unique = len(set(cells)) == len(cells)
        is_id = (
            index in id_columns
            or not is_numeric
            or (
                is_unique
                and (
                    is_conventional_file_name(table.file.stem) or 2 * len(column) > len(resolver.image_files)
                )
            )
        )
        matches = (
            has_image_suffix(cell) or (is_id and bool(resolver.find_candidates(cell, table.file.parent)))
            for cell in cells
        )
        if cells and 2 * sum(matches) >= len(cells):
            return True
    return False


def _read_json(file: Path, text: str) -> Table:
    """Read a JSON document, or a sequence of them (JSON Lines)."""
    decoder, whitespace = json.JSONDecoder(), re.compile(r"\s*")
    values, offset = [], 0
    try:
        while (offset := next(whitespace.finditer(text, offset)).end()) < len(text):
            value, offset = decoder.raw_decode(text, offset)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}.") from error
    if not values:
        raise InputError(f"{file} is empty. Expected objects with the keys `path` and `label`.")
    try:
        records = _extract_records(values[0]) if len(values) == 1 else values
        is_label_studio = all("annotations" in record and "data" in record for record in records)
        if is_label_studio:
            records = [record for task in records for record in _flatten_label_studio_task(task, file)]
        header = list(dict.fromkeys(key for record in records for key in record.keys()))  # noqa: SIM118
    except (AttributeError, KeyError, IndexError, TypeError):
        header = []
    if not header:
        raise InputError(
            f"{file} has an unsupported structure. Expected objects such as "
            '{"path": "1.jpg", "label": "cat"}, a Label Studio export or COCO annotations.'
        )
    columns = [[record.get(key) for record in records] for key in header]
    is_prediction = set(_PREDICTION_COLUMNS).issubset(header)
    labels = columns[header.index("label")] if is_prediction else []
    return Table(
        file,
        header,
        columns,
        range(1, len(records) + 1),
        "record",
        frozenset(label for label in labels if isinstance(label, str) and label),
        is_label_studio or "annotation_id" in header,
    )


def _extract_records(document: Any) -> list[Any]:
    """Return the records of a JSON document. An unknown structure raises a lookup or type error."""
    if isinstance(document, list):
        return document
    if {"images", "annotations", "categories"}.issubset(document):  # COCO
        paths = {image["id"]: image["file_name"] for image in document["images"]}
        names = {category["id"]: category["name"] for category in document["categories"]}
        return [
            {"path": paths[annotation["image_id"]], "label": names[annotation["category_id"]]}
            for annotation in document["annotations"]
        ]
    if all(map(has_image_suffix, document)):
        return [
            {"path": path, **(value if isinstance(value, dict) else {"label": value})}
            for path, value in document.items()
        ]
    lists_by_key = {key: value for key, value in document.items() if isinstance(value, list) and value}
    record_lists = {key: value for key, value in lists_by_key.items() if isinstance(value[0], dict)}
    if record_lists and all(map(parse_split_name, record_lists)):
        return [{**record, "split": split} for split, records in record_lists.items() for record in records]
    if len(record_lists) == 1 and not match_columns("path", document.keys() - {"name", "id", *record_lists}):
        return next(iter(record_lists.values()))
    if len(lists_by_key) == len(document) and not record_lists:
        if match_columns("path", lists_by_key) and match_columns(
            "label", lists_by_key
        ):  # One list per column.
            return [
                dict(zip(lists_by_key, row, strict=False))
                for row in zip(*lists_by_key.values(), strict=False)
            ]
        key = "split" if all(map(parse_split_name, lists_by_key)) else "label"
        return [{"path": path, key: name} for name, paths in lists_by_key.items() for path in paths]
    return [document]


def _flatten_label_studio_task(task: dict[str, Any], file: Path) -> Iterable[dict[str, Any]]:
    """Yield one record per annotation, or one without a label if the task has none."""
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    for annotation in annotations or [{"result": []}]:
        choices: dict[str, list[str]] = {}
        for result in annotation["result"]:
            if selected_choices := result["value"].get("choices"):
                choices.setdefault(result.get("from_name", "choice"), []).extend(selected_choices)
        if annotation["result"] and not choices:
            raise InputError(
                f"Task {task.get('id')} of {file} has an annotation without `choices`. Only Label Studio's "
                "image classification can be read."
            )
        # With several Choices controls, `label_column` selects one by its name.
        yield (
            task["data"]
            | {"label": [choice for selected_choices in choices.values() for choice in selected_choices]}
            | choices
        )
