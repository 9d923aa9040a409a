"""Files that version 1 (3a4f265) wrote still open without loss.

`images/` has its x′ of the white and black images and of a digit, `mnist.csv` and `mine.csv` are
from its `evaluate`, and `models/` follows its docs. Never regenerate them with later code.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cw_core import load_model, read_image
from cw_core.cli import main
from tests.data.test_images import encode_image

FIXTURE_DIRECTORY = Path(__file__).parent
EXPECTED_TABLE = """| best | 3 | 100% (43.9% to 100%) | 1.38 ± 0.795 |
| average | 3 | 100% (43.9% to 100%) | 2.09 ± 1.81 |
| worst | 3 | 100% (43.9% to 100%) | 2.24 ± 1.38 |"""  # as version 1 printed it


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))
    monkeypatch.setenv("CW_MODELS", "models")
    monkeypatch.syspath_prepend(FIXTURE_DIRECTORY)


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("images/*.png")), ids=lambda path: path.stem
)
def test_adversarial_png_is_read_exactly_even_after_reencoding(mnist, path):
    stored = torch.tensor(np.asarray(Image.open(path)))[None, None] / 255
    assert torch.equal(read_image(path, "mnist"), stored)
    assert torch.equal(read_image(encode_image(Image.open(path).convert("RGB")), "mnist"), stored)
    assert mnist(stored).argmax() == (3 if "white" in path.name else 8)


def test_adversarial_png_that_resembles_a_drawing_is_read_exactly():
    path = FIXTURE_DIRECTORY / "dark-on-white.png"
    stored = torch.tensor(np.asarray(Image.open(path)))[None, None] / 255
    assert torch.equal(read_image(path, "mnist"), stored)
    assert not torch.equal(read_image(encode_image(Image.open(path)), "mnist"), stored)


def test_colour_png_is_still_adversarial(load_cached_model):
    image = read_image("cifar10-truck.png", "cifar10")
    assert load_cached_model("cifar10")(image).argmax() == 9


def test_card_gives_the_same_logits(digits):
    logits = load_model("mine")(digits[:1])[0, :3].tolist()
    assert logits == pytest.approx([1.2772, -6.0318, 0.8419], abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        ("", 0, "cannot be extended"),
        ("--images 3", 0, "cannot be extended"),
        ("--images 4", 2, "holds 3 complete images, not 4"),
        ("--attack deepfool", 2, "its attack is cw-l2"),
    ],
)
def test_results_are_summarised_and_never_modified(capsys, arguments, exit_code, expected_message):
    assert main(f"evaluate --out mnist.csv {arguments}".split()) == exit_code
    captured = capsys.readouterr()
    assert EXPECTED_TABLE in captured.out and expected_message in captured.out + captured.err
    assert Path("mnist.csv").read_bytes() == (FIXTURE_DIRECTORY / "mnist.csv").read_bytes()


def test_custom_model_results_open_after_a_spreadsheet_saved_them(capsys):
    path = Path("mine.csv")
    path.write_text(path.read_text().replace(",", ";").replace(".", ",").strip())
    assert main(["evaluate", "--model", "mine", "--attack", "deepfool", "--out", "mine.csv"]) == 0
    assert "| best | 4 | 100% (51% to 100%) | 1.05 ± 0.852 |" in capsys.readouterr().out


def test_interrupted_image_is_excluded(capsys):
    Path("mnist.csv").write_bytes((FIXTURE_DIRECTORY / "mnist.csv").read_bytes()[:-100])
    assert main(["evaluate", "--out", "mnist.csv"]) == 0
    assert "| worst | 2 |" in capsys.readouterr().out
