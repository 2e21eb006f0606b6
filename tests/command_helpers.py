import csv
from pathlib import Path

from helpers import make_images
from PIL import Image
from typer.testing import CliRunner

from steadylearn.cli import app


def write_classes(directory, color_indices, image_count=4):
    for name, color_index in color_indices.items():
        Path(directory, name).mkdir(parents=True)
        for index, image in enumerate(make_images([color_index] * image_count, seed=color_index)):
            Image.fromarray(image).save(Path(directory, name, f"{index}.PNG"))
    return str(directory)


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
