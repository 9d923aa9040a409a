import csv
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cw_core.cli import main
from cw_core.data.images import convert_to_pixels, encode_png


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch, digits):
    """Change to a temporary directory that contains only seven.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    write_png(digits[0], "seven.png")
    yield
    sys.modules.pop("my_defence", None)


def write_defence_module(level_count=4):
    source = f"def posterise(x):\n    return (x * {level_count}).round() / {level_count}\n"
    Path("my_defence.py").write_text(source + "def crop(x):\n    return x[:, :, 1:9]\n")


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_cli(command):
    return main(command.split())


def read_rows(path, delimiter=","):
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    return list(csv.DictReader(lines, delimiter=delimiter))


def write_png(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_png(convert_to_pixels(image)))
