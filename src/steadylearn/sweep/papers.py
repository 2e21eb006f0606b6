"""The bundled sweeps that reproduce the papers' tables and figures."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadylearn.data.catalog import BENCHMARKS
from steadylearn.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from steadylearn.sweep.plan import SweepFile

__all__ = ["paper_sweep"]

_SWEEP_FILE_DIRECTORY = Path(__file__).parent / "shipped"


def paper_sweep(
    preset: str,
    name: str,
    /,
    data: Sequence[str] = (),
    tell: Callable[[str], object] = lambda line: None,
    **overrides: Any,
) -> "SweepFile":
    """Load the sweep that reproduces a table or figure of a paper.

    Args:
        preset: "soutif2023", "michel2024" or "wang2024".
        name: The table or figure, such as "table-3". `steadylearn reproduce PRESET` lists the names.
        data: The data sets to run on, each as NAME, PATH or NAME:PATH. One that the paper does not use
            replaces the sweep's first data set. The default is every downloadable data set of the sweep.
        tell: Called with a log line for each data set that is omitted or replaced.
        **overrides: Run settings, `seeds` or `threads`. Each replaces the file's value or axis.

    Returns:
        The sweep, for `run_sweep`.

    Raises:
        InputError: If `preset` or `name` is unknown, or two entries of `data` replace the same data set.

    Examples:
        >>> sweep = paper_sweep("soutif2023", "table-2", seeds=3)
        >>> sweep.seeds, sweep.grids[0]["method"]
        (3, ['er', 'er-ace', 'rar'])
    """
    # These imports load PyTorch, which listing the sweeps does not need.
    from steadylearn.data.sources import get_source_label, identify_benchmark, resolve_source
    from steadylearn.sweep.plan import read_sweep

    if name.lower() not in (paths_by_name := list_sweep_files(preset)):
        raise make_unknown_name_error("table or figure", name, paths_by_name)
    sweep = read_sweep(paths_by_name[name.lower()], **overrides)
    benchmarks = list(dict.fromkeys(benchmark for grid in sweep.grids for benchmark in grid["data"]))
    sources_by_benchmark: dict[str, str] = {}
    for source in map(resolve_source, data if isinstance(data, list | tuple) else [str(data)]):
        if (benchmark := identify_benchmark(source)) not in benchmarks:
            benchmark = benchmarks[0]
            tell(f"Note: {get_source_label(source)} is not the paper's data. It replaces {benchmark}.")
        if (previous_source := sources_by_benchmark.setdefault(str(benchmark), source)) != source:
            raise InputError(
                f"Both {previous_source} and {source} replace {benchmark}. Pass only one as --data."
            )
    for benchmark in benchmarks:
        is_downloadable = BENCHMARKS[benchmark].repository is not None
        if not data and is_downloadable:
            sources_by_benchmark[benchmark] = benchmark
        elif benchmark not in sources_by_benchmark:
            suffix = "" if is_downloadable else ":PATH, because it cannot be downloaded"
            tell(f"Left out: {benchmark}. Its runs require --data {benchmark}{suffix}.")
    grids = [
        grid
        | {
            "data": [
                sources_by_benchmark[benchmark]
                for benchmark in grid["data"]
                if benchmark in sources_by_benchmark
            ]
        }
        for grid in sweep.grids
    ]
    return replace(sweep, grids=grids)


def list_sweep_files(preset: str) -> dict[str, Path]:
    """Return the sweep files of `preset` by name, in natural order (table-2 before table-10)."""
    presets = sorted(path.name for path in _SWEEP_FILE_DIRECTORY.iterdir() if path.is_dir())
    if preset.lower() not in presets:
        raise make_unknown_name_error("paper", preset, presets)
    paths = sorted(
        (_SWEEP_FILE_DIRECTORY / preset.lower()).glob("*.toml"),
        key=lambda path: [part.zfill(3) if part.isdigit() else part for part in path.stem.split("-")],
    )
    return {path.stem: path for path in paths}


def get_sweep_descriptions(preset: str) -> dict[str, str]:
    return {
        name: tomllib.loads(path.read_text("utf-8"))["description"]
        for name, path in list_sweep_files(preset).items()
    }
