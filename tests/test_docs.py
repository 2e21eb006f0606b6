"""The documentation's examples, commands and generated tables match the code."""

import ast
import re
import runpy
import tomllib
from pathlib import Path

import pytest
import typer.main

from steadylearn.cli import app
from steadylearn.experiment.config import load_config
from steadylearn.methods import ADD_ONS, METHODS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# An example that requires a download or user files is preceded by the `imports only` comment.
EXAMPLE_PATTERN = re.compile(r"(<!-- test: imports only -->\n)?```(?:python|py)\n(.*?)```", re.DOTALL)
EXAMPLES = [
    pytest.param(code, bool(marker), id=f"{name}-{index}")
    for name, text in PAGES.items()
    for index, (marker, code) in enumerate(EXAMPLE_PATTERN.findall(text))
]
SETTING_NAMES = set(type(load_config("default")).model_fields)


@pytest.fixture(scope="module")
def pages_namespace():
    return runpy.run_path(str(ROOT / "benchmarks" / "pages.py"))


@pytest.mark.parametrize(("code", "imports_only"), EXAMPLES)
def test_example_runs(code, imports_only, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ast.parse(code)
    if imports_only:
        module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
        assert module.body
    exec(compile(module, "<example>", "exec"), {"__name__": "__main__"})


def test_commands_use_existing_options():
    commands = typer.main.get_command(app).commands
    usages = re.findall(rf"steadylearn ({'|'.join(commands)}) ([^`\n]*)", "\n".join(PAGES.values()))
    assert {name for name, _ in usages} == set(commands)
    for name, arguments in usages:
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", arguments)) <= options, f"{name} {arguments}"


def test_examples_use_existing_settings():
    text = "\n".join(PAGES.values())
    assert set(re.findall(r"--set ([a-z_]+)", text)) <= SETTING_NAMES
    for example in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        assert set(tomllib.loads(example)) <= SETTING_NAMES | {"grid", "seeds", "threads"}


def test_settings_page_lists_exactly_the_settings():
    first_cells = re.findall(r"^\| (`.*?) \|", PAGES["settings.md"], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == SETTING_NAMES


def test_methods_page_lists_every_method_and_option():
    option_classes = [method.Options for method in METHODS.values()]
    option_classes += [add_on.Own for add_on in ADD_ONS.values()]
    names = {*METHODS, *ADD_ONS, *(name for options in option_classes for name in options.model_fields)}
    assert {name for name in names if f"`{name}`" not in PAGES["methods.md"]} == set()


def test_generated_tables_are_current(pages_namespace):
    for path in pages_namespace["PAGES"]:
        text = PAGES[path.name]
        assert text == pages_namespace["render_page"](text), "Run `python -m benchmarks.pages`."


def test_every_result_file_is_used(pages_namespace):
    assert pages_namespace["find_unused_result_files"]() == []
