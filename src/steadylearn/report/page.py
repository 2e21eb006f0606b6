"""Writing the self-contained report.html and the exported tables and figures."""

from base64 import b64encode
from collections import defaultdict
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, PackageLoader

from steadylearn.errors import InputError
from steadylearn.experiment.folder import RunFolder
from steadylearn.filesystem import write_atomically, write_text_atomically
from steadylearn.report.formats import to_csv, to_latex, to_markdown
from steadylearn.report.results import Report
from steadylearn.report.style import encode

__all__ = ["write_report"]

_EXPORT_DIRECTORY_NAME = "report-files"
# One line per exported file: its name and SHA-256 digest. Release 0.3.1 recorded only the name.
_MANIFEST_NAME = ".written"
# Every release's page.html contains all of these; they identify a page that a report may replace.
_PAGE_SIGNATURES = (b'<link rel="icon" href="data:,">', b"<h2>What the columns mean</h2>", b"<dt>WC-ACC</dt>")


def write_report(
    directory: str | Path | RunFolder | Report, *, exports: bool = False, overwrite: bool = False
) -> Path:
    """Write report.html for one run or a directory of runs, replacing the previous report.

    Args:
        directory: A finished run, a directory with runs at any depth, or a `Report` of either.
        exports: Also write each table (CSV, Markdown, LaTeX) and figure (PDF, PNG) to report-files/.
        overwrite: Also replace files that no report wrote, and exports that were edited since.

    Returns:
        The path of report.html.

    Raises:
        InputError: If there is no readable finished run, or if a file would be replaced that requires
            `overwrite`. Nothing is written in either case.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from steadylearn.experiment.config import load_config
        >>> from steadylearn.experiment.run import run
        >>> config = load_config(method="er", model="linear", first_classes=2, tasks=1, eval_every=0)
        >>> with TemporaryDirectory() as directory:
        ...     write_report(run(config, directory)).name
        'report.html'
    """
    report = directory if isinstance(directory, Report) else Report(directory)
    if not overwrite:
        check_page_replaceable(report.path)
    tables, sections = report.tables(), defaultdict(list)
    files: dict[str, bytes] = {}
    # With exports, the page embeds the exported PNG, which avoids a third rendering of each figure.
    image_format, media_type = ("png", "image/png") if exports else ("svg", "image/svg+xml")
    for protocol_title, captioned_figure in report.generate_figures():
        image = encode(captioned_figure.figure, image_format)
        data_url = f"data:{media_type};base64,{b64encode(image).decode()}"
        sections[protocol_title].append((captioned_figure.heading, captioned_figure.caption, data_url))
        if exports:
            files |= {
                f"{captioned_figure.name}.png": image,
                f"{captioned_figure.name}.pdf": encode(captioned_figure.figure, "pdf"),
            }
    if exports:
        for name, table in tables.items():
            # Spreadsheets need the byte-order mark to detect UTF-8.
            files[f"{name}.csv"] = to_csv(table).encode("utf-8-sig", "replace")
            files[f"{name}.md"] = to_markdown(table).encode("utf-8", "replace")
            files[f"{name}.tex"] = to_latex(table).encode("utf-8", "replace")
        files = {report.get_export_name(name): content for name, content in files.items()}
        _write_exports(report.path / _EXPORT_DIRECTORY_NAME, files, overwrite)
    environment = Environment(loader=PackageLoader("steadylearn.report", "."), autoescape=True)
    run = report.single_run
    page = environment.get_template("page.html").render(
        report=report,
        tables=tables,
        sections=sections,
        export_directory=exports and _EXPORT_DIRECTORY_NAME,
        summary=run and run.summary,
        config=run and run.directory.config_file.read_text(encoding="utf-8"),
    )
    page_path = RunFolder(report.path).report_file
    with write_atomically(page_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")  # A path need not be valid UTF-8.
    return page_path


def check_page_replaceable(directory: Path) -> None:
    """Raise `InputError` if `directory` has a report.html that no report wrote."""
    page_path = RunFolder(directory).report_file
    if page_path.exists():
        content = page_path.read_bytes()
        if not all(signature in content for signature in _PAGE_SIGNATURES):
            raise _make_overwrite_error([page_path])


def _write_exports(directory: Path, files: dict[str, bytes], overwrite: bool) -> None:
    directory.mkdir(exist_ok=True)
    manifest_path = directory / _MANIFEST_NAME
    old_entries = set(manifest_path.read_text("utf-8").splitlines()) if manifest_path.exists() else set()
    listed_names = {entry.partition(" ")[0] for entry in old_entries}
    previous_exports = {
        path
        for path in directory.iterdir()
        if path.name in listed_names
        and not old_entries.isdisjoint([path.name, _format_manifest_entry(path.name, path.read_bytes())])
    }
    conflicting_paths = [
        path for name in files if (path := directory / name).exists() and path not in previous_exports
    ]
    if conflicting_paths and not overwrite:
        raise _make_overwrite_error(conflicting_paths)
    for path in previous_exports:  # Also removes stale exports, which `files` does not replace.
        path.unlink(missing_ok=True)
    # The manifest is written first, so the next report recognizes the files of an interrupted one.
    write_text_atomically(manifest_path, "\n".join(map(_format_manifest_entry, files, files.values())))
    for name, content in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _format_manifest_entry(name: str, content: bytes) -> str:
    return f"{name} {sha256(content).hexdigest()}"


def _make_overwrite_error(paths: list[Path]) -> InputError:
    return InputError(
        f"The report would replace {', '.join(map(str, paths))}, whose content steadylearn did not write. "
        "Move it, or pass --overwrite (overwrite=True in Python)."
    )
