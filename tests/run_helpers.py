"""Helpers for the tests of runs."""

import numpy as np
from typer.testing import CliRunner

from steadylearn.cli import app
from steadylearn.data.dataset import Dataset, Split
from steadylearn.experiment.experiment import Experiment, load_run_dataset


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def skip_figures(monkeypatch):
    """Make reports omit their figures, which take seconds to render."""
    monkeypatch.setattr("steadylearn.report.results.Report.generate_figures", lambda _: ())


def skip_figure_rendering(monkeypatch):
    """Make reports create their figures but embed empty images, since layout and rendering dominate."""
    monkeypatch.setattr("steadylearn.report.page.encode", lambda figure, file_format: b"")


def create_experiment(config):
    return Experiment(config, load_run_dataset(config))


def make_dataset_without_images(class_count=100, train_per_class=500, test_per_class=1):
    train_split, test_split = (
        Split(None, np.arange(class_count * images_per_class) % class_count)
        for images_per_class in (train_per_class, test_per_class)
    )
    return Dataset(list(range(class_count)), train_split, test_split)
