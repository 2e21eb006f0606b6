"""Serialization of a table as CSV, Markdown and LaTeX, with user-supplied names escaped."""

import re
from io import StringIO

from steadylearn.filesystem import write_csv
from steadylearn.report.table import Estimate, Table

__all__ = ["to_csv", "to_latex", "to_markdown"]

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After \\ or a rule, these characters would start an optional argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
    }
)


def to_csv(table: Table) -> str:
    """Serialize a table as CSV, with separate numeric columns for each mean and standard deviation.

    Args:
        table: A table from `Report.tables`.

    Returns:
        The CSV text, without the title and the note.

    Examples:
        >>> print(to_csv(Table(["Method", "Acc"], [["er", Estimate(9.9, 0.6)]], "")), end="")
        "Method","Acc","Acc std"
        "er",9.9,0.6
    """
    columns: list[list[object]] = []
    for index, heading in enumerate(table.header):
        cells = [row[index] for row in table.rows]
        if index < table.label_column_count or any(isinstance(cell, int) for cell in cells):
            columns.append([heading, *cells])
            continue
        estimates = [cell if isinstance(cell, Estimate) else None for cell in cells]
        columns.append([heading, *(cell and round(cell.mean, 4) for cell in estimates)])
        columns.append([f"{heading} std", *(cell and cell.std and round(cell.std, 4) for cell in estimates)])
        if any(cell and cell.is_secondary_source for cell in estimates):
            columns.append(
                [f"{heading} second-hand", *(cell and int(cell.is_secondary_source) for cell in estimates)]
            )
    buffer = StringIO()
    write_csv(zip(*columns, strict=True), buffer)
    return buffer.getvalue()


def to_markdown(table: Table) -> str:
    """Serialize a table as Markdown.

    Args:
        table: A table from `Report.tables`.

    Returns:
        The title, a pipe table and the note.

    Examples:
        >>> to_markdown(Table(["Method", "Acc"], [["er", Estimate(9.9, 0.6)]], "")).splitlines()[:3]
        ['| Method | Acc |', '| :-- | --: |', '| er | 9.9 ± 0.6 |']
    """
    header, *rows = ([_escape_markdown(cell) for cell in row] for row in [table.header, *table.format_rows()])
    alignment = [":--"] * table.label_column_count + ["--:"] * (len(header) - table.label_column_count)
    body = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])
    title = [f"**{_escape_markdown(table.title)}**"] if table.title else []
    return "\n\n".join([*title, body, _escape_markdown(table.note)]) + "\n"


def to_latex(table: Table) -> str:
    r"""Serialize a table as a LaTeX `tabular`, which requires the `booktabs` package.

    Args:
        table: A table from `Report.tables`.

    Returns:
        The `tabular` environment, preceded by the title and the note as comments.

    Examples:
        >>> print(to_latex(Table(["Method", "Acc"], [["er", Estimate(9.9, 0.6)]], "")).splitlines()[4])
        er & 9.9 $\pm$ 0.6 \\
    """
    header, *rows = (
        " & ".join(map(_escape_latex, row)) + r" \\" for row in [table.header, *table.format_rows()]
    )
    alignment = "l" * table.label_column_count + "r" * (len(table.header) - table.label_column_count)
    comments = [f"% {_escape_latex(text)}" for text in (table.title, table.note) if text]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", " ".join(text.split()).translate(_LATEX_ESCAPES))
